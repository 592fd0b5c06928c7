"""The training loop's side of an interruption."""

import signal
from typing import Any

import torch
from accelerate.utils import reduce
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoint.state import STATE_KEY
from ..errors import Interrupted
from .interruption import Interruption


class SaveOnSignal(TrainerCallback):
    """Saves a checkpoint at the end of the step in which any process gets a signal, and then ends the run."""

    def __init__(self, interruption: Interruption) -> None:
        self.interruption, self.is_stopping = interruption, False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.interruption.is_deferred, self.interruption.has_checkpoint = True, state.global_step > 0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.is_stopping = bool(self.interruption.signal)
        if args.world_size > 1:
            self.is_stopping = bool(reduce(torch.tensor(int(self.is_stopping), device=args.device), "sum"))
        if self.is_stopping:
            control.should_save = True
            state.stateful_callbacks[STATE_KEY].setdefault("holds", False)  # There may be no time to judge it.

    def on_save(self, *_: Any, **__: Any) -> None:
        self.interruption.has_checkpoint = True

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.is_stopping:
            raise Interrupted(self.interruption.signal or signal.SIGTERM)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.interruption.is_deferred = False
        self.on_step_begin()
