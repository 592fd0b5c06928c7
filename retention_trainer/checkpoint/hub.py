"""Pushing a model to the hub. Only the model, its card and its logs are sent, so that no row is."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError
from ..report.card import CARD_NAME, without_report
from ..run_warnings import RunWarnings
from ..tasks.trained import TRAINED_ROWS_NAME
from ..text import listed
from .contents import named_in
from .record import FileRecord
from .results import model_files, with_output_dir

OUTBOX_NAME = "_retention_outbox"
_LOGS = (TRAINER_STATE_NAME, "all_results.json", "runs/**/events.out.tfevents.*")
_NOT_JUDGED = (
    "**Not judged yet.** These weights are from the middle of a run, and may have lost what the old model could do."
)
#: One client has one queue, so uploads in the background arrive in their order.
_client = cache(HfApi)


def repo_name(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


def upload(folder: Path, repo_id: str, warnings: RunWarnings, **settings: Any) -> Any:
    """Upload the model in `folder` with its card and logs. `settings` are those of `upload_folder`."""
    sent = {*model_files(folder), *named_in(folder, [*_LOGS, CARD_NAME])} - {folder / TRAINED_ROWS_NAME}
    known = {path.relative_to(folder).parts[0] for path in [*FileRecord(folder).owned(), *sent]}
    if others := sorted(path.name for path in folder.glob("[!_.]*") if path.name not in known):
        warnings.say(f"not pushed, since no run wrote them and they may hold rows: {listed(others)}.")
    patterns = [glob.escape(path.relative_to(folder).as_posix()) for path in sent]
    return _client().upload_folder(repo_id=repo_id, folder_path=folder, allow_patterns=patterns, **settings)


def upload_finished(args: TrainingArguments) -> None:
    """Upload what an earlier command left in `args.output_dir`. This needs no trainer."""
    if args.process_index == 0:
        token, revision = args.hub_token, args.hub_revision
        repo = _client().create_repo(repo_name(args), token=token, private=args.hub_private_repo, exist_ok=True)
        upload(Path(args.output_dir), repo.repo_id, RunWarnings(True), token=token, revision=revision)


@contextmanager
def advising_retry(args: Any) -> Iterator[None]:
    """Raise a command's failed push as an `InputError` that says how to push again without training."""
    try:
        yield
    except Exception as error:  # The hub's client, its HTTP library and Xet share no narrower base.
        flags = "--resume_from_checkpoint" + " --overwrite_output_dir false" * args.overwrite_output_dir
        raise InputError(
            f"{repo_name(args)}: the push failed ({' '.join(str(error).split())}). To try again, add {flags}. "
            "Do not upload the whole folder yourself: its reports hold your rows."
        ) from error


def mark_not_judged(card: Path, source: Path) -> None:
    """Write a card that says "not judged yet", after the text of the `source` card without its report."""
    text = source.read_text("utf-8", "replace") if source.is_file() else ""
    card.write_text(f"{without_report(text)}\n{_NOT_JUDGED}\n", "utf-8")


@contextmanager
def pushing_checkpoint(args: TrainingArguments) -> Iterator[None]:
    """Give `Trainer` a folder of its own to fill and upload, with the logs and a card that says "not judged yet"."""
    outbox = (folder := Path(args.output_dir)) / OUTBOX_NAME
    outbox.mkdir(exist_ok=True)
    for path in named_in(folder, _LOGS):
        (copy := outbox / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    mark_not_judged(outbox / CARD_NAME, folder / CARD_NAME)
    with with_output_dir(args, str(outbox)):
        yield
