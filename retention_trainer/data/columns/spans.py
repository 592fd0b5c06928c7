"""Entities as spans of characters, as spaCy, Prodigy, Doccano and Label Studio export them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import regex

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, Unlabelled, as_class_name, as_text
from ..nested import is_list_of
from .lists import parsed

SPANS = ("spans", "ents", "entities", "annotations", "completions")
#: Returns where each of a text's tokens starts and ends.
Offsets = Callable[[str], list[tuple[int, int]]]

#: Columns that may hold spans, or a tag for each word.
_SHARED = ("label", "labels", "ner", "tags")
#: Prodigy and Label Studio mark an annotated row with these, and leave out its spans if it has none.
_ANNOTATED = ("_task_hash", "annotation_id")
#: Columns in which annotation tools record their own work. Their tokens only repeat the text.
_OF_THE_TOOL = regex.compile(
    r"_.*|tokens|meta|relations|comments|annotator|project|drafts|predictions|lead_time|file_upload"
    r"|(updated|last_comment|comment|unresolved|total|cancelled)_.*"
)
_KEYS = (
    ("start", "start_offset", "start_char", "start_position", "begin"),
    ("end", "end_offset", "end_char", "end_position"),
    ("label", "labels", "type", "entity", "entity_group", "entity_type", "tag"),
)
#: Scripts in which an entity may end at any letter: they have no spaces, or join particles to their words.
_UNSPACED = "".join(rf"\p{{{name}}}" for name in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer"))
_WORD = regex.compile(rf"[^\W_{_UNSPACED}\p{{Myanmar}}]+|\S\p{{M}}*")


class Span(NamedTuple):
    start: int
    end: int
    label: str


def has_spans(cells: Cells) -> bool:
    """Whether a row that has no tag for each word has been annotated with spans, of which it may have none."""
    return cells.has_column(*SPANS, *_ANNOTATED) or _column(cells) is not None


def holds_spans(value: Any) -> bool:
    return isinstance(value := parsed(value), dict) or is_list_of(value, dict | list | tuple)


def text_with_spans(cells: Cells, offsets: Offsets) -> Example:
    """Return the text's words with BIO tags. Of spans that overlap the longest is kept, as in spaCy."""
    if (answer := cells.values.get("answer")) in ("reject", "ignore"):
        raise Unlabelled(f'its "answer" is "{answer}", so it has no accepted spans.')
    if not (text := _text(cells)).strip():
        raise UnusableRow('"text" is empty. Fill it in, or remove the row.')
    if isinstance(cells.values.get("data"), dict) and cells.values.get("annotations") == []:
        raise Unlabelled("the task has no annotation.")
    cells.values.asked.update(filter(_OF_THE_TOOL.fullmatch, cells.values))
    words, remarks = _words(text, offsets), set[str]()
    given = _items(cells.values[column], column, remarks) if (column := _column(cells)) else []
    tags = ["O"] * len(words)
    spans = sorted({_span(one, text) for one in given}, key=lambda span: (span.start - span.end, span))
    tokens, ends = parsed(cells.values.peek("tokens")), {span.end for span in spans}
    if is_list_of(tokens, str) and ends - {end for _, end in words} and max(ends) <= len(tokens):
        raise InputError('the spans seem to count "tokens", and not characters. Give "tags", with one for each token.')
    for span in spans:
        inside = [number for number, (start, end) in enumerate(words) if start < span.end and span.start < end]
        if not inside:
            remarks.add("a span holds no word, and is left out.")
        elif any(tags[number] != "O" for number in inside):
            remarks.add("spans overlap, and a word has one tag, so only the longest is kept.")
        else:
            if words[inside[0]][0] < span.start or span.end < words[inside[-1]][1]:
                remarks.add('a span cuts a word, and is widened to all of it. Is "end" one past its last character?')
            tags[inside[0] : inside[-1] + 1] = [f"B-{span.label}"] + [f"I-{span.label}"] * (len(inside) - 1)
    return cells.example(text=text, parts=[text[start:end] for start, end in words], label=tags, remarks=remarks)


