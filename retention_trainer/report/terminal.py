"""The report as text for a terminal."""

import io
import re
import shutil

from rich import box
from rich.console import Console
from rich.table import Table

from .results import VERDICTS, Report, TaskResult

SHOWN_TASKS = 6
CELL_CHARACTERS = 240
# Narrower, and the table's numbers would be cut.
_LEAST_WIDTH = 110
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render(report: Report) -> str:
    """Return the answers side by side, then the table, then the verdict."""
    output = io.StringIO()
    width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH)
    console = Console(
        file=output, width=width, markup=False, emoji=False, highlight=False, color_system=None, force_jupyter=False
    )
    tasks = sorted(report.tasks, key=lambda task: (VERDICTS.index(task.verdict), task.change or 0), reverse=True)
    if any(task.answers for task in tasks):
        console.print(_answers_table(tasks))
    console.print(_tasks_table(tasks, report.pooled))
    for line in _notes(report, tasks):
        console.print(printable(line))
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def printable(text: str) -> str:
    """Users' text must not drive the terminal."""
    return _CONTROL.sub("\ufffd", text)


def excerpt(text: str) -> str:
    return printable(text if len(text) <= CELL_CHARACTERS else text[:CELL_CHARACTERS] + "...")


def _answers_table(tasks: list[TaskResult]) -> Table:
    table = Table(box=box.SQUARE, show_lines=True, expand=True)
    for heading in ("held-out prompt", "old answer", "new answer"):
        table.add_column(heading, ratio=1, overflow="fold")
    answered = [(task.name, task.answers.examples) for task in tasks if task.answers][:SHOWN_TASKS]
    for name, examples in answered:
        for pair in examples[: SHOWN_TASKS // len(answered)]:
            mark = f"\n[collapsed: {pair.collapse}]" if pair.collapse else ""
            table.add_row(f"[{printable(name)}] {excerpt(pair.prompt)}", excerpt(pair.old), excerpt(pair.new) + mark)
    return table


def _tasks_table(tasks: list[TaskResult], pooled: list[TaskResult]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("task", overflow="fold")
    table.add_column("verdict", no_wrap=True)
    for heading in ("before", "after", "change", "bounds", "KL", "opening", "same\nstart", "collapsed", "rows"):
        table.add_column(heading, justify="right", no_wrap=True)
    for task, suffix in [(pool, " (pooled)") for pool in pooled] + [(task, "") for task in tasks]:
        table.add_row(
            printable(task.name) + suffix,
            task.verdict,
            _number(task.before),
            _number(task.after),
            _number(task.change, "+"),
            f"{_number(task.lower, '+')} {_number(task.upper, '+')}",
            _number(task.kl),
            _number(task.opening.change, "+") if task.opening else "-",
            f"{task.opening.same_first_token:.0%}" if task.opening else "-",
            f"{task.answers.collapsed}/{task.answers.compared}" if task.answers else "-",
            str(task.rows),
        )
    return table


def _notes(report: Report, tasks: list[TaskResult]) -> list[str]:
    notes = []
    if opening := next((task.opening for task in tasks if task.opening), None):
        notes.append(
            f"opening: change in loss on the first {opening.tokens} tokens. same start: the first token agrees."
        )
    notes += [f"Warning: {warning}" for warning in report.warnings]
    if report.pooled:
        notes.append(
            "Pooled is the weaker claim: the group held on average, and no member was shown to have forgotten."
        )
    notes += [
        f"{task.name}: {task.verdict}, {task.reason}."
        for task in report.pooled + tasks
        if task.reason and (task.pool is None or task.verdict == "forgot")
    ]
    target = report.target
    rows = f"{target.rows} {'held-out' if target.held_out else 'training'} rows"
    notes.append(f"Target loss: {_number(target.before)} -> {_number(target.after)} on {rows}.")
    return [*notes, f"Verdict: {report.verdict}"]


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"
