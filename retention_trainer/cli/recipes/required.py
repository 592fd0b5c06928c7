"""The keys that each command needs. This is checked before Transformers is imported, which takes seconds."""

from collections.abc import Mapping

from ...errors import InputError
from .tree import Node

_EXAMPLES = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "train": "data/train.jsonl",
    "output_dir": "runs/first",
    "new": "runs/tuned",
}
_NEEDED = {
    "train": ("model_name_or_path", "train", "output_dir"),
    "prepare": ("model_name_or_path", "train", "output_dir"),
    "init": ("model_name_or_path", "train"),
    "repair": ("new", "output_dir"),
    "check": ("new",),
    "merge": ("new",),
    "cache": (),
}


def require_keys(tree: Node, command: str, options: Mapping[str, object]) -> None:
    """Name every missing key at once. `options` has the command's own, such as `new`."""
    given = {key for key, node in tree.entries("the recipe").items() if node.value and not node.is_null}
    given |= {"train"} if "stages" in given else set()
    given |= {"new"} if options.get("new") or ("output_dir" in given and command != "repair") else set()
    if not (missing := [key for key in _NEEDED[command] if key not in given]):
        return
    has_recipe = tree.place != Node.COMMAND_LINE
    examples = [
        f"{key}: {_EXAMPLES[key]}" if has_recipe and key != "new" else f"--{key} {_EXAMPLES[key]}" for key in missing
    ]
    names = ", ".join(f'"{key}"' for key in missing)
    cause = "is missing. Add it" if len(missing) == 1 else "are missing. Add them"
    raise InputError(f"{tree.place}: {names} {cause}, as in {(', ' if has_recipe else ' ').join(examples)}")
