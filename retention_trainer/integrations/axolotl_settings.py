"""An axolotl config, as the arguments of `RetentionMixin`. This needs no axolotl."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..cli.recipes.parts import read_benchmarks, read_protect, setting_types
from ..cli.recipes.tree import Node
from ..errors import InputError

#: These skip the layers' hooks, which the preconditioner needs. Two also patch the model's class, so that the saved
#: model could not be loaded and judged.
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_OTHER_TRAINERS = ("rl", "reward_model", "process_reward_model", "diffusion_lm", "trainer_cls")
_WEIGHT_EDITS = ("relora", "qat", "fix_untrained_tokens")
_SPLITS = ("tensor_parallel_size", "context_parallel_size", "expert_parallel_size")
_REPAIR = "Remove it, or train without the plugin and then run retention-trainer repair"


def mixin_arguments(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a config asks for, or refuse one whose run would not be protected."""
    place = str(cfg.get("axolotl_config_path") or "the axolotl config")
    _refuse_unsupported(cfg, place)
    given = {key: _node(cfg[key], place) for key in ("protect", "benchmarks", "retention") if cfg.get(key)}
    if "protect" not in given:
        raise InputError(f'{place}: "protect" is missing. Name what to keep, as in protect: {{general: starter}}')
    inherited = {field.name for field in fields(TrainingArguments)}
    types = {key: kind for key, kind in setting_types().items() if key not in inherited}
    nodes = given["retention"].entries("retention", types) if "retention" in given else {}
    shared = {
        "max_length": cfg.get("sequence_len"),
        "chat_template_kwargs": cfg.get("chat_template_kwargs"),
        "model_init_kwargs": cfg.get("revision_of_model") and {"revision": cfg["revision_of_model"]},
    }
    return {
        "protected_datasets": read_protect(given["protect"]),
        "benchmarks": read_benchmarks(given.get("benchmarks")),
        "retention_kwargs": {key: value for key, value in shared.items() if value}
        | {key: node.typed(key, types[key]) for key, node in nodes.items()},
    }


def _refuse_unsupported(cfg: Mapping[str, Any], place: str) -> None:
    for key in filter(cfg.get, _OTHER_TRAINERS):
        raise InputError(f"{place}: {key} needs a trainer that the plugin does not protect. {_REPAIR}.")
    for key in filter(cfg.get, _WEIGHT_EDITS):
        raise InputError(f"{place}: {key} changes weights outside the protected steps. {_REPAIR}.")
    for key in filter(cfg.get, LORA_KERNELS):
        raise InputError(f"{place}: {key} bypasses the layers that protection has to watch. Remove it.")
    for key in (key for key in _SPLITS if int(cfg.get(key) or 1) > 1):
        raise InputError(f"{place}: {key} is not supported. Remove it, and use DDP.")


def _node(value: Any, place: str) -> Node:
    """Return a value that axolotl has parsed as a recipe's node. Its paths start from the working folder."""
    if isinstance(value, Mapping):
        return Node({str(key): _node(item, place) for key, item in value.items()}, place, Path())
    if isinstance(value, list):
        return Node([_node(item, place) for item in value], place, Path())
    return Node("" if value is None else str(value), place, Path(), quoted=isinstance(value, str))
