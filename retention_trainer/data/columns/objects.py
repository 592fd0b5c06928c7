"""Rows of an image and the objects in it."""

import math
from typing import Any

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, as_class_name, as_text
from ..files.orientation import Orientation, Size, recorded_size
from ..nested import as_number, without_nulls
from .labelled import IMAGE, image_of
from .lists import parsed

_BOXES = ("bbox", "boxes", "bboxes")
_CLASSES = ("category", "categories", "label", "labels", "category_id")
#: The marks of a box that the benchmarks do not score, with what each says of it.
_UNSCORED = {"iscrowd": "marks a crowd", "is_crowd": "marks a crowd", "difficult": "is marked as difficult"}
#: Keys that say what a box's four numbers are, and for each of their values whether those are its corners.
_MODES = ("bbox_mode", "bbox_format", "box_mode", "box_format")
_ARE_CORNERS = dict.fromkeys(("xyxy", "xyxy_abs", "pascal_voc", "voc", "0"), True)
_ARE_CORNERS |= dict.fromkeys(("xywh", "xywh_abs", "coco", "1"), False)
_FRAMES = ("upright", "stored", "shares")
_LAYOUT = 'Give "objects" as {"bbox": [[x, y, width, height], ...], "category": [NAME, ...]}, in pixels.'


def image_with_objects(cells: Cells) -> Example:
    """Read an image with a label of `[class, x, y, width, height]` for each object, in upright pixels."""
    size = recorded_size(*(cells.values.get(side, cells.values.get(f"image_{side}")) for side in ("width", "height")))
    frame = as_text(cells.values.get("box_frame"), "box_frame").strip()
    if not cells.has_column("objects"):
        return cells.unlabelled("objects", [*IMAGE, "width", "height", "box_frame"], payload=image_of(cells))
    example = cells.example(payload=(image := image_of(cells)), label=(found := []), bad_boxes=(bad := []))
    objects = []
    for one in _objects(parsed(cells.values.get("objects") or [])):
        name, box = _name_and_box({key: cells.values.get(key) for key in _MODES} | without_nulls(one))
        if marks := [meaning for mark, meaning in _UNSCORED.items() if as_number(one.get(mark)) == 1]:
            example.remarks.add(f"a box that {marks[0]} is left out.")
        elif min(box[2:]) <= 0:
            bad.append(f"the box of {name} has no width or no height.")
        else:
            objects.append((name, _around_rotated(box, one.get("rotation"))))
    if not objects:
        return example
    orientation = Orientation.of(image)
    width, height = orientation.upright
    boxes = _on_upright([box for _, box in objects], orientation, size, frame, example.remarks)
    if max(map(max, boxes)) <= 1 < min(width, height):
        raise InputError(f"the image has {width}x{height} pixels, and the boxes are in shares of it. {_LAYOUT}")
    for (name, _), (x, y, across, down) in zip(objects, boxes, strict=True):
        if x >= width or y >= height or x + across <= 0 or y + down <= 0:
            bad.append(f"the box of {name} at {x:g}, {y:g} lies outside the image of {width}x{height} pixels.")
            continue
        if x + across > 1.1 * width or y + down > 1.1 * height:
            example.remarks.add("a box runs far past the image, and is cut. Is it x, y, width and height?")
        found.append([name, x, y, across, down])
    return example


def _on_upright(
    boxes: list[list[float]], orientation: Orientation, recorded: Size | None, frame: str, remarks: set[str]
) -> list[list[float]]:
    """Move boxes from the image that they were drawn on to the one that the model sees."""
    if frame and frame not in _FRAMES:
        raise InputError(f'"box_frame" is "{frame}". Use one of: {", ".join(_FRAMES)}.')
    if frame == "shares":
        return [_scaled(box, (1, 1), orientation.upright) for box in boxes]
    if not (frame := frame or orientation.frame_of(recorded) or "") and orientation.turns:
        remarks.add(
            "the image is turned or mirrored by its EXIF tag, and its boxes are taken as drawn on it upright. If they "
            'are on its pixels as stored, add "box_frame": "stored" to the row, or to COCO\'s entry for the image.'
        )
    actual = orientation.stored if frame == "stored" else orientation.upright
    if recorded and recorded != actual:
        if _have_one_shape(recorded, actual[::-1]) and not _have_one_shape(recorded, actual):
            raise UnusableRow(
                f"the image has {actual[0]}x{actual[1]} pixels and is recorded as {recorded[0]:g}x{recorded[1]:g}, "
                "and no EXIF tag says which way it was turned. Use the image that was labelled, or correct the size."
            )
        remarks.add("the image is not of its recorded width and height, so its boxes are scaled to fit.")
        boxes = [_scaled(box, recorded, actual) for box in boxes]
    return list(map(orientation.turned, boxes)) if frame == "stored" else boxes


def _have_one_shape(one: Size, other: Size) -> bool:
    return math.isclose(one[0] * other[1], one[1] * other[0], rel_tol=0.01)


def _scaled(box: list[float], old: Size, new: Size) -> list[float]:
    return [value * new[axis % 2] / old[axis % 2] for axis, value in enumerate(box)]


def _around_rotated(box: list[float], degrees: Any) -> list[float]:
    """Return the upright box around one that is rotated about its centre, as CVAT records it."""
    if not math.isfinite(angle := math.radians(as_number(degrees or 0))):
        raise InputError(f'an object\'s "rotation" is {degrees}. Give it in degrees.')
    if not angle:
        return box
    (x, y, width, height), cos, sin = box, abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cos + height * sin, width * sin + height * cos
    return [x + (width - across) / 2, y + (height - down) / 2, across, down]


def _objects(given: Any) -> list[dict[str, Any]]:
    """Return a mapping for each object, given those or a mapping of lists."""
    if isinstance(given, dict):
        keys = (*_BOXES, *_CLASSES, *_UNSCORED, "rotation")
        columns = {key: parsed(given[key]) for key in (*keys, *_MODES) if given.get(key) is not None}
        shared = {key: columns.pop(key) for key in _MODES if not isinstance(columns.get(key, []), list)}
        if not all(isinstance(one, list) for one in columns.values()) or len({*map(len, columns.values())}) != 1:
            raise InputError(f"the lists of boxes and of classes differ in length, or are missing. {_LAYOUT}")
        given = [shared | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not isinstance(given, list) or not all(isinstance(one, dict) for one in given):
        raise InputError(f'"objects" is not a list of objects. {_LAYOUT}')
    return given


def _name_and_box(one: dict[str, Any]) -> tuple[str, list[float]]:
    box, name = (next((one[key] for key in keys if key in one), None) for keys in (_BOXES, _CLASSES))
    box = list(map(as_number, box)) if isinstance(box := parsed(box), list) else []
    if not (name := as_class_name(as_text(name, "category"))) or len(box) != 4 or not all(map(math.isfinite, box)):
        raise InputError(f"an object has no class, or no box of four numbers. {_LAYOUT}")
    mode = next((str(one[key]).lower() for key in _MODES if one.get(key) not in (None, "")), "xywh")
    if mode not in _ARE_CORNERS:
        raise InputError(f'the boxes\' format is "{mode}", and only xywh and xyxy are read. {_LAYOUT}')
    return name, [*box[:2], box[2] - box[0], box[3] - box[1]] if _ARE_CORNERS[mode] else box
