"""Loading again, from its saved files, a model that a trainer has in memory."""

from typing import Any

from accelerate import Accelerator
from peft import PeftModel
from transformers import PreTrainedModel

from ..errors import InputError
from .distributed import is_sharded
from .loading import ModelSource, pretrained
from .names import for_any_model
from .placement import fits_beside_a_copy
from .sentence_transformers import is_sentence_transformer


class NotReloadable(InputError):
    """This run cannot load what it saves, which is no fault of the saved files."""


def require_reloadable(model: Any, accelerator: Accelerator) -> None:
    """Raise if a saved copy of `model` cannot be loaded beside it."""
    inner = pretrained(model)
    if is_sharded(accelerator) or not fits_beside_a_copy(model):
        raise NotReloadable("its weights are spread over several devices")
    is_stock = isinstance(model, PreTrainedModel | PeftModel) or is_sentence_transformer(model)
    if not is_stock or not type(inner).__module__.startswith("transformers"):
        raise NotReloadable(f"from_pretrained does not know its class, {type(inner).__name__}")
    if isinstance(model, PeftModel) and not inner.name_or_path:
        raise NotReloadable("the model under its adapter is not saved anywhere")


def reloading_kwargs(model: Any, source: ModelSource | None, given: dict[str, Any] | None) -> dict[str, Any]:
    """Return the arguments of `from_pretrained`. A model that the user loaded has no `source`, and is read."""
    inner = pretrained(model)
    given = {key: value for key, value in for_any_model(given).items() if key != "torch_dtype"} | {
        "dtype": inner.dtype
    }
    if source is not None:
        return given
    found: dict[str, Any] = {"trust_remote_code": type(inner).__module__.startswith("transformers_modules")}
    if hasattr(inner, "hf_device_map"):
        found["device_map"] = inner.hf_device_map
    if quantization := getattr(inner.config, "quantization_config", None):
        found["quantization_config"] = quantization
    return given | found
