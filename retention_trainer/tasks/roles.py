"""Which rows of a task are taken, and which role each gets. Both follow from hashes, not from order or a seed."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable

from ..config import ProtectedTask
from ..data.examples import Example
from ..errors import InputError
from ..objectives.base import Objective
from ..run_warnings import RunWarnings
from .duplicates import WHAT_COUNTS_AS_ONE
from .task import Item, Task, judged_together

#: The fewest distinct held-out rows on which a bound on a mean can show each verdict. See docs/verdict.md.
LEAST_ROWS_KEPT = 30
LEAST_ROWS_FORGOT = 10
#: The chance that a confidence bound is wrong.
ALPHA = 0.05
#: A task is kept only if its rows rule out a share of flips this far above `flip_tolerance`.
FLIP_MARGIN = 0.04
#: Metrics that are a mean of row scores from 0 to 1.
BUILT_IN_METRICS = ("accuracy", "exact_match", "final_number", "rougeL")
#: One row in this many gets each role. A stage's target is still to be learnt, so it gives up fewer.
ONE_IN = {"held_out": 5, "validation": 5}
TARGET_ONE_IN = {"held_out": 5, "validation": 10}
MOST_ROWS_CUT = 300
MAX_TASKS = 50_000
FEW_REPLAY_ROWS = 8
_FEW_ROWS = (
    f"fewer than {FEW_REPLAY_ROWS} rows to replay, so training can hold those rows and lose the task. Add rows."
)
_MORE_ROWS = "Give at least {rows} rows, or an eval file with {held_out}."
_FEWER_REPEATS = (
    "Some are repeats. {one} Give at least {rows} rows with no repeats among them, or an eval file with {held_out}."
)
_MORE_TO_JUDGE = "Give at least {held_out} distinct rows. {one}"
_MORE_TOPICS = "Pool more of the starter set's topics, or raise max_rows or max_length if they leave prompts out."


def flip_limit(task: Task) -> float:
    """Return the share of a task's rows that may flip. Accepting a fall of some points accepts as many flips."""
    is_share = isinstance(task.metric, str) and task.metric in BUILT_IN_METRICS
    return max(task.flip_tolerance, (task.metric_tolerance or 0) if is_share else 0)


def rows_to_keep(task: Task) -> int:
    """Return the fewest distinct held-out rows on which a task can be kept: 59 at the default `flip_tolerance`."""
    unflipped = 1 - flip_limit(task) - FLIP_MARGIN
    return max(math.ceil(math.log(ALPHA, unflipped)) if unflipped > 0 else 0, LEAST_ROWS_KEPT)


def sample(examples: Iterable[Example], max_rows: int, split_by: str | None = None) -> dict[str, list[Example]]:
    """Return up to `max_rows` examples for each value of `split_by` (`""` without it), in the order of their hashes.

    No more than that is ever held in memory.
    """
    heaps: dict[str, list[tuple[int, int, Example]]] = defaultdict(list)
    for position, example in enumerate(examples):
        heap = heaps[example.kept[split_by] if split_by else ""]
        if len(heaps) > MAX_TASKS:
            raise InputError(
                f"{example.place}: split_by: {split_by} makes more than {MAX_TASKS:,} tasks, one for each value. "
                "Name a column of classes or skills. To keep the rows of one id together, use group_by."
            )
        add = heapq.heappush if len(heap) < max_rows else heapq.heappushpop
        add(heap, (-example.row_key, -position, example))
    return {value: [entry[-1] for entry in sorted(heaps[value], reverse=True)] for value in sorted(heaps)}


def cut(groups: list[int], one_in: dict[str, int]) -> list[str]:
    """Return a role for each row: about one in `one_in[role]` get each of those roles, and the rest "replay".

    Rows with the same value in `groups` stay together, and one group is always left to replay.
    """
    sizes: dict[int, int] = defaultdict(int)
    for group in groups:
        sizes[group] += 1
    remaining = sorted(sizes, reverse=True)
    assigned = {}
    for role, divisor in one_in.items():
        wanted = min(max(len(groups) // divisor, 1), MOST_ROWS_CUT)
        while wanted > 0 and len(remaining) > 1:
            group = remaining.pop()
            assigned[group] = role
            wanted -= sizes[group]
    return [assigned.get(group, "replay") for group in groups]


class Roles:
    """The rule that gives a task's rows their roles. A checkpoint stores its `version`, so that no role changes."""

    version, of_target = 2, TARGET_ONE_IN

    def assign(
        self, items: list[Item], one_in: dict[str, int], spec: ProtectedTask, objective: Objective
    ) -> list[str]:
        return cut([item.group for item in items], one_in)


def warn_of_few_rows(tasks: list[Task], starters: Container[str], warnings: RunWarnings) -> None:
    """Warn of tasks with too few rows to train on or to keep. `starters` names the parts of the starter set."""
    warnings.advise([task.name for task in tasks if 0 < len(task.replay) < FEW_REPLAY_ROWS], _FEW_ROWS)
    of_starter = {task.pool or task.name for task in tasks if task.family in starters}
    least = {task.pool or task.name: rows_to_keep(task) for task in tasks}
    uncut = {task.pool or task.name for task in tasks if not task.replay}  # A check judges all the rows of these.
    names_by_fix = defaultdict(list)
    for name, items in judged_together(tasks).items():
        if (distinct := len({item.group for item in items})) < least[name]:
            fix = _MORE_TO_JUDGE if name in uncut else _FEWER_REPEATS if distinct < len(items) else _MORE_ROWS
            names_by_fix[least[name], _MORE_TOPICS if name in of_starter else fix].append(name)
    for (held_out, fix), names in names_by_fix.items():
        rows = math.ceil(ONE_IN["held_out"] * held_out / 50) * 50
        fix = fix.format(one=WHAT_COUNTS_AS_ONE, rows=rows, held_out=held_out)
        warnings.warn_about(
            names, f"fewer than {held_out} distinct held-out rows, so the verdict cannot be kept. {fix}"
        )
