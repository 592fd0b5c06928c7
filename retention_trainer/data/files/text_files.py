"""Readers of text files, which give each row with its line.

These parse with the standard library. The loaders of `datasets` cannot name a broken line, and they guess types, which
turns `007` into 7 and `"2024-01-05"` into a timestamp.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from .conll import SUFFIXES, looks_like_conll, read_conll
from .decoding import COMPRESSIONS, open_text
from .json_files import read_json
from .lines import Placed, first_lines, lines
from .tables import read_table

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
#: A line of one-word column names, of which one is a name that rows commonly have.
_HEADER = re.compile(
    r'(?i)(?=.*\b(text|label|prompt|completion|instruction|messages|question|sentence)\b)[\w"]*([,;\t][\w"]+)+\s*'
)


def format_of(path: Path) -> str:
    """Return the suffix that says what a file holds: `.csv` for `a.CSV`, and for `a.csv.gz`."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in COMPRESSIONS and inner in READERS else path.suffix.lower()


def read_text_file(path: Path) -> Iterator[Placed]:
    """Yield the rows of a file whose format is in `READERS`."""
    with open_text(path) as file:
        yield from READERS[format_of(path)](file, path)


def _read_txt(file: TextIO, path: Path) -> Iterator[Placed]:
    """Read a .txt file as lines of text, unless it is plainly JSON, CoNLL or a table, which also get that suffix."""
    if _JSON_START.match(file.read(2**10)):
        return read_json(file, path)
    if looks_like_conll(file, path):
        return read_conll(file, path)
    return (read_table if any(map(_HEADER.fullmatch, first_lines(file, path)[:3])) else _read_prose)(file, path)


def _read_table_or_tags(file: TextIO, path: Path) -> Iterator[Placed]:
    return (read_conll if looks_like_conll(file, path) else read_table)(file, path)


def _read_prose(file: TextIO, path: Path) -> Iterator[Placed]:
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.rstrip("\r\n")}


READERS: dict[str, Callable[[TextIO, Path], Iterator[Placed]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": _read_table_or_tags,
    ".tsv": _read_table_or_tags,
    ".txt": _read_txt,
    **dict.fromkeys(SUFFIXES, read_conll),
}
