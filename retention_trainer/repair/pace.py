"""How fast a repair moves, how it stays near the tuned weights, and when it ends."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import SchedulerType, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoint.state import STATE_KEY
from ..errors import InputError

#: The rate is such that Adam would need this many steps to cover the distance between the old and the tuned weights.
STEPS_TO_UNDO = 30
#: The settings of a repair, where the user gives none. The rate is constant, since the run may end at any step.
DEFAULTS = {"max_steps": 300, "lr_scheduler_type": SchedulerType.CONSTANT_WITH_WARMUP, "warmup_steps": 3}
#: A model that writes has costly steps, and soon uses up its protected prompts. A falling rate then settles it.
WRITER_DEFAULTS = {"max_steps": 100, "lr_scheduler_type": SchedulerType.LINEAR}
#: The watch rows are read after the first step, which has a rate of 0, and then after this many at a time. A
#: reading that needs a fit of the head costs more, and is rarer.
CHECK_INTERVAL, FIT_INTERVAL = 10, 30
#: The share of the way that `Pull` takes the weights at first. It halves in `PULL_HALF_LIFE` steps, so that the
#: gradients have the last word.
PULL, PULL_HALF_LIFE = 0.06, 20
#: Where a checkpoint records what `StopWhenHeld` has seen.
PROGRESS_KEY = "repair"
Pairs = list[tuple[Tensor, Tensor]]


def beside_old_weights(tuned: Any, old: Any) -> Pairs:
    """Return each weight that will train and has a value in the old model, with that value on the host."""
    before, pairs = dict(old.named_parameters()), []
    # Plain LoRA starts with one factor at 0. PiSSA and its like start elsewhere.
    start = getattr(getattr(tuned, "active_peft_config", None), "init_lora_weights", None)
    zeroed = ("lora_B", "lora_embedding_A") if start in (True, "gaussian", "eva") else ()
    for name, weight in tuned.named_parameters():
        if weight.requires_grad and name in before and before[name].shape == weight.shape:
            pairs.append((weight, before[name].detach().cpu()))
        elif weight.requires_grad and any(factor in name for factor in zeroed):
            pairs.append((weight, torch.zeros_like(weight, device="cpu")))
    return pairs


@torch.no_grad()
def learning_rate(pairs: Pairs) -> float:
    """Return a rate that suits how far the weights have moved from their old values."""
    if not pairs:
        raise InputError("the tuned weights cannot be matched with the old ones, to choose a rate. Set learning_rate.")
    squares = sum((weight.cpu().float() - old).square().sum().item() for weight, old in pairs)
    return math.sqrt(squares / sum(weight.numel() for weight, _ in pairs)) / STEPS_TO_UNDO


class StopWhenHeld(TrainerCallback):
    """Ends training once `holds()` at the first step, or twice running. A single pass may be the watch rows' luck."""

    def __init__(self, holds: Callable[[], bool], interval: int) -> None:
        self.holds, self.interval, self.has_held, self.held_last_time = holds, interval, False, True

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self.has_held, self.held_last_time = saved["has_held"], saved["held_last_time"]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step in (1, state.max_steps) or state.global_step % self.interval == 0:
            holds = self.holds()
            self.has_held, self.held_last_time = holds and self.held_last_time, holds
        saved = state.stateful_callbacks[STATE_KEY]
        saved[PROGRESS_KEY] = {"has_held": self.has_held, "held_last_time": self.held_last_time}
        if self.has_held:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"


class Pull(TrainerCallback):
    """Decays each weight of `pairs` towards the value beside it, as AdamW decays it towards 0."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs

    @torch.no_grad()
    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        for weight, value in self.pairs if state.global_step else ():  # The first step changes nothing.
            weight.lerp_(value.to(weight), PULL * 0.5 ** (state.global_step / PULL_HALF_LIFE))
