"""Models whose prediction is neither one class nor a text: tags, labels, boxes, a score or a vector.

The old model's raw output on a row, its *values*, is stored whole. Each kind says how far new values are from those,
and what both predict.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import xxhash
from PIL import Image
from torch import Tensor

from ..data.examples import Example
from ..data.files.lines import Record
from .rows import SURE, Output, Row, ScoredRow, to_device

#: A class's labels are stray if the old model finds it unlabelled in more than this many rows for each labelled one.
#: A model that is merely wrong on new rows stays far below that.
STRAY_RATIO = 4
#: A lost prediction's probability has collapsed if it fell by this much, which is the least that a sure one loses,
#: or to this share of what it was.
COLLAPSE_FALL, COLLAPSE_SHARE = SURE - 0.5, 0.25


def counts_as_flip(before: Any, after: Any) -> Any:
    """Return whether a lost prediction counts as a flip, from its probability under each model. Arrays work too."""
    return (before >= SURE) | (before - after >= COLLAPSE_FALL) | (after < COLLAPSE_SHARE * before)


@dataclass
class ValueOutput(Output):
    """`losses` has the row's one loss, and there are no `log_probs`."""

    values: Tensor
    #: How far `values` are from the old model's, which stands for the KL. It is 0 for a row that has none stored.
    kl: Tensor

    @classmethod
    def of_row(cls, loss: Tensor, values: Tensor, kl: Tensor) -> "ValueOutput":
        return cls(loss[None], None, values.flatten(), kl)


@dataclass
class Compared:
    """What a row should get and what each model gives it, in the form that a metric takes."""

    reference: Any
    old: Any
    new: Any
    #: Whether the new model has lost something of the row, and whether it has only gained.
    is_lost: bool = False
    is_won: bool = False
    #: How sure the old model was of what is lost. `None` if it gives no probabilities.
    probability: float | None = None
    lost: list[Any] = field(default_factory=list)
    #: Whether the row has any part in the metric.
    counts: bool = True
    #: Whether the probability of something lost has collapsed, which counts however unsure the old model was.
    has_collapsed: bool = False

    @property
    def is_sure(self) -> bool:
        return self.is_lost and (self.probability is None or self.probability >= SURE or self.has_collapsed)

    def by_findings(
        self,
        right: Collection[Hashable],
        old: Mapping[Any, float],
        new: Collection[Any],
        now: Callable[[Any], float] | None = None,
    ) -> "Compared":
        """Fill in the flip from the things that each model finds in the row.

        `old` has the old model's probabilities, and `now` gives the new model's for a thing that it has lost.
        """
        self.lost = [one for one in right if one in old and one not in new]
        self.is_lost, self.probability = bool(self.lost), max((old[one] for one in self.lost), default=None)
        self.has_collapsed = now is not None and any(counts_as_flip(old[one], now(one)) for one in self.lost)
        self.is_won = not self.lost and any(one in new and one not in old for one in right)
        self.counts = bool(right or old or new)
        return self


@dataclass
class LabelCounts:
    """By class, how many rows are labelled with it, and in how many the old model finds it where there is no label."""

    given: Counter[str] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)

    @property
    def stray(self) -> set[str]:
        """The classes that the rows label by accident, if at all."""
        return {name for name, count in self.missed.items() if count > STRAY_RATIO * self.given[name]}


class PredictsValues(ABC):
    """The capability to predict tags, labels, boxes, a score or a vector. `forward` gives a `ValueOutput` a row."""

    #: Functions of `predictions` and `references`, by name. The first is the default.
    metrics: ClassVar[dict[str, Callable[..., float]]]
    #: Whether training holds a task's KL, since its loss would miss too much.
    probes_kl: ClassVar[bool] = False
    #: The columns of a row's classes. To split a task by one of them is the default.
    class_columns: ClassVar[tuple[str, ...]] = ()
    #: Whether the target has a label of each of the old model's classes.
    names_old_classes = False
    #: The old classes that the old model labels in the target, whatever labels of them it has.
    stray_classes: Collection[str] = ()
    _target_values: tuple[Sequence[ScoredRow], dict[int, int]] = ((), {})

    @abstractmethod
    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        """Return both models' predictions on a task's held-out rows; with `class_name`, those of that class alone."""

    @abstractmethod
    def example_predictions(self) -> list[Any]:
        """Return made-up predictions, to try a metric on."""

    def on_old_classes(self, row: ScoredRow, output: Output) -> Output | None:
        """Return the output without the new classes, if there are any and they share a softmax with the old ones."""
        return None

    def default_metric_for(self, row: Row) -> str:
        return next(iter(self.metrics))

    def prediction_name(self, prediction: Any) -> str:
        return str(prediction)

    def classes_in(self, row: Row) -> Collection[str]:
        """Return the classes whose constraints the row serves."""
        return ()

    def add_context(self, examples: list[Example], source: list[Example] | None) -> None:
        """Set the `context` of one role's rows. `source` has all their task's rows, and is `None` for the target."""
        return

    def figures(self, rows: Sequence[ScoredRow], values: list[np.ndarray]) -> dict[str, float]:
        """Return what else the report shows of a task."""
        return {}

    def draw_lost(self, image: Image.Image, compared: Compared) -> None:
        return

    def unlabelled_rows(self, target: Iterable[Record]) -> Iterable[Row] | None:
        """Return the target's rows, if rows of this kind can leave out old classes for the old model to label."""
        return None

    def missed_in(self, row: Row, old: np.ndarray) -> Collection[str]:
        """Return the classes that the old model, whose values are `old`, finds where the row has no label."""
        return ()

    def count_labels(self, rows: Iterable[tuple[Row, Any]]) -> LabelCounts:
        """Count rows, each with the old model's values."""
        counts = LabelCounts()
        for row, old in rows:
            counts.given.update(set(self.classes_in(row)))
            counts.missed.update(set(self.missed_in(row, old)))
        return counts

    def batch_rows(self, labels: Any, old: Any) -> list[tuple[Row, np.ndarray]]:
        """Return each row of a batch with its old values, from its `labels` and the old model's outputs."""
        return []

    def batch_labels(self, labels: Any, old: Any, spoken_of: Collection[str]) -> Any:
        """Return a batch's `labels`, with the old model's for each class that is not `spoken_of`."""
        return labels

    def label_target(self, rows: Sequence[ScoredRow], stray: Collection[str]) -> None:
        """Take the old model's scores of `unlabelled_rows`."""
        self.stray_classes = stray
        self._target_values = rows, {_input_key(row): number for number, row in enumerate(rows)}

    def old_target_values(self, row: Row) -> np.ndarray | None:
        rows, numbers = self._target_values
        return rows[numbers[key]].old_values if (key := _input_key(row)) in numbers else None


def _input_key(row: Row) -> int:
    return xxhash.xxh3_64_intdigest(row.input_ids.tobytes() + row.payload)


def old_values(row: Row, own: Tensor) -> Tensor:
    """Return the row's stored values, flat. A row that has none is being read by the old model, which gave `own`."""
    if isinstance(row, ScoredRow) and row.old_values is not None:
        return to_device(row.old_values.copy(), own.device)
    return own.detach().flatten()


def as_labels(numbers: Any) -> list[int]:
    """Return real numbers in the form that `Row.labels` can hold: the bits of each as a float32."""
    return np.asarray(numbers, np.float32).flatten().view(np.int32).tolist()


def real_labels(row: Row) -> np.ndarray:
    return row.labels.view(np.float32).copy()
