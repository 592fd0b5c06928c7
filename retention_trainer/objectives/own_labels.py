"""The capability of a model to stand in for the labels that protected rows lack."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..data.examples import Example
from .rows import Row, ScoredRow


class LabelsItsRows(ABC):
    """A model whose loss needs a label. A row that has none has empty `labels`, until the old model gives it one."""

    #: False if the loss can do without, as that of a row with several labels does.
    needs_labels = True
    #: Whether the model has no classes of its own, so that it has to be given names to pick among.
    needs_class_names = False

    def meet_unlabelled(self, examples: Sequence[Example], names: Sequence[str] | None) -> list[str]:
        """Look at one task's rows before they are encoded, and return what the user should know."""
        return []

    @abstractmethod
    def encode_unlabelled(self, example: Example) -> list[Row]:
        """Return a row for each of the example's inputs, whatever label it has."""

    def own_labels(self, rows: Sequence[ScoredRow]) -> list[np.ndarray]:
        """Return the `labels` that the old model predicts for one task's rows."""
        return [np.array([row.likeliest(0)], np.int32) for row in rows]
