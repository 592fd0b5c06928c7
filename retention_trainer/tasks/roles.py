"""Which rows of a task are taken, and which role each gets. Both follow from hashes, not from order or a seed."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable

from ..config import ProtectedTask
from ..data.examples import Example
from ..errors import InputError
from ..objectives.base import Objective
from ..run_warnings import RunWarnings
from .duplicates import WHAT_COUNTS_AS_ONE
from .task import Item, Task, judged_together

#: The fewest distinct held-out rows that can show each verdict. Set by simulation; see docs/verdict.md.
LEAST_ROWS_KEPT = 30
LEAST_ROWS_FORGOT = 10
#: One row in this many gets each role. A stage's target is still to be learnt, so it gives up fewer.
ONE_IN = {"held_out": 5, "validation": 5}
TARGET_ONE_IN = {"held_out": 5, "validation": 10}
MOST_ROWS_CUT = 300
MAX_TASKS = 50_000
FEW_REPLAY_ROWS = 8
_FEW_ROWS = (
    f"fewer than {FEW_REPLAY_ROWS} rows to replay, so training can hold those rows and lose the task. Add rows."
)
_MORE_ROWS = f"Give at least {5 * LEAST_ROWS_KEPT} rows, or an eval file."
_FEWER_REPEATS = (
    f"Some are repeats. {WHAT_COUNTS_AS_ONE} Give at least {5 * LEAST_ROWS_KEPT} rows with no repeats among them, "
    f"or an eval file with {LEAST_ROWS_KEPT}."
)
_MORE_TOPICS = "Pool more of the starter set's topics, or raise max_rows or max_length if they leave prompts out."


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
    """`starters` has the names that the user gave to parts of the starter set."""
    warnings.advise([task.name for task in tasks if len(task.replay) < FEW_REPLAY_ROWS], _FEW_ROWS)
    of_starter = {task.pool or task.name for task in tasks if task.family in starters}
    names_by_fix = defaultdict(list)
    for name, items in judged_together(tasks).items():
        if (distinct := len({item.group for item in items})) < LEAST_ROWS_KEPT:
            fix = _MORE_TOPICS if name in of_starter else _FEWER_REPEATS if distinct < len(items) else _MORE_ROWS
            names_by_fix[fix].append(name)
    for fix, names in names_by_fix.items():
        warnings.warn_about(
            names, f"fewer than {LEAST_ROWS_KEPT} distinct held-out rows, so the verdict cannot be kept. {fix}"
        )
