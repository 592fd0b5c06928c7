"""Rows that stand in two places: held out and trained on, or in the target and in a protected task."""

from collections import defaultdict
from itertools import chain

from ..objectives.base import Objective
from ..run_warnings import RunWarnings
from .duplicates import WHAT_COUNTS_AS_ONE, Clusters
from .task import Item, Task, judged_together


class Overlap:
    """Which held-out rows training sees. The target's rows are shown to it one by one, and are not kept.

    Args:
        tasks: Their replay and validation rows are trained on.
        learnt: The same goes for these, which a stage's target becomes.
        held_out: The target's held-out rows.
    """

    def __init__(
        self, tasks: list[Task], learnt: list[Task], held_out: list[Item], objective: Objective, warnings: RunWarnings
    ) -> None:
        trained = [item for task in tasks + learnt for item in task.replay + task.validation]
        items = [*trained, *held_out, *chain.from_iterable(task.held_out for task in tasks + learnt)]
        self.warnings, self.clusters = warnings, Clusters(items, objective)
        self._inputs = {item.input_key for item in items}
        self._seen_inputs = {item.input_key for task in tasks for item in task.replay + task.validation}
        self._seen_clusters = set(map(self.clusters.of, trained))
        #: For each protected `input_key` that is also in the target, the `row_key`s of the target's rows with it.
        self._taught: dict[int, set[int]] = defaultdict(set)

    def add_target_row(self, item: Item) -> None:
        self._seen_clusters |= self.clusters.near(item)
        if item.input_key in self._inputs:
            self._seen_inputs.add(item.input_key)
            self._taught[item.input_key].add(item.row_key)

    def warn_of_conflicts(self, task: Task) -> None:
        conflicts = sum(
            item.input_key in self._taught and (task.own_answers or item.row_key not in self._taught[item.input_key])
            for item in task.replay + task.validation + task.held_out
        )
        if conflicts and not task.whole:
            self.warnings.advise(
                [task.name],
                f"{conflicts} of its inputs are also in the target, with another answer. Training cannot satisfy "
                "both; remove them from one of the two.",
            )

    def leave_out_seen(self, task: Task) -> None:
        """Drop the held-out rows that share their input, their group or a near-duplicate with a trained row."""
        groups = {item.group for item in task.replay + task.validation}
        kept = self._unseen(
            [one for one in task.held_out if one.input_key not in self._seen_inputs and one.group not in groups]
        )
        task.held_out = kept if task.whole else self._noted(kept, task.held_out, f'task "{task.name}"')

    def unseen_of_target(self, held_out: list[Item]) -> list[Item]:
        self.clusters.merge_groups(kept := self._noted(self._unseen(held_out), held_out, "the target"))
        return kept

    def count_duplicates_once(self, tasks: list[Task]) -> None:
        """Give near-duplicates one group, among the held-out rows that are judged together."""
        for items in judged_together(tasks).values():
            self.clusters.merge_groups(items)

    def _unseen(self, items: list[Item]) -> list[Item]:
        return [item for item in items if self.clusters.of(item) not in self._seen_clusters]

    def _noted(self, kept: list[Item], given: list[Item], what: str) -> list[Item]:
        if len(kept) < len(given):
            are_exact = sum(item.input_key in self._seen_inputs for item in given) == len(given) - len(kept)
            self.warnings.warn(
                f"{what}: {len(given) - len(kept)} of {len(given)} held-out rows are also trained on, and are "
                "left out of the report. Remove them from one of the two."
                + ("" if are_exact else f" {WHAT_COUNTS_AS_ONE}")
            )
        return kept
