"""Taggers' files: a word on each line and an empty line after each sentence, or a line of `word|TAG` for each."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import TextIO

from ...errors import InputError
from .lines import MAX_LINE_CHARACTERS, Placed, Record, lines

SUFFIXES = (".conll", ".conllu", ".conllup", ".iob", ".iob1", ".iob2", ".bio", ".bioes", ".bilou", ".bmes")

_TAG = re.compile(r"O|[BIESLUM]-\S+|[BIES]_\S+|[A-Z]+[-_][BI]|[BI]")
#: Parts of speech, of Universal Dependencies and of the Penn Treebank.
_POS = re.compile(
    r"AD[JPV]|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|PUNCT|SYM|VERB|X"
    r"|NNP?S?|VB[DGNPZ]?|(JJ|RB)[RS]?|(PRP|WP)\$?|[PW]?DT|C[CD]|IN|TO|MD|EX|FW|UH|RP|WRB|POS|-[LR]RB-|[.,:$]|``|''"
)
#: CoNLL-2003 has a column of phrases, tagged in the same way, before its entities.
_CHUNK = re.compile(r"[BI]-[NVP][PC]")
_NUMBER = re.compile(r"\d+([-.]\d+)?")
#: CoNLL-U's number for a contraction, whose words follow it, or for a word that the text leaves out.
_NO_WORD = re.compile(r"\d+[-.]\d+")
_COMMENT = re.compile(r"# [\w. ]+=|# new(doc|par)\b")
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
_ENTITY_IN_MISC = re.compile(r"(?:^|[|\t])(?i:ner?|name|entity)=(O|[BIESLUM]-[^\s|]+)(?:\||\s*$)")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = ("form", "word", "words", "token", "tokens")
_TEXT_NAMES = {"text", "sentence", "prompt", "question"}
#: In order of preference.
_TAG_NAMES = ("ner", "ne", "ner_tag", "ner_tags", "entity", "tag", "tags", "label", "labels", "upos", "pos", "xpos")
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|num|number)")
_OTHER_TAGS = ("upos", "xpos", "pos", "chunk")
#: How many lines, and how much of each, tell which columns hold the words and the tags.
_HEAD_LINES = 1000
_HEAD_CHARACTERS = 2000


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
    #: What every word begins with, such as WikiANN's `en:`.
    prefix: str = ""

    @property
    def sentence(self) -> int | None:
        """The column of sentences' ids, in a table with a word in each row."""
        return next((number for number, name in enumerate(self.names) if _SENTENCE_NAME.fullmatch(name)), None)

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
        words = [word.removeprefix(self.prefix) for word in columns[self.word]]
        record = {"tokens": words} | ({} if self.tag is None else {"tags": columns[self.tag]})
        if has_entities_in_misc:
            found = map(_ENTITY_IN_MISC.search, columns[self.names.index("misc")])
            record["tags"] = [match[1] if match else "O" for match in found]
        # The other columns of tags can be mapped to "tags" instead.
        named = zip(self.names, columns, strict=False)
        return record | {name: own for name, own in named if name in _OTHER_TAGS and set(own) != {"_"}}


def looks_like_conll(file: TextIO, path: Path) -> bool:
    """Whether a file whose suffix does not say so has words with their tags."""
    head = _head(_lines(file, path))
    if separator := _separator(head):
        return _are_tags([item.rpartition(separator)[2] for line in _plain(head) for item in line.split()])
    head = _head(_word_lines(file, path))
    if (layout := _layout(head)) is None or layout.tag is None:
        return False
    rows = [_fields(line) for line in head if line and layout.is_word(line)]
    has_sentences = "" in head or layout.names == _CONLLU or layout.sentence is not None
    tags = [row[layout.tag] if len(row) == layout.width else "" for row in rows]
    is_one_sentence = not layout.names and "O" in tags and any(tag.startswith("B-") for tag in tags)
    if len(rows) < 2 or not (_are_tags(tags) and (has_sentences or is_one_sentence)):
        return False
    # A classifier's labels may look like tags. Its table has a header of its own, or texts of several words.
    has_header = not _is_tag(tags[0]) and not _TEXT_NAMES.isdisjoint(map(str.lower, rows[0]))
    return not has_header and 2 * sum(" " in row[layout.word] for row in rows if len(row) == layout.width) < len(rows)


