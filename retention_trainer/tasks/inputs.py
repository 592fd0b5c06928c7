"""All of a run's data, read, encoded and checked against itself before any weights are needed."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..objectives.base import Objective
from ..objectives.own_labels import LabelsItsRows
from ..run_warnings import RunWarnings
from .overlap import Overlap
from .protected import read_family, read_tasks, starter_names
from .roles import Roles, warn_of_few_rows
from .target import StageTarget, Target
from .task import Task
from .trained import TrainedRows


class Inputs:
    """The target and the protected tasks.

    Args:
        trained: For a check, the rows that the new model was trained on. All the others are then held out.

    Attributes:
        target: The rows to learn.
        tasks: The protected tasks, with no held-out row that is also trained on.
        learnt: In a run of stages, the tasks that this stage's target becomes for the later ones.
    """

    #: The share of the chance of a false "forgot" that one report may spend, if the rows are judged more than once.
    alpha_share = 1.0
    #: Whether a check has judged some of the rows already, and goes on to all of them.
    was_judged = False

    def __init__(
        self,
        train: Any,
        evaluation: Any,
        protected: Mapping[str, Any] | None,
        objective: Objective,
        quiet: bool = False,
        will_train: bool = True,
        roles: Roles | None = None,
        trained: TrainedRows | None = None,
    ) -> None:
        if not isinstance(protected, Mapping) or not (protected or isinstance(train, StageTarget) or not will_train):
            raise InputError('protected_datasets: no tasks. Name each thing to keep, as in {"chat": prompts}.')
        self.objective, args = objective, objective.args
        self.warnings = warnings = RunWarnings(args.process_index == 0 and not quiet)
        self.target = target = Target(train, objective, warnings)
        self.tasks = read_tasks(protected, objective, warnings, roles := roles or Roles(), trained)
        self.learnt = self._learnt(target.stage, roles) if target.stage else []
        held_out = target.load_held_out(evaluation, self.learnt)
        overlap = Overlap(self.tasks, self.learnt, held_out, objective, warnings)
        self._keys, self.trained = overlap.clusters.keys, trained or TrainedRows()
        target.load_training_rows(overlap, will_train)
        for task in self.tasks:
            overlap.warn_of_conflicts(task)
        for task in self.tasks + self.learnt:
            overlap.leave_out_seen(task)
        overlap.count_duplicates_once(self.tasks + self.learnt)
        target.report_on(overlap.unseen_of_target(held_out))
        warn_of_few_rows(self.tasks, starter_names(protected), warnings)
        if args.diagnostics and not args.method_class.protects:
            warnings.warn(f"method {args.method} has no multipliers, so the report has no diagnostics.")

    def leave_out(self, trained: TrainedRows) -> None:
        """Drop the held-out rows that an earlier run trained the first weights on, unless a task has no others."""
        for task in (task for task in self.tasks if not any(item.is_scored for item in task.held_out)):
            seen = {item.group for item in task.held_out if trained.has_any([item.group, *self._keys(item)])}
            unseen, given = [item for item in task.held_out if item.group not in seen], len(task.held_out)
            task.held_out = unseen or task.held_out
            if seen and not task.whole:
                outcome = "so those are not judged" if unseen else "so they may hide a loss. Give other rows as eval"
                self.warnings.warn(
                    f'task "{task.name}": an earlier run trained the model on {given - len(unseen):,} of its '
                    f"{given:,} held-out rows, {outcome}."
                )

    def trained_rows(self) -> TrainedRows:
        """Return the hashes of the target's rows and, if the method reads them, of the replay and validation rows."""
        tasks = self.tasks + self.learnt if self.objective.args.method_class.protects else []
        items = (item for task in tasks if not task.whole for item in task.replay + task.validation)
        trained = self.target.trained_rows()
        trained.add(key for item in items for key in (item.group, *self._keys(item)))
        return trained

    @property
    def labeller(self) -> LabelsItsRows:
        assert isinstance(self.objective, LabelsItsRows)
        return self.objective

    def _learnt(self, stage: StageTarget, roles: Roles) -> list[Task]:
        tasks = list(read_family(stage.name, stage.spec, self.objective, self.warnings, roles, is_target=True))
        overlap = Overlap(tasks, [], [], self.objective, self.warnings)
        # Drop held-out rows that repeat trained ones first, or the target would also withhold their trained copies.
        for task in tasks:
            overlap.leave_out_seen(task)
        return tasks
