"""A recipe's YAML and the flags over it, as one tree of untyped values that know where they were written.

Scalars stay text until a setting's type says what they are. So `1e-4` can be a number while a task is named `no`.
"""

import io
import os
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

import yaml

from ...data.files.decoding import decoded
from ...errors import InputError, ignoring, suggest

MAX_CHARACTERS = 10_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 20
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE = "tag:yaml.org,2002:merge"
#: Flags that take several paths, which is what a shell makes of a glob.
_DATA_FLAG = re.compile(r"(train|eval|(protect|benchmarks)\.[^.]+)(\.(path|watch|eval))?")


@dataclass
class Node:
    """A text, a list of nodes or a dict of them. Relative paths in it start from `folder`."""

    value: Any
    place: str
    folder: Path
    quoted: bool = False
    #: The place of a tree that has flags alone.
    COMMAND_LINE: ClassVar[str] = "the command line"

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in _NULLS

    def entries(self, name: str, known: Iterable[str] | None = None) -> dict[str, "Node"]:
        """Return a mapping's entries, having checked their keys against `known`."""
        if not isinstance(self.value, dict):
            raise InputError(f'{self.place}: {name} must be a mapping. Write it as "key: value" lines.')
        for key, node in self.value.items():
            if known is not None and key not in known:
                raise InputError(f'{node.place}: unknown key "{key}" in {name}. {suggest(key, known)}')
        return dict(self.value)

    def typed(self, name: str, annotation: Any) -> Any:
        """Return the value as the first of the annotation's types that it can be."""
        kinds = _kinds(annotation)
        if self.is_null and type(None) in kinds:
            return None
        if isinstance(self.value, str) and not self.is_null:
            for kind in (bool, int, float, str):
                if kind in kinds and (value := _convert(self.value, kind)) is not None:
                    return value
            if list in kinds:
                return [self.untyped()]
        elif type(self.value) in kinds:
            return self.untyped()
        if Any in kinds:
            return self.untyped()
        words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
        wanted = " or ".join(word for kind, word in (words | {dict: "a mapping"}).items() if kind in kinds)
        raise InputError(f"{self.place}: {name} cannot be {self.untyped()!r}. Give {wanted or 'it in Python'}.")

    def untyped(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.untyped() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.untyped() for node in self.value]
        if self.quoted:
            return self.value
        if self.is_null:
            return None
        return next(value for kind in (bool, int, float, str) if (value := _convert(self.value, kind)) is not None)


def _kinds(annotation: Any) -> set[Any]:
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        return set().union(*map(_kinds, get_args(annotation)))
    if origin is Literal:
        return set(map(type, get_args(annotation)))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return {str}
    return {origin or annotation}


