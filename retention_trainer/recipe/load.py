"""The keys of a recipe, and the objects that they become."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_type_hints

from peft import LoraConfig

from ..config import ProtectedTask, RetentionConfig
from ..data.sources import Source, is_local
from ..errors import InputError, located
from .preflight import check_settings
from .tree import Node, read_tree

_REQUIRED = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "train": "data/train.jsonl",
    "protect": "{chat: data/prompts.jsonl}",
    "output_dir": "runs/first",
}
_PATH_SETTINGS = ("output_dir", "reference_cache_dir", "resume_from_checkpoint")


@dataclass
class Recipe:
    model: str
    train: Source
    eval: Source | None
    protect: dict[str, ProtectedTask]
    lora: LoraConfig | None
    args: RetentionConfig


def load_recipe(path: Path, flags: list[str]) -> Recipe:
    """Read and check a recipe. Its paths are relative to it, and those in flags to the working folder."""
    types = _field_types(RetentionConfig) | {"resume_from_checkpoint": bool | str | None}
    given = read_tree(path, flags).entries("the recipe", [*_REQUIRED, "eval", "lora", *types])
    for key, example in _REQUIRED.items():
        if key not in given or given[key].is_null or not given[key].value:
            raise InputError(f'{path}: "{key}" is missing. Add it, as in {key}: {example}')
    model, train, protect = (given.pop(key) for key in ("model_name_or_path", "train", "protect"))
    evaluation, lora = (
        None if (node := given.pop(key, None)) is None or node.is_null else node for key in ("eval", "lora")
    )

    settings = {key: node.typed(key, types[key]) for key, node in given.items()}
    for key in _PATH_SETTINGS:
        if isinstance(settings.get(key), str):
            settings[key] = _from(given[key].folder, settings[key])
    with _blaming(given, str(path)):
        args = RetentionConfig(**settings)
        check_settings(args, has_eval=evaluation is not None)
    return Recipe(
        model=locate_model(model.typed("model_name_or_path", str), model.folder),
        train=_source(train, "train"),
        eval=_source(evaluation, "eval") if evaluation else None,
        protect={name: _task(node, f'task "{name}"') for name, node in protect.entries("protect").items()},
        lora=_lora(lora) if lora else None,
        args=args,
    )


def locate_model(name: str, folder: Path) -> str:
    # Absolute, because an adapter records where its base model is.
    is_folder = name.startswith((".", "~", "/")) or name.count("/") > 1 or (folder / name).exists()
    return str(Path(_from(folder, name)).resolve()) if is_folder else name


def _from(folder: Path, path: str) -> str:
    return str(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


def _data_path(node: Node, name: str) -> str:
    path = node.typed(name, str)
    return _from(node.folder, path) if is_local(path, node.folder) else path


def _with_path(node: Node, name: str, keys: list[str]) -> dict[str, Node]:
    entries = node.entries(name, keys) if isinstance(node.value, dict) else {"path": node}
    if "path" not in entries or entries["path"].is_null:
        raise InputError(f"{node.place}: {name} has no path. Add one, as in path: data/rows.jsonl")
    return {key: entry for key, entry in entries.items() if not entry.is_null}


def _columns(node: Node) -> dict[str, str]:
    return {ours: theirs.typed(ours, str) for ours, theirs in node.entries("columns").items()}


def _source(node: Node, name: str) -> Source:
    entries = _with_path(node, name, ["path", "columns"])
    columns = _columns(entries["columns"]) if "columns" in entries else None
    return Source(_data_path(entries["path"], name), name, columns)


def _task(node: Node, name: str) -> ProtectedTask:
    types = _field_types(ProtectedTask)
    entries = _with_path(node, name, list(types))
    settings: dict[str, Any] = {}
    for key, entry in entries.items():
        if key in ("path", "watch", "eval"):
            settings[key] = _data_path(entry, key)
        else:
            settings[key] = _columns(entry) if key == "columns" else entry.typed(key, types[key])
    with _blaming(entries, node.place):
        return ProtectedTask(**settings)


def _lora(node: Node) -> LoraConfig:
    types = _field_types(LoraConfig)
    entries = node.entries("lora", list(types))
    settings = {key: entry.typed(key, types[key]) for key, entry in entries.items()}
    with _blaming(entries, node.place):
        return LoraConfig(**settings)


def _field_types(cls: type) -> dict[str, Any]:
    # `TrainingArguments` names one type that it imports only for type checkers.
    hints = get_type_hints(cls, localns={"ParallelismConfig": object})
    return {field.name: hints[field.name] for field in fields(cls) if field.init}


@contextmanager
def _blaming(nodes: dict[str, Node], place: str) -> Iterator[None]:
    """Give an error the place of the setting that it is about, or failing that, `place`."""
    try:
        yield
    except (ValueError, TypeError, ImportError) as error:
        # Our messages begin with the setting's name; the libraries' often quote its value.
        message = str(error)
        blamed = [node for key, node in nodes.items() if message.startswith((f"{key} ", f"{key}:", f"{node.value} "))]
        with located(blamed[0].place if blamed else place):
            raise InputError(message) from error
