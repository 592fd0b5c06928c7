"""Running a causal model on right-padded rows with no attention mask, since no token sees what comes after it.

Attention then takes its fastest kernel, and Transformers does not wait for the device to look at the mask.
"""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import DynamicCache

from ...errors import unless_unsupported
from ...modeling.loading import pretrained
from .head import text_config

#: For each model that has been tried: the name of its argument for a cache, or `None` if it needs its mask.
_CACHE_NAMES: WeakKeyDictionary[torch.nn.Module, str | None] = WeakKeyDictionary()


class _NoCache(DynamicCache):
    """A cache that stores nothing.

    Given neither a mask nor a cache, Transformers looks for packed rows, and waits for the device to do so.
    """

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def without_mask(model: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
    """Return a batch of text without its mask, if the model allows that. The first call for a model tries it."""
    if (base := pretrained(model)) not in _CACHE_NAMES:
        name = "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"
        _CACHE_NAMES[base] = name if _ignores_padding(getattr(model, "module", model), name) else None
        torch.clear_autocast_cache()  # Older torch would reuse the trial's casts, which carry no gradient.
    if batch.keys() != {"input_ids", "attention_mask"} or (cache_name := _CACHE_NAMES[base]) is None:
        return batch
    return {"input_ids": batch["input_ids"], cache_name: _NoCache()}


@torch.no_grad()
def _ignores_padding(model: Any, cache_name: str) -> bool:
    """Return whether, with no mask, the model's logits at a token do not depend on the tokens after it."""
    # Models such as GPT-2 warn of a missing mask. An adapter's virtual tokens need one.
    has_prompt = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    if has_prompt or model.device.type == "meta" or not getattr(text_config(model), "rope_parameters", None):
        return False
    one, other = torch.tensor([[[1, 2, 3, 4]], [[1, 2, 5, 6]]], device=model.device)
    with unless_unsupported("a pass without an attention mask"):
        masked = model(input_ids=one, attention_mask=torch.ones_like(one), use_cache=False)["logits"]
        unmasked = model(input_ids=other, **{cache_name: _NoCache()}, use_cache=False)["logits"]
        return torch.allclose(masked[:, :2], unmasked[:, :2], atol=1e-5)
    return False
