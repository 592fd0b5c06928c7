"""Taggers' files: a word on each line and an empty line after each sentence, or a line of `word|TAG` for each."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import TextIO

from ...errors import InputError
from .lines import Placed, Record, lines

SUFFIXES = (".conll", ".conllu", ".conllup", ".iob", ".iob1", ".iob2", ".bio", ".bioes", ".bilou", ".bmes")

_TAG = re.compile(r"O|[BIESLUM]-\S+")
_UPOS = re.compile(r"AD[JPV]|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|PUNCT|SYM|VERB|X")
#: CoNLL-2003 has a column of phrases, tagged in the same way, before its entities.
_CHUNK = re.compile(r"[BI]-[NVP][PC]")
_NUMBER = re.compile(r"\d+([-.]\d+)?")
#: CoNLL-U's number for a contraction, whose words follow it, or for a word that the text leaves out.
_NO_WORD = re.compile(r"\d+[-.]\d+")
_COMMENT = re.compile(r"# [\w. ]+=|# new(doc|par)\b")
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
_ENTITY_IN_MISC = re.compile(rf"(?:^|[|\t])(?i:ner?|name|entity)=({_TAG.pattern}?)(?:\||\s*$)")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = ("form", "word", "words", "token", "tokens")
#: In order of preference.
_TAG_NAMES = ("ner", "ne", "ner_tag", "ner_tags", "entity", "tag", "tags", "label", "labels", "upos", "pos", "xpos")
_OTHER_TAGS = ("upos", "xpos", "pos", "chunk")
#: How many lines tell which columns hold the words and the tags.
_HEAD_LINES = 1000


@dataclass
class _Layout:
    """Which of a file's columns hold what."""

    width: int
    word: int
    tag: int | None
    #: Whether the tags are `O`, `B-PER` and the like.
    has_entities: bool
    #: The columns' names, if the file gives them or is CoNLL-U.
    names: list[str] = field(default_factory=list)

    def is_word(self, line: str) -> bool:
        """Whether a line is neither a header nor a comment. `#` and hashtags are words, if they come with a tag."""
        row = _fields(line)
        if not line.startswith("#"):
            is_extra = self.names[:1] == ["id"] and "form" in self.names and _NO_WORD.fullmatch(row[0])
            return not is_extra and "-DOCSTART-" not in row and [one.lower() for one in row] != self.names
        if len(row) != self.width or _COMMENT.match(line):
            return False
        return bool(_TAG.fullmatch(row[self.tag or 0])) if self.has_entities else self.word == 0

    def record(self, rows: list[list[str]], has_entities_in_misc: bool) -> Record:
        columns = list(map(list, zip(*rows, strict=True)))
        record = {"tokens": columns[self.word]} | ({} if self.tag is None else {"tags": columns[self.tag]})
        if has_entities_in_misc:
            found = map(_ENTITY_IN_MISC.search, columns[self.names.index("misc")])
            record["tags"] = [match[1] if match else "O" for match in found]
        # These can be mapped to "tags" instead.
        named = zip(self.names, columns, strict=False)
        return record | {name: own for name, own in named if name in _OTHER_TAGS and set(own) != {"_"}}


def looks_like_conll(file: TextIO, path: Path) -> bool:
    head = _head(file, path)
    if separator := _separator(head):
        tags = [item.rpartition(separator)[2] for line in _plain(head) for item in line.split()]
        return _mostly(map(_TAG.fullmatch, tags)) or _mostly(map(_UPOS.fullmatch, tags))
    if (layout := _layout(head)) is None or layout.tag is None:
        return False
    rows = [_fields(line) for line in head if line and layout.is_word(line)]
    tags = [row[layout.tag] if len(row) == layout.width else "" for row in rows]
    has_tags = _mostly(map(_TAG.fullmatch, tags)) or _mostly(map(_UPOS.fullmatch, tags))
    return len(rows) > 1 and has_tags and ("" in head or layout.names == _CONLLU)


def read_conll(file: TextIO, path: Path) -> Iterator[Placed]:
    """Yield each sentence's `tokens` and `tags`."""
    head = _head(file, path)
    if separator := _separator(head):
        yield from _read_sentence_lines(file, path, head, separator)
    elif layout := _layout(head):
        yield from _read_word_lines(file, path, layout)


def _read_word_lines(file: TextIO, path: Path, layout: _Layout) -> Iterator[Placed]:
    in_misc = (
        "misc" in layout.names and not layout.has_entities and any(map(_ENTITY_IN_MISC.search, lines(file, path)))
    )
    for is_sentence, group in groupby(enumerate(_lines(file, path), 1), lambda pair: bool(pair[1])):
        if not is_sentence or not (rows := {number: _fields(line) for number, line in group if layout.is_word(line)}):
            continue
        for number, row in rows.items():
            if len(row) != layout.width:
                raise InputError(
                    f"{path}, line {number}: {len(row)} columns, where other words have {layout.width}. Give each "
                    "line a word and its tag, with a tab between them."
                )
        yield f"{path}, line {min(rows)}", layout.record(list(rows.values()), in_misc)


