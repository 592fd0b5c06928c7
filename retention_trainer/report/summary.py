"""The report's first lines: the verdict, what was learnt, kept and lost, and what to do."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from .results import REPORT_NAME, Results, TargetResult, TaskResult
from .tables import before_and_after, clipped, count, cut_line, number, reason, target_rows, worst_first

#: Lines under one heading, and names in one line. The others are counted.
MOST_LINES, MOST_NAMES = 3, 6
_HEADLINES = {
    "kept": "The new model kept everything that was judged.",
    "unsure": "The held-out rows leave it unsure whether the new model kept everything.",
    "forgot": "The new model forgot: it lost something that the old one could do.",
}
_AS_IT_SHIPS = "The new model was judged as it ships, with these changes:"
_UNDO_DIFFERENCES = "If those changes were not meant, undo them in the new model's folder, and check again."
_TRAIN_AGAIN = "Train again with a lower learning_rate, or protect more rows like the lost ones."
_TRAIN_PROTECTED = (
    "Use the repair command, or train again with method: auto. If that was the method, lower learning_rate, or "
    "protect more rows like the lost ones."
)
_PROTECT_ITS_KIND = "Training never reads a benchmark. Protect other rows of its kind, and train again."
_MORE_ROWS = "Judge more held-out rows."


def headline(report: Results) -> str:
    if not report.tasks:
        return "No task was protected yet, so there was nothing to forget."
    return _HEADLINES[report.verdict]


def points(report: Results) -> dict[str, list[str]]:
    """Return a few lines under each heading that has any."""
    lost, unsure = _answerable(report, "forgot"), _answerable(report, "unsure")
    found = {
        "Loaded": report.loaded,
        "Learnt": _learnt(report.target),
        "Kept": _kept(report),
        "Lost": _with_reasons(lost, report) or (["Nothing was shown to be lost."] if report.tasks else []),
        "Unsure": _with_reasons(unsure, report),
        "Differs": [_AS_IT_SHIPS, *map(clipped, report.differences)] if report.differences else [],
        "Covers": list(filter(None, [cut_line(report.tasks)])),
        "To do": _to_do(report, lost + unsure),
    }
    return {heading: lines for heading, lines in found.items() if lines}


def advice_lines(tasks: Sequence[TaskResult]) -> list[str]:
    """Tasks that fail together tend to get the same advice, which is given once."""
    advised = defaultdict(list)
    for task in tasks:
        for advice in task.advice:
            advised[advice].append(task.name)
    return [f"{_listed(names, MOST_LINES)}: {advice}" for advice, names in advised.items()]


def _answerable(report: Results, verdict: str) -> list[TaskResult]:
    """The pools and tasks with this verdict. A pool answers for its members, unless they forgot."""
    own = [task for task in report.tasks if task.pool is None or task.verdict == "forgot"]
    return [task for task in worst_first(report.pooled) + worst_first(own) if task.verdict == verdict]


def _learnt(target: TargetResult) -> list[str]:
    if metric := target.metric:
        name, before, after, rows = metric.name, metric.before, metric.after, metric.rows
    elif target.before is not None and target.after is not None:
        name, before, after, rows = "loss", target.before, target.after, target.rows
    else:
        return ["The target's loss is not finite."] if target.rows else []
    line = f"target's {name} {_moved(before, after)}, on {target_rows(target, rows)}."
    is_gain = number(before) != number(after) and (after > before) == bool(metric and metric.greater_is_better)
    line = f"The {line}" if is_gain else f"No gain: the {line}"
    return [line if target.held_out else f"{line} They are not held out: give eval rows for a fair figure."]


def _moved(before: float, after: float) -> str:
    if number(before) == number(after):
        return f"stayed at {number(after)}"
    return f"{'rose' if after > before else 'fell'} from {number(before)} to {number(after)}"


def _kept(report: Results) -> list[str]:
    members = Counter(task.pool for task in report.tasks)
    held = Counter(task.pool for task in report.tasks if task.verdict == "kept")
    pools = [
        f"{pool.name} (on average over its {count(members[pool.name], 'task')})"
        if pool.verdict == "kept"
        else f"{held[pool.name]:,} of the {count(members[pool.name], 'task')} in {pool.name}"
        for pool in report.pooled
        if pool.verdict == "kept" or held[pool.name]
    ]
    kept = [task for task in report.tasks if task.verdict == "kept" and task.pool is None]
    tasks = pools + [task.name for task in kept if not task.is_benchmark]
    benchmarks = [
        f"{task.name} ({task.metric.name} {before_and_after(task.metric)})" if task.metric else task.name
        for task in kept
        if task.is_benchmark
    ]
    lines = [f"{start}{_listed(names)}." for start, names in (("", tasks), ("Benchmarks: ", benchmarks)) if names]
    return lines or (["Nothing was shown to be kept."] if report.tasks else [])


def _with_reasons(tasks: list[TaskResult], report: Results) -> list[str]:
    lines = [_with_reason(task, report) for task in tasks[:MOST_LINES]]
    if rest := [task.name for task in tasks[MOST_LINES:]]:
        lines.append(f"Also {_listed(rest)}.")
    return lines


def _with_reason(task: TaskResult, report: Results) -> str:
    why, name = reason(task), task.name + " (benchmark)" * task.is_benchmark
    if any(task is pool for pool in report.pooled):
        members = [one.verdict for one in report.tasks if one.pool == task.name]
        name += " (pooled)"
        if lost := members.count("forgot"):
            why = f"{lost:,} of its {count(len(members), 'task')} forgot"
    metric = task.metric
    is_worse = metric and (metric.after < metric.before) == metric.greater_is_better
    if metric and is_worse and metric.name not in (why or "") and number(metric.before) != number(metric.after):
        why = "; ".join(filter(None, [f"its {metric.name} {_moved(metric.before, metric.after)}", why]))
    return f"{name}: {why}." if why else f"{name}."


def _to_do(report: Results, tasks: list[TaskResult]) -> list[str]:
    """The tasks' own advice, after a default for those that have none."""
    if not tasks:
        return ["Nothing. The verdict holds for rows like the held-out ones."] if report.tasks else []
    advised_pools = {task.pool for task in tasks if task.advice}
    plain = [task for task in tasks if not task.advice and task.name not in advised_pools]
    lost = [task for task in plain if task.verdict == "forgot"]
    may_be_settings = bool(report.differences) and report.verdict == "forgot"
    # Only the report of a run that tracked its constraints has estimates.
    remedy = _TRAIN_AGAIN if any(task.estimates for task in report.tasks) else _TRAIN_PROTECTED
    train_again = f"Otherwise: {remedy}" if may_be_settings else remedy
    defaults = {
        _UNDO_DIFFERENCES: may_be_settings,
        train_again: any(not task.is_benchmark for task in lost),
        _PROTECT_ITS_KIND: any(task.is_benchmark for task in lost),
        _MORE_ROWS: bool(plain) and report.verdict == "unsure",
    }
    own = advice_lines(tasks)
    more = [f"{REPORT_NAME} has more advice."] if own[MOST_LINES:] else []
    return [line for line, applies in defaults.items() if applies] + own[:MOST_LINES] + more


def _listed(names: Sequence[str], most: int = MOST_NAMES) -> str:
    return ", ".join(map(clipped, names[:most])) + (f" and {len(names) - most:,} more" if names[most:] else "")
