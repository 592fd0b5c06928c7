"""The stage-by-task table, with average forgetting and backward transfer (Lopez-Paz and Ranzato, 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ..report.results import StageTable, TaskResult


@dataclass
class Reading:
    """One task's loss and metric after one stage, among all classes. `family` is its name before any `split_by`."""

    family: str
    task: str
    loss: float | None
    rows: int
    metric: float | None
    metric_rows: int
    greater_is_better: bool = True

    @classmethod
    def of(cls, family: str, result: TaskResult) -> "Reading":
        metric = (
            (result.metric.after, result.metric.rows, result.metric.greater_is_better)
            if result.metric
            else (None, 0, True)
        )
        reading, whole = cls(family, result.name, result.after, result.rows, *metric), result.among_all_classes
        return replace(reading, loss=whole.loss, metric=whole.metric) if whole else reading


def stage_table(readings: dict[str, list[Reading]]) -> StageTable:
    """Make the table from each stage's readings. A family's cell is the mean over its tasks' held-out rows.

    A task that was retired before the rest of its family is left out of every cell, so that they can be compared.
    """
    stages = list(readings)
    members: dict[str, set[str]] = {}
    by_stage: list[dict[str, list[Reading]]] = []
    for stage in readings.values():
        families: dict[str, list[Reading]] = {}
        for reading in stage:
            families.setdefault(reading.family, []).append(reading)
        by_stage.append(families)
        members |= {name: {reading.task for reading in family} for name, family in families.items()}
    cells = [
        [[reading for reading in families.get(name, ()) if reading.task in kept] for name, kept in members.items()]
        for families in by_stage
    ]
    losses = [[_mean([(task.loss, task.rows) for task in cell]) for cell in row] for row in cells]
    metrics = [[_mean([(task.metric, task.metric_rows) for task in cell]) for cell in row] for row in cells]

    earlier = [index for index, name in enumerate(members) if name in stages[:-1]]
    forgetting: dict[str, float | None] = {}
    transfer: dict[str, float | None] = {}
    lower_is_better = {one.family for stage in readings.values() for one in stage if not one.greater_is_better}
    metric_signs = [-1 if name in lower_is_better else 1 for name in members]
    for kind, rows, signs in (("loss", losses, [-1] * len(members)), ("metric", metrics, metric_signs)):
        current = [index for index in earlier if rows[-1][index] is not None]
        columns = [[signs[index] * cell for row in rows if (cell := row[index]) is not None] for index in current]
        columns = [values for values in columns if len(values) > 1]
        forgetting[kind] = fmean(max(values[:-1]) - values[-1] for values in columns) if columns else None
        transfer[kind] = fmean(values[-1] - values[0] for values in columns) if columns else None
    return StageTable(stages, list(members), losses, metrics, forgetting, transfer)


def _mean(weighted: Sequence[tuple[float | None, int]]) -> float | None:
    values = [(value, rows) for value, rows in weighted if rows]
    if not values or any(value is None for value, _ in values):
        return None
    return fmean([value or 0.0 for value, _ in values], [rows for _, rows in values])
