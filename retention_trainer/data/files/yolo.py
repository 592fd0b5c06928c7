"""YOLO's folders: a text file of boxes for each image, and the classes' names in `data.yaml` or in a list."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ...errors import InputError, located
from .decoding import open_text, warn_once
from .images import image_files, is_image
from .lines import Placed, Record, listed_lines
from .paths import FilesByName, exists, listing, place_of, tails
from .splits import SPLIT, of_split, split_in

YAML = (".yaml", ".yml")
_NAME_LISTS = re.compile(r"classes\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_LABEL_LINE = re.compile(rb"\W*\d[\d.]*(\s+[-+.,\deE]+){4}")


@dataclass
class _Classes:
    source: Path
    names: dict[str, str]
    #: Whether the numbers after a box are keypoints. Otherwise a longer line is a polygon.
    has_keypoints: bool = False


def read_yolo_config(path: Path, split: str | None) -> Iterator[Placed]:
    """Return the rows of a split of a `data.yaml`."""
    if (config := _config(path)) is None:
        raise InputError(f'{path}: it has no "names", so it is not a YOLO data.yaml. Give a file of rows.')
    return _rows(_configured_images(path, config, split), _classes(path))


def open_yolo(folder: Path, files: list[Path], split: str | None) -> tuple[Iterator[Placed], list[Path]] | None:
    """Return a split's rows and the files that they account for, if `files` are in this format."""
    images = list(filter(is_image, files))
    if not (labels := list(filter(None, map(_label_file, images)))):
        return None
    sources = _naming_files(files)
    first = next(filter(None, (label.read_bytes().replace(b"\0", b"").strip() for label in labels)), b"")
    if not sources and not _LABEL_LINE.match(first):
        return None  # A text beside an image may also be its caption.
    above = (file for parent in folder.absolute().parents[:2] for file in _naming_files(listing(parent)[0]))
    if not (source := next(chain(sources, above), None)):
        raise InputError(f"{folder}: its YOLO labels have no names. Add a data.yaml, or classes.txt with one a line.")
    lists = [
        file
        for file in files
        if file.parent == folder and file.suffix == ".txt" and SPLIT.fullmatch(file.stem.lower())
    ]
    if sources and source.suffix in YAML and (config := _config(source)) and any(map(SPLIT.fullmatch, config)):
        images = _configured_images(source, config, split)
        lists += (file for file in files if file.suffix == ".txt" and file.name in str(config))
    elif lists:
        images = [image for file in of_split(folder, lists, split) for image in _listed_images(file, folder)]
    else:
        folders = set(of_split(folder, dict.fromkeys(image.parent for image in images), split))
        images = [image for image in images if image.parent in folders]
    # The labels of other splits are accounted for too. Those that have no image are not.
    known = [*sources, *lists, *labels]
    return _rows(images, _classes(source)), known


def _naming_files(files: list[Path]) -> list[Path]:
    """Return the files that name the classes: any `data.yaml` first, and then the highest."""
    found = (file for file in files if (_config(file) if file.suffix in YAML else _NAME_LISTS.fullmatch(file.name)))
    return sorted(found, key=lambda file: (file.suffix not in YAML, len(file.parts)))


def _config(path: Path) -> dict[str, Any] | None:
    with open_text(path) as file:
        try:
            config = yaml.load(file, yaml.BaseLoader)  # This loader keeps a class named `no` or `007` as typed.
        except yaml.YAMLError as error:
            raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())}). Mend it.") from error
    return config if isinstance(config, dict) and config.get("names") else None


def _classes(path: Path) -> _Classes:
    config = _config(path) if path.suffix.lower() in YAML else None
    names = config["names"] if config else [text for _, text in listed_lines(path)]
    if not isinstance(names, list | dict):
        raise InputError(f'{path}: "names" is not a list. Write it as names: [cat, dog].')
    numbered = names if isinstance(names, dict) else {str(number): name for number, name in enumerate(names)}
    if not config and all(name.split()[:-1][:1] == [number] for number, name in numbered.items()):  # As in `0 cat`.
        numbered = {number: name.split(maxsplit=1)[1] for number, name in numbered.items()}
    return _Classes(path, numbered, "kpt_shape" in (config or ()))


