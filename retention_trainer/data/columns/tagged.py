"""Rows that give each word of a text a tag."""

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, as_class_name, as_text
from ..token_columns import TokenColumns
from .lists import as_list

WORDS = ("tokens", "words")
TAGS = ("tags", "ner_tags", "labels", "label", "pos_tags", "upos")


def tagged_words(cells: Cells) -> Example:
    if "input_ids" in cells.values and not cells.has_column(*WORDS):
        record, labels = cells.as_lists(), as_list(cells.first("labels"), "labels")
        if len(labels) != len(record["input_ids"]):
            raise InputError('the row is encoded, so "labels" needs a number for each token, with -100 for no tag.')
        return cells.example(tokenised=TokenColumns(record), label=list(map(int, labels)), is_encoded=True)
    has_tags = cells.has_column(*TAGS)
    given = cells.first(*WORDS) if has_tags else cells.first(*WORDS, "text")
    words = [as_text(word, "tokens") for word in as_list(given, "tokens")]
    if not (text := as_text(" ".join(words), "tokens")).strip():
        raise UnusableRow('"tokens" is empty. Fill it in, or remove the row.')
    if not has_tags:
        return cells.unlabelled("tags", [*WORDS, "text"], text=text, parts=words)
    tags = [as_class_name(as_text(tag, "tags")) for tag in as_list(cells.first(*TAGS), "tags")]
    if len(tags) != len(words) or not all(tags):
        raise InputError(f"{len(words)} tokens and {sum(map(bool, tags))} tags. Give one tag for each token.")
    return cells.example(text=text, parts=words, label=tags)
