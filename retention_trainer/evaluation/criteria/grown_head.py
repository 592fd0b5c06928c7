"""A head that has grown, read on its old classes.

New classes take a share of every row's probability just by being there, so the loss rises although nothing is
forgotten. The loss and the KL are judged without that share. A row that a new class wins is still a flip.
"""

from typing import Any

import numpy as np

from ...objectives.kl import divergences, row_change
from ...objectives.rows import Output, ScoredRow
from ...report.results import Column, Results, TaskResult
from ...report.tables import number
from ..bounds import finite_mean
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding, unzip


class GrownHead(Criterion):
    name = "old_classes"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> tuple[float, float] | None:
        """Return the row's change in loss and its KL on the old classes, if the head has more."""
        predictor, classifier = outputs.objective.predictor, outputs.objective.classifier
        if predictor and (narrowed := predictor.on_old_classes(row, output)):
            return row_change(row, narrowed, as_kl=False).item(), row_change(row, narrowed, as_kl=True).item()
        count = classifier.classes_of_its_time(row) if classifier and row.has_distribution else None
        if not count or output.log_probs is None or count >= output.log_probs.shape[1]:
            return None
        change = row_change(row, output, as_kl=False) + output.log_probs[:, :count].logsumexp(-1).mean()
        return change.item(), divergences([row], [output], class_count=count).mean().item()

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        return Finding(figures={self.name: finite_mean(unzip(measured)[1][:, 0])} if measured else {})

    def columns(self, results: Results) -> list[Column]:
        def cell(task: TaskResult) -> str | None:
            return number(task.details[self.name], "+") if self.name in task.details else None

        return [Column("old classes", cell)]

    def legend(self, results: Results) -> list[str]:
        line = "old classes: the change in loss without the probability that new classes take. This is what is judged."
        return [line] if any(self.name in task.details for task in results.tasks) else []


def on_old_classes(evidence: Evidence, as_kl: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each row's group, and its change in loss or its KL on the old classes; or `None` if a row has none."""
    measured = evidence.measured.get(GrownHead.name, [])
    if not measured or len(measured) < evidence.rows:
        return None
    groups, values = unzip(measured)
    return groups, values[:, int(as_kl)]