def read_conll(file: TextIO, path: Path) -> Iterator[Placed]:
    """Yield each sentence's `tokens` and `tags`."""
    if separator := _separator(head := _head(_lines(file, path))):
        yield from _read_sentence_lines(file, path, head, separator)
    elif layout := _layout(_head(_word_lines(file, path))):
        in_misc = "misc" in layout.names and not layout.has_entities
        in_misc = in_misc and any(map(_ENTITY_IN_MISC.search, lines(file, path)))
        for rows in _sentences(file, path, layout):
            yield f"{path}, line {min(rows)}", layout.record(list(rows.values()), in_misc)


def _sentences(file: TextIO, path: Path, layout: _Layout) -> Iterator[dict[int, list[str]]]:
    """Yield each sentence's rows, by their lines. It ends where its id changes or, with no ids, at an empty line."""
    rows: dict[int, list[str]] = {}
    sentence = ""
    for number, line in enumerate(_word_lines(file, path), 1):
        if not (layout.is_word(line) if line else layout.sentence is None):
            continue
        if line and len(row := _fields(line)) != layout.width:
            raise InputError(
                f"{path}, line {number}: {len(row)} columns, where other words have {layout.width}. Give each "
                "line a word and its tag, with a tab between them."
            )
        own = (row[layout.sentence] if line and layout.sentence is not None else "") or sentence
        if rows and (not line or own != sentence):
            yield rows
            rows = {}
        if line:
            rows[number], sentence = row, own
    if rows:
        yield rows


def _read_sentence_lines(file: TextIO, path: Path, head: list[str], separator: str) -> Iterator[Placed]:
    """Yield a row for each line of `word|TAG` or spaCy's `word|POS|TAG`. A word may hold the separator."""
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


def _word_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield each line with tabs for any commas or semicolons between its columns, and an empty one for a title."""
    head = _head(_lines(file, path))
    plain = _plain(head)
    has = Counter(one for line in plain if "\t" not in line for one in ",;" if one in line)
    delimiter = next((one for one, count in has.most_common(1) if 2 * count > len(plain)), "")
    is_pairs = bool(delimiter) and 2 * sum(line.count(delimiter) == 1 for line in plain) > len(plain)

    def with_tabs(line: str) -> str:
        if not delimiter or line.startswith("# "):
            return line
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        is_bare = is_pairs and not ('"' in line[1:] and line[0] == '"')  # The word may be the delimiter itself.
        cells = line.rsplit(delimiter, 1) if is_bare else next(csv.reader([line], delimiter=delimiter), [])
        return "\t".join(cells).rstrip()

    title = _title(list(map(with_tabs, head)))
    return ("" if number == title else with_tabs(line) for number, line in enumerate(_lines(file, path)))


def _title(head: list[str]) -> int | None:
    """Return the index of a first line of several words with no tag, if every later line has one."""
    lacking = [line for line in _plain(head) if not _is_header(row := _fields(line)) and not any(map(_is_tag, row))]
    if len(lacking) != 1 or len(_plain(head)) < 2 or lacking != _plain(head)[:1] or "\t" in lacking[0]:
        return None
    return index if " " in head[index := head.index(lacking[0])] or head[index + 1] == "" else None


def _head(texts: Iterator[str]) -> list[str]:
    """Return the first lines, each cut short, and fewer of them where they are long."""
    head, size = [], 0
    for text in islice(texts, _HEAD_LINES):
        head.append(text[:_HEAD_CHARACTERS])
        if (size := size + len(head[-1])) > 100 * _HEAD_CHARACTERS:
            break
    return head


def _is_header(row: list[str]) -> bool:
    names = {name.lower() for name in row}
    return bool(names & set(_WORD_NAMES) and names & set(_TAG_NAMES))


def _is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text) or _POS.fullmatch(text))


def _are_tags(column: Sequence[str]) -> bool:
    """Whether a column has tags. If half are `O` and the like, the rest are bare types or broken lines."""
    is_known = _mostly(map(_is_tag, column)) and 2 * sum(tag[:1].isupper() for tag in column) >= len(column)
    return is_known or ("O" in column and 2 * sum(bool(_TAG.fullmatch(tag)) for tag in column) >= len(column))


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
    if _is_header(names) and rows[1:]:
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
    language = re.match(r"[a-z][a-z-]+:", commonprefix(columns[word])) if len(set(columns[word])) > 1 else None
    return _Layout(width, word, tag, tag in tagged, names, language[0] if language else "")


def _word_column(columns: dict[int, tuple[str, ...]]) -> int:
    """Return the first column of neither numbers nor tags. Tags vary less than words, and are often capitals."""
    texts = {n: set(column) for n, column in columns.items() if not _are_numbers(column)}
    most = max(map(len, texts.values()), default=0)
    are_words = (n for n, own in texts.items() if len(own) * (1 if "".join(own).isupper() else 4) >= most)
    return next(are_words, max(columns))
