"""What a run removes from `output_dir` as it trains, and how its checkpoints enter the record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..report.card import CARD_NAME
from ..run_warnings import RunWarnings
from .contents import TRAINING_FILES, named_in
from .folders import is_checkpoint
from .hub import mark_not_judged
from .record import FileRecord
from .results import writing


class Housekeeping(TrainerCallback):
    """Removes an earlier run's results, and applies `save_total_limit` without deleting the user's files.

    Args:
        remove_outdated: Called once the first step has its gradient, so that a run that cannot start loses nothing.
    """

    def __init__(self, args: TrainingArguments, remove_outdated: Callable[[], None], warnings: RunWarnings) -> None:
        self.args, self.limit, self.warnings = args, args.save_total_limit, warnings
        self.remove_outdated: Callable[[], None] | None = remove_outdated
        self.newest: Path | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.args.save_total_limit = None

    def restore_limit(self) -> None:
        self.args.save_total_limit = self.limit

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.remove_outdated:
            self.remove_outdated()
        self.remove_outdated = None

    @contextmanager
    def saving(self, checkpoint: Path) -> Iterator[Path]:
        """Yield where to save a checkpoint's model, then record the names of the files that `Trainer` adds to it."""
        self.newest = checkpoint
        # `args` is saved with the model, so it has the user's `save_total_limit` while that is written.
        self.restore_limit()
        if self.args.should_save:
            record = FileRecord(folder := checkpoint.parent)
            record.remove(record.owned(under=checkpoint))
            with writing(folder, checkpoint) as draft:
                yield draft
                if self.args.push_to_hub and (card := draft / CARD_NAME).exists():
                    mark_not_judged(card, card)  # sentence-transformers pushes a checkpoint's card as the model's.
            self._expect(checkpoint)
        else:
            yield checkpoint
        self.args.save_total_limit = None
        PartialState().wait_for_everyone()

    def _expect(self, checkpoint: Path) -> None:
        record = FileRecord(checkpoint.parent)
        record.set_aside(named_in(checkpoint, TRAINING_FILES))
        record.expected = [f"{checkpoint.name}/{name}" for name in TRAINING_FILES]
        record.save()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        PartialState().wait_for_everyone()
        if not args.should_save or self.newest is None:
            return
        record = FileRecord(self.newest.parent)
        record.save()  # The expected files are there now, and get their signatures.
        if self.limit and self.limit > 0:
            checkpoints = _recorded_checkpoints(record)
            older = [path for path in checkpoints if path != self.newest and not _is_best(path, state)]
            self._remove(record, older[: max(len(checkpoints) - self.limit, 0)])

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.should_save and self.limit == 1 and state.best_model_checkpoint:
            record = FileRecord(self.newest.parent if self.newest else Path(args.output_dir))
            self._remove(record, [path for path in _recorded_checkpoints(record) if not _is_best(path, state)])

    def _remove(self, record: FileRecord, checkpoints: list[Path]) -> None:
        for checkpoint in checkpoints:
            record.remove(record.owned(under=checkpoint))
            if checkpoint.exists():
                self.warnings.say("save_total_limit leaves the files in a checkpoint that the trainer did not write.")


def _recorded_checkpoints(record: FileRecord) -> list[Path]:
    """Return the run's checkpoints, from the first that was written to the last."""
    names = dict.fromkeys(name.partition("/")[0] for name in record.files)
    folders = [record.folder / name for name in names if is_checkpoint(record.folder / name)]
    return [folder for folder in folders if any(map(record.owns, folder.iterdir()))]


def _is_best(checkpoint: Path, state: TrainerState) -> bool:
    return checkpoint.name == Path(state.best_model_checkpoint or "").name
