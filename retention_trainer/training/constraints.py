"""From protected tasks to constraints, each with the scored rows that training draws from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from ..config import RetentionConfig
from ..objectives.base import Objective
from ..objectives.rows import ScoredRow
from ..optim.methods.base import Method, TaskLimits
from ..reference.on_demand import FIRST_ROWS, RowsOnDemand
from ..reference.requests import Request
from ..reference.scores import Reference
from ..reference.whole_answers import FOLLOWED_EVERY, training_scores
from ..run_warnings import RunWarnings
from ..tasks.task import Item, Task

#: The old model scores this many times the rows that a task would use if all tasks were drawn equally. A task that is
#: drawn more than that repeats rows.
DRAW_HEADROOM = 2


@dataclass
class Draws:
    """Which protected rows a run can use, given its `steps`, effective `batch_size` and number of `tasks`."""

    args: RetentionConfig
    tasks: int
    steps: int
    batch_size: int
    #: A repair starts far from the old model, and so needs all the rows that a step may draw.
    starts_from_old_model: bool = True

    @property
    def rows_per_probe(self) -> int:
        return self.args.rows_per_probe or math.ceil(self.batch_size / 8)

    def repair_items(self, task: Task) -> list[Item]:
        """Return the rows of a task that may give gradients."""
        items = task.repair if self.args.method_class.uses_watch_rows else task.repair + task.watch
        return items[: math.ceil(self.steps * self.batch_size * min(1, DRAW_HEADROOM / self.tasks))]

    def watch_items(self, task: Task) -> list[Item]:
        """Return the rows of a task that are only ever probed."""
        share = min(1, DRAW_HEADROOM * self.args.tasks_per_step / self.tasks)
        most = math.ceil((self.steps + 1) * self.rows_per_probe * share)
        return task.watch[:most] if self.args.method_class.uses_watch_rows else []


@dataclass
class AnswerRules:
    """How the old model's own answers are protected. A resumed run keeps its own, or has these defaults."""

    probes_distance: bool = False
    #: How far some of the answers that `max_new_tokens` cuts are followed. 0 follows none.
    whole_answer_tokens: int = 0

    @classmethod
    def of(cls, args: RetentionConfig, progress: dict[str, Any] | None = None) -> "AnswerRules":
        """`progress` is the constraints' state in the checkpoint that the run resumes."""
        if progress:
            return cls(**progress.get("answer_rules", {}))
        method = args.method_class
        return cls(
            method.probes_distance and args.anchor_weight > 0, args.whole_answer_tokens * method.protects_whole_answers
        )


@dataclass
class Constraint:
    """`g = L(w) - L(w_old) - allow <= 0`, for one task."""

    task: Task
    repair_rows: Sequence[ScoredRow]
    #: The watch rows; or the repair rows, where the method or a small task has no others.
    probe_rows: Sequence[ScoredRow]
    #: The mean of `len(row)` over the repair rows.
    row_length: float
    #: Whether `KL(old || new)` takes the place of `L(w) - L(w_old)`.
    is_distance: bool = False


def task_constraints(reference: Reference, draws: Draws, rules: AnswerRules) -> list[Constraint]:
    """Return a constraint for each task, with the old model's scores of its rows."""
    tasks, method, predictor = reference.inputs.tasks, draws.args.method_class, reference.inputs.objective.predictor

    def by_distance(task: Task) -> bool:
        suits = task.are_own_words or (predictor is not None and predictor.probes_distance)
        return rules.probes_distance and suits and task.allow >= 0  # No distance is below 0.

    requests = [Request(draws.repair_items(task), task.own_answers, draws.args.uses_anchor) for task in tasks]
    if method.uses_watch_rows:
        requests += [Request(draws.watch_items(task), task.own_answers, by_distance(task)) for task in tasks]
    score = partial(training_scores, reference, most=rules.whole_answer_tokens)
    is_deferred = reference.hides_adapter and not reference.has(requests)
    scores = RowsOnDemand.of(requests, score) if is_deferred else score(requests)
    constraints = []
    for task, repair, watch in zip(tasks, scores[: len(tasks)], scores[-len(tasks) :], strict=True):
        length = _sampled_length(repair) if task.own_answers else fmean(len(item.row) for item in task.repair)
        # An earlier stage may have stored its watch rows without their distributions.
        is_distance = by_distance(task) and (watch or repair)[0].has_anchor
        constraints.append(Constraint(task, repair, watch or repair, length, is_distance))
    return constraints


def _sampled_length(rows: Sequence[ScoredRow]) -> float:
    return fmean(map(len, islice(rows, FIRST_ROWS)))


def build_method(constraints: list[Constraint], draws: Draws, objective: Objective) -> Method:
    tasks, args = [constraint.task for constraint in constraints], draws.args
    is_distance = torch.tensor([constraint.is_distance for constraint in constraints])
    limits = TaskLimits(
        allow=torch.tensor([task.allow for task in tasks], dtype=torch.float64),
        tolerance=torch.tensor([task.tolerance for task in tasks], dtype=torch.float64),
        distinct_watch_rows=torch.tensor([len({item.group for item in task.watch}) for task in tasks]),
        is_distance=is_distance,
        is_anchored_writing=is_distance & (objective.writer is not None and draws.starts_from_old_model),
    )
    method = args.method_class(**args.method_class.arguments(args, limits))
    method.load_task_states([task.method_state for task in tasks])
    return method


def worst_token_weight(task: Task, row: ScoredRow, objective: Objective) -> float:
    """An answer that was followed past the cut stands for those that were not, and so weighs as much as they all."""
    if objective.writer is None:
        return 0.0
    was_followed = task.own_answers and len(row.token_losses) > objective.args.max_new_tokens
    return objective.args.method_class.worst_token_weight * (FOLLOWED_EVERY if was_followed else 1)


def warn_not_finite(constraint: Constraint, warnings: RunWarnings) -> None:
    warnings.warn(
        f'task "{constraint.task.name}": some rows have a loss that is not finite, and training skips them. '
        "Check those rows, the precision and the learning rate."
    )
