"""Object detectors. A row's payload is its image, and its labels are an array of objects, as in `queries`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar

import datasets
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from ...config import RetentionConfig
from ...data.columns.objects import image_with_objects
from ...data.examples import Example
from ...data.files.images import open_image
from ...data.files.lines import Record
from ...data.files.orientation import Orientation
from ...errors import InputError, require_extra
from ..classification.growing import GrowingHead
from ..image_processing import ReadsImages
from ..rows import Output, Row, ScoredRow, tensors_in, to_device
from ..target_hooks import TOKENS
from ..values import Compared, PredictsValues, ValueOutput, as_labels, old_values, real_labels
from .average_precision import Objects, mean_average_precision
from .head import class_layers, grow_detector
from .normalising import loss_in_step, share_counts
from .queries import FOUND, Queries, are_same_box, from_corner, with_found

_WITH_NO_OBJECT = ("detr", "table-transformer", "yolos")
_READS_MASK = ("detr", "table-transformer", "conditional_detr", "deformable_detr")
#: The labels of an image that has none, so that the old model's detections stand for them.
_UNLABELLED = [0]


class ObjectDetection(ReadsImages, GrowingHead, PredictsValues):
    name = "object_detection"
    has_float_inputs = True
    model_class = AutoModelForObjectDetection
    model_types = (*_WITH_NO_OBJECT, "conditional_detr", "deformable_detr", "rt_detr", "rt_detr_v2")
    architecture = "ForObjectDetection"
    processor_class = AutoImageProcessor
    settings = ()  # A crop or a flip would have to move the boxes.
    can_be_sharded = False
    features: ClassVar = {"payload": datasets.Value("binary"), "labels": TOKENS}
    read_columns = staticmethod(image_with_objects)
    metrics: ClassVar = {"mAP": mean_average_precision}
    class_columns = ("objects", "category", "label")

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        require_extra("detection", "pycocotools")
        super().__init__(processor, model_config, args, collator)
        self._config, self._target_classes = model_config, set[int]()

    @property
    def _query_count(self) -> int:
        return getattr(self._config, "num_queries", None) or self._config.num_detection_tokens

    def _queries(self, values: Any) -> Queries:
        values = values if isinstance(values, Tensor) else torch.tensor(values)
        return Queries.of(values, self._query_count, self._config.model_type in _WITH_NO_OBJECT)

    def survey(self, target: Iterable[Example]) -> list[str]:
        places: dict[str, str] = {}
        for example in target:
            places = {name: example.place for name, *_ in _listed(example)} | places
        messages = self.add_classes(places.items(), least=1)
        self._target_classes = {self.classes.number(name, old_only=False) for name in places}
        self.names_old_classes = self._target_classes >= set(range(self.classes.old_count))
        return messages

    def encode(self, example: Example, old_only: bool = False) -> Row:
        payload = self.image_processing.payload(example)
        if example.is_unlabelled:
            return Row.of(labels=_UNLABELLED, payload=payload)
        assert example.payload is not None
        size, given = np.array(Orientation.of(example.payload).upright), _listed(example)
        boxes = np.reshape([box for _, *box in given], (-1, 4))
        starts, ends = (np.clip(corner / size, 0, 1) for corner in (boxes[:, :2], boxes[:, :2] + boxes[:, 2:]))
        classes = [self.classes.number(name, old_only) for name, *_ in given]
        return Row.of(
            labels=as_labels(np.column_stack([classes, (starts + ends) / 2, ends - starts])), payload=payload
        )

    def encode_protected(self, example: Example) -> Row:
        return self.encode(example, old_only=True)

    def _inputs(self, payload: bytes) -> dict[str, Tensor]:
        if (file := self.image_processing.file(payload)) is None:
            return tensors_in(payload)
        return {name: value[0] for name, value in self.processor(open_image(file), return_tensors="pt").items()}

    def decoded(self, payload: bytes) -> bytes:
        return Row.of().with_tensors(self._inputs(payload)).payload

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        """Return each row's output. Only images of one size share a pass, since padding changes what is found."""
        inputs, by_size, outputs = [self._inputs(row.payload) for row in rows], defaultdict(list), {}
        for index, own in enumerate(inputs):
            by_size[own["pixel_values"].shape].append(index)
        for indices in by_size.values():
            batch = {name: torch.stack([inputs[index][name] for index in indices]) for name in inputs[indices[0]]}
            batch["pixel_values"] = batch["pixel_values"].to(model.dtype)
            found = model(**{name: to_device(value, model.device) for name, value in batch.items()})
            for index, values in zip(indices, torch.cat([found.pred_boxes, found.logits], -1).float(), strict=True):
                outputs[index] = self._output(rows[index], self._queries(values), as_old)
        return [outputs[index] for index in range(len(rows))]

    def _output(self, row: Row, new: Queries, as_old: bool) -> ValueOutput:
        new = new.of_first_classes(self.classes.old_count) if as_old else new
        old, objects = self._queries(old_values(row, new.values)), _objects(row)
        # The old model labels the target's rows too, and has no loss on a class that it lacks.
        objects = with_found(objects[objects[:, 0] < new.class_count], old, spoken_of=set())
        return ValueOutput.of_row(new.loss(objects), new.values, new.kl_from(old))

    def on_old_classes(self, row: ScoredRow, output: Output) -> Output | None:
        assert isinstance(output, ValueOutput)
        if row.old_values is None or len(row.old_values) == len(output.values):
            return None
        new, count = self._queries(output.values), self._queries(row.old_values).class_count
        return self._output(row, new.of_first_classes(count), as_old=False) if new.has_no_object else None

    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        def of_class(objects: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            chosen = (
                np.full(len(objects), True) if class_name is None else objects[:, 0] == self.classes.find(class_name)
            )
            return objects[chosen], scores[chosen]

        compared = []
        for row, own in zip(rows, values, strict=True):
            old, new = (of_class(*self._queries(one).detections()) for one in (row.old_values, own))
            right = old[0][old[1] > FOUND] if _is_unlabelled(row) else _objects(row)
            right, ones = of_class(right, np.ones(len(right)))
            one = Compared(self._as_dicts(right, ones), self._as_dicts(*old), self._as_dicts(*new))
            before, after = _best_scores(right, *old), _best_scores(right, *new)
            found = [{number: score for number, score in enumerate(own) if score > FOUND} for own in (before, after)]
            compared.append(one.by_findings(range(len(right)), found[0], found[1], after.__getitem__))
            one.counts = bool(one.reference or one.old or one.new)
        return compared

    def _as_dicts(self, objects: np.ndarray, scores: np.ndarray) -> Objects:
        parts = zip(objects[:, 0].astype(int), from_corner(objects[:, 1:]).tolist(), scores.tolist(), strict=True)
        return [{"label": self.classes.names[number], "box": box, "score": score} for number, box, score in parts]

    def draw_lost(self, image: Image.Image, compared: Compared) -> None:
        for number in compared.lost:
            left, top, width, height = np.multiply(compared.reference[number]["box"], image.size * 2)
            ImageDraw.Draw(image).rectangle([left, top, left + width, top + height], outline="red", width=2)

    def classes_in(self, row: Row) -> Collection[str]:
        return {self.classes.names[int(number)] for number in _objects(row)[:, 0]}

    def example_predictions(self) -> list[Any]:
        return [[{"label": name, "box": [0.1, 0.1, 0.5, 0.5], "score": 1.0}] for name in self.classes.names[:2]]

    def prediction_name(self, prediction: Any) -> str:
        counts = Counter(one["label"] for one in prediction if one["score"] > FOUND)
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"

    def record(self, row: Row, training: bool) -> Record:
        return {"payload": row.payload, "labels": row.labels.tolist()}

    def unlabelled_rows(self, target: Iterable[Record]) -> Iterable[Row] | None:
        return map(_row_of, target) if self.classes.old_count else None

    def _left_out(self, row: Row, old: np.ndarray, spoken_of: Collection[str] = ()) -> np.ndarray:
        """Return the objects that the old model adds to the row's."""
        numbers = {number for number, name in enumerate(self.classes.names) if name in spoken_of}
        return with_found(objects := _objects(row), self._queries(old), numbers)[len(objects) :]

    def missed_in(self, row: Row, old: np.ndarray) -> Collection[str]:
        return {self.classes.names[int(number)] for number in self._left_out(row, old)[:, 0]}

    def batch_rows(self, labels: Any, old: Any) -> list[tuple[Row, np.ndarray]]:
        values = torch.cat([old["pred_boxes"], old["logits"]], -1).float().cpu().numpy()
        objects = (torch.column_stack([own["class_labels"], own["boxes"].float()]).cpu() for own in labels)
        return [(Row.of(labels=as_labels(own)), found) for own, found in zip(objects, values, strict=True)]

    def batch_labels(self, labels: Any, old: Any, spoken_of: Collection[str]) -> Any:
        filled = []
        for own, (row, values) in zip(labels, self.batch_rows(labels, old), strict=True):
            found = torch.from_numpy(self._left_out(row, values, spoken_of))
            added = {"class_labels": found[:, 0], "boxes": found[:, 1:]}
            filled.append({**own} | {name: torch.cat([own[name], more.to(own[name])]) for name, more in added.items()})
        return filled

    def collate(self, records: list[Record]) -> dict[str, Any]:
        rows = list(map(_row_of, records))
        inputs = [self._inputs(row.payload) for row in rows]
        sizes = np.array([own["pixel_values"].shape[1:] for own in inputs])
        gaps = [(0, width, 0, height) for height, width in (sizes.max(0) - sizes).tolist()]
        batch = {
            name: torch.stack([torch.nn.functional.pad(own[name], gap) for own, gap in zip(inputs, gaps, strict=True)])
            for name in inputs[0]
        }
        labels = []
        for row, size in zip(rows, sizes, strict=True):
            objects = _objects(row)
            if (old := self.old_target_values(row)) is not None:
                stray = set(map(self.classes.find, self.stray_classes))
                objects = with_found(objects, self._queries(old), self._target_classes - stray)
            # A model that is not told of the padding takes it for part of the image.
            shares = (
                1
                if self._config.model_type in _READS_MASK and "pixel_mask" in batch
                else np.tile((size / sizes.max(0))[::-1], 2)
            )
            boxes = torch.tensor(objects[:, 1:] * shares, dtype=torch.float32)
            labels.append({"class_labels": torch.tensor(objects[:, 0]).long(), "boxes": boxes})
        return batch | {"labels": labels}

    def prepare_step(self, batches: list[dict[str, Any]]) -> None:
        share_counts([batch["labels"] for batch in batches], self._query_count)

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        outputs = model(**batch)
        has_no_object = self._config.model_type in _WITH_NO_OBJECT
        return loss_in_step(outputs, batch["labels"], self._config, self._query_count, has_no_object), outputs

    def label_smoother(self, factor: float) -> Any:
        raise InputError("label_smoothing_factor is not for a detector. Remove it.")

    def grow(self, model: Any, names: list[str]) -> None:
        grow_detector(model, names)

    def class_layers(self, model: Any) -> list[tuple[str, Any]]:
        return class_layers(model)

    def modules_to_save(self, model: Any) -> list[str]:
        return [name for name, _ in class_layers(model)]

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return [super().cache_key(sample_losses), self.processor.to_dict()]

    def show(self, row: Row) -> str:
        objects = self._as_dicts(own := _objects(row), np.ones(len(own)))
        found = "what the old model finds" if _is_unlabelled(row) else self.prediction_name(objects)
        return f"{self.show_image(row)} «{found}»"


def _listed(example: Example) -> list[Any]:
    return example.label if isinstance(example.label, list) else []


def _row_of(record: Record) -> Row:
    return Row.of(labels=record["labels"], payload=record["payload"])


def _is_unlabelled(row: Row) -> bool:
    return len(row.labels) == len(_UNLABELLED)


def _objects(row: Row) -> np.ndarray:
    return real_labels(row)[: 0 if _is_unlabelled(row) else None].reshape(-1, 5)


def _best_scores(objects: np.ndarray, detections: np.ndarray, scores: np.ndarray) -> list[float]:
    """Return the best score of the detections that fit each object, or 0 if none does."""
    fits = are_same_box(objects, detections) & (objects[:, :1] == detections[:, 0])
    return (fits * scores).max(-1, initial=0).tolist()
