"""Predictions from Transformers' `pipeline`: classes, scores, tags and objects."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit, softmax
from transformers import pipeline

from ...data.examples import Example
from ...data.files.images import open_image
from ...modeling.loading import ModelSource
from ..classification.entities import OUTSIDE
from ..classification.problem import REGRESSION
from ..classification.tokens import NO_WORD
from ..contrastive.clip import HEADS_NAME
from ..detection.queries import FOUND
from ..rows import Row, ScoredRow
from .base import CLOSE, Predict, StockCall

#: Stands for a probability of 0, whose logarithm is not finite.
_LEAST = 1e-7


class _Pipeline(StockCall):
    task: str

    def load(self, source: ModelSource, path: str, kwargs: dict[str, Any], device: torch.device) -> Predict:
        own = {name: kwargs.pop(name) for name in kwargs.keys() & {"revision", "token", "trust_remote_code"}}
        if not kwargs.keys() & {"device_map", "quantization_config"}:
            own["device"] = device
        pipe = pipeline(self.task, path, model_kwargs=kwargs, **own)
        # `pipeline` takes the base's tokenizer for an adapter, and users who load the folder's get another.
        if source.is_adapter and pipe.tokenizer is not None and not source.mending:
            processor = source.processor(self.objective.processor_class) or pipe.tokenizer
            pipe.tokenizer = getattr(processor, "tokenizer", processor)
        # The new model is saved with these settings, so the old one has to be read with them too.
        if (given := self.objective.args.processor_kwargs) and pipe.image_processor is not None:
            processor = source.processor(self.objective.processor_class, **given) or pipe.image_processor
            pipe.image_processor = getattr(processor, "image_processor", processor)
        settings = self.settings(pipe.model.config)

        def predict(inputs: list[Any]) -> list[Any]:
            opened = (open_image(one) if isinstance(one, bytes) else one for one in inputs)
            return list(self.call(pipe, opened, batch_size=self.batch_size, **settings))

        return predict

    def call(self, pipe: Any, inputs: Any, **settings: Any) -> Any:
        return pipe(inputs, **settings)

    def settings(self, config: Any) -> dict[str, Any]:
        return {}

    def input_for(self, example: Example | None, row: Row) -> Any:
        return self.objective.image(row)

    def number(self, label: str) -> int:
        if (number := self.objective.classes.find(str(label))) is None:
            raise ValueError(f'it gives the label "{label}", which is none of the classes')
        return number


class ImageLabels(_Pipeline):
    task = "image-classification"

    def settings(self, config: Any) -> dict[str, Any]:
        """Ask for every class's score.

        The function that gives the scores has no say in the likeliest class. It has in any other prediction, so
        there it is the model's own, unless the old model did not state its `problem_type` either.
        """
        problem, settings = self.objective.problem, {"top_k": config.num_labels}
        if problem is None:
            return settings | {"function_to_apply": "softmax"}
        if self.objective._stated_type is None:
            return settings | {"function_to_apply": "none" if problem.problem_type == REGRESSION else "sigmoid"}
        return settings

    def scores(self, prediction: Any, count: int) -> np.ndarray:
        """Return the scores in the order of the classes. Classes that share a name count as the first of them."""
        scores = np.zeros(max(count, len(self.objective.classes.names)), np.float32)
        for one in reversed(prediction):
            scores[self.number(one["label"])] = one["score"]
        return scores[:count]

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        scores, problem = self.scores(prediction, len(own)), self.objective.predictor
        if problem is None:
            # An earlier stage's classes are judged among themselves too, however little later ones leave them.
            count = row.class_count if isinstance(row, ScoredRow) else None
            stock = np.log(scores.clip(np.finfo(np.float32).tiny if count else _LEAST))
            agrees = self._picks_alike(scores, np.exp(own))
            if count and agrees and scores[:count].max() >= np.finfo(np.float32).tiny:
                agrees = self._picks_alike(softmax(stock[:count]), softmax(own[:count]))
            return None if agrees else stock
        if problem.problem_type == REGRESSION:
            return None if np.allclose(scores, own, rtol=CLOSE, atol=CLOSE / 10) else scores
        return None if np.allclose(scores, expit(own), atol=CLOSE) else logit(scores.clip(_LEAST, 1 - _LEAST))

    def _picks_alike(self, stock: np.ndarray, own: np.ndarray) -> bool:
        names = self.objective.classes.names
        return names[stock.argmax()] == names[own.argmax()] and abs(stock.max() - own.max()) <= CLOSE


class TextLabels(ImageLabels):
    task = "text-classification"

    def settings(self, config: Any) -> dict[str, Any]:
        return super().settings(config) | {"truncation": True, "max_length": self.objective.max_length}

    def input_for(self, example: Example | None, row: Row) -> Any:
        if len(self.objective.inputs_of(row)) > 1:  # A preference is tokenised as TRL does, which no pipeline does.
            return None
        if example is None or example.text is None:
            return self.text_of(row)
        return example.text if example.text_pair is None else {"text": example.text, "text_pair": example.text_pair}


class ZeroShotLabels(ImageLabels):
    task = "zero-shot-image-classification"

    def settings(self, config: Any) -> dict[str, Any]:
        before, _, after = self.objective.args.class_prompt.partition("{}")
        return {
            "candidate_labels": self.objective.class_names,
            "hypothesis_template": "{0}".join(_escaped(part) for part in (before, *after.split("{}"))),
            "tokenizer_kwargs": {"truncation": True, "max_length": self.objective.max_length},
        }

    def input_for(self, example: Example | None, row: Row) -> Any:
        return super().input_for(example, row) if row.labels[0] < len(self.objective.class_names) else None

    def obstacle(self, source: ModelSource) -> str | None:
        return f"it does not read {HEADS_NAME}" if source.file(HEADS_NAME) else None

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        has_other_scale = bool(self.objective.args.class_temperature)
        if has_other_scale and self.number(prediction[0]["label"]) == own.argmax():
            return None
        return super().correction(row, prediction, own)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


class Tags(_Pipeline):
    task = "token-classification"

    def input_for(self, example: Example | None, row: Row) -> Any:
        """Return the text, and the place in it of each of the row's words."""
        words = np.flatnonzero(row.labels != NO_WORD)
        if example is not None and example.parts and (text := example.text):
            find = text.index
            ends = accumulate(example.parts, lambda end, word: find(word, end) + len(word), initial=0)
            spans = [(end - len(word), end) for word, end in zip(example.parts, list(ends)[1:], strict=True)]
            offsets = self._offsets(text)
            if len(offsets) != len(row.input_ids) and len(spans) == len(words):
                return text, spans
        elif (text := self.text_of(row)) is not None:
            offsets = self._offsets(text)
        else:
            return None
        return (text, [offsets[index] for index in words]) if len(offsets) == len(row.input_ids) else None

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        settings = {"return_offsets_mapping": True, "truncation": True, "max_length": self.objective.max_length}
        return self.objective.tokenizer(text, **settings)["offset_mapping"]

    def call(self, pipe: Any, inputs: Any, **settings: Any) -> Any:
        """Yield for each word what the first of its tokens gets, or `None` if it has no token."""
        texts, places = zip(*inputs, strict=True)
        for tokens, spans in zip(pipe(list(texts), ignore_labels=[], **settings), places, strict=True):
            yield [
                next((one for one in tokens if one["end"] > start and one["start"] < end), None)
                if start < end
                else next((one for one in tokens if one["start"] == start), None)
                for start, end in spans
            ]

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        table, outside = own.reshape(len(row), -1).copy(), self.objective.classes.find(OUTSIDE) or 0
        for index, one in zip(np.flatnonzero(row.labels != NO_WORD), prediction, strict=True):
            number, score = (self.number(one["entity"]), float(one["score"])) if one else (outside, 1.0)
            if number != table[index].argmax() or abs(score - np.exp(table[index].max())) > CLOSE:
                table[index] = np.log(max((1 - score) / table.shape[1], _LEAST))
                table[index, number] = np.log(score)
        return None if np.array_equal(table.flatten(), own, equal_nan=True) else table.flatten()


