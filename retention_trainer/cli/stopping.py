"""The training loop's side of an interruption."""

import os
import signal
from typing import Any

import torch
from accelerate.utils import reduce
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..callbacks import RunCallback
from ..errors import Interrupted
from ..recipe import Recipe
from .interruption import Interruption


class SaveOnSignal(RunCallback):
    """Saves a checkpoint at the end of the step in which any process gets a signal, and then ends the run.

    A signal that comes after the last step waits until the model is saved.
    """

    def __init__(self, interruption: Interruption, recipe: Recipe) -> None:
        self.interruption, self.is_stopping = interruption, False
        # Stages resume by themselves, unless they are told to start over.
        self._flags = ["--overwrite_output_dir", "false"] if recipe.stages else ["--resume_from_checkpoint"]
        if recipe.stages or recipe.args.resume_from_checkpoint:
            interruption.resume_flags = []
        if recipe.args.dataloader_num_workers and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_process_group)

    def _leave_process_group(self) -> None:
        """Move a loader's worker out of the process group, whose signal would kill it and fail the run unsaved."""
        if self.interruption.is_deferred:
            os.setpgid(0, 0)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.interruption.is_deferred = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._agree(args):
            control.should_save = True

    def on_save(self, *_: Any, **__: Any) -> None:
        self.interruption.resume_flags = self._flags

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.is_stopping:
            raise Interrupted(self.interruption.signal or signal.SIGTERM)

    def on_work_saved(self, args: TrainingArguments) -> None:
        self.interruption.is_deferred = False
        if self._agree(args):
            self.on_step_begin()

    def _agree(self, args: TrainingArguments) -> bool:
        """Whether any process has had a signal."""
        self.is_stopping = bool(self.interruption.signal)
        if args.world_size > 1:
            self.is_stopping = bool(reduce(torch.tensor(int(self.is_stopping), device=args.device), "sum"))
        return self.is_stopping
