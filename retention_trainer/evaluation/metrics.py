"""The metric that the report shows beside the loss. Every one is computed through `evaluate`, or is the user's."""

import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, ignoring, quoted
from ..objectives.base import Objective
from ..tasks.roles import BUILT_IN_METRICS

#: A metric that is not a mean over rows is computed again without each of this many blocks, for its spread.
JACKKNIFE_BLOCKS = 40


@dataclass
class Prediction:
    """What a held-out row should get and what each model gives it: class numbers, or texts."""

    group: int
    reference: Any
    old: Any
    new: Any


class Metric:
    """A metric, loaded and tried on `example` predictions, so that a mistake shows before training.

    Args:
        given: A name in `BUILT_IN_METRICS`; `PATH` or `PATH:KEY` for `evaluate.load`; a loaded metric; a function; or
            `file.py:function`. A metric or function with `greater_is_better = False` is better when lower.
        name: What to call a function, in place of its own name.
    """

    def __init__(self, given: Any, example: list[Any], name: str | None = None) -> None:
        self.greater_is_better = True
        self.key: str | None = None
        #: Why it could not be computed on some rows, although it could on the example.
        self.failure: str | None = None
        #: A slow metric's way to prepare once for being read on many subsets of the rows.
        self._of_rows = getattr(given, "of_rows", None)
        self.is_built_in = isinstance(given, str) and given in BUILT_IN_METRICS
        if self.is_built_in:
            self.name = given
            if given in ("final_number", "rougeL") and not isinstance(example[0], str):
                raise InputError(f"metric: {given} compares texts, and this model picks classes. Use accuracy.")
            return
        try:
            self._compute = self._load(given)
            self.name = name or self.name
            self._checked_value(example, example)
        except Exception as error:  # The user's code, or a script from the hub.
            raise InputError(
                f"metric: {given} cannot be computed ({error}). Use {', '.join(BUILT_IN_METRICS)}, or a metric or "
                "file.py:function that takes the lists predictions and references, and returns a number."
            ) from error

    def _load(self, given: Any) -> Callable[..., Any]:
        if isinstance(given, str) and (function := _function_in_file(given)):
            given = function
        self._is_function = not isinstance(given, str) and not hasattr(given, "compute")
        if isinstance(given, str):
            import evaluate  # Importing it takes seconds.

            path, self.key = (match[1], match[2]) if (match := re.fullmatch(r"(.+):(\w+)", given)) else (given, None)
            given = evaluate.load(path, keep_in_memory=True)
        self.greater_is_better = getattr(given, "greater_is_better", True)
        self.name = self.key or getattr(given, "name", None) or getattr(given, "__name__", "metric")
        return getattr(given, "compute", given)

    def _value(self, predictions: list[Any], references: list[Any]) -> float:
        try:
            return self._checked_value(predictions, references)
        except Exception as error:  # A metric's error must not cost a finished run its verdict.
            self.failure = quoted(error)
            return np.nan

    def _checked_value(self, predictions: list[Any], references: list[Any]) -> float:
        result = self._compute(predictions=predictions, references=references)
        if isinstance(result, dict):
            result = result[self.key] if self.key else next(iter(result.values()))
        return float(result)

    def row_scores(self, rows: list[Prediction]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each row's score under the old model and the new one, if the metric is their mean."""
        if self.is_built_in:
            from .row_metrics import row_scores  # Imports `evaluate`, which takes seconds.

            predictions = [row.old for row in rows] + [row.new for row in rows]
            old, new = np.split(row_scores(self.name, predictions, [row.reference for row in rows] * 2), 2)
            return old, new
        if not self._is_function:  # A call of an `evaluate` metric is too slow to make for each row.
            return None
        pairs = None
        with ignoring(Exception):  # Such as a correlation, which one row does not have.
            pairs = [[self._checked_value([one], [row.reference]) for one in (row.old, row.new)] for row in rows]
        if pairs is None:
            return None
        old, new = np.array(pairs).T
        return (old, new) if np.allclose([old.mean(), new.mean()], self._values(rows), 1e-9, 0) else None

    def compare(self, rows: list[Prediction], spread: bool) -> tuple[float, float, np.ndarray, np.ndarray]:
        """Return the old and the new value; and, if `spread`, values whose mean is the change, with their groups."""
        groups = np.array([row.group for row in rows], dtype=np.uint64)
        blocks = np.unique(groups, return_inverse=True)[1] % JACKKNIFE_BLOCKS
        references, sides = [row.reference for row in rows], ([row.old for row in rows], [row.new for row in rows])
        if self._of_rows is not None:
            old, new = (self._of_rows(side, references) for side in sides)
            spread = True  # It costs little now, and a second call would prepare the rows again.
        elif (spread or self.is_built_in) and (scores := self.row_scores(rows)) is not None:
            return float(scores[0].mean()), float(scores[1].mean()), scores[1] - scores[0], groups
        else:
            old, new = (partial(self._value_on, side, references) for side in sides)
        before, after = old(np.full(len(rows), True)), new(np.full(len(rows), True))
        count = int(blocks.max()) + 1 if spread and blocks.any() else 0
        without = [new(blocks != block) - old(blocks != block) for block in range(count)]
        values = after - before + (count - 1) * (np.mean(without or 0) - np.array(without))
        return before, after, values, np.arange(count)

    def _value_on(self, predictions: list[Any], references: list[Any], chosen: np.ndarray) -> float:
        return self._value(list(compress(predictions, chosen)), list(compress(references, chosen)))

    def _values(self, rows: list[Prediction]) -> tuple[float, float]:
        references = [row.reference for row in rows]
        return self._value([row.old for row in rows], references), self._value([row.new for row in rows], references)


def _function_in_file(name: str) -> Callable[..., Any] | None:
    """Return what `file.py:function` names. In a script for `evaluate.load`, the same form names a result."""
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or re.search(rb"def _(compute|info)\(\s*self", Path(file).read_bytes()):
        return None
    if not callable(found := runpy.run_path(file).get(function)):
        raise InputError(f"the file has no function {function}")
    return found


def load_metric(given: Any, objective: Objective, example: list[Any]) -> Metric:
    """Load a metric, or the objective's own of that name, and try it on the `example` predictions."""
    if isinstance(given, str) and (own := objective.own_metric(given)):
        return Metric(own, example, name=given)
    return Metric(given, example)
