"""Answers from `generate`, by a model's own tokenizer, template and generation config."""

from typing import Any

import numpy as np
import torch

from ...data.examples import Example
from ...modeling.loading import ModelSource
from ...modeling.placement import placed
from ..capabilities import AS_SHIPPED, UNSAMPLED
from ..rows import Row
from .base import Predict, StockCall

#: How many tokens of an answer show whether two ways of writing it agree.
SAMPLE_TOKENS = 32


class Answers(StockCall):
    """An input is a row with a prompt, and a prediction is the first `SAMPLE_TOKENS` of its answer."""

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
            return objective.generate(model, rows, {AS_SHIPPED: UNSAMPLED, "max_new_tokens": SAMPLE_TOKENS})

        return predict

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        return None if prediction == own.tolist() else np.array(prediction)
