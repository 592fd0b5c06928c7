"""Putting a model on the run's devices, and taking turns there: one model runs while another waits on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import TrainingArguments
from transformers.integrations.liger import apply_liger_kernel

from .distributed import is_sharded, layers_to_wrap
from .loading import is_quantized, pretrained
from .weights import is_offloaded


def placed(model: Any, device: torch.device) -> Any:
    """Move a model to `device`, unless a `device_map` has placed it."""
    return model if hasattr(model, "hf_device_map") else model.to(device)


def loaded_for_scoring(load: Callable[[], Any], args: TrainingArguments, accelerator: Accelerator) -> Any:
    """Load a model that will not train onto the device. Under FSDP, the processes share out its layers."""
    with patch_environment(fsdp_cpu_ram_efficient_loading=False):  # That leaves all but one process without weights.
        model = load()
    if is_sharded(accelerator):
        # Accelerate shards a model only along with an optimizer. The head stays whole, so any entry point finds it.
        mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
        names = layers_to_wrap(model.requires_grad_(False))
        for layer in reversed([layer for layer in model.modules() if type(layer).__name__ in names]):
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    _use_kernels(placed(model, accelerator.device), args)
    return model


def place_for_scoring(model: Any, args: TrainingArguments, accelerator: Accelerator) -> None:
    """Give a trainer's model, ahead of `Trainer.train`, the device and the kernels that it will train with."""
    if is_sharded(accelerator):
        return
    # With these, `Trainer` has left it on the CPU.
    if (args.bf16_full_eval or args.fp16_full_eval) and not is_quantized(model):
        placed(model, args.device)
    _use_kernels(model, args)


def _use_kernels(model: Any, args: TrainingArguments) -> None:
    """Choose the kernels for the model's device. Other kernels round differently, which would read as a change."""
    # Transformers has chosen them for the CPU that the model was loaded on.
    if getattr(inner := pretrained(model), "use_kernels", False) and inner.device.type != "cpu":
        inner.set_use_kernels(True)
    if args.use_liger_kernel:
        apply_liger_kernel(model, args.liger_kernel_config)


def use_one_device(model: Any, args: TrainingArguments) -> None:
    """Count one GPU, with the whole batch, for a quantized model.

    `Trainer` runs it on one, and yet scales its loss for all of them, which would outweigh the protected rows.
    """
    if args.n_gpu > 1 and is_quantized(model):
        args.per_device_train_batch_size, args._n_gpu = args.train_batch_size, 1


def fits_beside_a_copy(model: Any) -> bool:
    """Whether a second model of its size can be loaded. One that a `device_map` had to split is taken not to be."""
    return not is_offloaded(model) and len(set(getattr(model, "hf_device_map", {}).values())) < 2


@contextmanager
def set_aside(model: Any) -> Iterator[None]:
    """Keep a model, if there is one and it can be moved, on the host for the length of a block."""
    is_fixed = model is None or hasattr(model, "hf_device_map") or is_quantized(model)
    if is_fixed or any(isinstance(layer, FSDPModule) for layer in model.modules()):
        yield
        return
    device = next(model.parameters()).device
    model.to("cpu")
    try:
        yield
    finally:
        model.to(device)