def _configured_images(path: Path, config: dict[str, Any], split: str | None) -> list[Path]:
    splits = [key for key, value in config.items() if SPLIT.fullmatch(key) and value not in ("", "null", "~")]
    key = next((key for key in splits if split_in(key) == split_in(split or "train")), None)
    if key is None:
        raise InputError(
            f'{path}: no split "{split or "train"}" (found {", ".join(splits) or "none"}). Name one, as in '
            f"{path.name}@val."
        )
    images: list[Path] = []
    for entry in map(str, config[key] if isinstance(config[key], list) else [config[key]]):
        root = path.parent / str(config.get("path", ""))
        # `path` is often another machine's, and Roboflow writes `../train/images` for the `train/images` beside it.
        candidates = [root / entry, *tails(path.parent, f"{config.get('path', '')}/{entry}")]
        if not (found := next(filter(exists, candidates), None)):
            raise InputError(f'{path}: {key} is "{entry}", which is not there. Give it from this file\'s folder.')
        images += image_files(found) if found.is_dir() else _listed_images(found, path.parent)
    return images


def _listed_images(path: Path, root: Path) -> Iterator[Path]:
    by_name = FilesByName(image_files(root))
    for place, name in listed_lines(path):
        with located(place):
            if not (found := path.parent / name if exists(path.parent / name) else by_name.find(name)):
                raise InputError(f'"{name}" is not under {root}. Add the image, or remove the line.')
        yield found


def _label_file(image: Path) -> Path | None:
    """Return an image's labels: in `labels` where it is in `images`, or else beside it."""
    beside = image.absolute().with_suffix(".txt")
    top = next((parent for parent in beside.parents if parent.name.lower() in ("images", "jpegimages")), None)
    apart = [top.with_name(name) / beside.relative_to(top) for name in ("labels", "Labels")] if top else []
    return next(filter(exists, [*apart, beside]), None)


def _rows(images: list[Path], classes: _Classes) -> Iterator[Placed]:
    labels = list(map(_label_file, images))
    if not any(labels):
        raise InputError(
            f"{classes.source}: none of its {len(images)} images has a label file. Put that of images/a.jpg in "
            "labels/a.txt, or beside the image."
        )
    if bare := [image for image, label in zip(images, labels, strict=True) if not label]:
        warn_once(
            f"{len(bare)} images, such as {place_of(bare[0])}, have no label file, and are taken for background."
        )
    for image, label in zip(images, labels, strict=True):
        objects = []
        for place, text in listed_lines(label) if label else ():
            with located(place):
                objects.append(_object(text, classes))
        yield place_of(image), {"image": str(image.absolute()), "box_frame": "shares", "objects": objects}


def _object(text: str, classes: _Classes) -> Record:
    try:
        number, *values = map(float, text.replace(",", ".").split())
    except ValueError as error:
        raise InputError("not a line of numbers. Write CLASS X_CENTRE Y_CENTRE WIDTH HEIGHT.") from error
    if (name := classes.names.get(f"{number:g}")) is None:
        raise InputError(f"class {number:g} is not among the {len(classes.names)} of {classes.source}. Count from 0.")
    if len(values) == 4 or (classes.has_keypoints and len(values) > 4):
        x, y, width, height = values[:4]
        return {"bbox": [x - width / 2, y - height / 2, width, height], "category": name}
    if len(values) < 6 or len(values) % 2:
        raise InputError(
            f"{len(values)} numbers follow the class, where a box has 4 and a polygon has pairs. Remove any "
            "confidence, angle or track; for keypoints, give kpt_shape in data.yaml."
        )
    xs, ys = values[::2], values[1::2]
    return {"bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)], "category": name}
