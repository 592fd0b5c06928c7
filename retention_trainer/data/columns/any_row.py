"""A row for the user's own loss function, whatever its columns, as JSON and back."""

import base64
import io
import json
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from ...errors import InputError, ignoring
from ..files.images import IMAGE_SUFFIXES, image_bytes
from ..files.lines import Record

#: The one key of a JSON object that stands for an image, and of one that stands for bytes.
_IMAGE, _BYTES = "<image>", "<bytes>"


def row_as_json(row: Record, folder: Path) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, Image.Image) or _is_stored_image(value):
            return {_IMAGE: base64.b64encode(_image_file(value, folder)).decode()}
        if isinstance(value, bytes):
            return {_BYTES: base64.b64encode(value).decode()}
        if isinstance(value, dict):
            return {key: plain(own) for key, own in value.items()}
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    try:
        return json.dumps(plain(row), sort_keys=True).encode()
    except TypeError as error:
        raise InputError(f"{error}. For row_loss, rows hold text, numbers, lists, arrays and images.") from error


def row_from_json(payload: bytes) -> Record:
    def restored(value: dict[str, Any]) -> Any:
        if value.keys() == {_IMAGE}:
            return Image.open(io.BytesIO(base64.b64decode(value[_IMAGE])))
        return base64.b64decode(value[_BYTES]) if value.keys() == {_BYTES} else value

    return json.loads(payload, object_hook=restored)


def _image_file(image: Any, folder: Path) -> bytes:
    """Return an image as a file. It keeps its mode, since it may be a mask or a map of depths. TIFF has them all."""
    if not isinstance(image, Image.Image):
        return image_bytes(image, folder)
    image.save(file := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def _is_stored_image(value: Any) -> bool:
    """Whether a cell is an image as `datasets` stores it: bytes and a path, which a recording also has."""
    if not isinstance(value, dict) or value.keys() != {"bytes", "path"}:
        return False
    if value["bytes"] is None:
        return str(value["path"]).lower().endswith(IMAGE_SUFFIXES)
    with ignoring(UnidentifiedImageError):
        return bool(Image.open(io.BytesIO(value["bytes"])))
    return False
