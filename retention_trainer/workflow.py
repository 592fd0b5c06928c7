"""A command's course through a trainer: take the folder, train, save, judge and push."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .callbacks import run_callbacks
from .checkpoint import hub
from .checkpoint.folders import checkpoints_in, is_complete
from .checkpoint.lock import FolderLock, shared_refusal
from .checkpoint.record import FileRecord
from .checkpoint.refusals import check_output_dir
from .config import RetentionConfig
from .evaluation.report import Report
from .recipe import Recipe
from .report.results import REPORT_NAME
from .trainer import RetentionTrainer


def trainer_arguments(recipe: Recipe, **others: Any) -> dict[str, Any]:
    return {
        "model": recipe.model,
        "args": recipe.args,
        "train_dataset": recipe.train,
        "eval_dataset": recipe.eval,
        "protected_datasets": recipe.protect,
        "benchmarks": recipe.benchmarks,
        "peft_config": recipe.lora,
        "row_loss": recipe.row_loss,
    } | others


def train(recipe: Recipe, callbacks: Sequence[TrainerCallback] = ()) -> Report:
    return train_and_judge(recipe, lambda: RetentionTrainer(**trainer_arguments(recipe), callbacks=list(callbacks)))


def train_and_judge(recipe: Recipe, make_trainer: Callable[[], RetentionTrainer], *other_models: str) -> Report:
    """Lock and check `output_dir` before any weights load; then train, save, judge and push."""
    args, folder, lock = recipe.args, Path(recipe.args.output_dir), FolderLock("output_dir", recipe.args.should_save)
    with lock.together(folder):
        if _has_only_to_push(args):
            with hub.advising_retry(args):
                hub.upload_finished(args)
            return Report.load(folder / REPORT_NAME)
        with shared_refusal():
            check_output_dir(args, args.resume_from_checkpoint, recipe.input_files(*other_models))
        trainer = make_trainer()
        trainer._output.lock = lock
        trainer.train(args.resume_from_checkpoint)
        trainer.save_model(_internal_call=True)
        with saying_where(args):
            announce_saved(trainer)
            report = trainer.check()
            if args.push_to_hub:
                with hub.advising_retry(args):
                    trainer._upload()
        return report


def _has_only_to_push(args: RetentionConfig) -> bool:
    """Whether a push is asked of a judged run that is to be resumed, and that left no checkpoint."""
    folder = Path(args.output_dir)
    if not args.push_to_hub or args.resume_from_checkpoint is not True or args.overwrite_output_dir:
        return False
    return FileRecord(folder).owns(folder / REPORT_NAME) and not any(map(is_complete, checkpoints_in(folder)))


@contextmanager
def saying_where(args: RetentionConfig) -> Iterator[None]:
    """Have whatever ends the block early say where the saved model is."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"The trained model is saved in {args.output_dir}, where check can judge it.")
        raise


def announce_saved(trainer: RetentionTrainer) -> None:
    for callback in run_callbacks(trainer):
        callback.on_work_saved(trainer.args)
