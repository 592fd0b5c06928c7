"""Setting a run's constraints up: the method's plan for each task, and the scored rows that training draws from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean

from ..config import RetentionConfig
from ..objectives.base import Objective
from ..objectives.rows import ScoredRow
from ..optim.methods.base import Method, Plan, TaskInfo
from ..reference.on_demand import FIRST_ROWS, RowsOnDemand
from ..reference.requests import Request
from ..reference.scores import Reference
from ..tasks.inputs import Inputs
from ..tasks.roles import FLIP_MARGIN, LEAST_ROWS_KEPT, MOST_ROWS_CUT, ONE_IN, flip_limit
from ..tasks.task import Item, Task

#: The old model scores this many times the rows that a task would use if all tasks were drawn equally. A task that is
#: drawn more than that repeats rows.
DRAW_HEADROOM = 2
#: Writing is slow, so the old model writes at most this many answers to replay for each row that the run learns.
WRITTEN_SHARE = 0.5
#: The most validation rows that a run reads, unless that would leave a task too few.
VALIDATION_ROWS = 8192
#: The most validation rows of a classifier's task.
CLASS_VALIDATION_ROWS = 1000


@dataclass
class Draws:
    """Which protected rows a run can use, given its `steps`, effective `batch_size` and number of `tasks`."""

    args: RetentionConfig
    tasks: int
    steps: int
    batch_size: int
    picks_classes: bool
    is_repair: bool = False

    @property
    def rows_per_probe(self) -> int:
        return self.args.rows_per_probe or math.ceil(self.batch_size / 8)

    def items(self, task: Task, plan: Plan) -> tuple[list[Item], list[Item]]:
        """Return the rows of a task that may give gradients, and those that probes and the finish read instead."""
        replay, validation = (task.replay, task.validation) if plan.validates else (task.replay + task.validation, [])
        most = MOST_ROWS_CUT if task.own_answers else max(VALIDATION_ROWS // self.tasks, LEAST_ROWS_KEPT)
        # A pass is cheap, and fitted biases are as good as their rows. A stage has trained on its replay rows.
        if plan.validates and self.picks_classes and not task.was_learnt:
            taken = {item.group for item in replay[: len(replay) - self._rows_to_lend(task, most)]}
            validation = validation + [item for item in replay if item.group not in taken]
            replay = [item for item in replay if item.group in taken]
        most_drawn = math.ceil(self.steps * self.batch_size * min(1, DRAW_HEADROOM / self.tasks))
        if plan.draws_probe and not self.is_repair:  # A repair learns from nothing else.
            budget = math.ceil(self.steps * self.batch_size * WRITTEN_SHARE / self.tasks)
            most_drawn = min(most_drawn, max(budget, FIRST_ROWS))
        return replay[:most_drawn], validation[:most]

    @staticmethod
    def _rows_to_lend(task: Task, most: int) -> int:
        """Return how many replay rows bring a large task's validation rows, which are capped, up to their share."""
        share = (len(task.replay) + len(task.validation)) // ONE_IN["validation"]
        return max(min(share, most, CLASS_VALIDATION_ROWS) - len(task.validation), 0)

    def plans(self, inputs: Inputs) -> list[Plan]:
        """Return the method's plan for each task."""
        return [self.args.method_class.plan(self.args, self._info(task, inputs.objective)) for task in inputs.tasks]

    def method(self, inputs: Inputs, plans: list[Plan]) -> Method:
        tasks, method_class = [self._info(task, inputs.objective) for task in inputs.tasks], self.args.method_class
        return method_class(**method_class.arguments(self.args, tasks, plans))

    def _info(self, task: Task, objective: Objective) -> TaskInfo:
        return TaskInfo(
            allow=task.allow,
            tolerance=task.tolerance,
            flip_limit=flip_limit(task),
            fall_limit=task.metric_tolerance or flip_limit(task) + FLIP_MARGIN,
            own_answers=task.are_own_words,
            is_classifier=objective.classifier is not None,
            is_predictor=objective.predictor is not None,
            needs_kl=objective.predictor is not None and objective.predictor.probes_kl,
        )


@dataclass
class Constraint:
    """`g = L(w) - L(w_old) - allow <= 0` for one task, or `KL(old || new) - allow <= 0` if its plan probes the KL."""

    task: Task
    plan: Plan
    replay_rows: Sequence[ScoredRow]
    #: The validation rows; or the replay rows, where the plan or a small task has no others.
    probe_rows: Sequence[ScoredRow]
    #: The mean of `len(row)` over the replay rows.
    row_length: float
    #: The items that `probe_rows` has the scores of.
    probe_items: list[Item]


def task_constraints(reference: Reference, draws: Draws) -> list[Constraint]:
    """Return a constraint for each task, with the old model's scores of its rows."""
    planned = list(zip(reference.inputs.tasks, draws.plans(reference.inputs), strict=True))
    items, requests, of_validation = [draws.items(task, plan) for task, plan in planned], [], []
    for (task, plan), (replay, validation) in zip(planned, items, strict=True):
        requests.append(Request(replay, task.own_answers, plan.loss.kl > 0))
        of_validation += [Request(validation, task.own_answers, distributions=True)] * plan.validates
    requests += of_validation
    score = partial(reference.scores, description="Old model, replay and validation rows")
    is_deferred = reference.hides_adapter and not reference.has(requests)
    scores = RowsOnDemand.of(requests, score) if is_deferred else score(requests)
    validation_scores, constraints = iter(scores[len(planned) :]), []
    for (task, plan), (replay, validation), replayed in zip(planned, items, scores, strict=False):
        probed = (next(validation_scores) if plan.validates else None) or replayed
        # A `row_loss` need not give a distribution, and an earlier stage may have stored its rows without one.
        plan = plan if probed[0].has_distribution else replace(plan, probes_kl=False, draws_probe=False)
        sample = islice(replayed, FIRST_ROWS) if task.own_answers else (item.row for item in task.replay)
        constraints.append(Constraint(task, plan, replayed, probed, fmean(map(len, sample)), validation or replay))
    return constraints