def _column(cells: Cells) -> str | None:
    names, peek = [name for name in (*SPANS, *_SHARED) if name in cells.values], cells.values.peek
    names = [name for name in names if (name in SPANS and peek(name) != "") or holds_spans(peek(name))]
    if len(filled := [name for name in names if parsed(peek(name))]) > 1 and "spans" not in cells.columns:
        raise InputError(
            f'"{filled[0]}" and "{filled[1]}" both hold spans. Name one: columns: {{spans: {filled[0]}}}.'
        )
    cells.values.asked.update(name for name in names if name not in filled)
    if not names and cells.has_column("annotation_id"):  # Label Studio's user names the column.
        return next((name for name, value in cells.values.items() if parsed(value) and holds_spans(value)), None)
    return next(iter(filled or names), None)


def _text(cells: Cells) -> str:
    text = cells.first("text", "data", "sentence", "content", "full_text")
    if isinstance(text, dict):  # A task of Label Studio.
        texts = [value for value in text.values() if isinstance(value, str)]
        text = text.get("text", texts[0] if len(texts) == 1 else text)
    return as_text(text, "text")


def _words(text: str, offsets: Offsets) -> list[tuple[int, int]]:
    """Return where each word starts and ends. Words that share a token are one, since a token has one tag."""
    within = {at for start, end in offsets(text) for at in range(end - len(text[start:end].lstrip()) + 1, end)}
    words: list[tuple[int, int]] = []
    for match in _WORD.finditer(text):
        words.append((words.pop()[0] if words and match.start() in within else match.start(), match.end()))
    return words


def _items(value: Any, column: str, remarks: set[str]) -> list[Any]:
    """Return the list of spans in a cell."""
    if isinstance(value := parsed(value), dict) and all(isinstance(one, list) for one in value.values()):
        if value.keys() & _KEYS[0]:  # `datasets` stores a list of mappings as a mapping of lists.
            return [dict(zip(value, own, strict=False)) for own in zip(*value.values(), strict=False)]
        value = [one for group in value.values() for one in group]  # spaCy's named groups of spans.
    if not isinstance(value, list):
        raise InputError(f'"{column}" is not a list of spans. Write each as [start, end, "TYPE"].')
    if not value or not all(isinstance(one, dict) and "result" in one for one in value):
        return [one for one in value if not (isinstance(one, dict) and one.get("answer") == "reject")]
    if not (done := [one for one in value if not one.get("was_cancelled")]):
        raise Unlabelled("its annotation was cancelled.")
    if len(done := [one for one in done if one.get("ground_truth")] or done) > 1:
        remarks.add("the row has several annotations, and the last is taken. Mark the right one as ground truth.")
    results = (one for one in done[-1]["result"] or () if isinstance(one, dict))
    return [one.get("value") for one in results if one.get("type", "labels").endswith("labels")]


def _span(given: Any, text: str) -> Span:
    parts, quoted = given, None
    if isinstance(given, dict):
        parts = [next((given[key] for key in keys if given.get(key) is not None), None) for keys in _KEYS]
        quoted = given.get("text")
    is_triple = isinstance(parts, list | tuple) and len(parts) >= 3
    start, end, label = parts[:3] if is_triple else (None, None, None)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    start, end = (as_class_name(str(one)) for one in (start, end))
    if not (start.isdecimal() and end.isdecimal() and isinstance(label, str | int) and str(label).strip()):
        raise InputError(f'{str(given)[:80]} is not a span. Write it as [start, end, "TYPE"], with one type.')
    span = Span(int(start), int(end), as_class_name(str(label)))
    if span.label.isdecimal():
        raise InputError(f"a span's type is the number {span.label}, and types are matched by name. Give its name.")
    if not span.start <= span.end <= len(text):
        raise UnusableRow(f"a span runs from {start} to {end}, in a text of {len(text)} characters. Correct it.")
    if isinstance(quoted, str) and quoted.replace("\\n", " ").split() != text[span.start : span.end].split():
        raise UnusableRow(f'the span "{quoted}" is not at characters {start} to {end} of the text. Correct them.')
    return span
