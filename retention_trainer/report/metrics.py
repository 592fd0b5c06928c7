"""The metric that the report shows beside the loss. Every one is computed through `evaluate`, or is the user's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError

BUILT_IN = ("accuracy", "exact_match", "rougeL")
#: A metric that is not a mean over rows is computed again without each of this many blocks, for its spread.
JACKKNIFE_BLOCKS = 40


@dataclass
class Predictions:
    """Both models' predictions for some held-out rows: class numbers, or texts."""

    references: list[Any]
    old: list[Any]
    new: list[Any]
    groups: list[int]

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return cls(*([item for part in parts for item in getattr(part, name)] for name in cls.__annotations__))


class Metric:
    """A metric, loaded and tried on `example` predictions, so that a mistake shows before training.

    Args:
        given: A name in `BUILT_IN`; `PATH` or `PATH:KEY` for `evaluate.load`; a loaded metric; or a function.
    """

    def __init__(self, given: Any, example: list[Any]) -> None:
        self.given = given
        self.key: str | None = None
        #: Why it could not be computed on some rows, although it could on the example.
        self.failure: str | None = None
        self.is_built_in = isinstance(given, str) and given in BUILT_IN
        if self.is_built_in:
            self.name = given
            if given == "rougeL" and not isinstance(example[0], str):
                raise InputError("metric: rougeL compares texts, and this model picks classes. Use accuracy.")
            return
        try:
            self._compute = self._load(given)
            self._checked_value(example, example)
        except Exception as error:  # The user's code, or a script from the hub.
            raise InputError(
                f"metric: {given} cannot be computed ({error}). Use {', '.join(BUILT_IN)}, or a metric that takes "
                "predictions and references."
            ) from error

    def _load(self, given: Any) -> Callable[..., Any]:
        if isinstance(given, str):
            import evaluate  # Takes seconds.

            path, self.key = (match[1], match[2]) if (match := re.fullmatch(r"(.+):(\w+)", given)) else (given, None)
            given = evaluate.load(path, keep_in_memory=True)
        self.name = self.key or getattr(given, "name", None) or getattr(given, "__name__", "metric")
        return getattr(given, "compute", given)

    def _value(self, predictions: list[Any], references: list[Any]) -> float:
        try:
            return self._checked_value(predictions, references)
        except Exception as error:  # It must not cost a finished run its verdict.
            self.failure = repr(error)
            return np.nan

    def _checked_value(self, predictions: list[Any], references: list[Any]) -> float:
        result = self._compute(predictions=predictions, references=references)
        if isinstance(result, dict):
            result = result[self.key] if self.key else next(iter(result.values()))
        return float(result)

    def compare(self, rows: Predictions, spread: bool) -> tuple[float, float, np.ndarray, np.ndarray]:
        """Return the old and the new value; and, if `spread`, values whose mean is the change, with their groups."""
        groups = np.array(rows.groups, dtype=np.uint64)
        if self.is_built_in:
            from .row_metrics import row_scores  # Imports `evaluate`.

            old, new = np.split(row_scores(self.name, rows.old + rows.new, rows.references * 2), 2)
            return float(old.mean()), float(new.mean()), new - old, groups
        before, after = (self._value(predictions, rows.references) for predictions in (rows.old, rows.new))
        blocks = np.unique(groups, return_inverse=True)[1] % JACKKNIFE_BLOCKS
        count = int(blocks.max()) + 1 if spread and blocks.any() else 0
        without = []
        for block in range(count):
            kept = np.flatnonzero(blocks != block)
            references, old_kept, new_kept = (
                [part[i] for i in kept] for part in (rows.references, rows.old, rows.new)
            )
            without.append(self._value(new_kept, references) - self._value(old_kept, references))
        values = after - before + (count - 1) * (np.mean(without or 0) - np.array(without))
        return before, after, values, np.arange(count)
