"""What a kind of benchmark has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ...config import BenchmarkSettings
from ...data.examples import Example
from ...data.tally import Tally
from ...objectives.base import Objective
from ...objectives.rows import Row
from ...reference.scorer import Scorer
from ...report.results import FlippedRow
from ...tasks.roles import sample
from ..confirming import StockPredictions
from ..metrics import Metric, Prediction
from .runner import Runner

E = TypeVar("E", bound=Example)


@dataclass
class Question:
    """One row of a benchmark."""

    #: What is asked, as a report shows it and as the training rows are searched for it.
    text: str
    #: Equal for rows that ask the same, which count as one in the bounds.
    group: int
    expected: Any = None


class Benchmark(ABC):
    """One benchmark. The constructor reads and checks its rows, and needs no weights."""

    metric_name = "accuracy"
    greater_is_better = True
    #: Whether the model writes answers, so that its generation settings matter.
    is_written = False
    #: Whether greedy answers are all that it needs, so that a server can take it.
    can_be_served = False
    #: What scores the predictions, if they are not just compared with what is expected.
    metric: Metric | None = None

    def __init__(self, name: str, settings: BenchmarkSettings) -> None:
        self.name, self.settings = name, settings
        self.questions: list[Question] = []
        #: Whether `max_rows` left some rows out.
        self.is_capped = False
        #: What became of its rows, if it reads them itself.
        self.tally: Tally | None = None

    @abstractmethod
    def predict(self, runner: Runner) -> list[Any]:
        """Return the model's prediction for each question, as JSON values. Encode with the runner's objective."""

    def prompts(self, objective: Objective) -> list[Row]:
        """Return some of the prompts that the model answers, if they are known ahead."""
        return []

    def confirmed(self, predictions: list[Any], stock: StockPredictions, scorer: Scorer, is_old: bool) -> list[Any]:
        """Return a model's predictions as the stock call gives them, where `predict` does not use that call."""
        return predictions

    def key(self) -> object:
        """Return whatever shapes the predictions, besides the model."""
        return [type(self).__name__, [question.group for question in self.questions]]

    def row_scores(self, rows: list[Prediction]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each row's score under the old model and the new one, if the metric is their mean."""
        if self.metric is not None:
            return self.metric.row_scores(rows)
        old, new = np.array([[row.old == row.reference, row.new == row.reference] for row in rows], dtype=float).T
        return old, new

    def flipped_row(self, index: int, old: Any, new: Any) -> FlippedRow:
        return FlippedRow(input=self.questions[index].text, old=str(old), new=str(new))

    def warnings(self, old: list[Any]) -> list[str]:
        """Return what the user should know, given the old model's predictions."""
        return []

    def taken(self, examples: Iterable[E]) -> list[E]:
        """Return all the rows, or a sample of `max_rows` that does not depend on their order."""
        rows = list(examples)
        self.is_capped = len(rows) > (most := self.settings.max_rows or len(rows))
        chosen = set(map(id, sample(rows, most)[""] if self.is_capped else rows))
        return [row for row in rows if id(row) in chosen]
