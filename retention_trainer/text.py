"""Showing users' text safely, and splitting it into words."""

import re
from collections.abc import Sequence

CELL_CHARACTERS = 240
LISTED_NAMES = 8
#: Chinese and Japanese have no spaces, so each of their characters is a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
#: Control characters, those that reorder the text around them, and the lone surrogates that UTF-8 cannot encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace control characters, so that a user's text cannot send commands to the terminal."""
    return _UNPRINTABLE.sub("\ufffd", text)


def listed(names: Sequence[str]) -> str:
    """Return the first few names, and a sign that there are more."""
    return ", ".join(names[:LISTED_NAMES]) + ", ..." * (len(names) > LISTED_NAMES)


def excerpt(text: str, length: int = CELL_CHARACTERS) -> str:
    return printable(text if len(text) <= length else text[:length] + "...")
