"""Taking turns on a device: one model is there while another waits on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .loading import is_quantized
from .weights import is_offloaded


def placed(model: Any, device: torch.device) -> Any:
    """Move a model to `device`, unless a `device_map` has placed it."""
    return model if hasattr(model, "hf_device_map") else model.to(device)


def fits_beside_a_copy(model: Any) -> bool:
    """Whether a second model of its size can be loaded. One that a `device_map` had to split is taken not to be."""
    return not is_offloaded(model) and len(set(getattr(model, "hf_device_map", {}).values())) < 2


@contextmanager
def set_aside(model: Any) -> Iterator[None]:
    """Keep a model, if there is one and it can be moved, on the host for the length of a block."""
    if model is None or hasattr(model, "hf_device_map") or is_quantized(model):
        yield
        return
    device = next(model.parameters()).device
    model.to("cpu")
    try:
        yield
    finally:
        model.to(device)
