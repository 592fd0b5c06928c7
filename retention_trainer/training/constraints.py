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
from ..reference.whole_answers import training_scores
from ..tasks.inputs import Inputs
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
    #: False in `repair`, which starts from the fine-tuned weights.
    starts_from_old_model: bool = True

    @property
    def rows_per_probe(self) -> int:
        return self.args.rows_per_probe or math.ceil(self.batch_size / 8)

    def replay_items(self, task: Task, plan: Plan) -> list[Item]:
        """Return the rows of a task that may give gradients."""
        items = task.replay if plan.validates else task.replay + task.validation
        return items[: math.ceil(self.steps * self.batch_size * min(1, DRAW_HEADROOM / self.tasks))]

    def validation_items(self, task: Task, plan: Plan) -> list[Item]:
        """Return the rows of a task that are only ever probed."""
        share = min(1, DRAW_HEADROOM * self.args.tasks_per_step / self.tasks)
        return task.validation[: math.ceil((self.steps + 1) * self.rows_per_probe * share)] if plan.validates else []

    def plans(self, inputs: Inputs) -> list[Plan]:
        """Return the method's plan for each task."""
        return [self.args.method_class.plan(self.args, self._info(task, inputs.objective)) for task in inputs.tasks]

    def method(self, inputs: Inputs, plans: list[Plan]) -> Method:
        """Return the run's method, with what the tasks carry over from an earlier stage."""
        tasks, method_class = [self._info(task, inputs.objective) for task in inputs.tasks], self.args.method_class
        method = method_class(**method_class.arguments(self.args, tasks, plans))
        method.load_task_states([task.method_state for task in inputs.tasks])
        return method

    def _info(self, task: Task, objective: Objective) -> TaskInfo:
        return TaskInfo(
            allow=task.allow,
            tolerance=task.tolerance,
            validation_rows=len({item.group for item in task.validation}),
            own_answers=task.are_own_words,
            is_classifier=objective.classifier is not None,
            is_writer=objective.writer is not None,
            is_predictor=objective.predictor is not None,
            needs_kl=objective.predictor is not None and objective.predictor.probes_kl,
            starts_from_old_model=self.starts_from_old_model,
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


def task_constraints(reference: Reference, draws: Draws) -> list[Constraint]:
    """Return a constraint for each task, with the old model's scores of its rows."""
    planned = list(zip(reference.inputs.tasks, draws.plans(reference.inputs), strict=True))
    requests = [Request(draws.replay_items(task, plan), task.own_answers, plan.loss.kl > 0) for task, plan in planned]
    requests += [
        Request(draws.validation_items(task, plan), task.own_answers, plan.probes_kl)
        for task, plan in planned
        if plan.validates
    ]
    score = partial(training_scores, reference, most=draws.args.method_class.whole_answer_tokens(draws.args))
    is_deferred = reference.hides_adapter and not reference.has(requests)
    scores = RowsOnDemand.of(requests, score) if is_deferred else score(requests)
    validation_scores, constraints = iter(scores[len(planned) :]), []
    for (task, plan), replayed in zip(planned, scores, strict=False):
        probed = (next(validation_scores) if plan.validates else None) or replayed
        # A `row_loss` need not give a distribution, and an earlier stage may have stored its rows without one.
        plan = replace(plan, probes_kl=plan.probes_kl and probed[0].has_distribution)
        sample = islice(replayed, FIRST_ROWS) if task.own_answers else (item.row for item in task.replay)
        constraints.append(Constraint(task, plan, replayed, probed, fmean(map(len, sample))))
    return constraints
