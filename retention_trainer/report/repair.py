"""The old, the tuned and the repaired model side by side."""

from .results import BeforeRepair, Results, TargetResult, TaskResult
from .tables import Table, count, number, worst_first

MOST_TASKS = 10


def summary(before: BeforeRepair) -> str:
    steps, rate = count(before.steps, "step"), f"{before.learning_rate:.1e}"
    return f"The tuned model's verdict was {before.verdict}. The repair took {steps} at a rate of {rate}."


def table(report: Results, before: BeforeRepair) -> Table:
    """Return rows for the target, then for the pools and the tasks that the tuned model did worst on."""
    rows = _rows("the target", before.target, report.target) if report.target.rows else []
    repaired = {task.name: task for task in report.pooled + report.tasks}
    for tuned in (worst_first(before.pooled) + worst_first(before.tasks))[:MOST_TASKS]:
        after = repaired[tuned.name]
        rows += _rows(tuned.name, tuned, after)
        if tuned.flips and after.flips:
            rows.append(
                [tuned.name, "flips", "", *(f"{one.flipped}/{one.rows}" for one in (tuned.flips, after.flips))]
            )
        rows.append([tuned.name, "verdict", "", tuned.verdict, after.verdict])
    return Table(["", "measure", "old", "tuned", "repaired"], rows, 2)


def _rows(name: str, tuned: TargetResult | TaskResult, repaired: TargetResult | TaskResult) -> list[list[str]]:
    if tuned.metric and repaired.metric:
        figures = (tuned.metric.before, tuned.metric.after, repaired.metric.after)
        return [[name, tuned.metric.name, *map(number, figures)]]
    return [[name, "loss", *map(number, (tuned.before, tuned.after, repaired.after))]]
