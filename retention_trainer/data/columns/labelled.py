"""Rows that pair a text or an image with classes or a score, or an image with a caption."""

from collections.abc import Callable
from operator import index
from typing import Any

import safetensors.torch
import torch

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, as_class_name, as_text
from ..token_columns import TokenColumns
from ..urls import linked_image

LABEL = ("label", "labels")
IMAGE = ("image", "img", "file_name")
_TEXT, _PAIR = ("text", "sentence", "sentence1", "premise"), ("text_pair", "sentence2", "hypothesis")
_CAPTION = ("caption", "text")
#: From a row's cells, and whether it is encoded, to its label. `None` is for a row that has none.
LabelReader = Callable[[Cells, bool], str | int | list[Any] | None]


def read_label(cells: Cells, is_encoded: bool) -> str | int | list[Any]:
    """Return a class's name, its number in an encoded row, or a list of either."""
    value = cells.first(*LABEL)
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


def is_plain_number(value: Any) -> bool:
    """Whether a value is a number, and not a `ClassLabel`'s, which has a name."""
    return isinstance(value, int | float) and not hasattr(value, "name")


def labelled_text(cells: Cells, label_of: LabelReader = read_label) -> Example:
    if "input_ids" in cells.values and "text" not in cells.columns:
        return _labelled(cells, label_of, tokenised=TokenColumns(cells.as_lists()), is_encoded=True)
    text = as_text(cells.first(*_TEXT), "text")
    if not text.strip():
        raise UnusableRow('"text" is empty. Fill it in, or remove the row.')
    pair = next((cells.values[name] for name in _PAIR if name in cells.values), "")
    return _labelled(cells, label_of, text=text, text_pair=as_text(pair, "text_pair") or None)


def labelled_image(cells: Cells, label_of: LabelReader = read_label) -> Example:
    if "pixel_values" in cells.values:
        pixels = torch.as_tensor(cells.values["pixel_values"], dtype=torch.float32).contiguous()
        return _labelled(cells, label_of, payload=safetensors.torch.save({"pixel_values": pixels}), is_encoded=True)
    return _labelled(cells, label_of, payload=image_of(cells))


def _labelled(cells: Cells, label_of: LabelReader, **parts: Any) -> Example:
    if (label := label_of(cells, parts.get("is_encoded", False))) is None:
        return cells.unlabelled("label", [*_TEXT, *_PAIR, *IMAGE], **parts)
    return cells.example(label=label, **parts)


def captioned_image(cells: Cells) -> Example:
    if "pixel_values" in cells.values:
        raise InputError("the row is encoded, and the contrastive objective takes raw rows. Give the image itself.")
    cells.first(*_CAPTION, *LABEL)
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
