"""Heads that give a score: regression, and reward models.

`Row.labels` has a row's scores and then the variance of its file's. A preference's has the length of its chosen side.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import logsigmoid

from ...data.columns.labelled import LABEL, read_label
from ...data.columns.lists import parsed
from ...data.examples import Cells, Example, as_text
from ...errors import InputError, ignoring, located
from ..losses import binary_divergence
from ..rows import Row, ScoredRow, to_device
from ..values import Compared, ValueOutput, as_labels, old_values, real_labels
from .problem import REGRESSION, LabelSurvey, Problem

#: A score has flipped if its error has grown by more than this many standard deviations of the scores.
FLIP_DEVIATIONS = 0.5


def _correlation(name: str, predictions: list[Any], references: list[Any]) -> float:
    from scipy import stats

    columns = zip(*(np.reshape(values, (len(values), -1)).T for values in (predictions, references)), strict=True)
    return float(np.mean([getattr(stats, name)(*pair).statistic if np.ptp(pair, 1).all() else 0 for pair in columns]))


def pearsonr(predictions: list[Any], references: list[Any]) -> float:
    return _correlation("pearsonr", predictions, references)


def spearmanr(predictions: list[Any], references: list[Any]) -> float:
    return _correlation("spearmanr", predictions, references)


def mse(predictions: list[Any], references: list[Any]) -> float:
    return float(np.square(np.subtract(predictions, references)).mean())


mse.greater_is_better = False  # type: ignore[attr-defined]


def is_preference(row: Row) -> bool:
    return len(row.labels) == 1


class Scores(Problem):
    problem_type = REGRESSION
    metrics: ClassVar = {"pearsonr": pearsonr, "spearmanr": spearmanr, "mse": mse}

    def __init__(self, objective: Any) -> None:
        super().__init__(objective)
        self._target_variance = 1.0

    def default_metric_for(self, row: Row) -> str:
        return "accuracy" if is_preference(row) else super().default_metric_for(row)

    def read_label(self, cells: Cells, is_encoded: bool) -> str | int | list[Any] | None:
        if cells.label_columns:
            return [as_text(cells.column(name), name) for name in cells.label_columns]
        if not cells.has_column(*LABEL):
            return as_text(cells.first(*LABEL, "score"), "score") if cells.has_column("score") else None
        return read_label(cells, is_encoded=False)

    def _scores(self, label: Any) -> np.ndarray:
        scores = np.array([np.nan])
        with ignoring(TypeError, ValueError):
            scores = np.array(parsed(label), np.float32).flatten()
        if not np.isfinite(scores).all() or len(scores) != (len(self.classes.names) or len(scores) or 1):
            count = max(len(self.classes.names), 1)
            raise InputError(f'the label is "{label}", and the model gives {count} score(s). Give as many numbers.')
        return scores

    def survey(self, labels: LabelSurvey) -> list[str]:
        if labels.has_preferences and labels.places:
            raise InputError(f"{next(iter(labels.places.values()))}: a score among preferences. Give one kind of row.")
        scores = []
        for label, place in labels.places.items():
            with located(place):
                scores.append(self._scores(label))
        if not self.classes.names:
            self.classes.add(map("LABEL_{}".format, range(len(scores[0]) if scores else 1)))
        self._target_variance = _variance(scores, list(labels.counts.values()))
        return []

    def add_context(self, examples: list[Example], source: list[Example] | None) -> None:
        scores = [self._scores(one.label) for one in source or () if one.label is not None and not one.parts]
        variance = _variance(scores) if scores else None
        for example in examples:
            example.context = None if example.parts else variance

    def encode_label(self, example: Example, old_only: bool) -> list[int]:
        if example.label is None:
            raise InputError(example.flaw)
        return as_labels([*self._scores(example.label), example.context or self._target_variance])

    def own_labels(self, rows: Sequence[ScoredRow]) -> list[np.ndarray]:
        """Return the old model's scores as labels, so that a change is measured against their own spread."""
        scores: list[Any] = [row.old_values for row in rows]
        variance = _variance(scores)
        return [np.array(as_labels([*own, variance]), np.int32) for own in scores]

    def show_label(self, row: Row) -> str:
        if is_preference(row):
            return "the first"
        return self.prediction_name(real_labels(row)[:-1])

    def prediction_name(self, prediction: Any) -> str:
        return prediction if isinstance(prediction, str) else ", ".join(f"{n:.3g}" for n in np.ravel(prediction))

    def example_predictions(self) -> list[Any]:
        return [0.0, 1.0, 3.0]

    def output(self, row: Row, logits: Tensor, as_old: bool) -> ValueOutput:
        """Return a row's loss and KL. Squared errors are divided by the variance, so a tolerance suits any scale."""
        old = old_values(row, logits)
        if not len(row.labels):  # The old model is reading the row, to label it.
            return ValueOutput.of_row(logits.new_zeros(()), logits, logits.new_zeros(()))
        if is_preference(row):
            margin = logits[0] - logits[1]
            return ValueOutput.of_row(-logsigmoid(margin), logits, binary_divergence(old[0] - old[1], margin))
        labels = real_labels(row)
        scores, variance = to_device(labels[:-1], logits.device), float(labels[-1])
        loss, kl = ((logits - aim).square().mean() / variance for aim in (scores, old))
        return ValueOutput.of_row(loss, logits, kl)

    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        rows = list(rows)
        scores = {n: real_labels(row)[:-1] for n, row in enumerate(rows)}
        limit = FLIP_DEVIATIONS * np.sqrt(_variance(own for n, own in scores.items() if not is_preference(rows[n])))
        return [
            _preferred(row.old_values, own) if is_preference(row) else _scored(scores[n], row.old_values, own, limit)
            for n, (row, own) in enumerate(zip(rows, values, strict=True))
        ]

    def target_labels(self, rows: list[Row]) -> Tensor:
        """Return the batch's scores, with a 0 for each preference."""
        scores = [real_labels(row)[:-1] if len(row.labels) > 1 else np.zeros(1, np.float32) for row in rows]
        return torch.from_numpy(np.stack(scores))

    def target_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.shape != labels.shape:
            return -logsigmoid(logits[:, 0] - logits[:, 1]).mean()
        return (logits - labels).square().mean() / self._target_variance


def _variance(scores: Iterable[Any], counts: list[int] | None = None) -> float:
    if not len(table := np.array(list(scores), np.float64)):
        return 1.0
    deviations = table - np.average(table, 0, counts)
    return float(np.average(np.square(deviations).mean(1), weights=counts)) or 1.0


def _preferred(old: Any, new: np.ndarray) -> Compared:
    before, after = ("chosen" if chosen > rejected else "rejected" for chosen, rejected in (old, new))
    compared = Compared("chosen", before, after)
    sure = {before: float(expit(abs(old[0] - old[1])))}
    return compared.by_findings(["chosen"], sure, [after], lambda _: float(expit(new[0] - new[1])))


def _scored(right: Any, old: Any, new: np.ndarray, limit: float) -> Compared:
    rises = np.abs(new - right) - np.abs(old - right)
    is_lost = bool(rises.max() > limit)
    reference, before, after = (values.item() if len(values) == 1 else values.tolist() for values in (right, old, new))
    return Compared(reference, before, after, is_lost, is_won=not is_lost and bool(rises.min() < -limit))
