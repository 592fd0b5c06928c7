"""Holding the objective's own predictions to those of the stock call, and taking the call's where they differ."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..config import sharding
from ..data.examples import Example
from ..errors import InputError, quoted
from ..modeling.loading import ModelSource, may_come_from_a_file
from ..modeling.placement import set_aside
from ..objectives.base import Objective
from ..objectives.capabilities import AS_SHIPPED, UNSAMPLED
from ..objectives.rows import Row
from ..objectives.stock import stock_call
from ..objectives.stock.base import Predict
from ..reference.scorer import Scorer
from ..text import excerpt
from .outputs import HeldOutOutputs, RowReader

logger = logging.getLogger("retention_trainer")
#: The fewest and the most answers whose first `SAMPLE_TOKENS` show whether greedy decoding is what `generate` does.
LEAST_ANSWERS, MOST_ANSWERS, SAMPLE_TOKENS = 8, 64, 32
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
    places: list[tuple[HeldOutOutputs, int]] = field(default_factory=list)


#: The cases on which the stock call differs, each with the call's values.
_Found = list[tuple[_Case, np.ndarray]]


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
        if sharding(objective.args):
            self._call = None
            self.notes.append("The model is sharded, so its predictions come from the pass that gives the losses.")
        elif self._call is None:
            self.notes.append(
                "No stock call is known for this model, so its predictions come from the pass that gives the losses."
            )
        elif old is None:
            self.notes.append(
                "The old model was given in memory, so its predictions come from the pass that gives the losses."
            )

    def answers_agree(self, scorer: Scorer, tasks: list[list[Row]]) -> bool:
        """Whether the loaded model's own `generate` begins a few answers of each task as greedy decoding does."""
        tasks = [prompts for rows in tasks if (prompts := [row for row in rows if row.has_prompt])]
        each = math.ceil(LEAST_ANSWERS / max(len(tasks), 1))
        rows = _spread([row for rows in tasks for row in _spread(sorted(rows, key=len)[::-1], each)], MOST_ANSWERS)
        own, stock = (
            scorer.answer(rows, scorer.progress("", 0), [0] * len(rows), one | {"max_new_tokens": SAMPLE_TOKENS})
            for one in ({}, {AS_SHIPPED: UNSAMPLED})
        )
        return own == stock

    def confirm(self, scorer: Scorer, parts: list[HeldOutOutputs], target: HeldOutOutputs, read: RowReader) -> None:
        """Correct the predictions in `parts` and `target`, which the scorer's model has filled in."""
        if scorer.objective.writer is not None:
            self._new.mending = self._new.mending or self._new.second_model()
        if self._call is None:
            if self._new.mending and sharding(scorer.objective.args):
                self.failure = CannotRun(f"the stock call is not tried under FSDP, and {self._new.mending}", False)
            return
        if scorer.objective.writer is not None:
            if self._new.mending:  # Any other model is loaded by the library's own call already.
                self._try_answers(scorer, parts)
            if any(item.example and item.example.tokenised for part in parts for item in part.items):
                self.notes.append("Some held-out rows are tokens, so generate got them without the saved tokenizer.")
            return
        if cause := self._call.obstacle(self._new):
            self.notes.append(f"The predictions are not those of {self._call.name}, since {cause}.")
            return
        with _set_aside(scorer):
            for source in filter(None, [self._old, self._new]):
                is_old = source is self._old
                cases = self._cases(parts if is_old else [*parts, target], is_old)
                for case, values in self._differing(source, scorer, cases):
                    for part, index in case.places:
                        part.correct(index, read, *((values, None) if is_old else (None, values)))
        read_rows = {id(part.items[index]) for case in cases for part, index in case.places}
        if unread := {item.row_key for part in parts for item in part.items if id(item) not in read_rows}:
            self.notes.append(
                f"{len(unread):,} held-out rows are tokens, tensors or preferences, which {self._call.name} does not "
                "take. Their predictions come from the pass that gives the losses."
            )
        for part in (*parts, target):
            part.compare_values()

    def classes(
        self, scorer: Scorer, examples: list[Example], rows: list[Row], own: list[int], is_old: bool
    ) -> list[int]:
        """Return the class that the stock call picks for each row, given the objective's `own` picks."""
        source, call, classifier = self._old if is_old else self._new, self._call, scorer.objective.classifier
        if source is None or call is None or classifier is None or call.obstacle(source):
            return own
        one_hot = np.where(np.eye(len(classifier.class_names), dtype=bool), 0, -np.inf)
        cases = list(map(_Case, map(call.input_for, examples, rows), rows, (one_hot[number] for number in own)))
        with _set_aside(scorer):
            found = self._differing(source, scorer, [one for one in cases if one.given is not None], by_class=True)
        picked = {id(case): int(values.argmax()) for case, values in found}
        return [picked.get(id(case), number) for case, number in zip(cases, own, strict=True)]

    def _differing(self, source: ModelSource, scorer: Scorer, cases: list[_Case], by_class: bool = False) -> _Found:
        """Return the corrections to take. Record a failure, and take none from a model that had to be mended.

        A new model need not run in batches if the old one does not, as a decoder with no pad token does not.
        """
        call = self._call
        assert call is not None
        is_old, batch_size = source is self._old, call.batch_size
        if is_old and (source.mending or call.obstacle(source)):
            return []
        for call.batch_size in dict.fromkeys([batch_size, 1] if is_old else [batch_size]):
            try:
                found = self._corrections(source, scorer, cases, by_class)
            except CannotRun as error:
                logger.debug("With batches of %d: %s", call.batch_size, failure := error)
                continue
            if not (found and source.mending):
                return found
            failure = CannotRun(f"as it is saved, {call.name} differs on {len(found):,} of {len(cases):,} rows", False)
        call.batch_size = batch_size
        if is_old:
            self.notes.append(f"The old model's predictions come from the pass that gives the losses: {failure}.")
        else:
            self.failure = CannotRun(f"{failure}: {source.mending}", False) if source.mending else failure
        return []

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
                    cases[key] = None if given is None else _Case(given, item.row if is_old else row, own)
                if case := cases[key]:
                    case.places.append((part, index))
        return list(filter(None, cases.values()))

    def _corrections(self, source: ModelSource, scorer: Scorer, cases: list[_Case], by_class: bool) -> _Found:
        """Run the stock call on every case. A sample would miss what only a few rows show, such as a rare class."""
        if not cases or (call := self._call) is None:
            return []
        with self._loaded(source, scorer) as predict:
            pairs = zip(cases, predict([case.given for case in cases]), strict=True)
            found = [(case, call.correction(case.row, prediction, case.own)) for case, prediction in pairs]
        return [
            (case, values)
            for case, values in found
            if values is not None and not (by_class and values.argmax() == case.own.argmax())
        ]

    def _try_answers(self, scorer: Scorer, parts: list[HeldOutOutputs]) -> None:
        assert self._call is not None
        count = max(scorer.objective.args.compared_answers, LEAST_ANSWERS)
        prompts = ([one for one in zip(part.items, part.rows, strict=True) if one[1].has_prompt] for part in parts)
        asked = [one for own in prompts for one in _spread(own, count)]
        answers = scorer.answer([row for _, row in asked], scorer.progress("", 0), decoding={AS_SHIPPED: UNSAMPLED})
        cases = [
            _Case(self._call.input_for(item.example, row), row, np.array(answer))
            for (item, row), answer in zip(asked, answers, strict=True)
        ]
        if not cases:
            self.failure = CannotRun(f"no row has a prompt to try generate on, and {self._new.mending}", False)
        with _set_aside(scorer):
            self._differing(self._new, scorer, cases)

    @contextmanager
    def _loaded(self, source: ModelSource, scorer: Scorer) -> Iterator[Predict]:
        """Load a model for the length of a block. Whatever fails in the block is raised as `CannotRun`."""
        assert self._call is not None
        has_loaded, device = False, scorer.accelerator.device
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), source.as_stock() as arguments:
                torch.default_generator.manual_seed(0)  # Weights that a checkpoint lacks are drawn at random.
                self._call.is_old = source is self._old
                predict = self._call.load(source, *arguments, device)
                has_loaded = not source.mending
                yield predict
        except BaseException as error:
            if not may_come_from_a_file(error):
                raise
            logger.debug("The stock call failed.", exc_info=True)
            lines = str(error).strip().splitlines() or [""]
            cause = next(
                (line for line in reversed(lines) if "Error: " in line), f"{type(error).__name__}: {lines[0]}"
            )
            kind, _, text = excerpt(cause, _CAUSE_CHARACTERS).partition(": ")
            message = f"{self._call.name} cannot run it as it is saved ({quoted(text, kind)})"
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
