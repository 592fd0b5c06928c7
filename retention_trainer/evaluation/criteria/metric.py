"""The task's own metric. It may fall by its `metric_tolerance`, and without one, by no more than chance explains."""

import math
from dataclasses import replace

import numpy as np

from ...report.results import Column, MetricResult, Results, TaskResult
from ...report.tables import before_and_after, number
from ...tasks.roles import ALPHA, LEAST_ROWS_KEPT
from ...tasks.task import Task
from ..metrics import Metric, Prediction
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding, with_margin
from .falls import LARGE_FALL, Fall, judge_fall


class TaskMetric(Criterion):
    name = "metric"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[Prediction]:
        scored = outputs.predictions.items()
        return [one for index, one in scored if not task.has_given_answers or outputs.items[index].given_answer]

    def judge(self, measured: list[Prediction], evidence: Evidence, alpha: float) -> Finding:
        task, more_rows = evidence.task, evidence.more_answers
        metric, fall = measure_metric(evidence.metric, measured, task.metric_tolerance, alpha)
        if not _counts(task):
            return Finding(figures={"metric": metric})
        if metric is None or fall is None:
            reason = "its metric could not be measured on enough rows"
            return Finding() if task.metric_tolerance is None else Finding("unsure", reason, advice=[f"{more_rows}."])
        are_same = all(row.old == row.new for row in measured)
        finding = judge_metric(metric, fall, alpha, more_rows, are_same, evidence.doubt_alpha)
        return Finding.worst([finding], metric=metric)

    def strain(self, evidence: Evidence) -> float:
        tolerance = evidence.task.metric_tolerance
        _, fall = measure_metric(evidence.metric, evidence.measured[self.name], tolerance)
        if fall is None or not fall.values.any() or not _counts(evidence.task):
            return 0.0
        if tolerance is not None:
            return with_margin(fall.values) / max(tolerance, 1e-6)
        # More held-out rows may show a fall that these leave to chance. So its limit is one standard error.
        return max(with_margin(fall.values) / LARGE_FALL, float(fall.values.sum() / np.linalg.norm(fall.values)))

    def columns(self, results: Results) -> list[Column]:
        names = {task.metric.name for task in results.pooled + results.tasks if task.metric}

        def cell(task: TaskResult) -> str | None:
            return f"{task.metric.name} " * (len(names) > 1) + before_and_after(task.metric) if task.metric else None

        return [Column(min(names) if len(names) == 1 else "metric", cell, is_about_answers=True)]


def _counts(task: Task) -> bool:
    """Against the old model's own answers any other wording is a fall, so there a metric needs a tolerance."""
    return task.metric_tolerance is not None or task.has_given_answers or not task.are_own_words


def measure_metric(
    metric: Metric | None, rows: list[Prediction], tolerance: float | None = None, alpha: float = ALPHA
) -> tuple[MetricResult | None, Fall | None]:
    """Return the metric under both models, and how it fell on each row."""
    if metric is None or not rows:
        return None, None
    before, after, changes, groups = metric.compare(rows, spread=tolerance is not None)
    # The spread of a user's metric takes many more calls, so without a tolerance only a fall is worth them.
    if not len(changes) and tolerance is None and (after < before if metric.greater_is_better else after > before):
        before, after, changes, groups = metric.compare(rows, spread=True)
    if not np.isfinite([before, after, *changes]).all():
        return None, None
    fall = Fall.of(-changes if metric.greater_is_better else changes, groups)
    result = MetricResult(metric.name, before, after, len(rows), tolerance, greater_is_better=metric.greater_is_better)
    return with_bounds(result, fall, alpha), fall


def with_bounds(metric: MetricResult, fall: Fall, alpha: float) -> MetricResult:
    least, most = fall.lower(alpha), fall.upper(metric.rows)
    if least is None or most is None:
        return metric
    return (
        replace(metric, lower=-most, upper=-least)
        if metric.greater_is_better
        else replace(metric, lower=least, upper=most)
    )


def judge_metric(
    metric: MetricResult, fall: Fall, alpha: float, more_rows: str, are_same: bool, doubt_alpha: float = ALPHA
) -> Finding:
    """Judge a metric's fall. `more_rows` says how to get more, and `are_same` whether no prediction changed."""
    fell, fallen = ("fell", "fallen") if metric.greater_is_better else ("rose", "risen")
    if (tolerance := metric.tolerance) is None:
        what = f"its {metric.name} {fell} from {number(metric.before)} to {number(metric.after)}"
        return judge_fall(fall, alpha, what, more_rows, "set metric_tolerance", doubt_alpha)
    if (fall.lower(alpha) or 0) > tolerance:
        return Finding("forgot", f"its {metric.name} {fell} by more than {tolerance:g}", shows_fall=True)
    most = fall.upper(metric.rows)
    if (most is not None and most <= tolerance) or (are_same and metric.rows >= LEAST_ROWS_KEPT):
        return Finding()
    if most is None:
        reason, needed = "its metric could not be measured on enough rows", LEAST_ROWS_KEPT
    else:
        # The margin shrinks as the root of the rows.
        reason, gap = f"its {metric.name} may have {fallen} by as much as {most:.3f}", abs(tolerance - fall.mean)
        needed = math.ceil(metric.rows * min(((most - fall.mean) / max(gap, 1e-9)) ** 2 + 0.25, 1000))
    needed = max(needed, metric.rows + 1)
    return Finding(
        "unsure",
        f"{reason}, and about {needed:,} rows would settle it",
        {"rows_needed": needed},
        [f"{more_rows}."],
        shows_fall=(fall.lower() or 0) > tolerance,
    )
