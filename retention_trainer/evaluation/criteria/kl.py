"""How far the distribution moved on a model's own answers. Their loss can fall by mere confidence, and this cannot."""

from typing import Any

import numpy as np

from ...report.results import Column, KlBounds, Results
from ...report.tables import number
from ...tasks.task import Task
from ..bounds import bounds_on_mean
from ..outputs import HeldOutOutputs
from .base import Evidence, Finding, unzip
from .grown_head import on_old_classes
from .loss import MeanLoss, as_a_move
from .means import BoundedMean


class KlDivergence(BoundedMean):
    name = "distance"
    what = "its KL from the old model"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[tuple[int, float]]:
        """Return each row's `KL(old || new)`."""
        rows = zip(outputs.items, outputs.readings, strict=True) if task.are_own_words else ()
        return [(item.group, reading[MeanLoss.name][2]) for item, reading in rows]

    def values(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        measured = evidence.measured.get(self.name, [])
        return (on_old_classes(evidence, as_kl=True) if measured else None) or unzip(measured)

    def limit(self, evidence: Evidence) -> float:
        return max(evidence.task.allow, 0) + evidence.task.tolerance

    def strain(self, evidence: Evidence) -> float:
        """A method that replays labels alone has no distributions of the old model's, and so no KL."""
        return 0.0 if np.isnan(self.values(evidence)[1]).any() else super().strain(evidence)

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        groups, kls = unzip(measured)
        if not measured or not np.isfinite(kls).all():
            return Finding()
        bounds = KlBounds(*bounds_on_mean(kls, groups, alpha), self.limit(evidence))
        return Finding.worst([as_a_move(self.judge_mean(evidence, alpha), evidence)], distance=bounds)

    def columns(self, results: Results) -> list[Column]:
        return [Column("KL", lambda task: number(task.kl))]

    def legend(self, results: Results) -> list[str]:
        limit = "tolerance" if results.unmeasured else "the same limit"
        line = f"KL: how far the model moved. On its own answers, this is judged against {limit}."
        return [line] * any(task.distance for task in results.tasks)
