"""One trainer's use of its `output_dir`: taking the folder, and writing there only through the record of its files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..config import RetentionConfig
from ..errors import is_out_of_space
from ..report.results import Results
from ..run_warnings import RunWarnings
from ..secrets import mark_secrets
from .folders import steps_taken, warn_of_missing_state
from .lock import FolderLock, shared_refusal
from .record import FileRecord
from .refusals import check_output_dir, input_files, is_inside
from .results import has_users_card, remove_report, remove_results, with_output_dir, write_report, writing_beside_card
from .saving import Housekeeping


class OutputDir:
    """Knows what a trainer has written, and what it reads and so must not replace.

    Args:
        args: The trainer's arguments, not a copy, since a user may change `output_dir` between runs.
        models: The names or folders of the old model.
        data: The rows and tasks, as they were given.
    """

    def __init__(self, args: TrainingArguments, models: list[str], data: Iterable[Any]) -> None:
        self.args, self.models, self.data = args, models, list(data)
        self.lock = FolderLock("output_dir", args.should_save)
        #: Whether this trainer has begun to train in the folder, and so may replace the results there.
        self.has_trained = False
        #: Whether it took the folder ahead of training, for a host that writes there first.
        self.is_taken = False
        self.resumed_at = 0
        #: Called just before an earlier run's files are removed.
        self.on_replace: Callable[[], None] = lambda: None
        self._housekeeping: Housekeeping | None = None

    @property
    def path(self) -> Path:
        return Path(self.args.output_dir)

    @property
    def holds_a_model(self) -> bool:
        return any(self.path.glob("*.safetensors"))

    def claim(self, config: RetentionConfig, resume: str | bool | None, warnings: RunWarnings) -> Path | None:
        """Refuse a run that would overwrite what it may not. Return the checkpoint to resume from, if any."""
        config.output_dir = self.args.output_dir
        with shared_refusal():
            inputs = input_files(self.models, self.data, [config.metric])
            checkpoint = check_output_dir(config, resume, inputs, is_own=self.has_trained or self.is_taken)
        self.resumed_at = steps_taken(checkpoint) if checkpoint else 0
        if checkpoint:
            warn_of_missing_state(checkpoint, config, resume is True, warnings)
        return checkpoint

    def housekeeping(self, checkpoint: Path | None, warnings: RunWarnings) -> Housekeeping:
        """Return the callback for a run that starts from `checkpoint`."""
        goes_on = self.has_trained or self.is_taken or is_inside(checkpoint, self.path)
        self._housekeeping = Housekeeping(self.args, partial(self._remove_outdated, goes_on), warnings)
        return self._housekeeping

    def _remove_outdated(self, goes_on: bool) -> None:
        """Remove an earlier run's files or, if this run continues that one, just its report."""
        self.has_trained = True
        if not self.args.should_save:
            return
        self.on_replace()
        if goes_on:
            remove_report(self.path)
        else:
            remove_results(self.path, with_stages=True)

    @contextmanager
    def saving(self, folder: Path, is_checkpoint: bool) -> Iterator[Path]:
        """Yield where to save a model that is to end up in `folder`. Only files in `output_dir` are recorded."""
        mark_secrets(self.args)  # A token may have been set since the trainer was made.
        if is_checkpoint and self._housekeeping:
            with self._housekeeping.saving(folder) as draft:
                yield draft
        elif self.args.should_save and folder.resolve() == self.path.resolve():
            with self.lock.alone(folder):
                if not self.has_trained:
                    remove_report(folder)  # The report there describes another model.
                with writing_beside_card(folder) as draft:
                    yield draft
        else:
            yield folder

    @contextmanager
    def saving_last_optimizer(self, checkpoint: Path, state: TrainerState, warnings: RunWarnings) -> Iterator[Path]:
        """Yield where to save the last checkpoint's optimizer, so that a kill or a full disk costs only that file."""
        # With `trainer_state.json`, the weights count as a checkpoint.
        state.save_to_json(str(checkpoint / TRAINER_STATE_NAME))
        with FileRecord(checkpoint.parent).drafting(checkpoint) as draft:
            try:
                yield draft
            except (OSError, RuntimeError) as error:
                if not is_out_of_space(error):
                    raise
                warnings.say(f"the disk has no room for the optimizer's state, so {checkpoint.name} lacks it.")
            else:
                for path in list(draft.iterdir()):
                    path.replace(checkpoint / path.name)

    def write_report(self, report: Results) -> None:
        if self.has_trained and self.args.should_save:
            with self.lock.alone(self.path):
                write_report(report, self.path)

    def write_card(self, create: Callable[[], None], warnings: RunWarnings) -> None:
        """Have `create` write the model card, unless the user wrote or edited the one that is there."""
        if has_users_card(self.path):
            warnings.say("no run wrote README.md as it is, so no new model card replaces it.")
            return
        with writing_beside_card(self.path) as draft, with_output_dir(self.args, str(draft)):
            create()
