"""The report's first lines: the verdict, what was learnt, kept and lost, and what to do."""

import math
from collections import Counter

from . import advice, finish, learning
from .results import Results, TaskResult
from .tables import before_and_after, clipped, count, cut_line, listed, moved, number, reason, worst_first

#: Lines under one heading. The others are counted.
MOST_LINES = 3
_HEADLINES = {
    "kept": "The new model kept everything that was judged",
    "unsure": "The held-out rows leave it unsure whether the new model kept everything",
    "forgot": "The new model forgot something that the old one could do",
}
_AS_IT_SHIPS = "The new model was judged as it ships, with these changes:"
_MAY_BE_SEEN = (
    "the held-out rows were cut from the rows to protect. If the old model was trained on those, both models may know "
    "them by heart, which hides what was lost on new rows."
)


def headline(report: Results) -> str:
    """Return the verdict as a sentence, with what the rows prove of the share of answers that changed."""
    if not report.tasks:
        return "No task was protected yet, so there was nothing to forget."
    return ": ".join(filter(None, [_HEADLINES[report.verdict], _proven(report)])) + "." + _of_their_time(report)


def points(report: Results) -> dict[str, list[str]]:
    """Return a few lines under each heading that has any."""
    lost, unsure = _answerable(report, "forgot"), _answerable(report, "unsure")
    seen = advice.maybe_seen(report)
    found = {
        "Loaded": report.loaded,
        "Server": report.faults,
        "Learnt": learning.lines(report.target),
        "Saved": finish.lines(report.finish),
        "Kept": _kept(report),
        "Lost": _with_reasons(lost, report) + _taken(report) or ["Nothing was shown to be lost."] * bool(report.tasks),
        "Unsure": _with_reasons(unsure, report),
        "Differs": [_AS_IT_SHIPS, *map(clipped, report.differences)] if report.differences else [],
        "Covers": list(filter(None, [cut_line(report.tasks), f"{listed(seen)}: {_MAY_BE_SEEN}" if seen else None])),
        "Not measured": report.unmeasured,
        "To do": advice.to_do(report, lost + unsure),
    }
    return {heading: lines for heading, lines in found.items() if lines}


def _proven(report: Results) -> str | None:
    """Give the worst task's bound on its share of flips. It is rounded outwards, so that it still holds."""
    if report.verdict == "forgot":
        shown = [(task.flips.lower or 0, task.name) for task in _answerable(report, "forgot") if task.flips]
        lower, name = max(shown, default=(0, ""))
        return (
            f"at least {math.floor(lower * 1000) / 10:g}% of answers changed in {clipped(name)}"
            if lower >= 0.01
            else None
        )
    judged = [task for task in report.pooled + report.tasks if task.pool is None and not task.is_benchmark]
    bounds = [task.flips.upper for task in judged if task.flips and task.flips.upper is not None]
    if not bounds or len(bounds) < len(judged):
        return None
    share = f"{math.ceil(round(max(bounds) * 1000, 6)) / 10:g}% of answers"
    return (
        f"at most {share} changed, near ties aside" if report.verdict == "kept" else f"up to {share} may have changed"
    )


def _of_their_time(report: Results) -> str:
    """Return the sentence that narrows the headline's claim, if some task was judged without later classes."""
    counts = [(task.among_all_classes.taken, task.rows) for task in report.tasks if task.among_all_classes]
    if not counts:
        return ""
    taken, rows = map(sum, zip(*counts, strict=True))
    return (
        " Earlier stages were judged only among the classes of their time, and later classes take "
        f"{taken:,} of their {count(rows, 'row')}."
    )


def _taken(report: Results) -> list[str]:
    """Return the line that names the tasks which lose the largest share of their rows to later classes."""
    found = [(task, own.taken) for task in report.tasks if (own := task.among_all_classes) and own.taken]
    found.sort(key=lambda pair: -pair[1] / pair[0].rows)
    names = [f"{task.name} ({taken:,} of {count(task.rows, 'row')})" for task, taken in found]
    return [f"To later classes, which the verdict leaves out: {listed(names)}."] if names else []


def _answerable(report: Results, verdict: str) -> list[TaskResult]:
    """Return the pools and tasks with this verdict. A member of a pool is among them only if it forgot."""
    own = [task for task in report.tasks if task.pool is None or task.verdict == "forgot"]
    return [task for task in worst_first(report.pooled) + worst_first(own) if task.verdict == verdict]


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
    lines = [f"{start}{listed(names)}." for start, names in (("", tasks), ("Benchmarks: ", benchmarks)) if names]
    return lines or (["Nothing was shown to be kept."] if report.tasks else [])


def _with_reasons(tasks: list[TaskResult], report: Results) -> list[str]:
    lines = [_with_reason(task, report) for task in tasks[:MOST_LINES]]
    if rest := [task.name for task in tasks[MOST_LINES:]]:
        lines.append(f"Also {listed(rest)}.")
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
        why = "; ".join(filter(None, [f"its {metric.name} {moved(metric.before, metric.after)}", why]))
    return f"{name}: {why}." if why else f"{name}."
