"""JSON: an object on each line, or one document that holds all the rows. Any suffix is used for either."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ...errors import InputError
from .coco import coco_rows, is_coco
from .lines import MAX_DOCUMENT_BYTES, MAX_LINE_CHARACTERS, Placed, lines

#: Keys under which a document keeps its list of rows.
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
#: Matches the start of one JSON document: an array, or an object that goes on past its first line.
_DOCUMENT = re.compile(r"\s*(\[|\{([^\r\n]*[{\[,])?[ \t]*[\r\n])")


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that an answer of `1.50` is not taught as `1.5`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return str(self.text)


_DECODER = json.JSONDecoder(parse_float=TypedNumber)


def read_json(file: TextIO, path: Path) -> Iterator[Placed]:
    file.seek(0)
    start = file.read(2**16)
    spans_lines = _DOCUMENT.match(start)
    if spans_lines or (start.lstrip().startswith("{") and _has_one_line(file)):
        document = _parse(_read_all(file, path), path, 1, "one array of objects, or one object on each line")
        rows = coco_rows(document, path) if is_coco(document) else _rows_in(document)
        if rows is not None or spans_lines:
            for number, row in enumerate([document] if rows is None else rows, 1):
                yield _object(f"{path}, row {number}", row)
            return
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            yield _object(f"{path}, line {number}", _parse(line.rstrip(), path, number, "one object on each line"))


def _has_one_line(file: TextIO) -> bool:
    file.seek(0)
    pieces = filter(str.strip, iter(partial(file.readline, MAX_LINE_CHARACTERS), ""))
    return not (any(piece.endswith(("\r", "\n")) for piece in pieces) and any(pieces))


def _read_all(file: TextIO, path: Path) -> str:
    file.seek(0)
    blocks, size = [], path.stat().st_size
    while size <= MAX_DOCUMENT_BYTES and (block := file.read(2**20)):
        blocks.append(block)
        size = max(size, file.buffer.tell())  # A compressed file grows as it is read.
    if size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{path}: a JSON document of more than {MAX_DOCUMENT_BYTES:,} bytes. Write one object on each line "
            "instead, which is read at any size."
        )
    return "".join(blocks)


def _rows_in(document: Any) -> Iterable[Any] | None:
    """Return the rows of an array, of `{"data": [...]}` or of pandas' `to_json`. None means that it is one row."""
    if isinstance(document, list):
        return document
    for rows in map(document.get, _WRAPPERS):
        if isinstance(rows, list) and all(isinstance(row, dict) for row in rows[:1]):
            return rows
    if isinstance(document.get("annotations"), list) and "classes" in document:  # NER Annotator: spaCy's pairs.
        return [pair for pair in document["annotations"] if pair is not None]
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list):  # orient="split"
        return (dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in rows)
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return None
    if all(map(str.isdigit, document)):  # orient="index"
        return list(document.values())
    index = dict.fromkeys(key for column in document.values() for key in column)
    if all(map(str.isdigit, index)):  # orient="columns", the default
        return ({name: column.get(key) for name, column in document.items()} for key in index)
    return None


def _parse(text: str, path: Path, first_line: int, expected: str) -> Any:
    try:
        return _DECODER.decode(text.removeprefix("\ufeff"))  # Joined files keep their BOMs.
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            f"Mend or remove it; the file must hold {expected}."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {first_line}: JSON too deep or too large to read. Simplify it.") from error


def _object(place: str, value: Any) -> Placed:
    if isinstance(value, list) and len(value) == 2 and isinstance(value[1], dict) and "entities" in value[1]:
        value = {"text": value[0]} | value[1]  # spaCy's training pairs.
    if not isinstance(value, dict):
        raise InputError(f'{place}: not a JSON object. Write each row as {{"column": "value", ...}}.')
    return place, value
