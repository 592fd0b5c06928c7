"""COCO's JSON, which lists images, objects and classes apart, as a row for each image."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from ...errors import InputError
from .lines import Record


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "categories"))


def coco_rows(document: dict[str, Any], path: Path) -> list[Record]:
    objects = defaultdict(list)
    try:
        names = {one["id"]: one["name"] for one in document["categories"]}
        files = {one["id"]: str(one["file_name"]) for one in document["images"]}
        for one in document.get("annotations", ()):
            if one["image_id"] not in files or one["category_id"] not in names:
                raise InputError(f"{path}: annotation {one.get('id')} has an image or a class that is not listed.")
            own = {"bbox": one["bbox"], "category": names[one["category_id"]], "iscrowd": one.get("iscrowd")}
            objects[one["image_id"]].append(own)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: an entry lacks {error}, which COCO's format for boxes requires.") from error
    folder = _image_folder(path.absolute(), next(iter(files.values()), ""))
    return [
        {"image": str(folder / name)} | ({"objects": objects[number]} if "annotations" in document else {})
        for number, name in files.items()
    ]


def _image_folder(path: Path, first_image: str) -> Path:
    """The images of `annotations/instances_val2017.json` are in `val2017`. Other tools put them beside the file."""
    split = path.name.partition(".")[0].rpartition("_")[2]
    folders = (top / inner for top in path.parents[:2] for inner in ("", "images", split, f"images/{split}", "data"))
    return next((folder for folder in folders if (folder / first_image).is_file()), path.parent)
