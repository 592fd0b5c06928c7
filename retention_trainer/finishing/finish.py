"""Ending a run on weights that hold."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
from torch import Tensor
from transformers import TrainerCallback, TrainerState

from ..evaluation.verdict import strains
from ..objectives.rows import Output, Row
from ..reference.scorer import Scorer
from ..report.results import Candidate
from ..run import Run
from ..training.head import HeadFit
from ..training.layer_inputs import LEAST_ROW_TOKENS, rows_in_turn
from ..training.step import ProtectedStep
from .biases import fit_biases
from .projection import Projection
from .share import Change, Snapshot, Spared

#: The shares of the change that are tried, in this order.
SHARES = (1.0, 0.9, 0.8, 0.7, 0.55, 0.4, 0.25, 0.1)
#: A projection costs the target so little that fewer shares will do.
PROJECTED_SHARES = (1.0, 0.8, 0.55, 0.25, 0.1)
#: If no candidate holds, one within this many times the least strain, and within one limit of it, is as good.
AS_NEAR = 1.1
#: The target's training rows that candidates are compared on.
TARGET_ROWS, CLASSIFIED_ROWS = 32, 500
#: The tokens of the target's rows, and of protected ones, that a projection is measured on.
PROJECTED_TOKENS = 4096
#: The share of the target's fall in loss that a repair gives up by projecting. Beyond that, it takes steps.
MOST_GIVEN_UP = 0.2


def validation_strains(run: Run, scorer: Scorer, step: ProtectedStep) -> dict[str, float]:
    """Return the `strains` of the scorer's model on the validation rows. No answer is written."""
    tasks = [replace(one.task, held_out=one.probe_items) for one in step.constraints]
    return strains(run.evaluator.evidence(scorer, tasks, [list(one.probe_rows) for one in step.constraints], False))


