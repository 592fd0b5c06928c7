"""Putting a new adapter on a model."""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from transformers import set_seed
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import ADAPTER_CONFIG_NAME

from ..errors import InputError
from ..modeling.adapter_base import record_base
from ..modeling.loading import ModelSource, is_quantized
from ..modeling.sentence_transformers import is_sentence_transformer
from ..modeling.weights import place_adapter
from ..run_warnings import RunWarnings
from .base import Objective


def check_adapter(model: Any, peft_config: PeftConfig | None, objective: Objective) -> None:
    """Refuse an adapter that cannot go on `model`, or the lack of one that it needs. No weights are loaded."""
    is_adapter = isinstance(model, PeftModel) or (isinstance(model, ModelSource) and model.is_adapter)
    if peft_config is None:
        if isinstance(model, ModelSource) and is_quantized(model) and not is_adapter:
            raise InputError("the model is quantized, and its own weights cannot be trained. Add lora (peft_config).")
        return
    if is_adapter:
        raise InputError(
            "the model is an adapter already. Leave out lora (peft_config) to go on training it, or merge it first."
        )
    if is_sentence_transformer(model):
        raise InputError("peft_config: give the model by its name or folder, or call its own add_adapter instead.")
    if peft_config.is_prompt_learning:
        raise InputError("peft_config: prompt learning changes the model before it trains. Use LoRA instead.")
    # ZeRO-3 shards every model as it is made, even one with no storage.
    if isinstance(model, ModelSource) and isinstance(peft_config, LoraConfig) and not is_deepspeed_zero3_enabled():
        trial = deepcopy(peft_config)
        # The other ways to initialise, DoRA and trainable tokens all read the weights.
        trial.init_lora_weights, trial.use_dora, trial.trainable_token_indices = True, False, None
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            _with_adapter(model.skeleton(objective.model_class), trial, objective)


def add_adapter(model: Any, peft_config: PeftConfig, objective: Objective) -> PeftModel:
    set_seed(objective.args.seed)  # `Trainer` sets the seed only after the adapter has been initialised.
    model = _with_adapter(model, deepcopy(peft_config), objective)
    place_adapter(model)
    record_base(model, objective.args.model_init_kwargs)
    if (extra := objective.extra_trainable_module(model)) is not None:
        extra.requires_grad_(True)
    return model


def prepare_adapter(model: Any, objective: Objective, checkpoint: Path | None, can_grow: bool) -> None:
    """Get any adapter ready to train, also one that another trainer has made.

    Args:
        checkpoint: The one to resume. The adapter has to train the weights that it holds, and no others.
        can_grow: Whether weights may still be added: no optimizer has been made, and the model is not to be sharded.
    """
    if not isinstance(model, PeftModel):
        return
    record_base(model, objective.args.model_init_kwargs)
    if checkpoint and (checkpoint / ADAPTER_CONFIG_NAME).exists():
        configs = PeftConfig.from_pretrained(str(checkpoint)), model.active_peft_config
        saved, own = (getattr(config, "trainable_token_indices", None) for config in configs)
        can_grow = can_grow and saved != own
    if can_grow:
        objective.complete_adapter(model)


def warn_of_adapter(model: Any, objective: Objective, run_warnings: RunWarnings) -> None:
    for message in objective.review_adapter(model) if isinstance(model, PeftModel) else ():
        run_warnings.warn(message)


def _with_adapter(model: Any, peft_config: PeftConfig, objective: Objective) -> PeftModel:
    peft_config.task_type = peft_config.task_type or objective.peft_task
    if names := objective.modules_to_save(model):
        peft_config.modules_to_save = sorted({*(peft_config.modules_to_save or ()), *names})
    try:
        return get_peft_model(model, peft_config)
    except (ValueError, NotImplementedError) as error:
        is_convolutional = not any(isinstance(layer, torch.nn.Linear) for layer in model.base_model.modules())
        every_layer = "[convolution]" if is_convolutional else "all-linear"
        fix = f" To adapt every layer, set target_modules: {every_layer}." if "module" in str(error).lower() else ""
        raise InputError(f"lora: {str(error).rstrip('.')}.{fix}") from error
