"""Which checkpoints have every task within its tolerance, and so may be chosen as the best one."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from ..modeling.distributed import engine_name
from ..objectives.kl import row_change
from ..objectives.rows import SURE, Output, ScoredRow
from ..reference.scorer import Scorer
from ..tasks.roles import LEAST_ROWS_KEPT, MOST_ROWS_CUT
from ..tasks.task import Task
from . import state
from .folders import checkpoints_in, is_complete

#: The most rows that are scored to judge one checkpoint, unless that would leave a task too few.
ROWS_READ = 4096
ProbeRows = list[tuple[Task, Sequence[ScoredRow]]]


def read_validation(probed: ProbeRows, scorer: Scorer) -> list[np.ndarray]:
    """Return, for each task, three figures for each of its probe rows, in an array of shape (rows, 3).

    They are the change in loss, the KL of own answers, and whether a label that the old model was sure of is now
    under 1/2. Held-out rows are not used, because choosing a checkpoint by them would bias the verdict.
    """
    most = min(max(ROWS_READ // len(probed), LEAST_ROWS_KEPT), MOST_ROWS_CUT)
    rows = [(task, scores[index]) for task, scores in probed for index in range(min(len(scores), most))]
    quiet = scorer.progress("", 0)

    def measure(number: int, output: Output) -> tuple[float, float, bool]:
        task, row = rows[number]
        kl = row_change(row, output, as_kl=True).item() if task.are_own_words and row.has_distribution else 0
        losses = output.losses.float().cpu().numpy()
        may_have_flipped = (row.token_losses <= -np.log(SURE)) & (losses > np.log(2))
        return row_change(row, output, as_kl=False).item(), kl, bool(may_have_flipped.any())

    ends = np.cumsum([min(len(scores), most) for _, scores in probed])
    return np.split(np.array(scorer.score([row for _, row in rows], measure, quiet)), ends[:-1])


def over_tolerance(probed: ProbeRows, scorer: Scorer, share: float = 1.0, counts_flips: bool = False) -> list[str]:
    """Return the tasks and pools that are past this `share` of their tolerance on their probe rows."""
    excess: dict[str, list[np.ndarray]] = defaultdict(list)
    for (task, _), readings in zip(probed, read_validation(probed, scorer), strict=True):
        room, flips = share * task.tolerance, task.flip_tolerance if counts_flips else 1
        excess[task.pool or task.name].extend(readings - [task.allow + room, max(task.allow, 0) + room, flips])
    return [name for name, rows in excess.items() if not (np.mean(rows, axis=0) <= 0).all()]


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
