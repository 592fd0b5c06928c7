"""Finding the linear layers that train, and watching what they read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, zip_longest
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..modeling.distributed import reshard
from ..modeling.modes import eval_mode
from ..modeling.weights import gather_param
from ..objectives.base import Objective
from ..objectives.rows import Row
from ..reference.batches import batches_by_length
from ..reference.scorer import Scorer

#: An input counts as no longer than this many times its batch's median. A few tokens of a language model are
#: thousands of times that, and float32 would lose the others beside them.
LONGEST = 30
#: A row counts as at least this many tokens. An image has none.
LEAST_ROW_TOKENS = 16


def adapter_inputs(model: Any) -> tuple[dict[nn.Module, nn.Module], list[nn.Module]]:
    """Return each LoRA `A` that trains, by the layer that it is in; and those of them whose `B` is still 0."""
    layers, fresh = dict[nn.Module, nn.Module](), list[nn.Module]()
    for module in model.modules():
        if isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper):
            for name, layer in module.lora_A.items():
                if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                    layers[module] = layer
                    fresh += [] if gather_param(module.lora_B[name].weight).any() else [layer]
    return layers, fresh


def trained_layers(model: Any, objective: Objective) -> dict[nn.Module, nn.Module]:
    """Return the linear layers that train themselves. A head is left out, since it may gain rows or share weights."""
    apart = [getattr(model, "get_output_embeddings", lambda: None)()]
    apart += [layer for _, layer in objective.head.class_layers(model)] if objective.head else []
    apart += [inner for one in model.modules() if isinstance(one, BaseTunerLayer) for inner in one.modules()]
    skipped = set(apart)
    layers = (one for one in model.modules() if type(one) in (nn.Linear, Conv1D) and one not in skipped)
    return {layer: layer for layer in {one.weight: one for one in layers if one.weight.requires_grad}.values()}


def rows_in_turn(tasks: Iterable[Iterable[Row]], tokens: int) -> list[Row]:
    """Return a row of each task in turn, until they have that many tokens."""
    rows = []
    for row in chain.from_iterable(zip_longest(*tasks)):
        if row is not None:
            rows.append(row)
            if (tokens := tokens - max(len(row), LEAST_ROW_TOKENS)) <= 0:
                break
    return sorted(rows, key=lambda row: row.input_ids.tolist())  # Raw and tokenised rows then round alike.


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
