"""What the constraints add to `Trainer`'s logs."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from ..objectives.kl import row_change
from ..objectives.rows import Output
from ..optim.methods.base import Method, TrackingMethod
from ..reference.scorer import Scorer
from ..tasks.roles import MOST_ROWS_CUT
from ..tasks.task import Task
from .constraints import Constraint

#: Above this many tasks, the logs get only figures over all of them.
LOGGED_TASKS = 16
#: The most rows that an evaluation reads.
ROWS_READ = 4096


def constraint_logs(method: Method, tasks: list[Task]) -> dict[str, Any]:
    """Return the method's estimates and multipliers, for the logs of a training step."""
    multipliers = method.multipliers
    logs: dict[str, Any] = {}
    if isinstance(method, TrackingMethod):
        worst = int((method.estimates / method.width).argmax())
        logs |= {"worst_task": tasks[worst].name, "worst_estimate": method.estimates[worst].item()}
        logs |= _by_task("change", tasks, (method.estimates - method.start).tolist())
    logs |= {"multiplier_sum": multipliers.sum().item(), "multiplier_max": multipliers.max().item()}
    logs |= _by_task("multiplier", tasks, multipliers.tolist())
    return {f"retention/{key}": value for key, value in logs.items()}


def evaluation_logs(constraints: list[Constraint], scorer: Scorer) -> dict[str, float]:
    """Return the tasks' mean changes on their validation rows, for the logs of an evaluation."""
    tasks, most = [one.task for one in constraints], min(max(ROWS_READ // len(constraints), 1), MOST_ROWS_CUT)
    rows = [(one.task, row) for one in constraints for row in islice(one.probe_rows, most)]

    def measure(number: int, output: Output) -> tuple[float, float]:
        task, row = rows[number]
        kl = row_change(row, output, as_kl=True).item() if task.are_own_words and row.has_distribution else 0
        return row_change(row, output, as_kl=False).item(), kl

    readings = np.array(scorer.score([row for _, row in rows], measure, scorer.progress("", 0)))
    ends = np.cumsum([min(len(one.probe_rows), most) for one in constraints])
    changes, kls = np.array([own.mean(0) for own in np.split(readings, ends[:-1])]).T.tolist()
    logs = {"worst_change": max(changes)} | _by_task("change", tasks, changes)
    if any(task.are_own_words for task in tasks):
        logs |= {"worst_kl": max(kls)}
    return {f"eval_retention/{key}": value for key, value in logs.items()}


def _by_task(figure: str, tasks: list[Task], values: Iterable[float]) -> dict[str, float]:
    """Return a key and a value for each task, or none if there are too many tasks or two would share a key."""
    # Some loggers make a file of each key, so a task's name must not be able to shape a path.
    keys = {f"{figure}/" + re.sub(r"[^\w-]", "_", task.name): None for task in tasks[:LOGGED_TASKS]}
    return dict(zip(keys, values, strict=True)) if len(keys) == len(tasks) else {}
