"""How far the distribution moved on a model's own answers. Their loss can fall by mere confidence, and this cannot."""

from typing import Any

import numpy as np

from ...report.results import Column, KlBounds, Results
from ...report.tables import number
from ...tasks.task import Task
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding, unzip
from .loss import MeanLoss, as_a_move, judge_mean


class KlDivergence(Criterion):
    name = "distance"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[tuple[int, float]]:
        """Return each row's `KL(old || new)`."""
        rows = zip(outputs.items, outputs.readings, strict=True) if task.are_own_words else ()
        return [(item.group, reading[MeanLoss.name][2]) for item, reading in rows]

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        groups, kls = unzip(measured)
        if not measured or not np.isfinite(kls).all():
            return Finding()
        limit = max(evidence.task.allow, 0) + evidence.task.tolerance
        finding, lower, upper = judge_mean(kls, groups, limit, alpha, evidence, "its KL from the old model")
        return Finding.worst([as_a_move(finding, evidence)], distance=KlBounds(lower, upper, limit))

    def columns(self, results: Results) -> list[Column]:
        return [Column("KL", lambda task: number(task.kl))]

    def legend(self, results: Results) -> list[str]:
        line = "KL: how far the model moved. On its own answers, this is judged against the same limit."
        return [line] * any(task.distance for task in results.tasks)
