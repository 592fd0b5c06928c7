"""The parts of a recipe, and the objects that they become."""

import os
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from peft import LoraConfig

from ...config import HARNESS_PREFIX, BenchmarkSettings, ProtectedTask, RetentionConfig
from ...data.examples import ColumnMap
from ...data.files.locations import is_local
from ...data.sources import Source
from ...errors import InputError, located
from .preflight import check_settings
from .tree import Node

_PATH_SETTINGS = ("output_dir", "reference_cache_dir", "resume_from_checkpoint")


def setting_types() -> dict[str, Any]:
    return _field_types(RetentionConfig) | {"resume_from_checkpoint": bool | str | None}


def read_config(nodes: dict[str, Node], place: str, has_eval: bool) -> RetentionConfig:
    types = setting_types()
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


def read_protect(node: Node | None) -> dict[str, ProtectedTask]:
    entries = node.entries("protect") if node else {}
    return {name: read_task(entry, f'task "{name}"') for name, entry in entries.items()}


def _metric(node: Node) -> str:
    name = node.typed("metric", str)
    return os.path.abspath(_from(node.folder, name)) if ".py" in name or name.startswith(".") else name  # noqa: PTH100


def read_row_loss(node: Node) -> Callable[..., Any]:
    file, _, name = node.typed("row_loss", str).rpartition(":")
    try:
        return runpy.run_path(_from(node.folder, file or name))[name]
    except Exception as error:  # The user's script may raise anything.
        raise InputError(
            f"{node.place}: row_loss cannot be loaded ({error!r}). Name a file and a function, as in loss.py:row_loss"
        ) from error


def _from(folder: Path, path: str) -> str:
    return str(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


def data_path(node: Node, name: str) -> str | list[str]:
    if isinstance(node.value, list) and node.value:
        return [_one_path(item, name) for item in node.value]
    return _one_path(node, name)


def _one_path(node: Node, name: str) -> str:
    path = node.typed(name, str)
    return _from(node.folder, path) if is_local(path, node.folder) else path


def _with_path(node: Node, name: str, keys: list[str]) -> dict[str, Node]:
    entries = node.entries(name, keys) if isinstance(node.value, dict) else {"path": node}
    if "path" not in entries or entries["path"].is_null:
        raise InputError(f"{node.place}: {name} has no path. Add one, as in path: data/rows.jsonl")
    return {key: entry for key, entry in entries.items() if not entry.is_null}


def _columns(node: Node) -> ColumnMap:
    return {
        ours: [one.typed(ours, str) for one in theirs.value]
        if isinstance(theirs.value, list)
        else theirs.typed(ours, str | None)
        for ours, theirs in node.entries("columns").items()
    }


def read_source(node: Node, name: str) -> Source:
    entries = _with_path(node, name, ["path", "columns"])
    columns = _columns(entries["columns"]) if "columns" in entries else None
    return Source(data_path(entries["path"], name), name, columns)


def read_task(node: Node, name: str) -> ProtectedTask:
    types = _field_types(ProtectedTask)
    entries = _with_path(node, name, list(types))
    settings: dict[str, Any] = {}
    for key, entry in entries.items():
        if key in ("path", "watch", "eval"):
            settings[key] = data_path(entry, key)
        elif key == "metric":
            settings[key] = _metric(entry)
        elif key == "checks":
            checks = map(str, entry.typed(key, types[key]))
            settings[key] = [_from(entry.folder.absolute(), one) if ":" in one else one for one in checks]
        else:
            settings[key] = _columns(entry) if key == "columns" else entry.typed(key, types[key])
    with _blaming(entries, node.place):
        return ProtectedTask(**settings)


def read_benchmarks(node: Node | None) -> dict[str, BenchmarkSettings]:
    entries = node.entries("benchmarks") if node else {}
    return {name: _benchmark(entry, f'benchmark "{name}"') for name, entry in entries.items()}


def _benchmark(node: Node, name: str) -> BenchmarkSettings:
    types = _field_types(BenchmarkSettings)
    entries = _with_path(node, name, list(types))
    settings: dict[str, Any] = {}
    for key, entry in entries.items():
        if key == "path" and str(entry.value).startswith(HARNESS_PREFIX):
            task = entry.value.removeprefix(HARNESS_PREFIX)
            settings[key] = HARNESS_PREFIX + (_from(entry.folder, task) if task.endswith((".yaml", ".yml")) else task)
        elif key == "path":
            settings[key] = data_path(entry, key)
        elif key == "include_path":
            settings[key] = _from(entry.folder, entry.typed(key, str))
        elif key == "metric":
            settings[key] = _metric(entry)
        else:
            settings[key] = _columns(entry) if key == "columns" else entry.typed(key, types[key])
    with _blaming(entries, node.place):
        return BenchmarkSettings(**settings)


def read_lora(node: Node) -> LoraConfig:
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
