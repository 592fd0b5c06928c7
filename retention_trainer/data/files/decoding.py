"""A file that may be compressed, and in any of the encodings that editors and spreadsheets save, as text."""

import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from bs4 import UnicodeDammit
from fsspec.compression import compr
from fsspec.utils import infer_compression

from ...errors import InputError

COMPRESSIONS = (".gz", ".bz2", ".xz")
SAVE_AS_UTF8 = 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
#: For each encoding that is read, Python's codec that also skips its BOM.
_CODECS = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16", "windows-1252": "cp1252"}
_HEAD_BYTES = 2**19
#: Five accented letters in a row are a word in another script.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{5}")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as a stream of text, with its line ends as they are."""
    try:
        with path.open("rb") as packed, compr[infer_compression(path.name)](packed, mode="rb") as file:
            try:
                yield (text := decoded(file, path))
            except UnicodeDecodeError as error:
                text.seek(0)
                text.reconfigure(errors="replace")
                at = next(number for number, line in enumerate(text, 1) if "\ufffd" in line)
                raise InputError(f"{path}, line {at}: damaged text, or a mix of encodings. {SAVE_AS_UTF8}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path}: {getattr(error, 'strerror', None) or error}. Give a file that can be read."
        ) from error


def decoded(file: Any, path: Path) -> io.TextIOWrapper:
    """Return a binary file as text, in the encoding of its first `_HEAD_BYTES`."""
    end = len(head := file.read(_HEAD_BYTES))
    if end == _HEAD_BYTES:  # In all these encodings, a character ends after an aligned pair of ASCII bytes.
        end = next((n for n in range(end, 0, -2) if head[n - 2 : n].isascii()), 0)
    encoding = UnicodeDammit(head[:end], user_encodings=["utf-8", "windows-1252"]).original_encoding
    # Detection takes nearly any bytes for Windows-1252, which would garble damaged UTF-8 and other scripts.
    as_utf8 = head[:end].decode(errors="replace") if encoding == "windows-1252" else ""
    if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) >= 2 * as_utf8.count("\ufffd") > 0:
        encoding = "utf-8"  # No more characters are damaged than whole. Reading names the first damaged line.
    if encoding not in _CODECS or (encoding == "windows-1252" and _NOT_WESTERN.search(head)):
        raise InputError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252. {SAVE_AS_UTF8}")
    if encoding == "windows-1252":
        warn_once(f"{path} is not UTF-8, and is read as Windows-1252. If it is neither, save it as UTF-8.")
    file.seek(0)
    return io.TextIOWrapper(file, _CODECS[encoding], newline="")


@cache
def warn_once(message: str) -> None:
    """Log a warning only once, although a run opens each of its files several times."""
    logging.getLogger("retention_trainer").warning(message)
