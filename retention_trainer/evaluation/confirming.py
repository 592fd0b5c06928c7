"""Holding the objective's own predictions to those of the stock call, and taking the call's where they differ."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..modeling.loading import ModelSource
from ..modeling.placement import set_aside
from ..objectives.base import Objective
from ..objectives.capabilities import AS_SHIPPED, UNSAMPLED
from ..objectives.rows import Row
from ..objectives.stock import stock_call
from ..objectives.stock.base import Predict
from ..objectives.stock.writing import SAMPLE_TOKENS
from ..reference.scorer import Scorer
from ..text import excerpt
from .outputs import HeldOutOutputs, RowReader

logger = logging.getLogger("retention_trainer")
#: If the stock call agrees with the objective on this many rows, or on this many answers, the rest are not run.
SAMPLE_ROWS, SAMPLE_ANSWERS = 48, 8
_CAUSE_CHARACTERS = 300


class CannotRun(InputError):
    """A saved model fails under the stock call. `has_loaded` tells whether it got as far as the rows."""

    def __init__(self, message: str, has_loaded: bool = True) -> None:
        super().__init__(message)
        self.has_loaded = has_loaded


@dataclass
class _Case:
    """One distinct row: the stock call's input for it, a model's own values, and where the row is judged."""

    given: Any
    row: Row
    own: np.ndarray
    places: list[tuple[HeldOutOutputs, int]]


class StockPredictions:
    """What the stock call gives for two saved models. `old` is `None` for a model that only a trainer has had.

    Attributes:
        notes: What the report has to say of it.
        failure: Why the new model cannot be kept, whatever its figures are.
    """

    def __init__(self, objective: Objective, old: ModelSource | None, new: ModelSource) -> None:
        self._call, self._old, self._new = stock_call(objective), old, new
        self.notes: list[str] = []
        self.failure: CannotRun | None = None
        if self._call is None:
            self.notes.append("No stock call is known for this model, so its predictions are the objective's own.")

    def answers_agree(self, scorer: Scorer, rows: Sequence[Row]) -> bool:
        """Whether the loaded model's own `generate` begins a few answers as greedy decoding does."""
        rows = _spread([row for row in rows if row.has_prompt], SAMPLE_ANSWERS)
        own, stock = (
            scorer.answer(rows, scorer.progress("", 0), [0] * len(rows), one | {"max_new_tokens": SAMPLE_TOKENS})
            for one in ({}, {AS_SHIPPED: UNSAMPLED})
        )
        return own == stock

    def confirm(self, scorer: Scorer, parts: list[HeldOutOutputs], target: HeldOutOutputs, read: RowReader) -> None:
        """Correct the predictions in `parts` and `target`, which the scorer's model has filled in."""
        if self._call is None:
            return
        if scorer.objective.writer is not None:
            if self._new.needs_mending:  # Any other model is loaded by the library's own call already.
                self._try_answers(scorer, parts)
            return
        if cause := self._call.obstacle(self._new):
            self.notes.append(f"The predictions are not those of {self._call.name}, since {cause}.")
            return
        with _set_aside(scorer):
            if self._old is not None and not self._old.needs_mending and not self._call.obstacle(self._old):
                self._confirm_old(self._old, scorer, parts, read)
            cases = self._cases([*parts, target], is_old=False)
            if unread := sum(len(part.rows) for part in parts) - sum(
                part is not target for case in cases for part, _ in case.places
            ):
                self.notes.append(
                    f"{unread:,} held-out rows are tokens, tensors or preferences that {self._call.name} does not "
                    "take, so their predictions are the objective's own."
                )
            try:
                corrections = self._corrections(self._new, scorer, cases)
            except CannotRun as error:
                self.failure, corrections = error, []
        if corrections and self._new.needs_mending:
            self._differs_unmended(len(corrections), len(cases))
            return
        for case, values in corrections:
            for part, index in case.places:
                part.correct(index, read, new=values)
        for part in (*parts, target):
            part.compare_values()

    def _confirm_old(self, old: ModelSource, scorer: Scorer, parts: list[HeldOutOutputs], read: RowReader) -> None:
        """A new model need not run in batches if the old one does not, as a decoder with no pad token does not."""
        assert self._call is not None
        cases, batch_size = self._cases(parts, is_old=True), self._call.batch_size
        for self._call.batch_size in dict.fromkeys([batch_size, 1]):
            try:
                corrections = self._corrections(old, scorer, cases)
            except CannotRun as error:
                logger.debug("With batches of %d: %s", self._call.batch_size, failure := error)
                continue
            for case, values in corrections:
                for part, index in case.places:
                    part.correct(index, read, old=values)
            return
        self._call.batch_size = batch_size
        self.notes.append(f"The old model's predictions are the objective's own, since {failure}.")

    def _cases(self, parts: list[HeldOutOutputs], is_old: bool) -> list[_Case]:
        assert self._call is not None
        cases: dict[object, _Case | None] = {}
        for part in parts:
            for index, (item, row) in enumerate(zip(part.items, part.rows, strict=True)):
                if is_old and item.is_scored:  # An earlier stage's model has scored it.
                    continue
                key = item.row_key, item.row.input_ids.tobytes(), item.row.labels.tobytes(), item.row.payload
                if key not in cases:
                    given = self._call.input_for(item.example, item.row)
                    own = part.old_values(index) if is_old else part.new_values(index)
                    cases[key] = None if given is None else _Case(given, item.row if is_old else row, own, [])
                if case := cases[key]:
                    case.places.append((part, index))
        return list(filter(None, cases.values()))

    def _corrections(self, source: ModelSource, scorer: Scorer, cases: list[_Case]) -> list[tuple[_Case, np.ndarray]]:
        """Return the cases on which the stock call differs, with its values. A sample decides whether all are run."""
        if not cases or (call := self._call) is None:
            return []

        def differing(predict: Predict, chosen: list[_Case]) -> list[tuple[_Case, np.ndarray]]:
            pairs = zip(chosen, predict([case.given for case in chosen]), strict=True)
            found = ((case, call.correction(case.row, prediction, case.own)) for case, prediction in pairs)
            return [(case, values) for case, values in found if values is not None]

        is_sampled, sample = len(cases) > SAMPLE_ROWS, _spread(cases, SAMPLE_ROWS)
        if is_sampled:  # The longest row is the likeliest to be cut, and has the others padded most.
            sample[0] = max(cases, key=lambda case: len(case.row))
        with self._loaded(source, scorer) as predict:
            found = differing(predict, sample)
            return differing(predict, cases) if found and is_sampled else found

    def _try_answers(self, scorer: Scorer, parts: list[HeldOutOutputs]) -> None:
        assert self._call is not None
        asked = [(item, row) for part in parts for item, row in zip(part.items, part.rows, strict=True)]
        asked = _spread([(item, row) for item, row in asked if row.has_prompt], SAMPLE_ANSWERS)
        decoding = {AS_SHIPPED: UNSAMPLED, "max_new_tokens": SAMPLE_TOKENS}
        answers = scorer.answer([row for _, row in asked], scorer.progress("", 0), decoding=decoding)
        cases = [
            _Case(self._call.input_for(item.example, row), row, np.array(answer), [])
            for (item, row), answer in zip(asked, answers, strict=True)
        ]
        try:
            with _set_aside(scorer):
                if corrections := self._corrections(self._new, scorer, cases):
                    self._differs_unmended(len(corrections), len(cases))
                elif not cases:
                    self.failure = CannotRun("no row has a prompt to try the stock loader on", has_loaded=False)
        except CannotRun as error:
            self.failure = error

    def _differs_unmended(self, count: int, rows: int) -> None:
        assert self._call is not None
        cause = f"as it is saved, {self._call.name} gives other predictions on {count:,} of {rows:,} rows"
        self.failure = CannotRun(cause, has_loaded=False)

    @contextmanager
    def _loaded(self, source: ModelSource, scorer: Scorer) -> Iterator[Predict]:
        """Load a model for the length of a block. Whatever fails in the block is raised as `CannotRun`."""
        assert self._call is not None
        has_loaded, device = False, scorer.accelerator.device
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(0)  # Weights that a checkpoint lacks are drawn at random.
                predict = self._call.load(source, device, source is self._old)
                has_loaded = not source.needs_mending
                yield predict
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A file's contents can make a library raise anything.
            logger.debug("The stock call failed.", exc_info=True)
            lines = str(error).strip().splitlines() or [""]
            cause = next(
                (line for line in reversed(lines) if "Error: " in line), f"{type(error).__name__}: {lines[0]}"
            )
            message = f"{self._call.name} cannot run it as it is saved ({excerpt(cause, _CAUSE_CHARACTERS)})"
            raise CannotRun(message, has_loaded) from error


@contextmanager
def _set_aside(scorer: Scorer) -> Iterator[None]:
    """Keep the scorer's model off an accelerator until what the block loads there has been freed."""
    with set_aside(scorer.model):
        yield
        if scorer.accelerator.device.type != "cpu":
            gc.collect()


def _spread(values: list[Any], count: int) -> list[Any]:
    """Return up to `count` of the values, evenly spaced."""
    return [values[index] for index in np.linspace(0, len(values) - 1, min(count, len(values)), dtype=int)]
