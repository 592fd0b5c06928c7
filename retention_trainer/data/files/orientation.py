"""Whether an image's boxes were drawn on its pixels as they are stored, or as its EXIF tag turns them."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from PIL import ExifTags, Image

from ...errors import located
from ..nested import as_number
from .images import decoding
from .lines import Record
from .paths import exists

Size = tuple[float, float]
#: How many of a source's images are opened to learn how its tool treats the tag.
_MOST_OPENED = 1000
#: For each value of the tag: whether it swaps the axes, and then whether it mirrors x and y.
_TURNS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}


@dataclass
class Orientation:
    """An image's stored size, and the steps that turn it upright."""

    stored: Size
    swaps: int = 0
    mirrors_x: int = 0
    mirrors_y: int = 0

    @classmethod
    def of(cls, file: bytes | Path) -> Self:
        with decoding(), Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            # Pillow decodes a whole PNG in case the tag follows its pixels. The base class reads the header alone.
            in_header = image.format == "PNG" and not (isinstance(file, bytes) and b"eXIf" in file)
            tags = Image.Image.getexif(image) if in_header else image.getexif()
            # A TIFF's `size` is already upright.
            size = (
                (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]) if image.format == "TIFF" else None
            )
            return cls(size or image.size, *_TURNS.get(tags.get(ExifTags.Base.Orientation, 1), ()))

    @property
    def turns(self) -> bool:
        return bool(self.swaps or self.mirrors_x or self.mirrors_y)

    @property
    def upright(self) -> Size:
        return self.stored[::-1] if self.swaps else self.stored

    def frame_of(self, recorded: Size | None) -> str | None:
        """Return "stored" or "upright", whichever has the recorded shape, or `None` if the shape cannot tell."""
        if recorded is None or not self.swaps:
            return None
        agreement = (recorded[0] - recorded[1]) * (self.stored[0] - self.stored[1])
        return "stored" if agreement > 0 else "upright" if agreement < 0 else None

    def turned(self, box: list[float]) -> list[float]:
        """Return where a box on the stored pixels lies in the upright image."""
        x, y, width, height = (box[1], box[0], box[3], box[2]) if self.swaps else box
        x = self.upright[0] - x - width if self.mirrors_x else x
        y = self.upright[1] - y - height if self.mirrors_y else y
        return [x, y, width, height]


def recorded_size(width: Any, height: Any) -> Size | None:
    """Return the size that a row records. Tools that could not open the image write nothing there, or 0."""
    size = as_number(width), as_number(height)
    return size if all(0 < side < math.inf for side in size) else None


def settle_frames(rows: list[Record]) -> None:
    """Give the rows of one export the `box_frame` that its sideways images agree on.

    The size of a square, mirrored or upside-down image cannot tell, but one tool treats all its images alike.
    """
    frames = set()
    for row in rows[:: len(rows) // _MOST_OPENED + 1]:
        if (size := recorded_size(row.get("width"), row.get("height"))) and exists(row["image"]):
            with located(row["image"]):
                frames.add(Orientation.of(Path(row["image"])).frame_of(size))
    if len(frames := frames - {None}) == 1:
        for row in rows:
            row.setdefault("box_frame", *frames)
