"""Watching what some of a model's layers read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.distributed import reshard
from ..modeling.modes import eval_mode
from ..objectives.rows import Row
from ..reference.batches import batches_by_length
from ..reference.scorer import Scorer

#: An input counts as no longer than this many times its batch's median. A few tokens of a language model are
#: thousands of times that, and float32 would lose the others beside them.
LONGEST = 30


def watch_inputs(scorer: Scorer, layers: Sequence[nn.Module], rows: Sequence[Row], see: Callable[..., Any]) -> None:
    """Run the model on `rows`, and call `see(layer, inputs)` with each layer's inputs, of shape (positions, width).

    Layers that read the very same tensor one after another get the same `inputs`. Every process runs all the rows.
    """
    last: list[Any] = [None, None]

    def hook(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        with torch.autocast(args[0].device.type, enabled=False):
            if args[0] is not last[0]:
                last[:] = args[0], _as_vectors(args[0].float())
            see(layer, last[1])

    with ExitStack() as stack, torch.no_grad(), eval_mode(scorer.model), scorer.accelerator.autocast():
        if rows:  # An objective's first pass may try the model on made-up tokens, which must not be seen.
            scorer.objective.forward(scorer.model, [min(rows, key=len)])
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hook))
        for batch in _batches(rows, scorer.objective.args.per_device_eval_batch_size):
            scorer.objective.forward(scorer.model, batch)
    reshard(scorer.model)


def _batches(rows: Sequence[Row], size: int) -> Iterator[list[Row]]:
    return ([rows[index] for index in batch] for batch in batches_by_length(list(map(len, rows)), (), size))


def _as_vectors(inputs: Tensor) -> Tensor:
    inputs = inputs.reshape(-1, inputs.shape[-1]).nan_to_num(0, 0, 0)
    lengths = inputs.norm(dim=-1, keepdim=True)
    return inputs * (LONGEST * lengths.nanmedian() / lengths).nan_to_num(1).clamp(max=1) if len(inputs) else inputs
