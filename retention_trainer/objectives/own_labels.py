"""The capability of a model to stand in for the labels that protected rows lack."""

from collections.abc import Sequence

import numpy as np

from ..data.examples import Example
from .rows import Row, ScoredRow


class LabelsItsRows:
    """A model whose loss needs a label. A row that has none has empty `labels`, until the old model gives it one."""

    def encode_unlabelled(self, example: Example) -> list[Row]:
        """Return a row for each of the example's inputs, whatever label it has."""
        raise NotImplementedError

    def own_labels(self, rows: Sequence[ScoredRow]) -> list[np.ndarray]:
        """Return the `labels` that the old model predicts for one task's rows."""
        return [np.array([row.likeliest(0)], np.int32) for row in rows]
