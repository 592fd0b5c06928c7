"""Sharing passes out among the GPUs of one process, as `DataParallel` does with the target's batch."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments

from .loading import is_quantized

Pass = Callable[[], Tensor]


def replica_devices(model: Any, args: TrainingArguments) -> list[torch.device]:
    """Return the devices that `DataParallel` uses besides the model's own. Quantized weights cannot go there."""
    if args.n_gpu <= 1 or is_quantized(model):
        return []
    return [torch.device(args.device.type, index) for index in range(1, args.n_gpu)]


class _Host(torch.nn.Module):
    """Lets `functional_call` swap the model's weights for as long as any function runs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Pass) -> Tensor:
        return run()


def spread(passes: Sequence[Pass], model: torch.nn.Module, devices: Sequence[torch.device]) -> list[Tensor]:
    """Run each of `passes` with the model on its own device or one of `devices`, in turn, and sum their gradients.

    The devices work at once if no pass waits for its own. `DataParallel`'s threads would not do: its replicas share
    the hooks that a pass puts on the head.
    """
    if not (devices := devices[: max(len(passes) - 1, 0)]):
        return [run() for run in passes]
    host = _Host(model)
    own = dict(chain(host.named_parameters(), host.named_buffers()))
    replicas = [
        {name: value.detach().to(device, copy=True).requires_grad_(value.requires_grad) for name, value in own.items()}
        for device in devices
    ]
    results = []
    for number, run in enumerate(passes):
        if (turn := number % (len(devices) + 1)) == 0:
            results.append(run())
        else:
            with torch.accelerator.device_index(devices[turn - 1].index):
                results.append(torch.func.functional_call(host, replicas[turn - 1], (run,)))
    for replica in replicas:
        for name, weight in own.items():
            if (gradient := replica[name].grad) is not None:
                gradient = gradient.to(weight.device)
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
    return [result.to(results[0].device) for result in results]
