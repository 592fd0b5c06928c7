"""Sharing passes out among the GPUs of one process, as `DataParallel` does with the target's batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import TrainingArguments

from .loading import is_quantized

Pass = Callable[[], Tensor]
#: A layer, and the name and the value of one of its own weights or buffers.
_Slot = tuple[torch.nn.Module, str, Tensor]


def replica_devices(model: Any, args: TrainingArguments) -> list[torch.device]:
    """Return the devices that `DataParallel` uses besides the model's own. Quantized weights cannot go there."""
    if args.n_gpu <= 1 or is_quantized(model):
        return []
    return [torch.device(args.device.type, index) for index in range(1, args.n_gpu)]


def spread(passes: Sequence[Pass], model: torch.nn.Module, devices: Sequence[torch.device]) -> list[Tensor]:
    """Run each of `passes` with the model on its own device or one of `devices`, in turn, and sum their gradients.

    The devices work at the same time as long as no pass waits for a result. `DataParallel` itself cannot be used: its
    threads would share the hooks that a pass puts on the model's head.
    """
    if not (devices := devices[: max(len(passes) - 1, 0)]):
        return [run() for run in passes]
    slots = [(layer, name, value) for layer in model.modules() for name, value in _own_tensors(layer)]
    tensors = {value for _, _, value in slots}
    replicas = [{value: _copy(value, device) for value in tensors} for device in devices]
    results = []
    for number, run in enumerate(passes):
        if (turn := number % (len(devices) + 1)) == 0:
            results.append(run())
        else:
            with torch.accelerator.device_index(devices[turn - 1].index), _swapped(slots, replicas[turn - 1]):
                results.append(run())
    for replica in replicas:
        for weight, copy in replica.items():
            if copy.grad is not None:
                gradient = copy.grad.to(weight.device)
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
    return [result.to(results[0].device) for result in results]


def _own_tensors(layer: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from layer.named_parameters(recurse=False, remove_duplicate=False)
    yield from layer.named_buffers(recurse=False, remove_duplicate=False)


def _copy(value: Tensor, device: torch.device) -> Tensor:
    copy = value.detach().to(device, copy=True)
    return Parameter(copy, value.requires_grad) if isinstance(value, Parameter) else copy


@contextmanager
def _swapped(slots: list[_Slot], replica: dict[Tensor, Tensor]) -> Iterator[None]:
    """Give the layers the replica's tensors inside the block.

    `torch.func.functional_call` would not restore a layer that has two names, as some of PEFT's do.
    """
    try:
        for layer, name, value in slots:
            setattr(layer, name, replica[value])
        yield
    finally:
        for layer, name, value in slots:
            setattr(layer, name, value)
