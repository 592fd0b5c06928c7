"""The change in a task's mean loss, against its tolerance."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from ...objectives.kl import row_change
from ...objectives.rows import SURE, Output, ScoredRow
from ...report.results import Column, Results, TaskResult
from ...report.tables import number
from ...tasks.roles import LEAST_ROWS_FORGOT, LEAST_ROWS_KEPT
from ..bounds import Sample, finite_mean, grouped_sample
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding, unzip
from .metric import TaskMetric

MOST_ROWS_SUGGESTED = 100_000
_MISSED = (
    "the validation rows held during training and the held-out rows did not. Give more validation rows, or rows "
    "more like the held-out ones."
)
_NOT_FINITE = "read the model in float32, or remove the rows that it cannot score."
_MOVED = (
    "it has moved from its old wording, and its answers were not shown to be worse. Raise tolerance to accept that."
)
_TOO_NEAR = "raise tolerance to accept the change, or train again with a lower learning rate."


class MeanLoss(Criterion):
    name = "loss"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> tuple[float, float, float]:
        """Return the old and the new loss, and `KL(old || new)`."""
        kl = row_change(row, output, as_kl=True).item() if row.has_distribution else np.nan
        return row.loss, float(output.losses.cpu().numpy().mean()), kl

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        groups, values = unzip(measured)
        before, after, kl = values.reshape(-1, 3).T
        figures: dict[str, Any] = {"before": finite_mean(before), "after": finite_mean(after), "kl": finite_mean(kl)}
        if measured and figures["before"] is None:
            return Finding("unsure", "the old model's loss is not finite on some rows", figures, [_NOT_FINITE])
        if measured and figures["after"] is None:
            return Finding("forgot", "the new model's loss is not finite on some rows", figures)
        limit = evidence.task.allow + evidence.task.tolerance
        finding, lower, upper = judge_mean(after - before, groups, limit, alpha, evidence, "the change in its loss")
        finding = as_a_move(finding, evidence)
        return Finding.worst([finding], **figures, change=finite_mean(after - before), lower=lower, upper=upper)

    def columns(self, results: Results) -> list[Column]:
        is_shared = _shared_limit(results) is not None
        return [
            Column("before", lambda task: number(task.before), always=True),
            Column("after", lambda task: number(task.after), always=True),
            Column("change", lambda task: number(task.change, "+"), always=True),
            Column("bounds", lambda task: f"{number(task.lower, '+')} {number(task.upper, '+')}"),
            Column("limit", lambda task: None if is_shared else f"{task.limit:+g}"),
        ]

    def legend(self, results: Results) -> list[str]:
        against = f"a limit of {shared}" if (shared := _shared_limit(results)) else "each task's limit"
        return [f"before, after: held-out loss. The bounds on its change are judged against {against}."]

    def advice(self, result: TaskResult) -> list[str]:
        is_over = result.lower is not None and result.lower > result.limit
        looked_held = bool(result.estimates) and result.estimates[-1] <= result.tolerance
        return [_MISSED] if is_over and looked_held and not result.advice else []


def row_losses(outputs: HeldOutOutputs) -> np.ndarray:
    """Return each held-out row's loss under the old model and the new, in shape (rows, 2)."""
    return np.array([reading[MeanLoss.name][:2] for reading in outputs.readings]).reshape(-1, 2)


def as_a_move(finding: Finding, evidence: Evidence) -> Finding:
    """Lower a "forgot" for leaving the old model's words to "unsure", where flips and the metric would show any harm.

    They would if the old model was on the whole sure of its answers, and they are scored against given ones.
    """
    task, old_losses = evidence.task, [old for _, (old, _, _) in evidence.measured[MeanLoss.name]]
    is_scored = task.are_own_words and task.has_given_answers and evidence.measured.get(TaskMetric.name)
    if finding.verdict != "forgot" or not is_scored or np.exp(-np.mean(old_losses)) < SURE:
        return finding
    return Finding("unsure", finding.reason, advice=[_MOVED], shows_fall=True)


def judge_mean(
    values: np.ndarray, groups: np.ndarray, limit: float, alpha: float, evidence: Evidence, what: str
) -> tuple[Finding, float | None, float | None]:
    """Judge whether the mean of `values` is within `limit`, and return that with the bounds on the mean."""
    sample = grouped_sample(values, groups)
    lower, upper = (sample.lower(alpha), sample.upper()) if sample else (None, None)
    if sample and (verdict := _settle(sample, limit, alpha)):
        return Finding(verdict, None if verdict == "kept" else f"{what} is above {limit:g}"), lower, upper
    if (needed := _rows_needed(sample, limit, alpha, len(values)) if sample else LEAST_ROWS_KEPT) is None:
        reason = f"{what} is too near the limit for more rows to settle it"
        return Finding("unsure", reason, advice=[_TOO_NEAR]), lower, upper
    reason = f"about {needed:,} held-out rows would settle {what}"
    return Finding("unsure", reason, {"rows_needed": needed}, [f"{evidence.more_rows}."]), lower, upper


def _settle(sample: Sample, limit: float, alpha: float) -> str | None:
    if sample.size >= LEAST_ROWS_KEPT and sample.upper() <= limit:
        return "kept"
    if sample.size >= LEAST_ROWS_FORGOT and sample.lower(alpha) > limit:
        return "forgot"
    return None


def _rows_needed(sample: Sample, limit: float, alpha: float, rows: int) -> int | None:
    """Return how many rows like these `rows` would settle the verdict, if any number would."""
    sizes = range(sample.size, MOST_ROWS_SUGGESTED)
    first = bisect_left(sizes, True, key=lambda size: _settle(replace(sample, size=size), limit, alpha) is not None)
    return -(-sizes[first] * rows // sample.size) if first < len(sizes) else None


def _shared_limit(results: Results) -> str | None:
    limits = {f"{task.limit:+g}" for task in results.pooled + results.tasks if not task.is_benchmark}
    return limits.pop() if len(limits) == 1 else None
