"""Readers of text files, which give each row with its line.

These parse with the standard library. The loaders of `datasets` cannot name a broken line, and they guess types, which
turns `007` into 7 and `"2024-01-05"` into a timestamp.
"""

import csv
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ..errors import InputError

Record = dict[str, Any]
#: A row with the place that an error about it should name.
Placed = tuple[str, Record]

#: For a line of a file, and for a cell from anywhere.
MAX_ROW_CHARACTERS = 20_000_000
#: An array is parsed whole, unlike every other file.
MAX_JSON_ARRAY_BYTES = 2 * 2**30


def read_text_file(path: Path) -> Iterator[Placed]:
    """Yield the rows of a file whose suffix is in `READERS`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from READERS[path.suffix.lower()](file, path)
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").') from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a file that can be read.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the lines, and never hold more of one than a row may have."""
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 3), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS and len(line.removesuffix("\n").removesuffix("\r")) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: more than {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows."
            )
        if "\0" in line:
            raise InputError(f"{path}, line {number}: a NUL character, as in UTF-16. Save the file as UTF-8 text.")
        yield line


def _json_lines(file: TextIO, path: Path) -> Iterator[Placed]:
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            yield _object(
                f"{path}, line {number}", _parse_json(line.rstrip(), path, number, "one object on each line")
            )


def _json(file: TextIO, path: Path) -> Iterator[Placed]:
    is_array = file.read(2**16).lstrip().startswith("[")
    file.seek(0)
    if not is_array:  # Either suffix is used for either layout.
        yield from _json_lines(file, path)
        return
    if path.stat().st_size > MAX_JSON_ARRAY_BYTES:
        raise InputError(
            f"{path}: a JSON array of more than {MAX_JSON_ARRAY_BYTES:,} bytes. Write one object on each line "
            "instead, which is read at any size."
        )
    for number, value in enumerate(_parse_json(file.read(), path, 1, "one array of objects"), 1):
        yield _object(f"{path}, row {number}", value)


def _parse_json(text: str, path: Path, first_line: int, layout: str) -> Any:
    try:
        return json.loads(text, parse_float=TypedNumber)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            f"Mend or remove it; the file must hold {layout}."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {first_line}: JSON too deep or too large to read. Simplify it.") from error


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that an answer of `1.50` is not taught as `1.5`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return str(self.text)


def _object(place: str, value: Any) -> Placed:
    if not isinstance(value, dict):
        raise InputError(f'{place}: not a JSON object. Write each row as {{"column": "value", ...}}.')
    return place, value


def _table(file: TextIO, path: Path) -> Iterator[Placed]:
    first_line = next((line for line in _lines(file, path) if line.strip()), "")
    file.seek(0)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    has_tabs = path.suffix.lower() == ".tsv" and ("\t" in first_line or not {",", ";"} & set(first_line))
    delimiter = "\t" if has_tabs else max(",;\t", key=first_line.count)
    reader = csv.reader(
        _lines(file, path), delimiter=delimiter, skipinitialspace=f"{delimiter} " in first_line, strict=True
    )
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if not any(header[1:]):  # A spreadsheet pads a title to the table's width.
                    header = header[:1]
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f'{place}: two columns are named "{repeated[0]}". Rename one.')
            elif any(cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells under a header of {len(header)} ({', '.join(header)}). Put quotes "
                    f"around text that holds {delimiter!r}, and remove any title above the column names."
                )
            elif has_tabs and _joins_rows(cells):
                raise InputError(
                    f"{place}: a cell opens a quote that a later row closes, which would join those rows. Put quotes "
                    "around each cell that begins with one, and double those inside it; or save the file as JSONL."
                )
            elif len(header) == 1 or not _repeats(header, cells):
                cells = [cell.replace("\r\n", "\n") for cell in cells] + [""] * len(header)
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: broken row ({error}). Close each quoted cell, and double the quotes inside it."
        ) from error


def _joins_rows(cells: list[str]) -> bool:
    """Whether each line of a row is a whole row itself, as where tab-separated text was written with no quoting."""
    lines = [line for line in "\t".join(cells).splitlines() if line]
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as where two files were joined."""
    return all(cell.strip('\ufeff" ') == name for name, cell in zip(header, cells, strict=False)) and len(cells) > 1


def _plain_text(file: TextIO, path: Path) -> Iterator[Placed]:
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.rstrip("\r\n")}


READERS: dict[str, Callable[[TextIO, Path], Iterator[Placed]]] = {
    ".jsonl": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _plain_text,
}
