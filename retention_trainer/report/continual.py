"""The stage-by-task table, with average forgetting and backward transfer (Lopez-Paz and Ranzato, 2017)."""

from collections.abc import Sequence
from statistics import fmean

from .results import StageTable, TaskResult


def add_stage(table: StageTable, stage: str, families: dict[str, list[TaskResult]]) -> StageTable:
    """Return the table with one more row. A family's cell is the mean over all its tasks' held-out rows."""
    tasks = list(dict.fromkeys([*table.tasks, *families]))
    stages = [*table.stages, stage]
    losses, metrics = (
        [row + [None] * (len(tasks) - len(row)) for row in rows] for rows in (table.losses, table.metrics)
    )
    now = [families.get(name, []) for name in tasks]
    losses.append([_mean([(task.after, task.rows) for task in family]) for family in now])
    metrics.append([_mean([(t.metric.after, t.metric.rows) for t in family if t.metric]) for family in now])

    earlier = [tasks.index(name) for name in stages[:-1] if name in families]
    forgetting: dict[str, float | None] = {}
    transfer: dict[str, float | None] = {}
    for kind, rows, better in (("loss", losses, -1), ("metric", metrics, 1)):
        columns = [[better * cell for row in rows if (cell := row[index]) is not None] for index in earlier]
        columns = [cells for index, cells in zip(earlier, columns, strict=True) if rows[-1][index] is not None]
        columns = [cells for cells in columns if len(cells) > 1]
        forgetting[kind] = fmean(max(cells[:-1]) - cells[-1] for cells in columns) if columns else None
        transfer[kind] = fmean(cells[-1] - cells[0] for cells in columns) if columns else None
    return StageTable(stages, tasks, losses, metrics, forgetting, transfer)


def _mean(weighted: Sequence[tuple[float | None, int]]) -> float | None:
    values = [(value, rows) for value, rows in weighted if rows]
    if not values or any(value is None for value, _ in values):
        return None
    return fmean([value or 0.0 for value, _ in values], [rows for _, rows in values])
