"""From stored images to a model's pixels, with the target's augmentation."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import datasets
import safetensors.torch
import torch
from PIL import Image, ImageEnhance, ImageOps

from ..data.examples import Example
from ..data.files.images import open_image
from ..errors import InputError
from .base import Objective
from .rows import Row, tensors_in

#: The first byte of a payload that is an image's file. Otherwise the payload holds the pixels, as a tensor.
_FILE = b"F"


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()  # torch's generator, which checkpoints restore.


def _crop(image: Image.Image) -> Image.Image:
    width, height = (side * _uniform(0.75, 1) for side in image.size)
    left, top = _uniform(0, image.width - width), _uniform(0, image.height - height)
    return image.resize(image.size, box=(left, top, left + width, top + height))


def _flip(image: Image.Image) -> Image.Image:
    return ImageOps.mirror(image) if _uniform(0, 1) < 0.5 else image


def _color(image: Image.Image) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(_uniform(0.7, 1.3))
    return image


class ImageProcessing:
    """Keeps an image as it was given, so that every reading of a protected row sees the same pixels."""

    features: ClassVar[dict[str, Any]] = {"payload": datasets.Value("binary"), "training": datasets.Value("bool")}
    _AUGMENTATIONS: ClassVar[dict[str, Callable[..., Any]]] = {"crop": _crop, "flip": _flip, "color": _color}

    def __init__(self, image_processor: Any, augment: Sequence[str] | None) -> None:
        self.image_processor, self.augment = image_processor, augment or ()

    def payload(self, example: Example) -> bytes:
        """Return the example's image, having checked that it can be read."""
        assert example.payload is not None
        if example.is_encoded:
            return Row.of().with_tensors(safetensors.torch.load(example.payload)).payload
        if self.image_processor is None:
            raise InputError("the row is an image, and there is no image processor. Pass one as processing_class.")
        open_image(example.payload)
        return _FILE + example.payload

    def pixels(self, payload: bytes, training: bool) -> torch.Tensor:
        if (file := self.file(payload)) is None:
            return tensors_in(payload)["pixel_values"]
        image = open_image(file)
        for name in self.augment if training else ():
            image = self._AUGMENTATIONS[name](image)
        return self.image_processor(image, return_tensors="pt")["pixel_values"][0]

    @staticmethod
    def file(payload: bytes) -> bytes | None:
        return payload[1:] if payload.startswith(_FILE) else None


class ReadsImages(Objective):
    """A kind of model whose row is one image."""

    settings: ClassVar[tuple[str, ...]] = ("augment",)
    can_decode_ahead: ClassVar[bool] = True

    @property
    def image_processing(self) -> ImageProcessing:
        return ImageProcessing(getattr(self.processor, "image_processor", self.processor), self.args.augment)

    def batch_size(self, batch: dict[str, Any]) -> int:
        return len(batch["pixel_values"])

    def decoded(self, payload: bytes) -> bytes:
        return Row.of().with_tensors({"pixel_values": self.image_processing.pixels(payload, training=False)}).payload

    def image(self, row: Row) -> bytes | None:
        return self.image_processing.file(row.payload)

    def show_image(self, row: Row) -> str:
        return "an image, read at " + "x".join(
            map(str, self.image_processing.pixels(row.payload, training=False).shape[1:])
        )
