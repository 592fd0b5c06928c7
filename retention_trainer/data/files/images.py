"""Images: folders of them as rows, and a cell of any kind as the bytes of an image file."""

import io
import os
import re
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

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 2**29
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
_STRAY = (".", "__MACOSX", "@eaDir")
_SPLIT = re.compile(r"(?<![a-z])(?:(train|test)(?:ing)?|(val)(?:id|idation)?|(dev|eval))(?![a-z])")


def image_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images under `folder`, in order, without hidden files and what archivers leave."""
    if (real := folder.resolve()) in above:  # A link back to a folder that is being read.
        return
    names, folders = _listing(folder)
    yield from (folder / name for name in names)
    for inner in folders:
        yield from image_files(inner, (*above, real))


def _listing(folder: Path) -> tuple[list[str], list[Path]]:
    """Return the names of a folder's own images, and its folders."""
    try:
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if not entry.name.startswith(_STRAY))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give a folder that can be read.") from error
    images = [name for name, is_folder in found if not is_folder and name.lower().endswith(IMAGE_SUFFIXES)]
    return images, [folder / name for name, is_folder in found if is_folder]


def _image_folders(folder: Path) -> list[Path]:
    return [inner for inner in _listing(folder)[1] if any(image_files(inner, (folder.resolve(),)))]


def _split_in(name: str) -> str | None:
    """Return the split that a name such as `Validation` or `seg_train` speaks of."""
    match = _SPLIT.search(name.lower())
    return match and next(filter(None, match.groups()))


def split_folder(folder: Path, split: str | None) -> Path:
    """Return the folder of a split, `train` unless another is named; or `folder` if it is not divided into splits."""
    present = _image_folders(folder)
    splits = [path for path in present if _SPLIT.fullmatch(path.name.lower())]
    if len({_split_in(path.name) for path in present} - {None}) > 1 and all(_split_in(path.name) for path in present):
        splits = present
    # One class among others may be called "train" or "test". It holds images, where a split would hold classes.
    is_class = len(splits) == 1 and len(present) > 1 and _listing(splits[0])[0]
    if split is None and (not splits or is_class):
        return folder
    wanted = (split or "train").lower()
    found = [path for path in present if path.name.lower() == wanted]
    found = found or [path for path in splits if _split_in(path.name) == _split_in(wanted)]
    if len(found) != 1:
        raise InputError(
            f'{folder}: no one "{wanted}" folder (found {", ".join(path.name for path in present[:8])}). '
            "Give the path of the split that you mean."
        )
    return found[0]


def read_image_folder(folder: Path, needs_labels: bool = True) -> Iterator[Placed]:
    """Yield each image with the name of the class folder that holds it."""
    if (loose := _listing(folder)[0]) and not needs_labels:
        yield from ((_place(path), {"image": str(path.absolute())}) for path in image_files(folder))
        return
    if loose:
        raise InputError(
            f"{folder / loose[0]}: labels are missing, as this image is in no class's folder. Put each class in a "
            "folder of its own, as in train/cat/1.jpg, or list file_name and label in a metadata.csv beside it."
        )
    classes = _image_folders(folder)
    # An archive often unpacks to one wrapping folder, whose name would become the label of every image.
    if len(classes) == 1 and not _listing(classes[0])[0] and len(_image_folders(classes[0])) > 1:
        raise InputError(
            f"{folder}: it holds only {classes[0].name}, which holds only folders. If those are the classes or the "
            f"splits, give the path {classes[0]}. If it is one class, move its images directly into it."
        )
    for inner in classes:
        for path in image_files(inner, (folder.resolve(),)):
            yield _place(path), {"image": str(path.absolute()), "label": inner.name}


def _place(path: Path) -> str:
    return str(path).encode(errors="replace").decode()  # The report must be able to write it.


def image_bytes(cell: Any, folder: Path) -> bytes:
    """Return a cell's image as a file's bytes. A relative path starts from `folder`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, Image.Image):
        with _decoding():
            return to_png(_upright_rgb(cell))
    if not isinstance(cell, str | os.PathLike):
        raise InputError(f'"image" holds a {type(cell).__name__}. Give a path, the bytes of a file or a PIL image.')
    try:
        if (size := (folder / cell).stat().st_size) <= MAX_IMAGE_BYTES:
            return (folder / cell).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image ({error}). Correct its path, relative to the data file.") from error
    raise InputError(f"the image has {size:,} bytes, and the most is {MAX_IMAGE_BYTES:,}. Scale it down.")


def open_image(data: bytes) -> Image.Image:
    with _decoding(), Image.open(io.BytesIO(data)) as image:
        return _upright_rgb(image)


@contextmanager
def _decoding() -> Iterator[None]:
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
    if image.has_transparency_data:  # Put it on white, as a viewer does: the colour under a clear pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
