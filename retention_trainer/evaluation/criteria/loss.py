"""The change in a task's mean loss, against its tolerance."""

from typing import Any

import numpy as np

from ...objectives.kl import row_change
from ...objectives.rows import ROUNDING, SURE, Output, ScoredRow
from ...report.results import Column, Results, TaskResult
from ...report.tables import number
from ...tasks.roles import flip_limit
from ..bounds import bounds_on_mean, finite_mean
from ..outputs import HeldOutOutputs
from .base import Evidence, Finding, unzip
from .drift import VectorDrift
from .flips import FlipCount, FlippedRows
from .grown_head import on_old_classes
from .means import BoundedMean

_MISSED = (
    "its loss looked within the tolerance during training, and on the held-out rows it is not. Add rows like those to "
    "its path."
)
_NOT_FINITE = "read the model in float32, or remove the rows that it cannot score."
_MOVED = "its probabilities have moved, and its answers were not shown to be worse. Raise tolerance to accept that."


class MeanLoss(BoundedMean):
    name = "loss"
    what = "the change in its loss"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> tuple[float, float, float]:
        """Return the old and the new loss, and `KL(old || new)`. Rounding is no change in the loss."""
        kl = row_change(row, output, as_kl=True).item() if row.has_distribution else np.nan
        new = float(output.losses.cpu().numpy().mean())
        return row.loss, row.loss if abs(new - row.loss) <= ROUNDING else new, kl

    def values(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        groups, values = unzip(evidence.measured.get(self.name, []))
        before, after, _ = values.reshape(-1, 3).T
        return on_old_classes(evidence, as_kl=False) or (groups, after - before)

    def limit(self, evidence: Evidence) -> float:
        return evidence.task.allow + evidence.task.tolerance

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        groups, values = unzip(measured)
        before, after, kl = values.reshape(-1, 3).T
        figures: dict[str, Any] = {"before": finite_mean(before), "after": finite_mean(after), "kl": finite_mean(kl)}
        if measured and all(new is None for _, (_, new, _) in measured):  # A server gives no loss.
            return Finding(figures={"kl": figures["kl"]})
        if measured and figures["before"] is None:
            return Finding("unsure", "the old model's loss is not finite on some rows", figures, [_NOT_FINITE])
        if measured and figures["after"] is None:
            return Finding("forgot", "the new model's loss is not finite on some rows", figures)
        finding = as_a_move(self.judge_mean(evidence, alpha), evidence)
        lower, upper = bounds_on_mean(after - before, groups, alpha)
        return Finding.worst([finding], **figures, change=finite_mean(after - before), lower=lower, upper=upper)

    def columns(self, results: Results) -> list[Column]:
        if results.unmeasured:  # The report is of a server.
            return []
        is_shared = _shared_limit(results) is not None
        return [
            Column("before", lambda task: number(task.before), always=True),
            Column("after", lambda task: number(task.after), always=True),
            Column("change", lambda task: number(task.change, "+"), always=True),
            Column("bounds", lambda task: f"{number(task.lower, '+')} {number(task.upper, '+')}"),
            Column("limit", lambda task: None if is_shared else f"{task.limit:+g}"),
        ]

    def legend(self, results: Results) -> list[str]:
        if results.unmeasured:
            return []
        against = f"a limit of {shared}" if (shared := _shared_limit(results)) else "each task's limit"
        return [f"before, after: held-out loss. The bounds on its change are judged against {against}."]

    def advice(self, result: TaskResult) -> list[str]:
        is_over = result.lower is not None and result.lower > result.limit
        looked_held = bool(result.estimates) and result.estimates[-1] <= result.tolerance
        return [_MISSED] if is_over and looked_held and not result.advice else []


def row_losses(outputs: HeldOutOutputs) -> np.ndarray:
    """Return each held-out row's loss under the old model and the new, in shape (rows, 2)."""
    return np.array([reading[MeanLoss.name][:2] for reading in outputs.readings], float).reshape(-1, 2)


def as_a_move(finding: Finding, evidence: Evidence) -> Finding:
    """Lower a "forgot" to "unsure" where flips would show any harm, and are within their limit.

    They would not if the old model was on the whole unsure of its tokens, or if its vectors themselves are protected.
    """
    task, flips = evidence.task, evidence.measured.get(FlippedRows.name)
    are_vectors = task.are_own_words and any(evidence.measured.get(VectorDrift.name, ()))
    if finding.verdict != "forgot" or not flips or are_vectors or task.allow + task.tolerance < 0:
        return finding
    count, old_loss = FlipCount.of(flips), np.mean([old for _, (old, _, _) in evidence.measured[MeanLoss.name]])
    if count.certain > flip_limit(task) * count.rows or (flips[0].is_text and np.exp(-old_loss) < SURE):
        return finding
    return Finding("unsure", finding.reason, advice=[_MOVED], shows_fall=True)


def _shared_limit(results: Results) -> str | None:
    limits = {f"{task.limit:+g}" for task in results.pooled + results.tasks if not task.is_benchmark}
    return limits.pop() if len(limits) == 1 else None
