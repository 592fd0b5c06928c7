"""Images: folders of them as rows, and a cell of any kind as the bytes of an image file."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ...errors import InputError
from .lines import Placed
from .paths import files_under, listed_path, listing, place_of
from .splits import SPLIT, split_in

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 2**29
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def image_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images under `folder`, in order, without hidden files and what archivers leave."""
    return filter(is_image, files_under(folder, above))


def _loose_images(folder: Path) -> list[Path]:
    return list(filter(is_image, listing(folder)[0]))


def _image_folders(folder: Path) -> list[Path]:
    return [inner for inner in listing(folder)[1] if any(image_files(inner, (folder.resolve(),)))]


def split_folder(folder: Path, split: str | None) -> Path:
    """Return the folder of a split, `train` unless another is named; or `folder` if it is not divided into splits."""
    present = _image_folders(folder)
    splits = [path for path in present if SPLIT.fullmatch(path.name.lower())]
    if len({split_in(path.name) for path in present} - {None}) > 1 and all(split_in(path.name) for path in present):
        splits = present
    # One class among others may be called "train" or "test". It holds images, where a split would hold classes.
    is_class = len(splits) == 1 and len(present) > 1 and _loose_images(splits[0])
    if split is None and (not splits or is_class):
        return folder
    wanted = (split or "train").lower()
    found = [path for path in present if path.name.lower() == wanted]
    found = found or [path for path in splits if split_in(path.name) == split_in(wanted)]
    if len(found) != 1:
        raise InputError(
            f'{folder}: no one "{wanted}" folder (found {", ".join(path.name for path in present[:8])}). '
            "Give the path of the split that you mean."
        )
    return found[0]


def read_image_folder(folder: Path, needs_labels: bool = True) -> Iterator[Placed]:
    """Yield each image with the name of the class folder that holds it."""
    if (loose := _loose_images(folder)) and not needs_labels:
        yield from ((place_of(path), {"image": str(path.absolute())}) for path in image_files(folder))
        return
    if loose:
        raise InputError(
            f"{loose[0]}: labels are missing, as this image is in no class's folder. Put each class in a "
            "folder of its own, as in train/cat/1.jpg, or list file_name and label in a metadata.csv beside it."
        )
    classes = _image_folders(folder)
    # An archive often unpacks to one wrapping folder, whose name would become the label of every image.
    if len(classes) == 1 and not _loose_images(classes[0]) and len(_image_folders(classes[0])) > 1:
        raise InputError(
            f"{folder}: it holds only {classes[0].name}, which holds only folders. If those are the classes or the "
            f"splits, give the path {classes[0]}. If it is one class, move its images directly into it."
        )
    for inner in classes:
        for path in image_files(inner, (folder.resolve(),)):
            yield place_of(path), {"image": str(path.absolute()), "label": inner.name}


def image_bytes(cell: Any, folder: Path) -> bytes:
    """Return a cell's image as a file's bytes. A relative path starts from `folder`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, Image.Image):
        with decoding():
            return to_png(_upright_rgb(cell))
    if not isinstance(cell, str | os.PathLike):
        raise InputError(f'"image" holds a {type(cell).__name__}. Give a path, the bytes of a file or a PIL image.')
    try:
        if (size := (path := listed_path(folder, cell)).stat().st_size) <= MAX_IMAGE_BYTES:
            return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image ({error}). Correct its path, relative to the data file.") from error
    raise InputError(f"the image has {size:,} bytes, and the most is {MAX_IMAGE_BYTES:,}. Scale it down.")


def open_image(data: bytes) -> Image.Image:
    with decoding(), Image.open(io.BytesIO(data)) as image:
        return _upright_rgb(image)


@contextmanager
def decoding() -> Iterator[None]:
    """Turn Pillow's errors into an `InputError`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"the image has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError, TypeError, struct.error) as error:
        raise InputError(
            "the image is damaged, or of an unknown kind. Save it as JPEG or PNG, or remove it."
        ) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # Known from the header, before any pixel is decoded.
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16 bits to white, and fractions to black.
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise InputError("the image has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        is_deep = image.mode != "I" or pixels.max() > 255
        image = Image.fromarray((pixels >> 8 if is_deep else pixels).astype(np.uint8))
    # Put a transparent image on white, as a viewer does: the colour under a clear pixel is arbitrary.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
