"""Answers that `max_new_tokens` cuts: how much of them the verdict covers, and how a few fare up to their end."""

from dataclasses import dataclass, replace

from ...objectives.rows import ScoredRow
from ...reference.answers import is_cut
from ...report.results import Column, CutAnswers, Results, TaskResult
from ...tasks.roles import flip_limit
from ...tasks.task import Task
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding
from .checks import Checks, Outcomes
from .flips import FlippedRows, RowFlip

_PAST_THE_CUT = "raise max_new_tokens, so that every held-out answer is compared further, and training protects it."


@dataclass
class Lengths:
    """One task's old answers in tokens, and what became of the whole ones."""

    cut: int
    tokens: int
    #: The tokens that the cut answers lack, going by those that were followed further.
    missing_tokens: float | None
    ended: int
    flips: list[RowFlip]
    checks: list[Outcomes]


class WholeAnswers(Criterion):
    name = "cut_answers"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[Lengths]:
        if outputs.objective.writer is None or task.is_sampled or (not task.own_answers and outputs.whole is None):
            return []
        answers = list(map(_old_answer, outputs.rows))
        cut = [_old_answer(row) for row in outputs.rows if _is_cut(row, outputs)]
        lengths = Lengths(len(cut), sum(map(len, answers)), None if cut else 0, 0, [], [])
        if (whole := outputs.whole) is None:
            return [lengths]
        longer = list(map(_old_answer, whole.rows))
        missing = len(cut) * sum(map(len, longer)) / len(longer) - sum(map(len, cut))
        ended = sum(not _is_cut(row, whole) for row in whole.rows)
        flips, checks = FlippedRows().measure(task, whole), Checks().measure(task, whole)
        return [replace(lengths, missing_tokens=max(missing, 0), ended=ended, flips=flips, checks=checks)]

    def judge(self, measured: list[Lengths], evidence: Evidence, alpha: float) -> Finding:
        if not (cut := sum(one.cut for one in measured)):
            return Finding()
        flips, tokens = [row for one in measured for row in one.flips], sum(one.tokens for one in measured)
        missing = [one.missing_tokens for one in measured if one.missing_tokens is not None]
        figures = CutAnswers(
            cut=cut,
            covered=tokens / (tokens + sum(missing)) if len(missing) == len(measured) else None,
            compared=len(flips),
            ended=sum(one.ended for one in measured),
            flipped=sum(row.has_flipped for row in flips),
        )
        checks = Checks().judge([outcomes for one in measured for outcomes in one.checks], evidence, alpha)
        # Long answers soon part ways, so among so few a check passes more or less often by chance.
        findings = [checks] if checks.shows_fall else []
        # These few answers are a search for faults past the cut, and cannot bound how rare those are.
        if sum(row.is_sure for row in flips) > flip_limit(evidence.task) * len(flips):
            findings.insert(0, FlippedRows().judge(flips, evidence, alpha))
        found = Finding.worst(findings)
        shown = {"cut_answers": figures} if evidence.task.own_answers else {}  # Flips cover all of a given answer.
        before_the_cut = (one.judge(evidence.measured[one.name], evidence, alpha) for one in (FlippedRows(), Checks()))
        # If the task is lost before the cut already, a later cut is no remedy.
        if found.verdict == "kept" or Finding.worst(before_the_cut).verdict == "forgot":
            return Finding(figures=shown)
        reason = f"among its cut answers that were compared whole, {found.reason}"
        return replace(found, reason=reason, figures=shown, advice=[_PAST_THE_CUT])

    def columns(self, results: Results) -> list[Column]:
        def cell(task: TaskResult) -> str | None:
            return f"{cut.flipped}/{cut.compared}" if (cut := task.cut_answers) and cut.compared else None

        return [Column("whole", cell, is_about_answers=True)]

    def legend(self, results: Results) -> list[str]:
        line = "whole: flips in a few answers that max_new_tokens cuts, each followed further."
        return [line] * any(task.cut_answers and task.cut_answers.compared for task in results.tasks)


def _is_cut(row: ScoredRow, outputs: HeldOutOutputs) -> bool:
    assert outputs.objective.writer is not None
    room = outputs.objective.writer.answer_room(row, outputs.decoding.get("max_new_tokens"))
    return is_cut(_old_answer(row), room, outputs.end_ids, outputs.generation[0])


def _old_answer(row: ScoredRow) -> list[int]:
    return row.answer_ids if row.old_answer is None else row.old_answer.tolist()
