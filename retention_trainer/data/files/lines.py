"""What all readers share: a row with its place, the limits on size, and the lines of a text file."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ...errors import InputError
from .decoding import SAVE_AS_UTF8, open_text
from .paths import place_of

Record = dict[str, Any]
#: A row with the place that an error about it should name.
Placed = tuple[str, Record]
#: Rows, with the folder that their own paths start from.
Part = tuple[Path, Iterator[Placed]]

#: The longest line of text, or cell from any source. A tokenizer needs up to a kilobyte for each character.
MAX_ROW_CHARACTERS = 2_000_000
#: The longest line with its inline images, which no tokenizer sees.
MAX_LINE_CHARACTERS = 20_000_000
#: The largest file of a kind that cannot be read row by row: one JSON document, or a workbook.
MAX_DOCUMENT_BYTES = 2 * 2**30
#: How many lines or rows are looked at to recognise a file's format and header.
HEAD_ROWS = 20
_INLINE_DATA = re.compile(r";base64,[A-Za-z0-9+/=\\]+")


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the file's lines from its start. One that is too long is refused before all of it is in memory."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 3), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            _check_length(line.removesuffix("\n").removesuffix("\r"), f"{path}, line {number}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: a NUL character, as in UTF-16 with no BOM. {SAVE_AS_UTF8}")
        yield line


def _check_length(line: str, place: str) -> None:
    if len(_INLINE_DATA.sub("", line)) > MAX_ROW_CHARACTERS:
        raise InputError(f"{place}: more than {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows.")
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{place}: more than {MAX_LINE_CHARACTERS:,} characters with its images. Save them as files, and give "
            "their paths."
        )


def first_lines(file: TextIO, path: Path) -> list[str]:
    return list(islice((line for line in lines(file, path) if line.strip()), HEAD_ROWS))


def listed_lines(path: Path) -> list[tuple[str, str]]:
    """Return a small file's lines that are not blank, each after its place."""
    with open_text(path) as file:
        texts = enumerate(map(str.strip, lines(file, path)), 1)
        return [(f"{place_of(path)}, line {number}", text) for number, text in texts if text]
