"""Classifiers of images."""

from collections.abc import Callable
from typing import ClassVar

import datasets
import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification
from transformers.models.auto import modeling_auto

from ...data.columns.labelled import LabelReader, labelled_image
from ...data.examples import Cells, Example
from ...data.files.lines import Record
from ..image_processing import ImageProcessing, ReadsImages
from ..rows import Row
from .base import Classification


class ImageClassification(ReadsImages, Classification):
    name = "image_classification"
    has_float_inputs = True
    model_class = AutoModelForImageClassification
    model_types = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    architecture = "ForImageClassification"
    processor_class = AutoImageProcessor
    features: ClassVar = ImageProcessing.features | {"labels": datasets.Value("int64")}

    def read_input(self, cells: Cells, label_of: LabelReader) -> Example:
        return labelled_image(cells, label_of)

    def encode_input(self, example: Example) -> Row:
        return Row.of(payload=self.image_processing.payload(example))

    def input_record(self, row: Row, training: bool) -> Record:
        return {"payload": row.payload, "training": training}

    def input_of(self, record: Record) -> Row:
        return Row.of(payload=record["payload"])

    def collate_inputs(self, records: list[Record]) -> dict[str, torch.Tensor]:
        pixels = [self.image_processing.pixels(record["payload"], record["training"]) for record in records]
        return {"pixel_values": torch.stack(pixels)}

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return [super().cache_key(sample_losses), self.processor and self.processor.to_dict()]

    def show_input(self, row: Row) -> str:
        return self.show_image(row)