class Detections(_Pipeline):
    task = "object-detection"

    def call(self, pipe: Any, inputs: Any, **settings: Any) -> Any:
        """Yield each image's size and objects. The pipeline cannot batch images of different sizes."""
        return ((image.size, pipe(image)) for image in inputs)

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        (size, found), queries = prediction, self.objective._queries(own)
        objects, scores = queries.detections()
        scale = np.array(size * 2)
        corners = np.hstack([objects[:, 1:3] - objects[:, 3:] / 2, objects[:, 1:3] + objects[:, 3:] / 2]) * scale
        numbers = [self.number(one["label"]) for one in found]
        boxes = np.reshape([list(one["box"].values()) for one in found], (-1, 4))
        is_same = (
            (objects[:, :1] == numbers)
            & (np.abs(scores[:, None] - [one["score"] for one in found]) <= CLOSE)
            & (np.abs(corners[:, None] - boxes) <= 1 + CLOSE / 2 * scale).all(-1)  # Its boxes are in whole pixels.
        )
        if is_same.any(0).all() and is_same[scores > FOUND + CLOSE].any(1).all():
            return None
        table = np.full(queries.values.shape, np.log(_LEAST), np.float32)
        table[:, :4] = 0
        if queries.has_no_object:
            table[:, -1] = 0
        for query, number, box, one in zip(table, numbers, boxes / scale, found, strict=False):
            query[:4] = *(box[:2] + box[2:]) / 2, *(box[2:] - box[:2])
            query[4 + number] = logit(min(one["score"], 1 - _LEAST))
        return table.flatten()
