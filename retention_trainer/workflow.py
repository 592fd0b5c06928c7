"""A command's course through a trainer: take the folder, train, save, judge and push."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .callbacks import run_callbacks
from .checkpoint.lock import FolderLock, shared_refusal
from .checkpoint.refusals import check_output_dir
from .evaluation.report import Report
from .recipe import Recipe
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
    with holding_output_dir(recipe) as lock:
        return train_and_judge(RetentionTrainer(**trainer_arguments(recipe), callbacks=list(callbacks)), lock)


@contextmanager
def holding_output_dir(recipe: Recipe, *other_models: str) -> Iterator[FolderLock]:
    """Lock `output_dir` before any weights load, and refuse it if the run would lose something there."""
    args, lock = recipe.args, FolderLock("output_dir", recipe.args.should_save)
    with lock.together(Path(args.output_dir)):
        with shared_refusal():
            check_output_dir(args, args.resume_from_checkpoint, recipe.input_files(*other_models))
        yield lock


def train_and_judge(trainer: RetentionTrainer, lock: FolderLock) -> Report:
    trainer._output.lock = lock
    trainer.train(trainer.args.resume_from_checkpoint)
    with saved_model(trainer):
        announce_saved(trainer)
        report = trainer.check()
        if trainer.args.push_to_hub:
            trainer._upload()
    return report


@contextmanager
def saved_model(trainer: RetentionTrainer) -> Iterator[None]:
    """Save the model, and have whatever ends the block early say where it is."""
    trainer.save_model(_internal_call=True)
    try:
        yield
    except BaseException as error:
        error.add_note(f"The trained model is saved in {trainer.args.output_dir}, where check can judge it.")
        raise


def announce_saved(trainer: RetentionTrainer) -> None:
    for callback in run_callbacks(trainer):
        callback.on_work_saved(trainer.args)
