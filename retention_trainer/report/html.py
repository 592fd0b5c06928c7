"""The report as one HTML page, which runs no script and loads nothing."""

import math
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import jinja2
import numpy as np

from ..text import excerpt, printable
from . import advice, excerpts, finish, learning, record, repair, summary, tables
from .results import REPORT_NAME, Results, TaskResult

#: Rows before a table folds.
OPEN_ROWS = 12
#: Tasks whose rows and answers are on the page, and how many of those start open. Images are most of a page's size.
EXAMPLE_TASKS, OPEN_EXAMPLES = 40, 3
RANKED_TASKS = 10
#: Tasks with a line of their own in a chart. The template has a colour for each.
CHART_LINES = 8
CHART_POINTS = 200
_CHARACTERS = 1200


@dataclass
class _Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: list[float], margin: float = 0.06) -> "_Axis":
        low, high = min(values), max(values)
        room = (high - low) * margin if high > low else 1.0
        return cls(low - room, high + room)

    def at(self, value: float) -> float:
        """Return where `value` lies, from 0 to 100. What is off the axis goes to its end."""
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0), 1), 1)

    def ticks(self, most: int, least_gap: float = 0) -> list[tuple[float, str]]:
        """Return the places and labels of some round numbers."""
        rough = max((self.high - self.low) / most, least_gap)
        unit = 10 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        values = [index * gap for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [(self.at(value), f"{value:g}") for value in values]


@dataclass
class _Chart:
    x: _Axis
    y: _Axis
    #: SVG paths in a box of 100 by 100: each named task's by its colour, and the outline of all the others.
    lines: dict[int, str]
    band: str


def render(report: Results) -> str:
    """Return the whole page."""
    tasks, pooled = tables.worst_first(report.tasks), tables.worst_first(report.pooled)
    weighted = sorted(
        (task for task in tasks if task.mean_multiplier), key=lambda task: task.mean_multiplier or 0, reverse=True
    )
    recorded = [task for task in tasks if task.estimates or task.multipliers] if report.steps else []
    named = _named(recorded, weighted)
    examples = [task for task in tasks if _has_examples(task)]
    shown, _ = tables.shortened(report, OPEN_ROWS)
    in_view = set(map(id, shown))
    folded = tables.sections(report, [task for task in pooled + tasks if id(task) not in in_view])
    points = summary.points(report)
    page = _template().render(
        report=report,
        tables=tables,
        summary=summary,
        points=points,
        further_advice=advice.further(pooled + tasks, [line for lines in points.values() for line in lines]),
        warnings=advice.other_warnings(report, pooled + tasks),
        learning=learning,
        record=record,
        repair=repair,
        finish=finish,
        excerpts=excerpts,
        sections=tables.sections(report, shown),
        folded={section.name: section for section in folded},
        axis=_change_axis([task for task in tasks + pooled if not task.is_benchmark]),
        weighted=weighted,
        named=named,
        unnamed=len(recorded) - len(named),
        estimates=_chart(report.steps, recorded, named, "estimates"),
        multipliers=_chart(report.steps, recorded, named, "multipliers"),
        examples=examples[:EXAMPLE_TASKS],
        more_examples=len(examples[EXAMPLE_TASKS:]),
        anchors={id(task): f"examples-{index}" for index, task in enumerate(examples[:EXAMPLE_TASKS])},
        id=id,
        CHARACTERS=_CHARACTERS,
        OPEN_ROWS=OPEN_ROWS,
        OPEN_EXAMPLES=OPEN_EXAMPLES,
        RANKED_TASKS=RANKED_TASKS,
        REPORT_NAME=REPORT_NAME,
    )
    return printable(page.replace("\r\n", "\n")) + "\n"


def _has_examples(task: TaskResult) -> bool:
    return bool(task.worst_rows or (task.flips and task.flips.examples) or (task.answers and task.answers.examples))


def _change_axis(tasks: list[TaskResult]) -> _Axis:
    """Return one axis for all the tasks. Very wide bounds run off it, or they would flatten the rest."""
    points = _finite([0.0, *(task.limit for task in tasks), *(task.change for task in tasks)])
    reach = _Axis.around(points, 0.5)
    bounds = _finite([bound for task in tasks for bound in (task.lower, task.upper)])
    return _Axis.around(points + [bound for bound in bounds if reach.low <= bound <= reach.high])


def _finite(values: list[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["where_they_part"] = excerpts.where_they_part
    environment.filters |= {"number": tables.number, "excerpt": lambda text, length=_CHARACTERS: excerpt(text, length)}
    return environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))


def _named(recorded: list[TaskResult], weighted: list[TaskResult]) -> list[TaskResult]:
    """Return the tasks that get a line in a chart: the worst, and those that weighed most."""
    known = set(map(id, recorded))
    wanted = recorded[: CHART_LINES // 2] + [task for task in weighted if id(task) in known] + recorded
    chosen = list(dict.fromkeys(map(id, wanted)))[:CHART_LINES]
    return [task for task in recorded if id(task) in chosen]


def _chart(steps: list[int], tasks: list[TaskResult], named: list[TaskResult], field: str) -> _Chart | None:
    values = np.full((len(tasks), len(steps)), np.nan)
    for row, task in zip(values, tasks, strict=True):
        series = getattr(task, field)[: len(steps)]
        row[: len(series)] = series
    values[~np.isfinite(values)] = np.nan
    if np.isnan(values).all():
        return None
    picked = np.unique(np.linspace(0, len(steps) - 1, CHART_POINTS).round().astype(int))
    x = _Axis.around([0, *steps], 0)
    y = _Axis.around([0, float(np.nanmin(values)), float(np.nanmax(values))])

    def points(series: np.ndarray) -> list[str]:
        return [f"{x.at(steps[i]):g},{100 - y.at(series[i]):g}" for i in picked if not np.isnan(series[i])]

    rows = {id(task): row for task, row in zip(tasks, values, strict=True)}
    drawn = [points(rows.pop(id(task))) for task in named]
    # The `h0` makes a dot of a single point.
    lines = {colour: f"M{' '.join(line)}h0" for colour, line in enumerate(drawn) if line}
    others = list(rows.values())
    outline = points(np.fmax.reduce(others)) + points(np.fmin.reduce(others))[::-1] if others else []
    return _Chart(x, y, lines, f"M{' '.join(outline)}z" if outline else "")
