"""Which checkpoints have every task within its tolerance, and so may be chosen as the best one."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from ..modeling.distributed import engine_name
from ..objectives.anchor import divergences
from ..objectives.rows import Output, ScoredRow
from ..reference.scorer import Scorer
from ..tasks.roles import LEAST_ROWS_KEPT, MOST_ROWS_CUT
from ..tasks.task import Task
from . import state
from .folders import checkpoints_in, is_complete

#: The most rows that are scored to judge one checkpoint, unless that would leave a task too few.
ROWS_READ = 4096


def over_tolerance(watched: list[tuple[Task, Sequence[ScoredRow]]], scorer: Scorer) -> list[str]:
    """Return the tasks and pools that are past their limit on their probe rows, in loss or in distance.

    Held-out rows are not used, because choosing a checkpoint by them would bias the verdict.
    """
    most = min(max(ROWS_READ // len(watched), LEAST_ROWS_KEPT), MOST_ROWS_CUT)
    rows = [(task, scores[index]) for task, scores in watched for index in range(min(len(scores), most))]
    quiet = scorer.progress("", 0)

    def past_the_limits(number: int, output: Output) -> tuple[float, float]:
        task, row = rows[number]
        has_distance = task.are_own_words and row.anchored_classes is not None
        distance = divergences([row], [output]).mean().item() if has_distance else 0
        rise = output.losses.mean().item() - row.loss
        return rise - task.allow - task.tolerance, distance - max(task.allow, 0) - task.tolerance

    excess: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for (task, _), pair in zip(rows, scorer.score([row for _, row in rows], past_the_limits, quiet), strict=True):
        excess[task.pool or task.name].append(pair)
    return [name for name, pairs in excess.items() if not (np.mean(pairs, axis=0) <= 0).all()]


def advice_on_earlier_checkpoint(folder: Path, accelerator: Accelerator) -> str | None:
    """Return a warning for tasks that end over their tolerance, if a checkpoint in `folder` had none over it."""
    holding = (path for path in checkpoints_in(folder) if is_complete(path) and state.holds(path))
    # The main process decides for all: the others may see another disk, and have to make the same passes.
    (checkpoint,) = broadcast_object_list([next(holding, None) if accelerator.is_main_process else None])
    if checkpoint is None:
        return None
    in_shards = "SHARDED" in (engine_name(accelerator) or "")
    return (
        f"over the tolerance with the last weights, while {checkpoint.name} holds every task. "
        + ("Join its shards with accelerate merge-weights" if in_shards else "Judge that one with check --new")
        + ", or set load_best_model_at_end."
    )
