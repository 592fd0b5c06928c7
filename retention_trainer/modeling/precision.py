"""Which weights stay in the half precision that they are stored in."""

from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from peft import PeftConfig

from ..config import RetentionConfig, sharding
from .loading import ModelSource

HALF = (torch.float16, torch.bfloat16)


def can_keep_dtype(source: ModelSource, args: RetentionConfig, has_float_inputs: bool) -> bool:
    """Whether a model may be judged in the half precision that it is stored in. On a CPU, float32 is faster."""
    is_usable = not has_float_inputs or args.mixed_precision != "no"  # Only autocast converts a batch's images.
    return source.config.dtype in HALF and not source.has_given_dtype and not args.use_cpu and is_usable


def can_train_on_half(source: ModelSource, args: RetentionConfig, peft_config: PeftConfig | None) -> bool:
    """Whether all that trains can be float32 on top of a model in its own half precision."""
    adapter = source.adapter_config if source.is_adapter else peft_config
    # With no scaler, small gradients underflow on their way through float16 layers.
    underflows = source.config.dtype == torch.float16 and args.mixed_precision == "no"
    return bool(adapter) and getattr(adapter, "bias", "none") == "none" and not underflows and not sharding(args)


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
        for tensor in (*layers[layer], *layer.buffers(recurse=False)):
            tensor.data = tensor.data.float() if tensor.dtype in HALF else tensor.data
        layer.register_forward_pre_hook(partial(_cast_last, torch.float32), prepend=True)
        layer.register_forward_hook(partial(_cast_last, dtype), prepend=True)


def _cast_last(dtype: torch.dtype, *arguments: Any) -> Any:
    """Cast a hook's last argument: a layer's inputs before it runs, or its output after."""
    return recursively_apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, arguments[-1])
