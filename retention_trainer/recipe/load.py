"""The keys of a recipe, and the objects that they become."""

import os
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from peft import LoraConfig

from ..config import ProtectedTask, RetentionConfig
from ..data.sources import Source, is_local
from ..errors import InputError, located
from ..protection.inputs import StageTarget
from .preflight import check_settings
from .tree import Node, read_tree

_REQUIRED = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "train": "data/train.jsonl",
    "protect": "{chat: data/prompts.jsonl}",
    "output_dir": "runs/first",
}
_OPTIONAL = ("eval", "stages", "lora", "row_loss")
_STAGE_KEYS = ("name", "train", "eval", "protect", "retire", "rebaseline")
_WHOLE_RUN_SETTINGS = {
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "objective",
    "model_init_kwargs",
}
MAX_STAGES = 1000
_PATH_SETTINGS = ("output_dir", "reference_cache_dir", "resume_from_checkpoint")


@dataclass
class Stage:
    name: str
    #: `None` if the recipe only names the stage, as it may once the stage is finished.
    target: StageTarget | None
    eval: Source | None
    protect: dict[str, ProtectedTask]
    retire: list[str]
    rebaseline: list[str]
    args: RetentionConfig


@dataclass
class Recipe:
    """Either `train` or `stages` is given. With stages, the first of them has `protect`."""

    model: str
    train: Source | None
    eval: Source | None
    protect: dict[str, ProtectedTask]
    stages: list[Stage]
    lora: LoraConfig | None
    row_loss: Callable[..., Any] | None
    args: RetentionConfig


def load_recipe(path: Path, flags: list[str]) -> Recipe:
    """Read and check a recipe. Its paths are relative to it, and those in flags to the working folder."""
    given = read_tree(path, flags).entries("the recipe", [*_REQUIRED, *_OPTIONAL, *_setting_types()])
    parts = {key: node for key in (*_REQUIRED, *_OPTIONAL) if (node := given.get(key)) and not node.is_null}
    for key, example in _REQUIRED.items():
        if not (key in parts and parts[key].value) and not ("stages" in parts and key in ("train", "protect")):
            raise InputError(f'{path}: "{key}" is missing. Add it, as in {key}: {example}')
    settings = {key: node for key, node in given.items() if key in _setting_types()}
    model, protect = parts["model_name_or_path"], _tasks(parts.get("protect"))
    stages = []
    if "stages" in parts:
        for key in parts.keys() & {"train", "eval"}:
            raise InputError(f"{parts[key].place}: {key} cannot stand beside stages. Move it into a stage.")
        stages = _stages(parts["stages"], settings)
        stages[0].protect = protect | stages[0].protect
    return Recipe(
        args=_config(settings, str(path), has_eval=bool(stages) or "eval" in parts),
        model=locate_model(model.typed("model_name_or_path", str), model.folder),
        train=_source(parts["train"], "train") if "train" in parts else None,
        eval=_source(parts["eval"], "eval") if "eval" in parts else None,
        protect=protect,
        stages=stages,
        lora=_lora(parts["lora"]) if "lora" in parts else None,
        row_loss=_function(parts["row_loss"]) if "row_loss" in parts else None,
    )


def _setting_types() -> dict[str, Any]:
    return _field_types(RetentionConfig) | {"resume_from_checkpoint": bool | str | None}


def _config(nodes: dict[str, Node], place: str, has_eval: bool) -> RetentionConfig:
    types = _setting_types()
    settings = {key: node.typed(key, types[key]) for key, node in nodes.items()}
    for key in _PATH_SETTINGS:
        if isinstance(settings.get(key), str):
            settings[key] = _from(nodes[key].folder, settings[key])
    if settings.get("metric"):
        settings["metric"] = _metric(nodes["metric"])
    with _blaming(nodes, place):
        args = RetentionConfig(**settings)
        check_settings(args, has_eval)
    return args


def _stages(node: Node, settings: dict[str, Node]) -> list[Stage]:
    if not isinstance(node.value, list) or not 0 < len(node.value) <= MAX_STAGES:
        raise InputError(
            f"{node.place}: stages must be a list of 1 to {MAX_STAGES}. Begin each with - name: NAME, then its train."
        )
    return [_stage(item, settings) for item in node.value]


def _stage(node: Node, shared: dict[str, Node]) -> Stage:
    own_settings = _setting_types().keys() - _WHOLE_RUN_SETTINGS
    entries = node.entries("a stage", [*_STAGE_KEYS, *sorted(own_settings)])
    parts = {key: entries[key] for key in _STAGE_KEYS if key in entries and not entries[key].is_null}
    if "name" not in parts:
        raise InputError(f"{node.place}: the stage has no name. Add one, as in name: banking")
    name, target, evaluation = parts["name"].typed("name", str), None, None
    if "train" in parts:
        target = StageTarget(name, _task(parts["train"], "train"))
        if target.spec.answers == "model":
            raise InputError(f"{parts['train'].place}: a stage learns its given answers. Remove answers: model.")
        if "eval" in parts:
            target.spec.eval = _data_path(parts["eval"], "eval")
        if target.spec.eval is not None:
            evaluation = Source(target.spec.eval, "eval", target.spec.columns)
    flags = {key: setting for key, setting in shared.items() if setting.place.startswith("--")}
    settings = shared | {key: entries[key] for key in entries.keys() & own_settings} | flags
    args = _config(settings, node.place, has_eval=evaluation is not None or target is None)
    retire, rebaseline = (_names(parts[key], key) if key in parts else [] for key in ("retire", "rebaseline"))
    return Stage(name, target, evaluation, _tasks(parts.get("protect")), retire, rebaseline, args)


def _names(node: Node, key: str) -> list[str]:
    return [item.typed(key, str) for item in (node.value if isinstance(node.value, list) else [node])]


def _tasks(node: Node | None) -> dict[str, ProtectedTask]:
    entries = node.entries("protect") if node else {}
    return {name: _task(entry, f'task "{name}"') for name, entry in entries.items()}


def _metric(node: Node) -> str:
    name = node.typed("metric", str)
    return os.path.abspath(_from(node.folder, name)) if ".py" in name or name.startswith(".") else name  # noqa: PTH100


def _function(node: Node) -> Callable[..., Any]:
    file, _, name = node.typed("row_loss", str).rpartition(":")
    try:
        return runpy.run_path(_from(node.folder, file or name))[name]
    except Exception as error:  # The user's code.
        raise InputError(
            f"{node.place}: row_loss cannot be loaded ({error!r}). Name a file and a function, as in loss.py:row_loss"
        ) from error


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
        elif key == "metric":
            settings[key] = _metric(entry)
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


@cache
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
