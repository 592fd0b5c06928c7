"""What to do next. Each piece of advice is given once, and only where it fits."""

from collections import defaultdict
from collections.abc import Sequence

from ..run_warnings import SEE_THE_REPORT
from . import learning
from .results import Results, TaskResult
from .tables import count, listed

#: Lines of the tasks' own advice in the summary, and names in each.
MOST_LINES = 3
#: A share of flips that only a rate far too high explains, in a run that did not learn its target.
WRECKED_SHARE = 0.25
_NOTHING = "Nothing. The verdict holds for rows like the held-out ones."
_RAISE_RATE = "Train again with learning_rate ten times as high, and again if that is not enough."
_LOWER_RATE = "Train again with a third of the learning_rate."
_RATE_TOO_HIGH = "Train again with a tenth of the learning_rate: at this one, the model loses much and learns little."
_CLASS_ROWS = (
    "Give the classes that were not learnt about as many rows as the others. If they have, raise learning_rate."
)
_UNDO_DIFFERENCES = "If those changes were not meant, undo them in the new model's folder, and check again."
_CORRECT_THE_SERVER = "Correct what is named under Server, and check again."
_PROTECT = "Use the repair command, or train again with method: auto."
_RAISE_ALLOW = "allow demands a gain that training did not reach. Raise it towards 0."
_PROTECT_ITS_KIND = "Training never reads a benchmark. Protect other rows of its kind, and train again."
_MORE_ROWS = "Judge more held-out rows."
_TEST_FILE = (
    "Give a test file that neither model was trained on, as in --protect.{name}.eval test.jsonl, and check again."
)


def maybe_seen(report: Results) -> list[str]:
    """Return the tasks whose held-out rows the old model may have been trained on."""
    return [one.name for one in report.provenance.data if one.may_be_seen] if report.provenance else []


def to_do(report: Results, tasks: list[TaskResult]) -> list[str]:
    """Return the summary's advice: for the target, for the run, then that of `tasks`, which were not kept."""
    advised_pools = {task.pool for task in tasks if _own(task)}
    plain = [task for task in tasks if not _own(task) and task.name not in advised_pools]
    lost = [task for task in plain if task.verdict == "forgot"]
    lines = _for_the_target(report)
    remedy = _remedy(report, [task for task in lost if not task.is_benchmark])
    if report.faults or (report.differences and report.verdict == "forgot"):
        lines.append(_CORRECT_THE_SERVER if report.faults else _UNDO_DIFFERENCES)
        remedy = remedy and f"Otherwise: {remedy}"
    if remedy:
        lines.append(remedy)
    if any(task.is_benchmark for task in lost):
        lines.append(_PROTECT_ITS_KIND)
    if (
        plain
        and report.verdict == "unsure"
        and not any("held-out rows" in one for task in tasks for one in _own(task))
    ):
        lines.append(_MORE_ROWS)
    own = further(tasks, ())
    lines += own[:MOST_LINES]
    if rest := own[MOST_LINES:]:
        lines.append(f"The full report has {count(len(rest), 'more line')} of advice.")
    if (seen := maybe_seen(report)) and report.verdict != "forgot":
        lines.append(_TEST_FILE.format(name=seen[0] if len(seen) == 1 else "NAME"))
    return lines or ([_NOTHING] if report.tasks else [])


def further(tasks: Sequence[TaskResult], said: Sequence[str]) -> list[str]:
    """Return the advice of `tasks` that is in none of the lines that were `said`."""
    advised = _advised(tasks)
    for one in list(advised):
        # The tasks that have a longer piece of advice with this one in it need not hear it twice.
        told = {name for other in advised if other != one and one.rstrip(".") in other for name in advised[other]}
        advised[one] = [name for name in advised[one] if name not in told]
    unsaid = (one for one, names in advised.items() if names and not any(one in line for line in said))
    return [f"{listed(advised[one], MOST_LINES)}: {one}" for one in unsaid]


def other_warnings(report: Results, tasks: Sequence[TaskResult]) -> list[str]:
    """Return the warnings, but for those that the advice of `tasks` repeats."""
    given = tuple(f": {one}" for one in _advised(tasks))
    return [one.removesuffix(f" {SEE_THE_REPORT}") for one in report.warnings if not one.endswith(given)]


def _for_the_target(report: Results) -> list[str]:
    target = report.target
    if not learning.shortfall(target):
        return []
    flips = [task.flips for task in report.tasks if task.flips and task.verdict == "forgot"]
    if any(one.flipped > WRECKED_SHARE * one.rows for one in flips):
        # Changed settings may explain both, and come first.
        return [] if report.differences or report.faults else [_RATE_TOO_HIGH]
    return [_RAISE_RATE if learning.learnt_little(target) else _CLASS_ROWS]


def _remedy(report: Results, lost: list[TaskResult]) -> str | None:
    """Return what may win back the `lost` tasks, which have no advice of their own."""
    if not lost:
        return None
    if all(task.allow < 0 and task.change is not None and task.change <= task.tolerance for task in lost):
        return _RAISE_ALLOW
    if not any(task.estimates for task in report.tasks):  # Only a run that tracked its constraints has these.
        return _PROTECT
    return None if learning.shortfall(report.target) else _LOWER_RATE


def _own(task: TaskResult) -> list[str]:
    """Return a task's advice, without the warnings that name a cause and leave the remedy to the report."""
    return [one for one in task.advice if not one.endswith(SEE_THE_REPORT)]


def _advised(tasks: Sequence[TaskResult]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for task in tasks:
        for one in _own(task):
            names[one].append(task.name)
    return names
