"""A stored run's encoding version: the rules by which it tokenised rows and loaded its model.

The run is resumed and checked by the same rules, so that its labels and its held-out rows stay what they were.
"Legacy" is version 1.
"""

from contextlib import suppress
from pathlib import Path

from transformers import TrainingArguments

from ..errors import InputError
from . import state
from .contents import recognised_results
from .folders import checkpoints_in, is_complete
from .record import RECORD_NAME


def is_legacy_checkpoint(checkpoint: Path) -> bool:
    with suppress(InputError):  # The checkpoint is another program's, or is cut short.
        return state.read(checkpoint).get("encoding", state.LEGACY_ENCODING) == state.LEGACY_ENCODING
    return False


def is_legacy_run(folder: Path) -> bool:
    """Whether `folder`, an `output_dir` or a checkpoint, holds a run with the first version of the encoding."""
    if checkpoint := next(filter(is_complete, [folder, *checkpoints_in(folder)]), None):
        return is_legacy_checkpoint(checkpoint)
    return not (folder / RECORD_NAME).exists() and any(recognised_results(folder))


def resumes_legacy_run(args: TrainingArguments) -> bool:
    return (checkpoint := checkpoint_to_resume(args)) is not None and is_legacy_checkpoint(checkpoint)


def checkpoint_to_resume(args: TrainingArguments) -> Path | None:
    """Return the checkpoint that a trainer with `args` will resume, if any.

    `train(resume_from_checkpoint=...)` is not known yet. But a trainer that may not overwrite the checkpoints in its
    `output_dir` can only resume them.
    """
    if isinstance(resume := args.resume_from_checkpoint, str):
        return Path(resume)
    starts_afresh = getattr(args, "overwrite_output_dir", False) and not resume
    return None if starts_afresh else next(filter(is_complete, checkpoints_in(Path(args.output_dir))), None)
