"""Rows that give each word of a text a tag."""

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, as_class_name, as_text
from ..token_columns import TokenColumns
from .lists import as_list
from .spans import Offsets, has_spans, holds_spans, text_with_spans

WORDS = ("tokens", "words")
TAGS = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos")


def tagged_words(cells: Cells, offsets: Offsets) -> Example:
    """Read words with their tags, a text with spans, or a row that is encoded."""
    if "input_ids" in cells.values and not cells.has_column(*WORDS):
        record, labels = cells.as_lists(), as_list(cells.first("labels"), "labels")
        if len(labels) != len(record["input_ids"]):
            raise InputError('the row is encoded, so "labels" needs a number for each token, with -100 for no tag.')
        return cells.example(tokenised=TokenColumns(record), label=list(map(int, labels)), is_encoded=True)
    has_tags = cells.has_column(*TAGS)
    marks = next((cells.values[name] for name in TAGS if name in cells.values), "")
    if ("spans" in cells.columns or marks == "" or holds_spans(marks)) and _is_text_with_spans(cells):
        return text_with_spans(cells, offsets)
    given = cells.first(*WORDS, "text")
    words = [as_text(word, "tokens") for word in as_list(given, "tokens")]
    if not (text := as_text(" ".join(words), "tokens")).strip():
        raise UnusableRow('"tokens" is empty. Fill it in, or remove the row.')
    if not has_tags:
        return cells.unlabelled("tags", [*WORDS, "text"], text=text, parts=words)
    tags = [as_class_name(as_text(tag, "tags")) for tag in as_list(cells.first(*TAGS), "tags")]
    if len(tags) != len(words) or not all(tags):
        raise InputError(f"{len(words)} tokens and {sum(map(bool, tags))} tags. Give one tag for each token.")
    cells.values.asked.update(
        name for name, value in cells.values.items() if isinstance(value, list) and value == tags
    )
    return cells.example(text=text, parts=words, label=tags)


def _is_text_with_spans(cells: Cells) -> bool:
    """Whether a row has spans. Beside words with no text, an empty list is one of tags."""
    return has_spans(cells) and (
        cells.has_column("text") or not cells.has_column(*WORDS) or not cells.has_column(*TAGS)
    )
