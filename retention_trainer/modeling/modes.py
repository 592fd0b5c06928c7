"""Changing how a model runs for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def eval_mode(model: torch.nn.Module, *, checkpointing: bool = False) -> Iterator[None]:
    """Switch dropout off. With `checkpointing`, gradient checkpointing stays on, for a backward pass in the block."""
    modes = {module: module.training for module in model.modules()}
    kernel_modes = {module: module.kernels_mode for module in modes if hasattr(type(module), "kernels_mode")}
    with ExitStack() as stack:
        stack.callback(_restore, modes, kernel_modes)
        # `eval` also has Transformers switch to its inference kernels, which may have no backward pass.
        model.train(torch.is_grad_enabled())
        for layer in modes:
            layer.training = False
            if checkpointing and isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                # A layer's own checkpointing works only in training mode.
                recomputed = partial(checkpoint, layer.forward, use_reentrant=False)
                stack.enter_context(replaced(layer, "forward", recomputed))
        yield


def _restore(modes: dict[torch.nn.Module, bool], kernel_modes: dict[torch.nn.Module, Any]) -> None:
    for module, mode in kernel_modes.items():
        module.kernels_mode = mode
    for module, training in modes.items():
        module.training = training


@contextmanager
def frozen_statistics(model: torch.nn.Module) -> Iterator[None]:
    """Keep BatchNorm in eval mode. Its statistics would drift to the target's, and no gradient can restore them."""

    def to_eval(layer: torch.nn.Module, _: Any) -> None:
        layer.training = False

    with ExitStack() as stack:
        for layer in model.modules():
            if getattr(layer, "track_running_stats", False):
                stack.enter_context(layer.register_forward_pre_hook(to_eval))
        yield


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of one object, such as a method."""
    had_its_own, own = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_its_own:
            setattr(owner, name, own)
        else:
            delattr(owner, name)