def _convert(text: str, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS.get(text.lower())
    with ignoring(ValueError):
        return kind(text)
    with ignoring(ValueError):
        return int(float(text)) if float(text).is_integer() and kind is int else None
    return None


def _read_file(path: Path) -> Node:
    try:
        # A pipe, such as /dev/stdin, can be read only once.
        with path.open("rb") as file:
            text = decoded(io.BytesIO(file.read(4 * MAX_CHARACTERS + 4)), path).read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(
            f"{path}: cannot read the recipe ({error.strerror}). Give the path of a YAML file."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: damaged text, or a mix of encodings. Save the recipe as UTF-8.") from error
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: more than {MAX_CHARACTERS:,} characters. Give the recipe, and name the data in it.")
    return _parse(text, str(path), path.parent, numbered=True)


def read_tree(path: Path | None, flags: list[str]) -> Node:
    """Read a recipe, if there is one, and lay `--key value` and `--outer.inner value` flags over it."""
    root = Node({}, Node.COMMAND_LINE, Path()) if path is None else _read_file(path)
    root.entries("the recipe")
    for name, values in _flag_values(flags):
        place = f"--{name}"
        node = _flag_node(values, place)
        first, *rest = name.split(".")
        if len(rest) >= MAX_DEPTH:
            raise InputError(f"--{first}: more than {MAX_DEPTH} levels. Simplify it.")
        *outer, last = first.replace("-", "_"), *rest
        parent = root
        for depth, key in enumerate(outer):
            parent = parent.value.setdefault(key, Node({}, place, Path()))
            if parent.is_null:
                parent.value = {}
            elif isinstance(parent.value, str | list) and outer[: depth + 1] in (
                ["train"],
                ["eval"],
                ["protect", key],
                ["benchmarks", key],
            ):
                parent.value = {"path": Node(parent.value, parent.place, parent.folder)}
            elif not isinstance(parent.value, dict):
                raise InputError(f"{place}: {key} has no keys inside it. Give its whole value instead.")
        parent.value[last] = node
    return root


def _flag_node(values: list[str], place: str) -> Node:
    value, *more = values
    if more:
        return Node([Node(one, place, Path()) for one in values], place, Path())
    is_yaml = value[:1] in ("[", "{") and not os.path.exists(value)  # noqa: PTH110 (Path's raises on long text)
    return _parse(value, place, Path(), numbered=False) if is_yaml else Node(value, place, Path())


def _flag_values(flags: list[str]) -> list[tuple[str, list[str]]]:
    pairs: list[tuple[str, list[str]]] = []
    awaits_value = False
    for word in flags:
        if match := re.fullmatch(r"--([^=]+)(?:=(.*))?", word, re.DOTALL):
            awaits_value = match[2] is None
            pairs.append((match[1], ["true" if awaits_value else match[2]]))
        elif awaits_value:
            pairs[-1], awaits_value = (pairs[-1][0], [word]), False
        elif pairs and _DATA_FLAG.fullmatch(pairs[-1][0]):
            pairs[-1][1].append(word)
        else:
            raise InputError(f'"{word}" follows no flag. Write settings as --key value, and lists as --key "[a, b]".')
    return pairs


def _is_too_large(text: str) -> bool:
    """Whether the YAML has too many values or levels. This streams it, since `yaml.compose` is slow and recursive."""
    events = depth = 0
    with ignoring(yaml.YAMLError):  # `yaml.compose` raises the same error later, in better words.
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            events += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if events > 2 * MAX_VALUES or depth > MAX_DEPTH + 1:  # A key is an event too, so a value may take two.
                return True
    return False


def _parse(text: str, source: str, folder: Path, numbered: bool) -> Node:
    def place(mark: Any) -> str:
        return f"{source}, line {mark.line + 1}" if numbered and mark else source

    too_large = InputError(f"{source}: more than {MAX_VALUES:,} values or {MAX_DEPTH} levels. Simplify it.")
    count = 0

    def convert(node: yaml.Node, mark: Any, depth: int) -> Node:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:  # Aliases can make a short file endless.
            raise too_large
        if isinstance(node, yaml.ScalarNode):
            return Node(node.value, place(mark), folder, quoted=node.style is not None)
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(item, item.start_mark, depth + 1) for item in node.value], place(mark), folder)
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            child = convert(value, key.start_mark, depth + 1)
            if key.tag == _MERGE:
                for base in child.value if isinstance(child.value, list) else [child]:
                    merged = base.entries("<<") | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{child.place}: a key must be a plain name. Remove its brackets, or quote it.")
            elif own.setdefault(key.value, child) is not child:
                raise InputError(f'{child.place}: "{key.value}" is given twice. Remove or rename one.')
        return Node(merged | own, place(mark), folder)

    try:
        if _is_too_large(text):
            raise too_large
        document = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        where, problem = place(getattr(error, "problem_mark", None)), getattr(error, "problem", error)
        fix = "Check the indentation, quotes and brackets"
        if "\xa0" in text:  # A no-break space, as pasted from a web page, is invisible in an editor.
            fix += ", and retype the no-break space on line " + str(text.partition("\xa0")[0].count("\n") + 1)
        raise InputError(f"{where}: not valid YAML ({problem}). {fix}.") from error
    except RecursionError:
        raise too_large from None
    return Node({}, source, folder) if document is None else convert(document, None, 0)
