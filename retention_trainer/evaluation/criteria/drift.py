"""How far an embedding model's vectors moved, for those who have an index of the old ones. It is shown, not judged."""

from functools import partial
from statistics import fmean

from ...report.results import Column, Results, TaskResult
from ...report.tables import number
from ...tasks.task import Task
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding

#: By the name of each figure, its column's heading and its line of the legend.
_SHOWN = {
    "cosine_to_old": ("cosine", "the mean cosine between a text's old vector and its new one."),
    "ndcg_on_old_index": ("old index", "nDCG@10 when the new model's queries search the old model's vectors."),
}


class VectorDrift(Criterion):
    name = "drift"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[dict[str, float]]:
        predictor = outputs.objective.predictor
        return [predictor.figures(outputs.rows, outputs.values)] if predictor and outputs.values else []

    def judge(self, measured: list[dict[str, float]], evidence: Evidence, alpha: float) -> Finding:
        names = {name for figures in measured for name in figures}
        return Finding(figures={name: fmean(one[name] for one in measured if name in one) for name in sorted(names)})

    def columns(self, results: Results) -> list[Column]:
        def cell(name: str, task: TaskResult) -> str | None:
            return number(task.details[name]) if name in task.details else None

        return [Column(heading, partial(cell, name), is_about_answers=True) for name, (heading, _) in _SHOWN.items()]

    def legend(self, results: Results) -> list[str]:
        present = {name for task in results.tasks for name in task.details}
        return [f"{heading}: {line}" for name, (heading, line) in _SHOWN.items() if name in present]
