"""What the terminal, the page and the model card share: the tasks' order, the tables' cells and the notes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..optim import Residuals
from ..text import CELL_CHARACTERS, excerpt
from .results import (
    REPORT_NAME,
    VERDICTS,
    Column,
    Diagnostics,
    MetricResult,
    Results,
    StageTable,
    TargetResult,
    TaskResult,
)

POOLED_NOTE = "Pooled is the weaker claim: a group is kept if it held on average, and no member was shown to forget."
_BENCHMARK_LEGEND = (
    "Benchmarks are never trained on. The bounds are on the change in the score. lost, won: rows that only the old "
    "model, or only the new one, gets right."
)
_MISSING = "-"
#: Names in one line. The others are counted.
MOST_NAMES = 6


@dataclass
class Table:
    """Cells of plain text. The first `text_columns` hold words, and the others figures."""

    headings: list[str]
    rows: list[list[str]]
    text_columns: int


@dataclass
class Section:
    """A table of tasks, and the lines that explain its columns."""

    #: "answers", "benchmarks" or "losses".
    name: str
    #: One for each of the table's rows.
    tasks: list[TaskResult]
    table: Table
    legend: list[str]

    @property
    def title(self) -> str:
        return "Protected tasks" if self.name == "answers" else self.name.capitalize()


def number(value: float | None, sign: str = "") -> str:
    if value is None or not math.isfinite(value):
        return _MISSING
    return f"{value:{sign}z.3f}" if abs(value) < 10_000 else f"{value:{sign}.1e}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def clipped(text: str) -> str:
    """Cut a long text between two words, so that no figure in it is cut."""
    if len(text) <= CELL_CHARACTERS:
        return text
    start = text[:CELL_CHARACTERS].rpartition(" ")[0]
    return f"{start} ..." if start else excerpt(text)


def listed(names: Sequence[str], most: int = MOST_NAMES) -> str:
    return ", ".join(map(clipped, names[:most])) + (f" and {len(names) - most:,} more" if names[most:] else "")


def moved(before: float, after: float) -> str:
    if number(before) == number(after):
        return f"stayed at {number(after)}"
    return f"{'rose' if after > before else 'fell'} from {number(before)} to {number(after)}"


def worst_first(tasks: Sequence[TaskResult]) -> list[TaskResult]:
    """Sort by verdict, by harm to the answers, then by how far the loss is past its limit or is not finite."""

    def badness(task: TaskResult) -> tuple[int, bool, float, float]:
        excess = -math.inf if task.change is None else task.change - task.limit
        return VERDICTS.index(task.verdict), task.change is None and not task.is_benchmark, _harm(task), excess

    return sorted(tasks, key=badness, reverse=True)


def _harm(task: TaskResult) -> float:
    """Return the largest share of the task's answers that got worse by any one measure."""
    shares = [0.0, *((check.before - check.after) / max(check.prompts, 1) for check in task.checks)]
    if task.flips:
        shares.append(task.flips.flipped / max(task.flips.rows, 1))
    if task.answers:
        shares.append(task.answers.collapsed / max(task.answers.compared, 1))
    if metric := task.metric:
        fall = (metric.before - metric.after) * (1 if metric.greater_is_better else -1)
        shares.append(fall / max(abs(metric.before), 1))  # A user's metric may have any scale.
    return max(shares)


def tally(tasks: Sequence[TaskResult]) -> str:
    """Count the verdicts, as in "2 forgot, 35 kept"."""
    counts = Counter(task.verdict for task in tasks)
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in reversed(VERDICTS) if counts[verdict])


def reason(task: TaskResult) -> str | None:
    """Return why a task is not kept. An unsure member of a pool gives no reason, since the pool has the verdict."""
    if not task.reason or (task.pool is not None and task.verdict != "forgot"):
        return None
    return "; ".join(map(clipped, task.reason.split("; ")))