class Finish(TrainerCallback):
    """After the last step, fits the head, tries candidates on the validation rows, and leaves the best in the model.

    Args:
        start: The weights at a share of 0. Without them, only the head is fitted.
        new_classes: Their rows of each weight of a head that is not fitted.

    Attributes:
        tried: The candidates, unless the first held.
    """

    def __init__(
        self,
        run: Run,
        scorer: Scorer,
        step: ProtectedStep | None,
        head: HeadFit | None,
        start: Snapshot | None,
        new_classes: dict[Tensor, slice],
    ) -> None:
        self.new_classes = new_classes
        self.run, self.scorer, self.step, self.head, self.start = run, scorer, step, head, start
        self.tried: list[Candidate] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.tried = []

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.run.new and state.global_step <= 1:  # A repair that ends at its first step holds already.
            return
        if self.head:
            self.head.fit_all_classes()
        if not self.start or (last := self._measured(1.0)).holds:
            return
        change, last = Change(self.scorer, self.start), self._with_target(last)
        projection = self._projection(change)
        self.tried = self._search(
            change, last, PROJECTED_SHARES if projection else SHARES, self.new_classes, projection
        )
        best = _best(self.tried)
        if not projection and (best.holds or not self.new_classes):
            return
        # A plain share leaves new classes unlearnt, and as a rule costs the target more than a projection does.
        shares: Sequence[float] = SHARES
        if best.holds:
            least = math.inf if best.target_loss is None else best.target_loss
            shares = (1.0, *takewhile(lambda share: self._target_loss(change, share) < least, SHARES[1:]))
        other = _best(plain := self._search(change, last, shares))
        if projection and not other.holds and _strain(best) < _strain(other):
            change.keep(best.share, projection=projection)
        else:
            self.tried = plain

    def mend(self) -> bool:
        """Return whether a repair's tuned weights hold, or do once projected. If not, they stay as they are."""
        if (tuned := self._measured(1.0)).holds or not self.start or not self._projected_rows:
            return tuned.holds
        if not (projection := self._projection(change := Change(self.scorer, self.start))):
            return False
        target_loss = cache(partial(self._target_loss, change, projection=projection))

        @cache
        def measured(share: float) -> Candidate:
            change.keep(share, projection=projection)
            return replace(self._measured(share, is_projected=True), target_loss=target_loss(share))

        most_loss = target_loss(1.0) + MOST_GIVEN_UP * (self._target_loss(change, 0.0) - target_loss(1.0))
        shares = list(takewhile(lambda share: target_loss(share) <= most_loss, PROJECTED_SHARES[1:]))
        # Tuned weights are far from holding, so the search starts at the smallest share.
        if not shares or not measured(shares[-1]).holds:
            change.keep(1.0)
            return False
        share = shares[bisect_left(shares, True, hi=len(shares) - 1, key=lambda share: measured(share).holds)]
        self.tried = [replace(tuned, target_loss=target_loss(1.0)), replace(measured(share), is_saved=True)]
        change.keep(share, projection=projection)
        return True

    @cached_property
    def _projected_rows(self) -> list[Row]:
        """The target's rows that a projection is measured on. Only the repair of a model that writes gets one.

        A protected run is near holding, so a plain share costs it less. And unlike a projection, that also undoes
        the change on protected prompts which look like the target's.
        """
        count = TARGET_ROWS + PROJECTED_TOKENS // LEAST_ROW_TOKENS
        rows = self.run.inputs.target.some_rows(count) if self.run.new and self.run.objective.writer else []
        return rows_in_turn([rows[::-1]], PROJECTED_TOKENS)  # Candidates are compared on the first rows.

    def _projection(self, change: Change) -> Projection | None:
        assert self.step is not None
        if not (target := self._projected_rows):
            return None
        protected = rows_in_turn((one.replay_rows for one in self.step.constraints), PROJECTED_TOKENS)
        return found if (found := change.projection(target, protected)).layers else None

    def _search(
        self,
        change: Change,
        last: Candidate,
        shares: Sequence[float],
        spared: Spared = None,
        projection: Projection | None = None,
    ) -> list[Candidate]:
        """Go down the shares, until none that is smaller could be better. Return all that were tried."""
        tried: list[Candidate] = []
        for share in shares:
            change.keep(share, spared, projection)
            plain = self._with_target(self._measured(share, is_projected=bool(projection))) if tried else replace(last)
            tried.append(plain)
            if not any(one.holds for one in tried) and self._fit_biases():
                tried.append(self._with_target(self._measured(share, biases=True)))
            best = _best(tried)
            if best.holds and (plain.holds or _learning(best) <= _learning(plain)):
                break
        if best is not tried[-1]:
            change.keep(best.share, spared, projection)
            if best.biases:
                self._fit_biases()
        best.is_saved = True
        return tried

    def _fit_biases(self) -> bool:
        assert self.step is not None
        most_rise = min(one.task.allow + one.task.tolerance for one in self.step.constraints)
        return fit_biases(self.scorer, (row for one in self.step.constraints for row in one.probe_rows), most_rise)

    def _measured(self, share: float, biases: bool = False, is_projected: bool = False) -> Candidate:
        assert self.step is not None
        found = validation_strains(self.run, self.scorer, self.step)
        strain = found[task := max(found, key=found.__getitem__)]
        return Candidate(
            share=share,
            biases=biases,
            is_projected=is_projected,
            strain=strain if strain < math.inf else None,
            task=task,
        )

    @cached_property
    def _target_rows(self) -> list[Row]:
        return self.run.inputs.target.some_rows(CLASSIFIED_ROWS if self.run.objective.classifier else TARGET_ROWS)

    def _target_loss(self, change: Change, share: float, projection: Projection | None = None) -> float:
        change.keep(share, projection=projection)
        loss, _ = self._read_target()
        return math.inf if loss is None else loss

    def _with_target(self, candidate: Candidate) -> Candidate:
        loss, accuracy = self._read_target()
        return replace(candidate, target_loss=loss, target_metric=accuracy)

    def _read_target(self) -> tuple[float | None, float | None]:
        """Return the loss on some of the target's training rows, and a classifier's accuracy."""
        rows, is_classifier = self._target_rows, self.run.objective.classifier is not None

        def measure(number: int, output: Output) -> tuple[float, bool]:
            return output.losses.mean().item(), is_classifier and output.likeliest(0) == int(rows[number].labels[0])

        if not rows:
            return None, None
        loss, accuracy = np.mean(self.scorer.score(rows, measure, self.scorer.progress("", 0)), axis=0).tolist()
        return loss if math.isfinite(loss) else None, accuracy if is_classifier else None


def _learning(candidate: Candidate) -> tuple[float, float]:
    """Return a key that is lower for a candidate that has learnt more."""
    return -(candidate.target_metric or 0), -candidate.share


def _strain(candidate: Candidate) -> float:
    return math.inf if candidate.strain is None else candidate.strain


def _best(tried: list[Candidate]) -> Candidate:
    """Return the one that learns most among those that hold, or else among those that come about as near as any."""
    least = min(map(_strain, tried))
    most = 1 if least <= 1 else min(AS_NEAR * least, least + 1)
    return min([one for one in tried if one.strain is not None and one.strain <= most] or tried, key=_learning)
