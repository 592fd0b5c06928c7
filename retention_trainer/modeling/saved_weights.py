"""Weights as trainers leave them on disk: only in a run's checkpoints, or under the names of torch's wrappers."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_SAFE_NAME
from peft.utils import WEIGHTS_NAME as ADAPTER_NAME
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from ..errors import ignoring

#: The files that hold or list the weights, in the order in which Transformers and PEFT look for them.
MODEL_WEIGHTS = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
ADAPTER_WEIGHTS = (ADAPTER_SAFE_NAME, ADAPTER_NAME)
#: What `torch.compile`, DDP, activation checkpointing and FSDP put into the names of the weights that they wrap.
_WRAPPERS = {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in (*ADAPTER_WEIGHTS, *MODEL_WEIGHTS) if (folder / name).is_file()), None)


def run_of(folder: Path) -> Path | None:
    """Return the run's folder, if `folder` is one of its checkpoints."""
    return folder.absolute().parent if _CHECKPOINT.fullmatch(folder.name) else None


def last_checkpoint(folder: Path) -> Path | None:
    """Return the last checkpoint with whole weights, if the run's folder has no weights of its own."""
    if weights_in(folder):
        return None
    steps = {path: int(match[1]) for path in folder.glob("*") if (match := _CHECKPOINT.fullmatch(path.name))}
    return next(filter(_has_whole_weights, sorted(steps, key=steps.__getitem__, reverse=True)), None)


def _has_whole_weights(checkpoint: Path) -> bool:
    if (file := weights_in(checkpoint)) is None:
        return False
    with ignoring(OSError, ValueError, RuntimeError, EOFError, SafetensorError):
        shards = {checkpoint / name for name in _index(file).values()} if file.suffix == ".json" else {file}
        return all(map(keys_in, shards))
    return False


def progress_of(checkpoint: Path) -> str | None:
    """Say how far a `Trainer` had come, if this is a checkpoint from before its last step."""
    with ignoring(OSError, ValueError, KeyError, TypeError):
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        if run_of(checkpoint) and state["global_step"] < state["max_steps"]:
            return f"at step {state['global_step']} of {state['max_steps']}"
    return None


def _index(file: Path) -> dict[str, str]:
    return json.loads(file.read_bytes())["weight_map"]


def keys_in(file: Path) -> list[str]:
    """Return the names of the weights that a file holds or lists, without reading their values."""
    if file.suffix == ".json":
        return list(_index(file))
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            return list(opened.keys())
    return list(torch.load(file, "meta", weights_only=True))


def unwrapped_keys(keys: Collection[str], layers: Callable[[], torch.nn.Module]) -> dict[str, str]:
    """Return the plain name of each key that has a wrapper's in it. `layers` gives the model that they are for."""
    if not (wrappers := _WRAPPERS & {part for key in keys for part in key.split(".")}):
        return {}
    wrappers -= {name.rpartition(".")[2] for name, _ in layers().named_modules()}  # A layer may be called `module`.
    plain = {key: ".".join(part for part in key.split(".") if part not in wrappers) for key in keys}
    return {key: name for key, name in plain.items() if name != key}


def key_mapping(renamed: dict[str, str]) -> dict[str, str]:
    """Return `unwrapped_keys` as the `key_mapping` of `from_pretrained`.

    Each pattern is tried on every key, so there is one for each wrapped layer, and not for each weight.
    """
    prefixes = {}
    for key, name in renamed.items():
        before, after = key.split("."), name.split(".")
        while len(after) > 1 and before[-2:] == after[-2:]:
            del before[-1], after[-1]
        prefixes[".".join(before)] = ".".join(after)
    return {f"^{re.escape(prefix)}": prefixes[prefix] for prefix in sorted(prefixes, key=len, reverse=True)}
