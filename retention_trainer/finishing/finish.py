"""Ending a run on weights that hold."""

import math
from dataclasses import replace
from functools import cached_property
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
from ..training.step import ProtectedStep
from .biases import fit_biases
from .share import Snapshot

#: The shares of the change that are tried, in this order.
SHARES = (1.0, 0.9, 0.8, 0.7, 0.55, 0.4, 0.25, 0.1)
#: If no candidate holds, one within this many times the least strain, and within one limit of it, is as good.
AS_NEAR = 1.1
#: The target's training rows that candidates are compared on.
TARGET_ROWS, CLASSIFIED_ROWS = 32, 500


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

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.tried = []
        if self.run.new and state.global_step <= 1:  # A repair that ends at its first step has found nothing to mend.
            return
        if self.head:
            self.head.fit_all_classes()
        if self.start and not (last := self._measured(1.0, biases=False)).holds:
            # A share of the new classes' rows would leave them unlearnt, so they stay whole if any share then holds.
            trained = self.start.retaken(self.scorer)
            self.tried = self._search(self.start, trained, last, self.new_classes)
            if self.new_classes and not any(one.holds for one in self.tried):
                self.tried = self._search(self.start, trained, replace(last, is_saved=False), {})

    def _search(
        self, start: Snapshot, trained: Snapshot, last: Candidate, spared: dict[Tensor, slice]
    ) -> list[Candidate]:
        """Go down the shares, until none that is smaller could be better. Return all that were tried."""
        tried: list[Candidate] = []
        for share in SHARES:
            trained.restore(start, 1 - share, spared)
            tried.append(plain := self._with_target(self._measured(share, biases=False) if tried else last))
            if not any(one.holds for one in tried) and self._fit_biases():
                tried.append(self._with_target(self._measured(share, biases=True)))
            best = _best(tried)
            if best.holds and (plain.holds or _learning(best) <= _learning(plain)):
                break
        if best is not tried[-1]:
            trained.restore(start, 1 - best.share, spared)
            if best.biases:
                self._fit_biases()
        best.is_saved = True
        return tried

    def _fit_biases(self) -> bool:
        assert self.step is not None
        most_rise = min(one.task.allow + one.task.tolerance for one in self.step.constraints)
        return fit_biases(self.scorer, (row for one in self.step.constraints for row in one.probe_rows), most_rise)

    def _measured(self, share: float, biases: bool) -> Candidate:
        assert self.step is not None
        found = validation_strains(self.run, self.scorer, self.step)
        task = max(found, key=found.__getitem__)
        return Candidate(share=share, biases=biases, strain=found[task] if found[task] < math.inf else None, task=task)

    @cached_property
    def _target_rows(self) -> list[Row]:
        return self.run.inputs.target.some_rows(CLASSIFIED_ROWS if self.run.objective.classifier else TARGET_ROWS)

    def _with_target(self, candidate: Candidate) -> Candidate:
        rows, is_classifier = self._target_rows, self.run.objective.classifier is not None

        def measure(number: int, output: Output) -> tuple[float, bool]:
            return output.losses.mean().item(), is_classifier and output.likeliest(0) == int(rows[number].labels[0])

        if not rows:
            return candidate
        loss, accuracy = np.mean(self.scorer.score(rows, measure, self.scorer.progress("", 0)), axis=0).tolist()
        return replace(
            candidate,
            target_loss=loss if math.isfinite(loss) else None,
            target_metric=accuracy if is_classifier else None,
        )


def _learning(candidate: Candidate) -> tuple[float, float]:
    """Return a key that is lower for a candidate that has learnt more."""
    return -(candidate.target_metric or 0), -candidate.share


def _best(tried: list[Candidate]) -> Candidate:
    """Return the one that learns most among those that hold, or else among those that come about as near as any."""
    least = min(math.inf if one.strain is None else one.strain for one in tried)
    most = 1 if least <= 1 else min(AS_NEAR * least, least + 1)
    return min([one for one in tried if one.strain is not None and one.strain <= most] or tried, key=_learning)
