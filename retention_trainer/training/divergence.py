"""Stopping a run whose weights are no longer finite."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..checkpoint.folders import checkpoints_in, is_complete, step_of
from ..errors import InputError
from ..modeling.distributed import is_sharded


class StopOnDivergence(TrainerCallback):
    """Raises after the step that makes a weight NaN or infinite, before a checkpoint of it can replace a sound one.

    It reads the weights, since a loss or a gradient that is not finite does no harm if the scaler skips the step.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self._before = accelerator, 0

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self._before = _count_not_finite(model)  # A model may come with some, such as a mask's.

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, model: Any, **__: Any) -> None:
        is_sound = _count_not_finite(model) <= self._before
        if is_sharded(self.accelerator):
            is_sound = not self.accelerator.reduce(torch.tensor(int(not is_sound), device=args.device), "sum")
        if is_sound:
            return
        earlier = (path for path in checkpoints_in(Path(args.output_dir)) if step_of(path) < state.global_step)
        last = next(filter(is_complete, earlier), None)
        raise InputError(
            f"step {state.global_step} made some weights NaN or infinite, so the run has stopped. "
            + (f"The last finite weights are in {last}. " if last else "No checkpoint was saved before it. ")
            + "Lower the learning rate, use bf16 in place of fp16, or look for a row whose loss is not finite."
        )


def _count_not_finite(model: Any) -> int:
    shards = [_local_values(weight) for weight in model.parameters() if weight.requires_grad]
    # The norm takes one fused pass. It can also overflow, so only the weights themselves settle it.
    if torch.nn.utils.get_total_norm(shards).isfinite():
        return 0
    return sum(int(one.isfinite().logical_not().sum()) for one in shards)


def _local_values(weight: torch.Tensor) -> torch.Tensor:
    """Return this process's shard of a weight, under FSDP or ZeRO-3, or else all of it."""
    values = getattr(weight, "ds_tensor", weight).detach()
    return values.to_local() if isinstance(values, DTensor) else values
