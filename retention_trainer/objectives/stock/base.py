"""What a source of predictions has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...data.examples import Example
from ...modeling.loading import ModelSource
from ..rows import Row

#: From a list of inputs to a model's prediction for each.
Predict = Callable[[list[Any]], list[Any]]
#: Two probabilities that are this close differ by rounding alone.
CLOSE = 0.02


class StockCall(ABC):
    """The call that users make on a saved model. `objective` is the old model's."""

    #: What a report calls it.
    name = "pipeline"

    def __init__(self, objective: Any) -> None:
        self.objective = objective
        #: Whether the model that is being read is the old one.
        self.is_old = False
        self.batch_size: int = objective.scoring_batch_size

    @abstractmethod
    def input_for(self, example: Example | None, row: Row) -> Any:
        """Return what a user would pass for a row, or `None` if that is not known. A stage stores no `example`."""

    @abstractmethod
    def load(self, source: ModelSource, path: str, kwargs: dict[str, Any], device: torch.device) -> Predict:
        """Load a model as its library does. `path` and `kwargs` are those of `source.as_stock`."""

    @abstractmethod
    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        """Return `prediction` in the form of `own`, the objective's values for the row; or `None` if they agree.

        The values of a model that picks one class are its log-probabilities.
        """

    def obstacle(self, source: ModelSource) -> str | None:
        """Return why the call is not meant for this model, if so."""
        return None

    def text_of(self, row: Row) -> str | None:
        """Return a text that the old model's tokenizer turns into the row's tokens, if decoding finds one."""
        if (tokenizer := self.objective.tokenizer) is None:
            return None
        text = tokenizer.decode(ids := row.input_ids.tolist(), skip_special_tokens=True)
        return text if tokenizer(text, verbose=False)["input_ids"] == ids else None
