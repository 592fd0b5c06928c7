"""Refusing, before any weights load, what FSDP or DeepSpeed cannot train."""

import os
from typing import Any

import torch

from ..config import RetentionConfig, sharding
from ..errors import InputError, ignoring
from ..modeling.distributed import require_unsharded
from ..modeling.loading import ModelSource, is_quantized
from ..objectives.base import Objective

#: Under torch 2.8, some sharded runs end on other weights than one process does. No version in between has been tried.
LEAST_SHARDING_TORCH = "2.13"
_GATHERS_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"


def check_engine(args: RetentionConfig, objective: Objective, model: Any, will_train: bool = True) -> None:
    """Refuse what the engine cannot train, or judge. `model` need not be loaded."""
    if getattr(model, "is_distributed_loading_by_transformers", False) or "distributed_config" in (
        args.model_init_kwargs or {}
    ):
        raise InputError("distributed_config is not supported. Load the model without it, and launch with FSDP.")
    if (engine := sharding(args)) is None:
        return
    if will_train and torch.__version__ < LEAST_SHARDING_TORCH:
        raise InputError(f"training under {engine} needs torch {LEAST_SHARDING_TORCH}. Upgrade it, or use DDP.")
    if not objective.can_be_sharded:
        require_unsharded(args, f"the {objective.name} objective")
    if will_train and args.method_class.optimizer_class is not None:
        require_unsharded(args, f"the optimizer of {args.method}")
    if will_train and args.diagnostics:
        require_unsharded(args, "diagnostics")
    if is_quantized(model):
        require_unsharded(args, "a quantized model")
    if engine == "FSDP":
        version = args.fsdp_config.get("version", 2) if args.fsdp else os.environ.get("FSDP_VERSION", 2)
        if int(version) != 2:
            raise InputError("FSDP's version 1 is not supported. Set fsdp_version: 2.")
        if objective.is_encoder_decoder or not _has_input_embeddings(model, objective):
            raise InputError("Accelerate's FSDP cannot shard an encoder-decoder or a convolutional model. Use DDP.")
    elif (plugin := args.deepspeed_plugin).zero_stage not in (2, 3):
        raise InputError(f"ZeRO-{plugin.zero_stage} is not supported. Set zero_stage to 2 or 3, or use DDP.")
    elif plugin.zero_stage == 3 and not plugin.get_value(f"zero_optimization.{_GATHERS_ON_SAVE}"):
        raise InputError(
            "this ZeRO-3 config saves no model that can be loaded. Set zero3_save_16bit_model: true or, in a "
            f"DeepSpeed file, {_GATHERS_ON_SAVE}."
        )


def _has_input_embeddings(model: Any, objective: Objective) -> bool:
    """Return whether the model has a table of input embeddings. Transformers says no by `NotImplementedError`."""
    layers = model.skeleton(objective.model_class) if isinstance(model, ModelSource) else model
    with ignoring(NotImplementedError):
        return layers is None or layers.get_input_embeddings() is not None
    return False
