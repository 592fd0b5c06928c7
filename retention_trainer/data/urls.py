"""Images that a row gives as a URL. Only one that holds the image itself is read: nothing is ever fetched."""

import base64
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import InputError
from .files.images import image_bytes

_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)


def linked_image(cell: Any, folder: Path) -> bytes:
    """Return a cell's image as `image_bytes` does. The cell may also be a URL, or OpenAI's `{"url": ...}`."""
    if isinstance(cell, dict) and cell.get("url") and not (cell.get("bytes") or cell.get("path")):
        cell = cell["url"]
    if isinstance(cell, str) and (header := _DATA_URL.match(cell)):
        try:
            return base64.b64decode(unquote(cell[header.end() :]) + "==", altchars="-_")
        except ValueError as error:
            raise InputError("the image's data: URL is not valid base64. Encode the file again.") from error
    if isinstance(cell, str) and re.match(r"\w\w+://", cell):
        raise InputError("the image is a URL, and none is fetched. Download it, and give its path or a data: URL.")
    return image_bytes(cell, folder)