def _read_sentence_lines(file: TextIO, path: Path, head: list[str], separator: str) -> Iterator[Placed]:
    """An item is `word|TAG`, or as spaCy also has it, `word|POS|TAG`. The word may hold the separator."""
    splits = 2 if _mostly(item.count(separator) > 1 for line in _plain(head) for item in line.split()) else 1
    for number, line in enumerate(_lines(file, path), 1):
        if not line or line.startswith("-DOCSTART-") or (line[0] == "#" and separator not in line.split()[0]):
            continue
        rows = [item.rsplit(separator, splits) for item in line.split()]
        for row in rows:
            if len(row) <= splits or not row[-1]:
                raise InputError(f'{path}, line {number}: "{row[0]}" has no tag. Write it as {row[0]}{separator}O.')
        yield f"{path}, line {number}", {"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]}


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield each line, without the padding and the byte order marks that joined files have."""
    return (line.lstrip("\ufeff ").rstrip() for line in lines(file, path))


def _head(file: TextIO, path: Path) -> list[str]:
    return list(islice(_lines(file, path), _HEAD_LINES))


def _plain(head: list[str]) -> list[str]:
    """Return the lines that cannot be comments."""
    return [line for line in head if line and not line.startswith("#") and "-DOCSTART-" not in line]


def _fields(line: str) -> list[str]:
    if "\t" not in line:
        return re.split(" +", line)
    row = [one.strip() for one in line.split("\t")]
    if '""""' in row or all(len(one) > 1 and one[0] == one[-1] == '"' for one in row):  # As a CSV writer quotes.
        return next(csv.reader(["\t".join(row)], delimiter="\t"))
    return row


def _mostly(values: Iterable[object]) -> bool:
    """Whether nine in ten are true. One broken line must not change how a file is read."""
    counts = Counter(map(bool, values))
    return counts[True] >= max(9 * counts[False], 1)


def _are_numbers(column: Sequence[str]) -> bool:
    return 4 * sum(not _NUMBER.fullmatch(one) for one in column) < len(column)


def _separator(head: list[str]) -> str | None:
    """Return what joins each word to its tag, in a file with a sentence on each line."""
    items = [item for line in _plain(head) for item in line.split()]
    return next((one for one in "|/" if _mostly(one in item[1:-1] for item in items)), None)


def _layout(head: list[str]) -> _Layout | None:
    if not (rows := list(map(_fields, _plain(head) or [one for one in head if one[:1] == "#" and one[1:2] != " "]))):
        return None
    width = Counter(map(len, rows)).most_common(1)[0][0]
    rows = [row for row in rows if len(row) == width]
    names = [name.lower() for name in rows[0]]
    if set(names) & set(_WORD_NAMES) and set(names) & set(_TAG_NAMES) and rows[1:]:
        rows = rows[1:]
    elif declared := next(filter(None, map(_DECLARATION.match, head)), None):
        names = declared[1].lower().split()
    else:
        names = _CONLLU if _are_numbers([row[0] for row in rows]) else []
    names = names if len(names) == width else []
    columns = dict(enumerate(zip(*rows, strict=True)))
    tagged = [n for n, column in columns.items() if width > 1 and _mostly(map(_TAG.fullmatch, column))]
    entities = [n for n in tagged if not any(map(_CHUNK.fullmatch, columns[n]))] or tagged[-1:]
    named_words = (names.index(name) for name in _WORD_NAMES if name in names)
    word = next(
        named_words, _word_column({n: one for n, one in columns.items() if n not in tagged} or {0: columns[0]})
    )
    # CoNLL-U has `_` for a value that is not given.
    others = [n for n, column in columns.items() if n != word and set(column) != {"_"}]
    named = [names.index(name) for name in _TAG_NAMES if name in names and names.index(name) in others]
    unnamed = [n for n in others if n > word or not _are_numbers(columns[n])]
    choices = [n for n in (*named, *entities) if n in entities and n != word] + named + unnamed[::-1]
    tag = choices[0] if choices else None
    return _Layout(width, word, tag, tag in tagged, names)


def _word_column(columns: dict[int, tuple[str, ...]]) -> int:
    """Return the first column of neither numbers nor tags. Tags vary less than words, and are often capitals."""
    texts = {n: set(column) for n, column in columns.items() if not _are_numbers(column)}
    most = max(map(len, texts.values()), default=0)
    are_words = (n for n, own in texts.items() if len(own) * (1 if "".join(own).isupper() else 4) >= most)
    return next(are_words, max(columns))
