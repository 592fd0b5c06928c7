"""Moments of a run that `TrainerCallback` has no event for."""

from collections.abc import Iterator
from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainingArguments

from .reference.scores import Reference
from .run import Run


class RunCallback(TrainerCallback):
    def on_run_begin(self, run: Run, checkpoint: Path | None) -> None:
        """Called before the old model does any work. `checkpoint` is the one to resume."""

    def on_old_model(self, reference: Reference) -> None:
        """Called before training, while the old model is on the device."""

    def on_work_saved(self, args: TrainingArguments) -> None:
        """Called by a command once stopping would lose none of its training."""


def run_callbacks(trainer: Trainer) -> Iterator[RunCallback]:
    return (callback for callback in trainer.callback_handler.callbacks if isinstance(callback, RunCallback))
