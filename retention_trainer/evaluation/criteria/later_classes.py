"""What later classes take from an earlier stage's target. It is reported, and has no part in the verdict.

Classes that resemble older ones take some of their rows under any method, even when all are trained together.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...report.results import AmongAllClasses, Column, Results, TaskResult
from ...tasks.task import Task
from ..bounds import finite_mean
from ..metrics import Prediction
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding


@dataclass
class _Row:
    """A held-out row, with the new model read on all its classes."""

    has_later_classes: bool
    is_taken: bool
    loss: float
    prediction: Prediction | None


class LaterClasses(Criterion):
    name = "among_all_classes"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[_Row]:
        measured = []
        for index, row in enumerate(outputs.rows):
            if (count := outputs.judged_classes(row)) is None:
                return []
            log_probs, label, prediction = outputs.new_values(index), row.labels[0], outputs.predictions.get(index)
            winner, judged = int(log_probs.argmax()), prediction.new if prediction else log_probs[:count].argmax()
            if prediction and winner >= count:
                prediction = replace(prediction, new=winner)
            is_taken = bool(winner >= count and judged == label)
            measured.append(_Row(count < len(log_probs), is_taken, -float(log_probs[label]), prediction))
        return measured

    def judge(self, measured: list[_Row], evidence: Evidence, alpha: float) -> Finding:
        if not any(row.has_later_classes for row in measured):
            return Finding()
        predictions = [row.prediction for row in measured if row.prediction]
        metric = evidence.metric.compare(predictions, spread=False)[1] if evidence.metric and predictions else np.nan
        figures = AmongAllClasses(
            taken=sum(row.is_taken for row in measured),
            loss=finite_mean(np.array([row.loss for row in measured])),
            metric=finite_mean(np.array([metric])),
        )
        return Finding(figures={self.name: figures})

    def columns(self, results: Results) -> list[Column]:
        def cell(task: TaskResult) -> str | None:
            return f"{task.among_all_classes.taken}/{task.rows}" if task.among_all_classes else None

        return [Column("taken", cell, is_about_answers=True)]

    def legend(self, results: Results) -> list[str]:
        line = (
            "taken: rows that are right among the classes of their time, and that a later class wins. Such a task's "
            "other figures, its losses too, leave the later classes out. The stage tables do not."
        )
        return [line] * any(task.among_all_classes for task in results.tasks)
