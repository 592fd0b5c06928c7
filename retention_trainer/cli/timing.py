"""A rough estimate of a pass's time, from a model's layers and a moment's trial of the device. It needs no weights."""

import time
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ..errors import ignoring
from ..modeling.devices import batch_factor
from ..modeling.loading import ModelSource
from ..objectives.base import Objective
from ..objectives.rows import Row

#: The share of a pass's time that goes to its matrix products.
MATRIX_SHARE = 0.5
#: The side of the trial's matrix: too large for a processor's cache, as a model's weights are.
_WIDTH = {"cpu": 3072, "accelerator": 8192}
_TRIAL_SECONDS = 0.1


class _NoIsTheAnswer(TorchFunctionMode):
    """Answers no when a model asks about values that `meta` lacks, such as whether its mask is all ones."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if function is torch.Tensor.__bool__ and args[0].is_meta else function(*args, **kwargs or {})


@dataclass
class Pace:
    """Seconds on all the run's devices together, for each unit of `len(row)`: a token, or an image."""

    read: float
    #: A token that is generated takes longer, since every weight is fetched for just a few rows.
    written: float

    @classmethod
    def of(cls, source: ModelSource, objective: Objective, row: Row) -> "Pace | None":
        """Estimate a model's pace on rows like `row`, or return `None` if it cannot run without its weights."""
        args = objective.args
        with ignoring(Exception), torch.no_grad():  # No failure of an estimate is worth ending a run for.
            # A pass may move the objective's own layers to the model's device, which here would empty them.
            objective = deepcopy(objective, {id(one): one for one in (args, objective.processor)})
            model = source.skeleton(objective.class_for(source)).eval().requires_grad_(False)
            model.set_attn_implementation("eager")  # Other kernels read the mask's values, which `meta` lacks.
            with FlopCounterMode(display=False) as counter, _NoIsTheAnswer():
                objective.forward(model, [row], as_old=True)
            operations = counter.get_total_flops() / len(row) / MATRIX_SHARE / args.world_size
            stored = source.config.dtype if source.init_kwargs.get("dtype") == "auto" else torch.float32
            dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else stored
            prompts = args.generation_batch_size * batch_factor(args, args.device)
            speeds = (_operations_per_second(args.device, dtype, rows) for rows in (256, prompts))
            return cls(*(operations / speed for speed in speeds))
        return None


@cache
def _operations_per_second(device: torch.device, dtype: torch.dtype, rows: int) -> float:
    width = _WIDTH["cpu" if device.type == "cpu" else "accelerator"]
    inputs, weight = (torch.ones(size, width, dtype=dtype, device=device) for size in (rows, width))
    torch.nn.functional.linear(inputs, weight)[0, 0].item()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _TRIAL_SECONDS:
        torch.nn.functional.linear(inputs, weight)[0, 0].item()
        count += 1
    return 2 * rows * width**2 * count / seconds
