"""What FSDP2 and DeepSpeed ask of the protected passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils import parse_flag_from_env
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import TrainingArguments

from ..config import RetentionConfig, sharding
from ..errors import InputError


def is_sharded(accelerator: Accelerator) -> bool:
    """Whether FSDP or DeepSpeed is in use. A pass is then a collective, so all processes have to make as many."""
    return accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)


def engine_name(accelerator: Accelerator) -> str | None:
    """Name the sharding, which a resumed run has to match. One process and DDP both give `None`."""
    if accelerator.distributed_type == DistributedType.FSDP:
        return f"FSDP with {accelerator.state.fsdp_plugin.state_dict_type.name}"
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return f"ZeRO-{accelerator.state.deepspeed_plugin.zero_stage} on {accelerator.num_processes} processes"
    return None


def require_unsharded(args: RetentionConfig, what: str) -> None:
    if engine := sharding(args):
        raise InputError(f"{what} cannot run under {engine}. Use one process, or DDP.")


def require_second_model(args: RetentionConfig, what: str) -> None:
    """Refuse work that loads a model outside the trainer, under an engine that only a trainer could start."""
    if sharding(args) == "DeepSpeed":
        raise InputError(f"{what} cannot run under DeepSpeed. Use FSDP, DDP or one process.")
    if args.fsdp and not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        raise InputError(f"{what} takes FSDP from the launcher alone. Remove fsdp, and launch with an FSDP config.")


def layers_to_wrap(model: Any) -> list[str]:
    """Name the classes of the layers that FSDP shards, leaving out embedding blocks such as ViT's.

    Accelerate shards the input embedding itself, and fails if it has already wrapped a block around it.
    """
    names = {type(module).__name__ for module in model.modules()}.intersection(model._no_split_modules or ())
    return sorted(name for name in names if not name.endswith("Embeddings"))


def choose_layers_to_wrap(accelerator: Accelerator, model: Any) -> None:
    plugin = accelerator.state.fsdp_plugin if accelerator.distributed_type == DistributedType.FSDP else None
    if plugin is not None and plugin.transformer_cls_names_to_wrap is None:
        plugin.transformer_cls_names_to_wrap = layers_to_wrap(model)


def avoid_reentrant_checkpointing(args: TrainingArguments) -> None:
    """Under DDP, set `use_reentrant=False`, which gives the same gradients.

    DDP cannot both look for unused weights and follow the nested backward passes of reentrant checkpointing.
    """
    # Transformers has two names for these settings.
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        settings = getattr(args, name, None) or {}
        if settings.get("use_reentrant") and args.world_size > 1 and not sharding(args):
            setattr(args, name, settings | {"use_reentrant": False})


def with_gradients(accelerator: Accelerator, model: Any) -> Any:
    """Return the module to call for a pass with gradients. DeepSpeed has to see those in its engine's `forward`."""
    is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    return accelerator.deepspeed_engine_wrapped.engine if is_deepspeed else model


def accumulate(accelerator: Accelerator, loss: Tensor) -> None:
    """Add this process's share of a gradient. The engine will average it with the others'."""
    loss = loss * accelerator.num_processes
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        # `accelerator.backward` would also take the step, in a step's last micro-batch.
        accelerator.deepspeed_engine_wrapped.backward(loss, sync_gradients=False, scale_wrt_gas=False)
    else:
        accelerator.backward(loss)


def reshard(model: Any) -> None:
    """Free the weights that FSDP keeps gathered until a backward pass. Loading a checkpoint would leave them stale."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def saving_full_state_dict(accelerator: Accelerator) -> Iterator[None]:
    """Switch FSDP to a full state dict inside the block. With a sharded one, `Trainer.save_model` writes nothing."""
    if accelerator.distributed_type != DistributedType.FSDP:
        yield
        return
    plugin = accelerator.state.fsdp_plugin
    kind, plugin.state_dict_type = plugin.state_dict_type, type(plugin.state_dict_type).FULL_STATE_DICT
    try:
        yield
    finally:
        plugin.state_dict_type = kind
