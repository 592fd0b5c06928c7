"""What the constraints add to `Trainer`'s logs."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..optim.methods.base import Method, TrackingMethod
from ..tasks.task import Task

#: Above this many tasks, the logs get only figures over all of them.
LOGGED_TASKS = 16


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


def evaluation_logs(tasks: list[Task], readings: list[np.ndarray]) -> dict[str, float]:
    """Return the tasks' mean changes, for the logs of an evaluation. `readings` are those of `read_validation`."""
    changes, kls, _ = np.array([own.mean(0) for own in readings]).T.tolist()
    logs = {"worst_change": max(changes)} | _by_task("change", tasks, changes)
    if any(task.are_own_words for task in tasks):
        logs |= {"worst_kl": max(kls)}
    return {f"eval_retention/{key}": value for key, value in logs.items()}


def _by_task(figure: str, tasks: list[Task], values: Iterable[float]) -> dict[str, float]:
    """Return a key and a value for each task, or none if there are too many tasks or two would share a key."""
    # Some loggers make a file of each key, so a task's name must not be able to shape a path.
    keys = {f"{figure}/" + re.sub(r"[^\w-]", "_", task.name): None for task in tasks[:LOGGED_TASKS]}
    return dict(zip(keys, values, strict=True)) if len(keys) == len(tasks) else {}
