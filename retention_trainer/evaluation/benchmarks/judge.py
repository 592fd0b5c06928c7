"""From both models' predictions on a benchmark to its entry in the report."""

import numpy as np

from ...report.results import Flips, MetricResult, TaskResult
from ...tasks.roles import LEAST_ROWS_KEPT
from ..criteria.base import Finding
from ..criteria.falls import Fall
from ..criteria.metric import judge_metric, with_bounds
from ..metrics import Prediction
from .base import Benchmark


def judge_benchmark(benchmark: Benchmark, by_number: dict[int, Prediction], alpha: float) -> TaskResult:
    """Judge a benchmark on `by_number`, the predictions for its rows that are not trained on."""
    rows = list(by_number.values())
    groups = np.array([row.group for row in rows], dtype=np.uint64)
    scores = benchmark.row_scores(rows) if rows else (np.zeros(0), np.zeros(0))
    finding = _judge(benchmark, rows, scores, groups, alpha)
    is_binary = rows and scores is not None and benchmark.greater_is_better and np.isin(scores, (0, 1)).all()
    figures = finding.figures | {"flips": _flips(benchmark, by_number, *scores) if scores and is_binary else None}
    figures |= {"verdict": finding.verdict, "reason": finding.reason, "advice": finding.advice, "rows": len(rows)}
    return TaskResult.of(name=benchmark.name, allow=0.0, tolerance=0.0, is_benchmark=True, **figures)


def _judge(
    benchmark: Benchmark,
    rows: list[Prediction],
    scores: tuple[np.ndarray, np.ndarray] | None,
    groups: np.ndarray,
    alpha: float,
) -> Finding:
    settings, name, distinct = benchmark.settings, benchmark.metric_name, len(np.unique(groups))
    more_rows = (
        f"raise the benchmark's max_rows, which caps it at {settings.max_rows:,}"
        if benchmark.is_capped
        else f"add rows to the benchmark's {distinct:,}, all of which are used (max_rows does not cap them)"
    )
    reason = f"it has {distinct} distinct rows that are not trained on, and kept needs {LEAST_ROWS_KEPT}"
    too_few = Finding("unsure", reason, {"rows_needed": LEAST_ROWS_KEPT}, [f"{more_rows}."])
    if not rows:
        return too_few
    sign = 1 if benchmark.greater_is_better else -1
    if scores is not None:
        before, after = float(scores[0].mean()), float(scores[1].mean())
        fall = Fall.of(sign * (scores[0] - scores[1]), groups)
    else:
        assert benchmark.metric is not None
        before, after, changes, _ = benchmark.metric.compare(rows, spread=True)
        fall = Fall(-sign * changes, is_binary=False)
    if not np.isfinite([before, after, *fall.values]).all():
        cause = benchmark.metric and benchmark.metric.failure
        advice = "correct the metric, and run check again. More rows would not help."
        return Finding("unsure", f"its {name} could not be computed ({cause or 'not a number'})", advice=[advice])

    tolerance, greater_is_better = settings.metric_tolerance, benchmark.greater_is_better
    metric = MetricResult(name, before, after, len(rows), tolerance, greater_is_better=greater_is_better)
    finding = judge_metric(metric, fall, alpha, more_rows, are_same=all(row.old == row.new for row in rows))
    is_short = distinct < LEAST_ROWS_KEPT and finding.verdict != "forgot"
    return Finding.worst([too_few, finding] if is_short else [finding], metric=with_bounds(metric, fall, alpha))


def _flips(benchmark: Benchmark, by_number: dict[int, Prediction], old: np.ndarray, new: np.ndarray) -> Flips:
    lost = [number for number, is_lost in zip(by_number, old > new, strict=True) if is_lost]
    examples = [benchmark.flipped_row(n, by_number[n].old, by_number[n].new) for n in lost]
    return Flips(rows=len(old), flipped=len(lost), lost=len(lost), won=int((new > old).sum()), examples=examples)
