"""Answers from `generate`, by a model's own tokenizer, template and generation config."""

from itertools import groupby
from typing import Any

import numpy as np
import torch

from ...data.examples import Example
from ...modeling.loading import ModelSource
from ...modeling.placement import placed
from ..capabilities import AS_SHIPPED, UNSAMPLED
from ..rows import Row
from .base import Predict, StockCall


class Answers(StockCall):
    """An input is a row with a prompt, and a prediction is the tokens of its answer."""

    name = "generate"

    def input_for(self, example: Example | None, row: Row) -> Any:
        return (example, row) if row.has_prompt else None

    def load(self, source: ModelSource, path: str, kwargs: dict[str, Any], device: torch.device) -> Predict:
        model = placed(self.objective.class_for(source).from_pretrained(path, **kwargs), device)
        objective = self.objective
        if objective.processor is not None:
            access = kwargs.keys() & {"revision", "subfolder", "token", "cache_dir", "trust_remote_code"}
            processor = (
                source.processor(objective.processor_class)  # An adapter may go with its base's.
                if source.is_adapter
                else objective.processor_class.from_pretrained(path, **{name: kwargs[name] for name in access})
            )
            objective = objective.with_processor(processor)

        def predict(inputs: list[Any]) -> list[Any]:
            rows = [(example and objective.encode_prompt(example)) or row for example, row in inputs]
            # A batch's answers are cut where its longest prompt leaves no room.
            runs = (list(run) for _, run in groupby(rows, objective.batch_room))
            batches = (run[at : at + self.batch_size] for run in runs for at in range(0, len(run), self.batch_size))
            return [ids for batch in batches for ids in objective.generate(model, batch, {AS_SHIPPED: UNSAMPLED})]

        return predict

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        return None if prediction == own.tolist() else np.array(prediction)
