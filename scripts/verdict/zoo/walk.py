"""Every small edit of a saved folder, found by walking its files and their keys, and a sample of them."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import load_file, save_file

DELETED = object()
TENSOR_EDITS: dict[str, Callable[[torch.Tensor], torch.Tensor] | None] = {
    "deleted": None,
    "zeroed": torch.zeros_like,
    "doubled": lambda tensor: tensor * 2,
    "rounded": lambda tensor: tensor.bfloat16().to(tensor.dtype),
}
#: What tells an edit from the others of its file, its share of the file's draws, and the edit itself.
Found = Iterator[tuple[str, float, Callable[[Path], object]]]


@dataclass
class FileEdit:
    file: str
    #: Its chance in a draw, against the folder's other edits.
    weight: float
    apply: Callable[[Path], object]


def walk(folder: Path) -> dict[str, FileEdit]:
    """Return the edits by name. Files weigh alike, as do one mapping's keys, so no vocabulary swamps the rest."""
    edits = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        file, find = path.relative_to(folder).as_posix(), _BY_SUFFIX.get(path.suffix)
        for name, weight, apply in [("deleted", 0.1, Path.unlink), *(find(path) if find else ())]:
            edits[f"{file}:{name}"] = FileEdit(file, weight, apply)
    return edits


def sample(edits: dict[str, FileEdit], count: int, draw: Random) -> list[str]:
    """Draw names by weight, without replacement. A larger count gives the same ones first."""
    return sorted(edits, key=lambda name: draw.expovariate(edits[name].weight))[:count]


def other_values(value: Any, beside: list[Any]) -> list[Any]:
    """Return what a value is changed to, by its type. A text also takes that of the next text `beside` it."""
    match value:
        case None:
            return [True, 2]
        case bool():
            return [not value]
        case int():
            return [value + 1, value // 2]
        case float():
            return [value * 2 or 0.5, value / 2]
        case str():
            return [value + "x", *[other for other in beside if isinstance(other, str) and other != value][:1]]
        case list():
            return [value[::-1]]
    return []


def _keys(node: Any, keys: tuple[Any, ...] = (), weight: float = 1) -> Found:
    items = list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())
    values = [value for _, value in items]
    for number, (key, value) in enumerate(items):
        place, share = (*keys, key), weight / len(items)
        others = other_values(value, values[number + 1 :] + values[:number])
        changes = {"reversed" if isinstance(new, list) else json.dumps(new): new for new in others if new != value}
        for label, new in ({"deleted": DELETED} | changes).items():
            yield f"{'.'.join(map(str, place))}={label}", share / (len(changes) + 1), partial(_set_key, place, new)
        yield from _keys(value, place, share)


def _set_key(place: tuple[Any, ...], new: Any, path: Path) -> None:
    parent = reduce(getitem, place[:-1], root := json.loads(path.read_bytes()))
    if new is DELETED:
        del parent[place[-1]]
    else:
        parent[place[-1]] = new
    path.write_text(json.dumps(root, indent=2), encoding="utf-8")


def _tensors(path: Path) -> Found:
    def edit(name: str, how: str, path: Path) -> None:
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        tensor = tensors.pop(name)
        if change := TENSOR_EDITS[how]:
            tensors[name] = change(tensor)
        save_file(tensors, path, {"format": "pt"})

    names = sorted(load_file(path))
    for name in names:
        for how in TENSOR_EDITS:
            yield f"{name}={how}", 1 / math.prod(map(len, (names, TENSOR_EDITS))), partial(edit, name, how)


def _template(path: Path) -> Found:
    """Yield the deletion of each expression of a template, and of each text between its tags."""
    pieces = re.split(r"(\{%.*?%\}|\{\{.*?\}\})", path.read_text(encoding="utf-8"))
    numbers = [number for number, piece in enumerate(pieces) if piece and not piece.startswith("{%")]
    for number in numbers:
        rest = "".join(pieces[:number] + pieces[number + 1 :])
        yield f"piece.{number}=deleted", 1 / len(numbers), partial(Path.write_text, data=rest, encoding="utf-8")


_BY_SUFFIX: dict[str, Callable[[Path], Found]] = {
    ".json": lambda path: _keys(json.loads(path.read_bytes())),
    ".safetensors": _tensors,
    ".jinja": _template,
}
