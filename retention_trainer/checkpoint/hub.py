"""Pushing a model to the hub. Only the model, its card and its logs are sent, so that no row is."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..report.card import CARD_NAME, without_report
from ..run_warnings import RunWarnings
from ..tasks.trained import TRAINED_ROWS_NAME
from ..text import listed
from .contents import MODEL_FILES, REPORT_FILES, named_in
from .record import FileRecord
from .results import with_output_dir

OUTBOX_NAME = "_retention_outbox"
_WITH_ROWS = (*REPORT_FILES, TRAINED_ROWS_NAME)
_LOGS = (TRAINER_STATE_NAME, "all_results.json", "runs/**/events.out.tfevents.*")
_NOT_JUDGED = (
    "**Not judged yet.** These weights are from the middle of a run, and may have lost what the old model could do."
)


def repo_name(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


def upload(folder: Path, repo_id: str, warnings: RunWarnings, **settings: Any) -> Any:
    """Upload the model in `folder` with its card and logs. `settings` are those of `upload_folder`."""
    written = FileRecord(folder).owned()
    sent = {path for path in written if path.parent == folder and path.name not in _WITH_ROWS}
    sent.update(named_in(folder, [*MODEL_FILES, *_LOGS, CARD_NAME]))
    known = {path.relative_to(folder).parts[0] for path in [*written, *sent]}
    if others := sorted(path.name for path in folder.glob("[!_.]*") if path.name not in known):
        warnings.say(f"not pushed, since no run wrote them and they may hold rows: {listed(others)}.")
    patterns = [glob.escape(path.relative_to(folder).as_posix()) for path in sent]
    return HfApi().upload_folder(repo_id=repo_id, folder_path=folder, allow_patterns=patterns, **settings)


@contextmanager
def pushing_checkpoint(args: TrainingArguments) -> Iterator[None]:
    """Give `Trainer` a folder of its own to fill and upload, with the logs and a card that says "not judged yet"."""
    outbox = (folder := Path(args.output_dir)) / OUTBOX_NAME
    outbox.mkdir(exist_ok=True)
    for path in named_in(folder, _LOGS):
        (copy := outbox / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    card = (folder / CARD_NAME).read_text("utf-8", "replace") if (folder / CARD_NAME).is_file() else ""
    (outbox / CARD_NAME).write_text(f"{without_report(card)}\n{_NOT_JUDGED}\n", "utf-8")
    with with_output_dir(args, str(outbox)):
        yield
