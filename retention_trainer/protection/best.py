"""Whether a checkpoint holds the constraints, and so may be the best one."""

from collections import defaultdict
from statistics import fmean

from .constraints import Constraints
from .passes import Reader
from .roles import MOST_ROWS_CUT


def holds(constraints: Constraints, reader: Reader, step: int) -> bool:
    """Read each task or pool on the rows that steer it. Choosing by held-out rows would spoil the verdict."""
    excess: dict[str, list[float]] = defaultdict(list)
    for task, scores in zip(constraints.tasks, constraints.probe_rows, strict=True):
        rows = [scores[index] for index in range(min(len(scores), MOST_ROWS_CUT))]
        losses = reader.score(rows, lambda _, output: output.losses.mean().item(), reader.progress("", 0))
        limit = task.allow + task.tolerance
        excess[task.pool or task.name] += [loss - row.loss - limit for loss, row in zip(losses, rows, strict=True)]
    over = [name for name, values in excess.items() if not fmean(values) <= 0]
    constraints.notes.warn_about(
        over, f"over the tolerance at step {step}, so that checkpoint cannot be the best one."
    )
    return not over
