"""How fast a repair moves, how it stays near the tuned weights, and when it ends."""

import math
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoint.state import STATE_KEY
from ..errors import InputError

#: The rate is such that Adam would need this many steps to cover the distance between the old and the tuned weights.
STEPS_TO_UNDO = 30
#: The settings of a repair, where the user gives none. The rate is constant, since the run may end at any step.
DEFAULTS = {"max_steps": 300, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 3}
#: The watch rows are read after the first step, which has a rate of 0, and then after this many at a time.
CHECK_INTERVAL = 10
#: With no target, a step takes the weights this share of the way back to the tuned ones. The share halves in
#: `PULL_HALF_LIFE` steps, so the weights move out only as far as the tasks need, and the tasks win in the end.
PULL, PULL_HALF_LIFE = 0.06, 20
#: Where a checkpoint records what `StopWhenHeld` has seen.
PROGRESS_KEY = "repair"


@torch.no_grad()
def learning_rate(tuned: Any, old: Any) -> float:
    """Return a rate that suits how far the weights that will train have moved."""
    trained = {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad}
    if isinstance(tuned, PeftModel):  # LoRA starts with one factor at 0.
        changes = [weight for name, weight in trained.items() if "lora_B" in name or "lora_embedding_A" in name]
        sums = [(weight.float().square().sum().item(), weight.numel()) for weight in changes]
    else:
        before = dict(old.named_parameters())
        pairs = (
            (one, before[name]) for name, one in trained.items() if name in before and before[name].shape == one.shape
        )
        sums = [((one.cpu().float() - other.cpu()).square().sum().item(), one.numel()) for one, other in pairs]
    squares, count = (sum(column) for column in zip((0.0, 0), *sums, strict=True))
    if not count:
        raise InputError("the tuned weights cannot be matched with the old ones, to choose a rate. Set learning_rate.")
    return math.sqrt(squares / count) / STEPS_TO_UNDO


class StopWhenHeld(TrainerCallback):
    """Ends training once `holds()` at the first step, or twice running. A single pass may be the watch rows' luck."""

    def __init__(self, holds: Callable[[], bool]) -> None:
        self.holds, self.has_held, self.held_last_time = holds, False, True

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self.has_held, self.held_last_time = saved["has_held"], saved["held_last_time"]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == 1 or state.global_step % CHECK_INTERVAL == 0:
            holds = self.holds()
            self.has_held, self.held_last_time = holds and self.held_last_time, holds
        saved = state.stateful_callbacks[STATE_KEY]
        saved[PROGRESS_KEY] = {"has_held": self.has_held, "held_last_time": self.held_last_time}
        if self.has_held:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"


class PullBack(TrainerCallback):
    """Decays the weights towards their values in `model` now, as AdamW decays them towards 0."""

    def __init__(self, model: Any) -> None:
        self.pairs = [(weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad]

    @torch.no_grad()
    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        for weight, tuned in self.pairs:
            weight.lerp_(tuned, PULL * 0.5 ** (state.global_step / PULL_HALF_LIFE))
