"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import TextIO

from ...errors import InputError
from .lines import Placed, lines

SUFFIXES = (".conll", ".conllu", ".conllup", ".iob", ".iob1", ".iob2", ".bio", ".bioes", ".bilou", ".bmes")

_TAG = re.compile(r"O|[BIESLU]-\S+")
#: CoNLL-2003 has a column of phrases, tagged in the same way, before its entities.
_CHUNK = re.compile(r"[BI]-[NVP][PC]")
#: A comment, the mark that begins a document, or a header.
_NO_WORD = re.compile(r"# [\w. ]+=|# new(doc|par)$|-DOCSTART-|(?i:(word|token)s?\s+(ner|ner_tags?|tags?|labels?)$)")
#: How many lines tell which columns hold the words and the tags.
_HEAD_LINES = 200


def looks_like_conll(file: TextIO, path: Path) -> bool:
    rows = _head(file, path)
    is_table = len(rows) > 1 and len(set(map(len, rows))) == 1
    return is_table and bool(_tag_columns(rows)) and any(not line.strip() for line in _head_lines(file, path))


def read_conll(file: TextIO, path: Path) -> Iterator[Placed]:
    """The tag is the first column of entity tags, or else the last column. The word is first, or after its number."""
    if not (head := _head(file, path)):
        return
    of_entities = (n for n in _tag_columns(head) if not any(_CHUNK.fullmatch("".join(row[n : n + 1])) for row in head))
    tag = next(of_entities, len(head[0]) - 1)
    word = int(tag > 1 and all(row[0].isdigit() for row in head))
    for is_sentence, group in groupby(enumerate(lines(file, path), 1), lambda pair: bool(pair[1].strip())):
        if not is_sentence or not (rows := [(number, row) for number, line in group if (row := _fields(line))]):
            continue
        for number, row in rows:
            if len(row) != len(head[0]):
                raise InputError(
                    f"{path}, line {number}: {len(row)} columns, where the first word has {len(head[0])}. Give each "
                    "line a word and its tag, with a tab between them."
                )
        tags = {"tags": [row[tag] for _, row in rows]} if tag else {}
        yield f"{path}, line {rows[0][0]}", {"tokens": [row[word] for _, row in rows]} | tags


def _fields(line: str) -> list[str]:
    """Return a line's columns, or none if it holds no word."""
    if _NO_WORD.match(line := line.strip()):
        return []
    return [field.strip() for field in line.split("\t")] if "\t" in line else line.split()


def _head_lines(file: TextIO, path: Path) -> list[str]:
    return list(islice(lines(file, path), _HEAD_LINES))


def _head(file: TextIO, path: Path) -> list[list[str]]:
    return list(filter(None, map(_fields, _head_lines(file, path))))


def _tag_columns(rows: list[list[str]]) -> list[int]:
    columns = range(1, len(rows[0]))
    return [n for n in columns if all(_TAG.fullmatch(row[n]) for row in rows if len(row) == len(rows[0]))]
