"""Which rows a check judges: all that the new model was not trained on, up to a cap, and a part of them first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..config import ProtectedTask
from ..data.examples import Example, digest
from ..errors import InputError
from ..objectives.base import Objective
from ..run_warnings import RunWarnings
from .duplicates import Clusters
from .roles import MOST_ROWS_CUT, ONE_IN, sample
from .task import Item, Task
from .trained import TrainedRows

#: The default of `max_checked_rows` for a model that writes, which takes far longer over a row than others do.
MOST_WRITTEN_ROWS = 1000
#: The fewest rows of a task in a first look.
LEAST_FIRST_ROWS = 32
#: With fewer rows than this in all, stopping would save too little: for a model that writes, and for any other.
FEW_WRITTEN_ROWS, FEW_ROWS = 200, 1000
#: A glance has about this many rows in all, which is one batch of answers, and at least this many of each task.
GLANCE_ROWS, LEAST_GLANCE_ROWS = 32, 3


class UnseenRows:
    """Filters the rows of one protected dataset, and counts what it leaves out.

    Attributes:
        role: Whose file is judged: the task's `eval` if it has one, or else its `path`.
        left_out: By `split_by` value, rows that were trained on, with no payload. Their labels still tell which
            classes the file speaks of, and how far its scores spread.
    """

    def __init__(
        self, name: str, spec: ProtectedTask, trained: TrainedRows, objective: Objective, warnings: RunWarnings
    ) -> None:
        self.name, self.spec, self.trained, self.objective, self.warnings = name, spec, trained, objective, warnings
        self.role = "replay" if spec.eval is None else "held_out"
        # Rows that were set aside for the verdict are all judged, as they are after training.
        default = MOST_WRITTEN_ROWS if objective.writer and spec.eval is None else spec.max_rows
        self.cap = min(spec.max_rows, objective.args.max_checked_rows or default)
        self._given = self._seen = self._capped = 0
        self._seen_groups: set[int] = set()
        self.left_out: dict[str, list[Example]] = defaultdict(list)

    def sample(self, examples: Iterable[Example]) -> dict[str, list[Example]]:
        """Sample as `roles.sample` does, among the rows whose text or file was not trained on."""
        sampled = sample(self._unseen(examples), self.cap, self.spec.split_by)
        self._capped = self._given - self._seen - sum(map(len, sampled.values()))
        if self._seen and not sampled:
            raise InputError(
                f'task "{self.name}": the new model was trained on all its {self._given:,} rows, so none can judge '
                "it. Give other rows."
            )
        return sampled

    def _unseen(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._given += 1
            if not self.trained.has(example):
                yield example
                continue
            self._seen += 1
            self.trained.texts += filter(None, [example.text, *(turn["content"] for turn in example.messages)])
            alike = self.left_out[example.kept[self.spec.split_by] if self.spec.split_by else ""]
            if len(alike) < self.spec.max_rows:
                alike.append(replace(example, payload=None))
            if self.spec.group_by:
                self._seen_groups.add(digest(example.kept[self.spec.group_by]))

    def items(self, items: list[Item]) -> list[Item]:
        """Return the rows that share neither their tokens nor their group with one that was trained on."""
        if not self.trained:
            return items
        keys = Clusters([], self.objective).keys
        seen = self._seen_groups | {item.group for item in items if self.trained.has_any([item.group, *keys(item)])}
        self._seen += len({id(item.example) for item in items if item.group in seen})
        return [item for item in items if item.group not in seen]

    def report(self) -> None:
        if self._seen:
            self.warnings.warn(
                f'task "{self.name}": the new model was trained on {self._seen:,} of its {self._given:,} rows, so '
                "those are not judged."
            )
        if self._capped:
            setting = "max_rows" if self.cap == self.spec.max_rows else "max_checked_rows"
            self.warnings.warn(
                f'task "{self.name}": at most {self.cap:,} rows of a task are judged, which leaves {self._capped:,} '
                f"unread. Raise {setting} to read them."
            )


def first_look(tasks: list[Task], writes: bool) -> list[Task] | None:
    """Return each task with about the held-out rows that training would give it, or `None` if that saves little.

    Those rows move to the front of the task's own, so that the old model's cached answers serve for both.
    """
    groups: dict[str, set[int]] = {}
    for task in (task for task in tasks if not task.whole):
        # One with replay rows has had its held-out rows set aside, and they are all read.
        count = min(max(len(task.held_out) // ONE_IN["held_out"], LEAST_FIRST_ROWS), MOST_ROWS_CUT)
        chosen = sorted(item.group for item in task.held_out)
        groups[task.name] = set(chosen if task.replay else chosen[:count])
    parts = [
        replace(task, held_out=[item for item in task.held_out if item.group in groups[task.whole or task.name]])
        for task in tasks
    ]
    first, total = (sum(len(task.held_out) for task in some if not task.whole) for some in (parts, tasks))
    if total < (FEW_WRITTEN_ROWS if writes else FEW_ROWS) or 2 * first > total:
        return None
    for task in tasks:
        task.held_out.sort(key=lambda item: item.group not in groups[task.whole or task.name])
    return parts


def glance(parts: list[Task]) -> list[Task] | None:
    """Return a few rows of each task of a first look, in which plain damage shows, unless they are not far fewer."""
    count = max(GLANCE_ROWS // len(parts), LEAST_GLANCE_ROWS)
    few = [replace(task, held_out=sorted(task.held_out, key=lambda item: item.group)[:count]) for task in parts]
    return few if 4 * sum(len(task.held_out) for task in few) <= sum(len(task.held_out) for task in parts) else None
