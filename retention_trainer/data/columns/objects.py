"""Rows of an image and the objects in it."""

import math
from typing import Any

from ...errors import InputError
from ..examples import Cells, Example, as_class_name, as_text
from .labelled import IMAGE, image_of
from .lists import parsed

_BOXES = ("bbox", "boxes", "bboxes")
_CLASSES = ("category", "categories", "label", "labels", "category_id")
_LAYOUT = 'Give "objects" as {"bbox": [[x, y, width, height], ...], "category": [NAME, ...]}, in pixels.'


def image_with_objects(cells: Cells) -> Example:
    """The label lists each object as `[class, x, y, width, height]`."""
    if not cells.has_column("objects"):
        return cells.unlabelled("objects", IMAGE, payload=image_of(cells))
    example = cells.example(payload=image_of(cells), label=(found := []))
    for one in _objects(parsed(cells.values.get("objects") or [])):
        box, name = (next((one[key] for key in keys if key in one), None) for keys in (_BOXES, _CLASSES))
        if not as_text(name, "category").strip() or box is None or not _is_box(box := parsed(box)):
            raise InputError(f"an object has no class, or no box of four numbers. {_LAYOUT}")
        if one.get("iscrowd"):
            example.remarks.add("a box that marks a crowd is left out.")
        elif min(box[2:]) <= 0:
            example.remarks.add("a box with no width or no height is left out.")
        else:
            found.append([as_class_name(as_text(name, "category")), *map(float, box)])
    return example


def _objects(given: Any) -> list[dict[str, Any]]:
    """Return a mapping for each object, given those or a mapping of lists."""
    if isinstance(given, dict):
        columns = {key: parsed(given[key]) for key in (*_BOXES, *_CLASSES, "iscrowd") if given.get(key) is not None}
        if not all(isinstance(one, list) for one in columns.values()) or len({*map(len, columns.values())}) != 1:
            raise InputError(f"the lists of boxes and of classes differ in length, or are missing. {_LAYOUT}")
        given = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not isinstance(given, list) or not all(isinstance(one, dict) for one in given):
        raise InputError(f'"objects" is not a list of objects. {_LAYOUT}')
    return given


def _is_box(box: Any) -> bool:
    return (
        isinstance(box, list) and len(box) == 4 and all(isinstance(n, int | float) and math.isfinite(n) for n in box)
    )
