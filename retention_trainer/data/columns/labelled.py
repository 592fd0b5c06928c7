"""Rows that pair a text or an image with classes or a score, or an image with a caption."""

from collections.abc import Callable
from operator import index
from typing import Any

import safetensors.torch
import torch

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, Unlabelled, as_class_name, as_text
from ..files.stored import NO_LABEL
from ..token_columns import TokenColumns
from ..urls import linked_image
from .flags import Flag, read_flags

LABEL = ("label", "labels")
IMAGE = ("image", "img", "file_name", "image_file_name")
_TEXT: tuple[str, ...] = ("text", "sentence", "sentence1", "premise")
_PAIR: tuple[str, ...] = ("text_pair", "sentence2", "hypothesis")
#: Other names of a pair's two texts, as in GLUE and SuperGLUE.
_PAIRS = (
    *(("question", "sentence"), ("question", "passage"), ("question1", "question2"), ("text1", "text2")),
    *(("text_a", "text_b"), ("sentence_a", "sentence_b")),
)
_SECOND_TEXTS = (
    "context",
    "passage",
    "question",
    "query",
    "aspect",
    "text2",
    "text_2",
    "text_b",
    "sentence_2",
    *_PAIR,
)
_CAPTION = ("caption", "text")
#: Reads a label from a row's cells, given whether the row is encoded. It returns `None` for a row that has none.
LabelReader = Callable[[Cells, bool], str | int | list[Any] | None]


def read_label(cells: Cells, is_encoded: bool) -> str | int | list[Any]:
    """Return a class's name, its number in an encoded row, or a list of either."""
    if flags := labels_by_column(cells, least=2):
        return flags
    if (value := cells.first(*LABEL)) is NO_LABEL:
        raise Unlabelled
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list):
        return [one if is_plain_number(one) else as_class_name(as_text(one, "label")) for one in value]
    if is_encoded and not isinstance(value, float):
        try:
            return int(index(value))
        except TypeError as error:
            raise InputError(
                "the row is encoded, so its label must be the number of one of the model's classes."
            ) from error
    if not (name := as_class_name(as_text(value, "label"))):
        raise UnusableRow('"label" is empty. Fill it in, or remove the row.')
    return name


def read_optional_label(cells: Cells, is_encoded: bool) -> str | int | list[Any] | None:
    """Return the label as `read_label` does, or `None` if the row has no column of labels."""
    return read_label(cells, is_encoded) if cells.has_column(*LABEL) else labels_by_column(cells, least=2) or None


def labels_by_column(cells: Cells, least: int) -> list[Flag] | None:
    """Return the row's labels if they have a column each. See `read_flags`."""
    if cells.has_column(*LABEL) and not cells.label_columns:
        return None
    return read_flags(cells, [*_TEXT, *_PAIR, *IMAGE], least)


def is_plain_number(value: Any) -> bool:
    """Whether a value is a number, and not a `ClassLabel`'s, which has a name."""
    return isinstance(value, int | float) and not hasattr(value, "name")


def labelled_text(cells: Cells, label_of: LabelReader = read_label) -> Example:
    if "input_ids" in cells.values and "text" not in cells.columns:
        return _labelled(cells, label_of, tokenised=TokenColumns(cells.as_lists()), is_encoded=True)
    firsts, seconds = _TEXT, _PAIR
    if not cells.has_column("text", *_PAIR):
        firsts, seconds = next(
            (((a,), (b,)) for a, b in _PAIRS if cells.has_column(a) and cells.has_column(b)), (_TEXT, _PAIR)
        )
    text = as_text(cells.first(*firsts), "text")
    if not text.strip():
        raise UnusableRow('"text" is empty. Fill it in, or remove the row.')
    pair = next((cells.values[name] for name in seconds if name in cells.values), "")
    example = _labelled(cells, label_of, text=text, text_pair=as_text(pair, "text_pair") or None)
    cells.refuse(cells.left_out(_SECOND_TEXTS, text), "To read it as the second text, add columns: {text_pair: NAME}.")
    return example


def labelled_image(cells: Cells, label_of: LabelReader = read_label) -> Example:
    if "pixel_values" in cells.values:
        pixels = torch.as_tensor(cells.values["pixel_values"], dtype=torch.float32).contiguous()
        return _labelled(cells, label_of, payload=safetensors.torch.save({"pixel_values": pixels}), is_encoded=True)
    return _labelled(cells, label_of, payload=image_of(cells))


def _labelled(cells: Cells, label_of: LabelReader, **parts: Any) -> Example:
    cells.refuse_weights()
    if (label := label_of(cells, parts.get("is_encoded", False))) is None:
        return _unlabelled(cells, "label", **parts)
    return cells.example(label=label, **parts)


def _unlabelled(cells: Cells, wanted: str, **parts: Any) -> Example:
    """Return a row that can be protected, and whose flaw says what it lacks to be learnt."""
    example = cells.unlabelled("label", (), **parts)
    example.flaw = (
        f'no "{wanted}" (found {cells.found}). Add it, or map the column that holds it, as in columns: '
        f"{{{wanted}: NAME}}."
    )
    return example


def captioned_image(cells: Cells) -> Example:
    if "pixel_values" in cells.values:
        raise InputError("the row is encoded, and the contrastive objective takes raw rows. Give the image itself.")
    cells.refuse_weights()
    if not cells.has_column(*_CAPTION, *LABEL):
        return _unlabelled(cells, "caption", payload=image_of(cells))
    # A table that mixes the two kinds of row leaves one cell of each blank.
    caption, label = (
        next((as_text(cells.values[name], name).strip() for name in names if name in cells.values), "") or None
        for names in (_CAPTION, LABEL)
    )
    if caption is None and label is None:
        raise UnusableRow('"caption" and "label" are empty. Fill one in, or remove the row.')
    return cells.example(payload=image_of(cells), caption=caption, label=label)


def image_of(cells: Cells) -> bytes:
    return linked_image(cells.first(*IMAGE), cells.folder)
