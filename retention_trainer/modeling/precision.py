"""Which weights stay in the half precision that they are stored in."""

from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply

from ..config import RetentionConfig, sharding
from .loading import ModelSource

HALF = (torch.float16, torch.bfloat16)


def can_keep_dtype(source: ModelSource, args: RetentionConfig, will_train: bool, has_adapter: bool) -> bool:
    """Whether a run may load its models in their own type. On a CPU, half precision is slower than float32."""
    if args.use_cpu or not will_train:
        return not args.use_cpu
    # With no scaler, small gradients underflow on their way through float16 layers.
    underflows = source.config.dtype == torch.float16 and args.mixed_precision == "no"
    return has_adapter and not underflows and not sharding(args)


def train_in_float32(model: Any) -> None:
    """Convert each half-precision layer that trains, such as a head beside an adapter. Its outputs keep their type.

    Most of a step is lost to rounding in half precision. PEFT converts only the adapter's own weights.
    """
    layers = {layer: own for layer in model.modules() if (own := list(layer.parameters(recurse=False)))}
    halved = {
        layer: own[0].dtype
        for layer, own in layers.items()
        if all(weight.requires_grad and weight.dtype in HALF for weight in own)
    }
    for layer, dtype in halved.items():
        _convert([*layers[layer], *layer.buffers(recurse=False)])
        layer.register_forward_pre_hook(partial(_cast_last, torch.float32), prepend=True)
        layer.register_forward_hook(partial(_cast_last, dtype), prepend=True)


def to_float32(model: Any) -> None:
    """Convert every half-precision tensor. `model.float()` refuses a model with quantized layers."""
    _convert([*model.parameters(), *model.buffers()])


def _convert(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype in HALF:
            tensor.data = tensor.data.float()


def _cast_last(dtype: torch.dtype, *arguments: Any) -> Any:
    """Cast a hook's last argument: a layer's inputs before it runs, or its output after."""
    return recursively_apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, arguments[-1])