def sections(report: Results, tasks: Sequence[TaskResult]) -> list[Section]:
    """Return the tables of `tasks` that have any rows: their answers, the benchmarks, then their losses."""
    protected = replace(report, tasks=[task for task in report.tasks if not task.is_benchmark])
    known, pools = protected.pooled + protected.tasks, set(map(id, report.pooled))
    columns = [column for column in protected.columns() if column.always or _has_figures(column, known)]
    name = Column("task", lambda task: task.name + (" (pooled)" if id(task) in pools else ""))
    verdict, rows = Column("verdict", lambda task: task.verdict), Column("rows", lambda task: str(task.rows))
    on_answers = [name, verdict, *(column for column in columns if column.is_about_answers), rows]
    on_losses = [name, *(column for column in columns if not column.is_about_answers)]
    on_benchmarks = [replace(name, heading="benchmark"), verdict, *_benchmark_columns(report), rows]
    others, benchmarks = ([task for task in tasks if task.is_benchmark == wanted] for wanted in (False, True))
    found = [
        Section("answers", others, _table(on_answers, others, 2), protected.legend(about_answers=True)),
        Section("benchmarks", benchmarks, _table(on_benchmarks, benchmarks, 2), [_BENCHMARK_LEGEND]),
        Section("losses", others, _table(on_losses, others, 1), protected.legend(about_answers=False)),
    ]
    return [section for section in found if section.tasks and len(section.table.headings) > 1]


def _table(columns: list[Column], tasks: list[TaskResult], text_columns: int) -> Table:
    rows = [[column.cell(task) or _MISSING for column in columns] for task in tasks]
    return Table([column.heading for column in columns], rows, text_columns)


def _has_figures(column: Column, tasks: list[TaskResult]) -> bool:
    return any(column.cell(task) not in (None, _MISSING) for task in tasks)


def _benchmark_columns(report: Results) -> list[Column]:
    benchmarks = [task for task in report.tasks if task.is_benchmark]
    names = {task.metric.name for task in benchmarks if task.metric}

    def score(task: TaskResult) -> str | None:
        return f"{task.metric.name} " * (len(names) > 1) + before_and_after(task.metric) if task.metric else None

    def bounds(task: TaskResult) -> str | None:
        if not (metric := task.metric) or (metric.lower is None and metric.upper is None):
            return None
        return f"{number(metric.lower, '+')} {number(metric.upper, '+')}"

    columns = [
        Column(min(names) if len(names) == 1 else "metric", score),
        Column("bounds", bounds),
        Column("lost", lambda task: str(task.flips.lost) if task.flips and task.flips.lost is not None else None),
        Column("won", lambda task: str(task.flips.won) if task.flips and task.flips.won is not None else None),
    ]
    return [column for column in columns if _has_figures(column, benchmarks)]


def before_and_after(metric: MetricResult) -> str:
    return f"{number(metric.before)} -> {number(metric.after)}"


def cut_line(tasks: Sequence[TaskResult]) -> str | None:
    """Say how much of the old model's answers the figures of these tasks cover, if `max_new_tokens` cut any."""
    cuts = [task.cut_answers for task in tasks if task.cut_answers and task.cut_answers.cut]
    if not cuts:
        return None
    rows = sum(task.rows for task in tasks if task.cut_answers and task.cut_answers.cut)
    cut, compared, ended, flipped = (
        sum(getattr(one, name) for one in cuts) for name in ("cut", "compared", "ended", "flipped")
    )
    line = f"max_new_tokens cut {cut:,} of {count(rows, 'old answer')}{f' in {len(cuts):,} tasks' * (len(cuts) > 1)}"
    if shares := [one.covered for one in cuts if one.covered is not None]:
        span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
        line += f", so the figures cover {'about' if 0 < compared == ended else 'at most'} {span} of their tokens"
    if not compared:
        return f"{line}. None was compared past the cut."
    return f"{line}. Of {compared:,} compared past the cut ({ended:,} to their end), {flipped:,} flipped."


