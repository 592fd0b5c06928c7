"""Loading models, adapters and tokenizers, and telling one model from another."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file

from .errors import InputError

_HUB_KEYS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
# Config entries that loading, saving or `Trainer` rewrite, and that change no output.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


class ModelSource:
    """A model or adapter by name or path. Everything but `load` leaves the weights alone."""

    def __init__(self, name: str, init_kwargs: dict[str, Any] | None = None) -> None:
        self.name = self.base = name
        self.init_kwargs = dict(init_kwargs or {})
        if "torch_dtype" not in self.init_kwargs:
            self.init_kwargs.setdefault("dtype", torch.float32)
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise InputError(f"{name}: no such folder. Give a model's folder, or its id on the hub.")
        hub = {key: self.init_kwargs[key] for key in _HUB_KEYS if key in self.init_kwargs}
        self._file_kwargs = hub | {"trust_remote_code": self.init_kwargs.get("trust_remote_code", False)}
        with self._loading("the model's config"):
            self.is_adapter = find_adapter_config_file(name, **hub) is not None
            if self.is_adapter:
                self.base = PeftConfig.from_pretrained(name, **hub).base_model_name_or_path
            self.config = AutoConfig.from_pretrained(self.base, **self._file_kwargs)
        require_causal(self.config, name)

    def tokenizer(self) -> Any:
        # An adapter has a tokenizer only if someone saved one with it.
        name = self.name if _has_tokenizer(self.name) else self.base
        if Path(name).is_dir() and not _has_tokenizer(name):
            return None
        with self._loading("the tokenizer"):
            return AutoTokenizer.from_pretrained(name, **self._file_kwargs)

    def load(self) -> Any:
        with self._loading("the weights"):
            model = AutoModelForCausalLM.from_pretrained(self.base, **self.init_kwargs)
            return PeftModel.from_pretrained(model, self.name, is_trainable=True) if self.is_adapter else model

    def skeleton(self) -> Any:
        """Return the model's layers, with no storage behind them."""
        with self._loading("the model's layers"), torch.device("meta"):
            trusted = self._file_kwargs["trust_remote_code"]
            return AutoModelForCausalLM.from_config(deepcopy(self.config), trust_remote_code=trusted)

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
            raise InputError(
                f"{self.name}: cannot load {what} ({error}). Check the model's name or folder, and model_init_kwargs."
            ) from error


def require_causal(config: Any, name: str) -> None:
    """Refuse a model that would load as a causal language model without being one, as BERT does."""
    known = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(config, "auto_map")
    if not known or config.is_encoder_decoder or any("ForMaskedLM" in kind for kind in config.architectures or ()):
        raise InputError(f"{name}: a {config.model_type} model is not a causal language model. Choose one that is.")


def tokenizer_of(model: Any) -> Any:
    """Return the tokenizer stored with a model, or `None` if it has none."""
    if isinstance(model, ModelSource):
        return model.tokenizer()
    require_causal(model.config, type(model).__name__)
    name = model.name_or_path
    if not name or (Path(name).is_dir() and not _has_tokenizer(name)):
        return None
    return AutoTokenizer.from_pretrained(name)


def _has_tokenizer(folder: str) -> bool:
    return any(Path(folder).glob("tokenizer*"))


def check_adapter(model: Any, peft_config: PeftConfig) -> None:
    """Refuse an adapter that cannot go on `model`. One not yet loaded is tried on its layers, without weights."""
    if isinstance(model, PeftModel) or (isinstance(model, ModelSource) and model.is_adapter):
        raise InputError(
            "the model is an adapter already. Leave out lora (peft_config) to go on training it, or merge it first."
        )
    if peft_config.is_prompt_learning:
        raise InputError("peft_config: prompt learning changes the model before it trains. Use LoRA instead.")
    if isinstance(model, ModelSource) and isinstance(peft_config, LoraConfig):
        trial = deepcopy(peft_config)
        # The other ways to initialise, DoRA and trainable tokens all read the weights.
        trial.init_lora_weights, trial.use_dora, trial.trainable_token_indices = True, False, None
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            _with_adapter(model.skeleton(), trial)


def add_adapter(model: Any, peft_config: PeftConfig, seed: int) -> PeftModel:
    set_seed(seed)  # `Trainer` seeds only after the adapter is drawn.
    return _with_adapter(model, peft_config)


def _with_adapter(model: Any, peft_config: PeftConfig) -> PeftModel:
    peft_config.task_type = peft_config.task_type or "CAUSAL_LM"
    try:
        return get_peft_model(model, peft_config)
    except (ValueError, NotImplementedError) as error:
        fix = " To adapt every layer, set target_modules: all-linear." if "module" in str(error).lower() else ""
        raise InputError(f"lora: {str(error).rstrip('.')}.{fix}") from error


def trained_layout(model: Any) -> str:
    """Hash which weights are trained, and how an adapter scales them."""
    shapes = [(name, weight.shape) for name, weight in model.named_parameters() if weight.requires_grad]
    scalings = [layer.scaling for layer in model.modules() if isinstance(layer, LoraLayer)]
    return xxhash.xxh3_128_hexdigest(repr((shapes, scalings)).encode())


def fingerprint(model: Any) -> str:
    """Hash what a model computes. A LoRA adapter that has not been trained leaves the hash as it was."""
    config = model.config.to_dict()
    settings = {key: value for key, value in config.items() if key not in _INCIDENTAL and "_token_id" not in key}
    hasher = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    idle: set[int] = set()
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            pairs = [(layer.lora_A, layer.lora_B), (layer.lora_embedding_A, layer.lora_embedding_B)]
            for first, second in pairs:
                factors = [*first.parameters(), *second.parameters()]
                if any(not any(weight.any() for weight in factor.parameters()) for factor in (first, second)):
                    idle.update(map(id, factors))
                else:
                    hasher.update(repr((layer.scaling, layer.active_adapters, layer.disable_adapters)).encode())
    for tensor in model.state_dict(keep_vars=True).values():
        if id(tensor) not in idle and isinstance(tensor, torch.Tensor):
            hasher.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
