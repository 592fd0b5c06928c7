"""Checks on what the model writes: that it stops, does not loop, thinks and calls tools as the old one did."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...objectives.capabilities import AS_SHIPPED
from ...objectives.chat.answer import CUT_THOUGHTS, Answer, are_cut_in_thought
from ...report.results import CheckResult, Column, Results, TaskResult
from ...tasks.task import Task
from ..answer_checks import BUILT_IN_CHECKS, OwnCheck, load_checks
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding
from .falls import Fall, judge_fall
from .flips import keeps_sure_tokens

logger = logging.getLogger("retention_trainer")
#: The checks that any model gets by default. A chat model gets all the built-in ones.
_FOR_ANY_MODEL = ("stops", "no_loop")
#: The check that is added when the two models ship with different generation settings.
SURE_TOKENS = "sure_tokens"
UNKNOWN_CALLS = (
    "valid_call cannot apply: the chat template writes tool calls in no syntax that it reads. Give the tokenizer a "
    "response_template, or check calls with a function of your own"
)
_UNTRIED = "its generation settings differ from the old model's, and no answer was written to show what they do"
_NEXT_STEPS = {
    _UNTRIED: "protect rows that have a prompt, with compared_answers above 0, or undo the change in those settings.",
    CUT_THOUGHTS: "raise max_new_tokens, and max_length with it.",
    UNKNOWN_CALLS: "give the tokenizer a response_template, or replace valid_call with a function of your own.",
}


@dataclass
class Outcomes:
    """One task's answers under its checks."""

    #: By check, whether the old and the new answer to each prompt pass.
    passes: dict[str, list[tuple[bool, bool]]] = field(default_factory=dict)
    #: Reasons why those cannot show that the task was kept.
    doubts: list[str] = field(default_factory=list)


class Checks(Criterion):
    name = "checks"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[Outcomes]:
        """Run the task's checks on the answers: by default, each built-in one that some old answer passes."""
        found, written = Outcomes(), [answer.written for answer in outputs.answers]
        is_chat = bool(outputs.objective.writer and outputs.objective.writer.chat)
        by_default = list(BUILT_IN_CHECKS if is_chat else _FOR_ANY_MODEL)
        for name, check in load_checks(by_default if task.checks is None else task.checks).items():
            pairs = [pair for pair in written if name != "stops" or not _is_too_near_the_cut(*pair)]
            passes = [(check(old), check(new)) for old, new in pairs]
            is_idle = not any(old for old, _ in passes)
            if task.checks is not None or not is_idle:
                found.passes[name] = passes
            if is_idle and passes:
                _explain_idle(task, name, check, [old for old, _ in pairs], found)
        if AS_SHIPPED in outputs.decoding and outputs.answers:
            found.passes[SURE_TOKENS] = [
                (keeps_sure_tokens(one, one.ids[0], outputs), keeps_sure_tokens(one, one.ids[1], outputs))
                for one in outputs.answers
            ]
        if task.own_answers and are_cut_in_thought(one.written[0] for one in (outputs.whole or outputs).answers):
            found.doubts.append(CUT_THOUGHTS)
        if outputs.is_untried:
            found.doubts.append(_UNTRIED)
        return [found]

    def judge(self, measured: list[Outcomes], evidence: Evidence, alpha: float) -> Finding:
        passes: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
        for outcomes in measured:
            for name, pairs in outcomes.passes.items():
                passes[name] += pairs
        judged = [judge_check(name, pairs, evidence, alpha) for name, pairs in passes.items()]
        doubts = dict.fromkeys(doubt for outcomes in measured for doubt in outcomes.doubts)
        findings = [*(finding for finding, _ in judged), *map(_unsure, doubts)]
        return Finding.worst(findings, checks=[result for _, result in judged])

    def columns(self, results: Results) -> list[Column]:
        def cell(name: str, task: TaskResult) -> str | None:
            return next((f"{one.before}->{one.after}" for one in task.checks if one.name == name), None)

        return [
            Column(name, partial(cell, name), is_about_answers=True) for name in _names(results.pooled + results.tasks)
        ]

    def legend(self, results: Results) -> list[str]:
        names = _names(results.tasks)
        shipped = f"{SURE_TOKENS}: by its own generation settings, a model writes what the old one was sure of."
        return [f"{', '.join(names)}: how many old and new answers pass."] * bool(names) + [shipped] * (
            SURE_TOKENS in names
        )


def _unsure(doubt: str) -> Finding:
    """Return an unsure finding with advice of its own, since more rows would not settle the doubt."""
    return Finding("unsure", doubt, advice=[_NEXT_STEPS.get(doubt, "correct that check, and run check again.")])


def _names(tasks: list[TaskResult]) -> list[str]:
    return list(dict.fromkeys(check.name for task in tasks for check in task.checks))


def judge_check(
    name: str, passes: list[tuple[bool, bool]], evidence: Evidence, alpha: float
) -> tuple[Finding, CheckResult]:
    old, new = np.array(passes, dtype=float).reshape(-1, 2).T
    fall = Fall.of(old - new)
    check = CheckResult(name, len(old), int(old.sum()), int(new.sum()), fall.lower(alpha))
    what = f"{name} fell from {check.before} to {check.after} of {check.prompts} answers"
    accept = "give the task a list of checks without it"
    return judge_fall(fall, alpha, what, evidence.more_answers, accept, evidence.doubt_alpha), check


def _explain_idle(task: Task, name: str, check: object, answers: list[Answer], found: Outcomes) -> None:
    """Warn or record a doubt that no old answer passes the check, which therefore can never fall."""
    is_blind = check is BUILT_IN_CHECKS["valid_call"] and not answers[0].has_known_calls
    if isinstance(check, OwnCheck) and check.failure:
        found.doubts.append(f"{name} passes no old answer, and raises {check.failure}")
    elif is_blind and task.checks is not None:
        found.doubts.append(UNKNOWN_CALLS)
    elif is_blind and any(answer.tools for answer in answers):
        logger.warning("%s: %s.", task.name, UNKNOWN_CALLS)
    elif task.checks is not None:
        logger.warning("%s: no old answer passes %s, so that check can show no loss.", task.name, name)


def _is_too_near_the_cut(old: Answer, new: Answer) -> bool:
    """Whether one answer is cut off at less than twice the length of the other, and so may have been about to stop."""
    cut, ended = sorted((old, new), key=lambda answer: answer.has_stopped)
    # Both have the same room, so a cut answer that is the shorter was cut by its model's own settings.
    return old.has_stopped != new.has_stopped and ended.tokens <= cut.tokens < 2 * ended.tokens
