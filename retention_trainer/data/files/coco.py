"""COCO's JSON, which lists images, objects and classes apart, as a row for each image."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, located, require_extra
from .images import image_files
from .lines import Record
from .orientation import settle_frames
from .paths import FilesByName, exists
from .splits import split_in, split_of

_GLANCE_BYTES = 2**20


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "categories"))


def looks_like_coco(path: Path) -> bool:
    """Whether a file's two ends have COCO's keys. The whole of it may take a minute to parse."""
    if path.suffix.lower() != ".json" or not exists(path):
        return False
    with path.open("rb") as file:
        ends = file.read(_GLANCE_BYTES)
        file.seek(max(path.stat().st_size - _GLANCE_BYTES, file.tell()))
        ends = (ends + file.read()).replace(b"\0", b"")  # UTF-16 pads each ASCII letter with a zero byte.
    return all(re.search(keys, ends) for keys in (rb'"(images|annotations)"\s*:\s*\[', rb'"categor(ies|y_id)"'))


def coco_rows(document: dict[str, Any], path: Path) -> list[Record]:
    objects = defaultdict(list)
    try:
        names = {str(one["id"]): one["name"] for one in document["categories"]}
        images = {str(one["id"]): one for one in document["images"]}
        if len(images) < len(document["images"]) or any(
            names[str(c["id"])] != c["name"] for c in document["categories"]
        ):
            raise InputError(f"{path}: two images or two classes share an id, as in joined files. Give each its own.")
        for one in document.get("annotations") or ():
            if str(one["image_id"]) not in images or str(one["category_id"]) not in names:
                raise InputError(f"{path}: annotation {one.get('id')} has an image or a class that is not listed.")
            with located(f"{path}, annotation {one.get('id')}"):
                objects[str(one["image_id"])].append(_object(one, names[str(one["category_id"])]))
        listed = [str(one["file_name"]) for one in images.values()]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: an entry lacks {error}, which COCO's format for boxes requires.") from error
    with located(str(path)):
        files = _image_paths(path.absolute(), listed)
    rows = [
        {"image": str(files[name])}
        | {key: one[key] for key in ("width", "height", "box_frame") if key in one}
        | ({"objects": objects[number]} if "annotations" in document else {})
        for (number, one), name in zip(images.items(), listed, strict=True)
    ]
    settle_frames(rows)
    return rows


def _object(annotation: dict[str, Any], name: Any) -> Record:
    box, outline = annotation.get("bbox"), annotation.get("segmentation")
    own = {"bbox": box, "category": name, "iscrowd": annotation.get("iscrowd") or annotation.get("ignore")}
    if outline and not any(box or ()):
        own["bbox"] = _box_around(outline)
    elif "bbox_mode" in annotation:
        own["bbox_mode"] = annotation["bbox_mode"]
    attributes = annotation.get("attributes")
    return own | {"rotation": attributes.get("rotation") if isinstance(attributes, dict) else None}


def _box_around(outline: Any) -> list[float]:
    """Return the box of a segmentation: polygons, or a mask as its runs."""
    try:
        if isinstance(outline, dict):
            require_extra("detection", "pycocotools")
            from pycocotools import mask

            runs = mask.frPyObjects(outline, *outline["size"]) if isinstance(outline["counts"], list) else outline
            return list(mask.toBbox(runs).tolist())
        points = np.concatenate([np.ravel(part) for part in outline]).astype(float).reshape(-1, 2)
        return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise InputError('it has no "bbox", and its "segmentation" is not polygons or a mask. Add the box.') from error


def _image_paths(path: Path, names: list[str]) -> dict[str, Path]:
    """Return the file of each listed name. One that is nowhere is given beside the JSON, and refused as a row."""
    subset = path.name.partition(".")[0].rpartition("_")[2]  # `val2017`, of `annotations/instances_val2017.json`.
    folders = [top / inner for top in path.parents[:2] for inner in ("", "images", subset, f"images/{subset}", "data")]
    folder = next((one for one in folders if names and exists(one / names[0].replace("\\", "/"))), path.parent)
    files = {name: folder / name.replace("\\", "/") for name in names}
    if missing := [name for name, file in files.items() if not exists(file)]:
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        split, taken = split_in(path.stem), set(files.values())
        # Splits often number their images alike, so another split's image never stands in for a missing one.
        others = (one for one in image_files(root) if not split or split_of(one.parent, root) in (None, split))
        by_name = FilesByName(one for one in others if one not in taken)
        found = {name: file for name in missing if (file := by_name.find(name))}
        claims = Counter(found.values())
        files |= {name: file for name, file in found.items() if claims[file] == 1}
    return files
