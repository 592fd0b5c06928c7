"""Which rows and answers a report leads with, and the part of each that shows the change."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from os.path import commonprefix
from typing import TypeVar

from ..text import CELL_CHARACTERS
from .results import AnswerPair, FlippedRow, Results, TaskResult
from .tables import worst_first

FLIPPED_ROWS, FLIPS_OF_A_TASK, ANSWER_PAIRS = 6, 3, 3
T = TypeVar("T")


def flipped_rows(report: Results) -> list[tuple[TaskResult, FlippedRow]]:
    return _from_the_worst(report, shown_flips, FLIPPED_ROWS)


def shown_flips(task: TaskResult) -> list[FlippedRow]:
    return task.flips.examples[:FLIPS_OF_A_TASK] if task.flips else []


def changed_answers(report: Results) -> list[tuple[TaskResult, AnswerPair]]:
    def changed(task: TaskResult) -> list[AnswerPair]:
        return [pair for pair in task.answers.examples if pair.old != pair.new] if task.answers else []

    return _from_the_worst(report, changed, ANSWER_PAIRS)


def _from_the_worst(
    report: Results, examples: Callable[[TaskResult], Sequence[T]], most: int
) -> list[tuple[TaskResult, T]]:
    """Return up to `most` examples, taken in turn from the tasks that have the worst verdict."""
    tasks = [task for task in worst_first(report.tasks) if examples(task)]
    tasks = [task for task in tasks if task.verdict == tasks[0].verdict] if tasks else []
    turns = zip_longest(*([(task, one) for one in examples(task)] for task in tasks))
    picked = list(filter(None, chain.from_iterable(turns)))[:most]
    return [pair for task in tasks for pair in picked if pair[0] is task]


def where_they_part(pair: AnswerPair) -> tuple[str, str]:
    """Return both answers, without a long opening that they share, which would fill an excerpt."""
    shared = len(commonprefix([pair.old, pair.new]))
    if pair.old == pair.new or shared < CELL_CHARACTERS // 2:
        return pair.old, pair.new
    start = shared - CELL_CHARACTERS // 8
    return "..." + pair.old[start:], "..." + pair.new[start:]


def one_line(text: str) -> str:
    r"""Spell out line breaks and other characters that leave no mark, as in `\n`."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in text)


def choice(text: str) -> str:
    """Return a token, a class or an option to show. A space at either end may be all that changed, so it is a dot."""
    text = both_ends(text)
    start, end = len(text) - len(text.lstrip(" ")), len(text.rstrip(" "))
    return "·" * start + one_line(text[start:end]) + "·" * (len(text) - max(start, end)) or "(nothing)"


def context(row: FlippedRow, before: int, after: int) -> tuple[str, str]:
    """Return the old answer on either side of the token, in at most this many characters."""
    start, end = one_line(row.before), one_line(row.after)
    return (
        start if len(start) <= before else "..." + start[len(start) - before + 3 :],
        end if len(end) <= after else end[: after - 3] + "...",
    )


def both_ends(text: str, length: int = CELL_CHARACTERS) -> str:
    """Cut out a long text's middle. A prompt may ask its question at either end, and an answer ends in its result."""
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-(length // 2) :]}"
