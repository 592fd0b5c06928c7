"""What a criterion of the verdict has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from ...objectives.rows import Output, ScoredRow
from ...report.results import VERDICTS, Column, Results, TaskResult
from ...tasks.roles import ALPHA, MOST_ROWS_CUT
from ...tasks.task import Task
from ..metrics import Metric
from ..outputs import HeldOutOutputs

#: The advice never asks for more held-out rows than this.
MOST_ROWS_SUGGESTED = 100_000


@dataclass
class Finding:
    """What one criterion says of one task."""

    verdict: str = "kept"
    #: Why the task is not kept.
    reason: str | None = None
    #: What the task's result is to hold. A key that is no field of `TaskResult` goes into its `details`.
    figures: dict[str, Any] = field(default_factory=dict)
    #: What the user can do about it.
    advice: list[str] = field(default_factory=list)
    #: Whether the rows show a fall beyond chance, however small. A pool with such a member is not kept.
    shows_fall: bool = False

    @classmethod
    def worst(cls, findings: Iterable["Finding"], **figures: Any) -> "Finding":
        """Join findings: the worst verdict with its reasons, and all the figures."""
        findings = list(findings)
        verdict = max((finding.verdict for finding in findings), key=VERDICTS.index, default="kept")
        # Once a task is lost, the doubts of its other criteria change nothing.
        worst = [finding for finding in findings if finding.verdict == verdict]
        reason = "; ".join(finding.reason for finding in worst if finding.reason) or None
        figures = {name: value for finding in findings for name, value in finding.figures.items()} | figures
        if needed := [rows for finding in findings if (rows := finding.figures.get("rows_needed"))]:
            figures["rows_needed"] = max(needed)
        advice = dict.fromkeys(one for finding in worst for one in finding.advice)
        return cls(verdict, reason, figures, list(advice), any(finding.shows_fall for finding in findings))


@dataclass
class Evidence:
    """What was measured on a task's held-out rows, or on those of a pool of tasks."""

    task: Task
    rows: int
    #: By criterion, what its `measure` returned.
    measured: dict[str, list[Any]]
    metric: Metric | None = None
    #: The distinct held-out rows, if both models gave the same output on every row.
    identical_rows: int | None = None
    #: The value of `compared_answers`, if it left some prompts unanswered.
    answer_cap: int | None = None
    #: The chance that a fall by mere chance makes this task unsure. The run's tasks share `ALPHA` for that.
    doubt_alpha: float = ALPHA
    #: The names of the criteria that hold over all the run's tasks together.
    held_together: frozenset[str] = frozenset()

    @property
    def more_rows(self) -> str:
        """How to get more held-out rows."""
        if self.task.is_sampled:
            return "run check with that many as max_checked_rows, and raise max_rows if that caps them"
        if self.task.is_starter:
            return "give it more topics, or check on held-out rows of your own, as in --protect.users prompts.jsonl"
        if self.task.held_out and not self.task.replay:  # A check judges all the rows of such a task.
            return "give it more rows, and raise max_rows if that caps them"
        return (
            f"give more held-out rows in an eval file, or more rows in path, of which a fifth and at most "
            f"{MOST_ROWS_CUT} are held out (max_rows caps both)"
        )

    @property
    def more_answers(self) -> str:
        """How to get more generated answers."""
        if self.answer_cap is None:
            return self.more_rows
        return f"raise compared_answers, which caps each task's answers at {self.answer_cap}"

    @classmethod
    def pooled(cls, name: str, members: Sequence["Evidence"]) -> "Evidence":
        members = [one for one in members if not one.task.whole] or members  # Their rows are their whole's too.
        first = members[0]
        measured = {key: [value for member in members for value in member.measured[key]] for key in first.measured}
        identical = [one.identical_rows for one in members if one.identical_rows is not None]
        return cls(
            replace(first.task, name=name, pool=None),
            sum(one.rows for one in members),
            measured,
            first.metric,
            sum(identical) if len(identical) == len(members) else None,
            next((one.answer_cap for one in members if one.answer_cap is not None), None),
        )


class Criterion(ABC):
    """One way in which a task can be lost. To add one, subclass this and list it in `CRITERIA`."""

    name: ClassVar[str]

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> Any:
        """Return what to keep of the new model's output on a held-out row: plain numbers, or `None`.

        `outputs` has what is known of the row's task, such as the `objective`.
        """
        return None

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[Any]:
        """Return a task's measurements, which a pool joins. By default, `(group, value)` for each `read_row`."""
        values = zip(outputs.items, outputs.readings, strict=True)
        return [(item.group, read[self.name]) for item, read in values if read[self.name] is not None]

    @abstractmethod
    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        """Return the finding on a task. `alpha` is the chance of a false "forgot" that it may spend."""

    def strain(self, evidence: Evidence) -> float:
        """Return how much of its limit a task uses, by `with_margin`. A run saves weights that use at most 1."""
        return 0.0

    def holds_together(self, tasks: list[Evidence]) -> bool:
        """Return whether the rows of all these tasks together show what one task's rows may be too few to show."""
        return False

    def columns(self, results: Results) -> list[Column]:
        """Return its columns of the report's table."""
        return []

    def legend(self, results: Results) -> list[str]:
        """Return the lines that explain those columns."""
        return []

    def advice(self, result: TaskResult) -> list[str]:
        """Return what the user can do about a task. `result.advice` has what is known already."""
        return []


def with_margin(values: np.ndarray) -> float:
    """Return the mean of some independent values plus two standard errors, which other rows will seldom exceed."""
    if not len(values):
        return 0.0
    return float(values.mean() + 2 * values.std() / len(values) ** 0.5) if np.isfinite(values).all() else np.inf


def unzip(measured: list[tuple[int, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups and the values of `(group, value)` pairs."""
    groups = np.array([group for group, _ in measured], dtype=np.uint64)
    return groups, np.array([value for _, value in measured], dtype=float)
