"""Images: folders of them as rows, and a cell of any kind as the bytes of an image file."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError
from .files import Placed

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval")


def image_files(folder: Path) -> Iterator[Path]:
    """Yield the images under `folder`, in order, without hidden files and what archivers leave."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def split_folder(folder: Path, split: str | None) -> Path:
    """Return the folder of a split, `train` unless another is named; or `folder` if it is not divided into splits."""
    present = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    splits = [name for name in present if name in _SPLITS]
    # One class may be called "train" or "test". A folder of nothing but splits, or of two, holds no classes.
    others = [name for name, path in present.items() if name not in splits and any(image_files(path))]
    if split is None and (not splits or (len(splits) == 1 and others)):
        return folder
    if (split or "train") not in present:
        raise InputError(f'{folder}: no "{split or "train"}" folder. Give the path of the split that you mean.')
    return present[split or "train"]


def read_image_folder(folder: Path) -> Iterator[Placed]:
    """Yield each image with the name of the class folder that holds it."""
    for path in image_files(folder):
        if path.parent == folder:
            raise InputError(
                f"{path}: labels are missing, as this image is in no class's folder. Put each class in a folder of "
                "its own, as in train/cat/1.jpg, or list file_name and label in metadata.csv."
            )
        yield str(path), {"image": str(path.absolute()), "label": path.relative_to(folder).parts[0]}


def image_bytes(cell: Any, folder: Path) -> bytes:
    """Return a cell's image as a file's bytes. A relative path starts from `folder`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, Image.Image):
        return to_png(_upright_rgb(cell))
    if not isinstance(cell, str | os.PathLike):
        raise InputError(f'"image" holds a {type(cell).__name__}. Give a path, the bytes of a file or a PIL image.')
    try:
        return (folder / cell).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image ({error}). Correct its path, relative to the data file.") from error


def open_image(data: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _upright_rgb(image)
    except Image.DecompressionBombError as error:
        raise InputError(f"the image has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(
            "the image is damaged, or of an unknown kind. Save it as JPEG or PNG, or remove it."
        ) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # As a viewer shows it; the colour under a clear pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
