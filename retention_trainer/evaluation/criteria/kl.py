"""How far the distribution moved on a model's own answers. Their loss can fall by mere confidence, and this cannot."""

from typing import Any

import numpy as np

from ...report.results import Column, KlBounds, Results
from ...report.tables import number
from ...tasks.task import Task
from ..outputs import HeldOutOutputs
from .base import Evidence, Finding, unzip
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
        return unzip(evidence.measured.get(self.name, []))

    def limit(self, evidence: Evidence) -> float:
        return max(evidence.task.allow, 0) + evidence.task.tolerance

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        if not measured or not np.isfinite(self.values(evidence)[1]).all():
            return Finding()
        finding, lower, upper = self.judge_mean(evidence, alpha)
        return Finding.worst([as_a_move(finding, evidence)], distance=KlBounds(lower, upper, self.limit(evidence)))

    def columns(self, results: Results) -> list[Column]:
        return [Column("KL", lambda task: number(task.kl))]

    def legend(self, results: Results) -> list[str]:
        line = "KL: how far the model moved. On its own answers, this is judged against the same limit."
        return [line] * any(task.distance for task in results.tasks)
