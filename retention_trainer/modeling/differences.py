"""How two models differ in what they ship with besides their weights."""

import json
from collections.abc import Collection
from typing import Any

from transformers import ProcessorMixin

from ..text import excerpt

#: Generation settings that change no answer.
_BOOKKEEPING = {"transformers_version", "use_cache", "cache_implementation", "pad_token_id", "processor_class"}
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
#: The parts of a tokenizer that decide how ordinary text is split.
_PIPELINE = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_TOKENIZER_SETTINGS = (
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
    "model_max_length",
    "truncation_side",
    "padding_side",
)
_VALUE_CHARACTERS = 60


def generation_settings(config: Any) -> dict[str, Any]:
    """Return the settings of a `GenerationConfig` that can change an answer."""
    settings = _public(config.to_diff_dict())
    stops = settings.get("eos_token_id")
    return settings | {"eos_token_id": sorted(set(stops if isinstance(stops, list) else [stops]) - {None})}


def generation_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return _changed("generation config", old, new)


def answers_alike(old: dict[str, Any], new: dict[str, Any], end_ids: Collection[int]) -> bool:
    """Whether two `generation_settings` differ at most in that the new ones also stop at some of `end_ids`."""
    before, after = set(old["eos_token_id"]), set(new["eos_token_id"])
    is_greedy = not old.get("do_sample") and not new.get("do_sample")
    ignored = dict.fromkeys(["eos_token_id", "bos_token_id", *(_FOR_SAMPLING if is_greedy else ())])
    return old | ignored == new | ignored and before <= after <= before | set(end_ids)


def tokenizer_differences(old: Any, new: Any) -> list[str]:
    """Name the changes, to two processors or tokenizers, that can alter the tokens of ordinary text."""
    found = _pipeline_differences(old, new)
    old_template, new_template = (getattr(processor, "chat_template", None) for processor in (old, new))
    if old_template != new_template:
        found.append("chat template: " + ("removed" if not new_template else "changed" if old_template else "added"))
    return found


def only_extends(old: Any, new: Any) -> bool:
    """Whether `new` is the tokenizer or processor `old` with added tokens or another chat template."""
    before, after = ((getattr(one, "chat_template", None), len(_tokenizer(one) or ())) for one in (old, new))
    return before != after and not _pipeline_differences(old, new)


def _pipeline_differences(old: Any, new: Any) -> list[str]:
    before, after = (_backend(_tokenizer(processor)) for processor in (old, new))
    return [f"tokenizer: another {part}" for part in _PIPELINE if before.get(part) != after.get(part)]


def processor_differences(old: Any, new: Any) -> list[str]:
    """Name every change between two processors or tokenizers."""

    def settings(processor: Any) -> dict[str, Any]:
        if (tokenizer := _tokenizer(processor)) is None:
            return {}
        return {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS} | {"size": len(tokenizer)}

    def image_settings(processor: Any) -> dict[str, Any]:
        part = getattr(processor, "image_processor", processor)
        return _public(json.loads(part.to_json_string())) if hasattr(part, "to_json_string") else {}

    return [
        *tokenizer_differences(old, new),
        *_changed("tokenizer", settings(old), settings(new)),
        *_changed("image processor", image_settings(old), image_settings(new)),
    ]


def _tokenizer(processor: Any) -> Any:
    tokenizer = getattr(processor, "tokenizer", None) if isinstance(processor, ProcessorMixin) else processor
    return tokenizer if hasattr(tokenizer, "get_vocab") else None


def _backend(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    # Transformers writes a flag that is off as `False`, or leaves it out.
    return {
        name: value
        for name, value in settings.items()
        if not name.startswith(("_", "output_")) and name not in _BOOKKEEPING and (name, value) != ("do_sample", False)
    }


def _changed(owner: str, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, []) else excerpt(str(value), _VALUE_CHARACTERS)

    names = [name for name in old | new if old.get(name) != new.get(name)]
    return [f"{owner}: {name} from {shown(old.get(name))} to {shown(new.get(name))}" for name in names]