def general_notes(report: Results) -> list[str]:
    """Return the lines that go under all the tasks' tables."""
    target = report.target
    lines = [POOLED_NOTE] if report.pooled else []
    if target.rows and target.metric and not report.unmeasured:  # Without a metric, the summary has the loss.
        losses = f"{number(target.before)} -> {number(target.after)}"
        lines.append(f"Target loss: {losses} on {target_rows(target, target.rows)}.")
    if (precision := report.precision) and precision.old != precision.new:
        lines.append(f"The old model was read in {precision.old}, and the new one in {precision.new}.")
    return lines + (_diagnostic_lines(report.diagnostics) if report.diagnostics else [])


def _diagnostic_lines(diagnostics: Diagnostics) -> list[str]:
    def listed(residuals: Residuals) -> str:
        return ", ".join(f"{name} {value:.3g}" for name, value in vars(residuals).items() if name != "distance")

    nearly, delta = diagnostics.nearly_kkt, diagnostics.regularity
    return [
        f"KKT residuals on training rows: {listed(diagnostics.kkt)}.",
        f"Nearly, at a distance of {nearly.distance:.3g}: {listed(nearly)}.",
        f"Regularity (delta): {'no task is near its bound' if delta is None else format(delta, '.3g')}.",
    ]


def shortened(report: Results, most: int) -> tuple[list[TaskResult], list[str]]:
    """Return the worst `most` pools, tasks and benchmarks each, and the lines that count the others."""
    shown, lines = [], []
    for noun, results in (
        ("more pooled group", report.pooled),
        ("more task", [task for task in report.tasks if not task.is_benchmark]),
        ("more benchmark", [task for task in report.tasks if task.is_benchmark]),
    ):
        ordered = worst_first(results)
        shown += ordered[:most]
        if rest := ordered[most:]:
            lines.append(f"Left out: {count(len(rest), noun)} ({tally(rest)}). {REPORT_NAME} has all.")
    return shown, lines


def target_rows(target: TargetResult, rows: int) -> str:
    return count(rows, "held-out row" if target.held_out else "training row")


def stage_tables(stages: StageTable, most: int | None = None) -> list[Table]:
    """Return a table of losses, and one of metrics if there are any. Each has a row for each task."""
    tables, columns = [], _stage_tasks(stages, most)
    for kind, values in (("loss", stages.losses), ("metric", stages.metrics)):
        rows = [
            [stages.tasks[column], *(number(row[column]) for row in values)]
            for column in columns
            if any(row[column] is not None for row in values)
        ]
        if rows:
            tables.append(Table([f"{kind} after", *stages.stages], rows, 1))
    return tables


def _stage_tasks(stages: StageTable, most: int | None) -> list[int]:
    """Return the indices of `most` tasks: the stages' own targets, and those that are furthest from their best."""

    def interest(column: int) -> tuple[bool, float]:
        losses = [loss for row in stages.losses if (loss := row[column]) is not None]
        return stages.tasks[column] in stages.stages, losses[-1] - min(losses) if losses else 0.0

    return sorted(sorted(range(len(stages.tasks)), key=interest, reverse=True)[:most])


def stage_lines(stages: StageTable, most: int | None = None) -> list[str]:
    """Return the lines that go under the stage tables."""
    lines = []
    if most is not None and len(stages.tasks) > most:
        lines.append(f"Left out: {count(len(stages.tasks) - most, 'more task')}. {REPORT_NAME} has all.")
    for title, means, sign in (
        ("Average forgetting (lower is better)", stages.forgetting, ""),
        ("Backward transfer (higher is better)", stages.backward_transfer, "+"),
    ):
        if figures := [f"{kind} {number(mean, sign)}" for kind, mean in means.items() if mean is not None]:
            lines.append(f"{title}: {', '.join(figures)}.")
    return lines
