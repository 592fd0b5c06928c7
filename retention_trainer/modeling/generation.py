"""A generation config's settings, and when the greedy answers of two models can stand for those that they ship with.

These rules only save work. A setting that they do not know has both models answer by their own config.
"""

from collections.abc import Collection
from typing import Any

#: What a greedy answer is written with, whatever its model ships with.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
_BOOKKEEPING = {"transformers_version", "use_cache", "cache_implementation", "pad_token_id", "processor_class"}
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def generation_settings(config: Any) -> dict[str, Any]:
    """Return the settings of a `GenerationConfig` that can change an answer."""
    # Transformers writes a flag that is off as `False`, or leaves it out.
    settings = {
        name: value
        for name, value in config.to_diff_dict().items()
        if not name.startswith(("_", "output_")) and name not in _BOOKKEEPING and (name, value) != ("do_sample", False)
    }
    stops = settings.get("eos_token_id")
    return settings | {"eos_token_id": sorted(set(stops if isinstance(stops, list) else [stops]) - {None})}


def answers_alike(old: dict[str, Any], new: dict[str, Any], end_ids: Collection[int]) -> bool:
    """Whether two `generation_settings` differ at most in that the new ones also stop at some of `end_ids`."""
    before, after = set(old["eos_token_id"]), set(new["eos_token_id"])
    is_greedy = not old.get("do_sample") and not new.get("do_sample")
    ignored = dict.fromkeys(["eos_token_id", "bos_token_id", *(_FOR_SAMPLING if is_greedy else ())])
    return old | ignored == new | ignored and before <= after <= before | set(end_ids)
