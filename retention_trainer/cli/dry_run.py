"""The dry run's account of what a run would do."""

from ..run import Run
from ..tasks.inputs import Inputs
from ..tasks.task import ROLES, Item
from ..text import printable
from .estimate import Work, describe_minutes, draws_of, minutes_by_phase, rows_of

SHOWN_TASKS = 200
SHOWN_CHARACTERS = 400


def describe_rows(inputs: Inputs) -> str:
    """Return the target and the tasks, with their row counts and a row of each."""
    objective, tasks = inputs.objective, inputs.tasks

    def shown(item: Item) -> str:
        text = objective.show(item.row).replace("\n", "\\n")
        half = SHOWN_CHARACTERS // 2
        return "    " + (text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")

    size = len(inputs.target.train) if hasattr(inputs.target.train, "__len__") else None
    lines = [f"Objective: {objective.name}. The loss falls on what is between « and ».", ""]
    if inputs.target.train is not None:
        lines += [f"Target: {'streamed' if size is None else size} rows", *map(shown, inputs.target.items[:1])]
    for task in tasks[:SHOWN_TASKS]:
        counts = zip((len(getattr(task, role)) for role in ROLES), ("replay", "validation", "held-out"), strict=True)
        lines.append(f"{task.name}: {', '.join(f'{count} {role}' for count, role in counts)} rows")
        lines += map(shown, rows_of(task)[:1])
    if len(tasks) > SHOWN_TASKS:
        lines.append(f"... and {len(tasks) - SHOWN_TASKS} more tasks")
    return printable("\n".join(lines))


def describe_run(run: Run, adds_adapter: bool = False) -> str:
    """Return what `describe_rows` does, the benchmarks, and the expected cost."""
    lines, draws = [describe_rows(run.inputs), *run.evaluator.benchmarks.describe(), ""], draws_of(run)
    training = f"{draws.steps} steps of {draws.batch_size} rows, with method {run.args.method}."
    lines.append(training if run.will_train else "Nothing trains.")
    if work := Work.of(run.inputs, draws):
        lines += work.describe(run.inputs)[: 2 if run.will_train else 1]
    if phases := minutes_by_phase(run, adds_adapter):
        lines.append(describe_minutes(phases, run))
    return printable("\n".join(lines))
