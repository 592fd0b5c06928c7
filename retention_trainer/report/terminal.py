"""The report as text for a terminal."""

import io
import shutil

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..text import excerpt, printable
from . import advice, excerpts, exports, finish, learning, record, repair, summary, tables
from .results import REPORT_NAME, FlippedRow, Results, TaskResult

SHOWN_TASKS = 20
SHOWN_WARNINGS = 20
_LEAST_WIDTH, _MOST_WIDTH = 40, 120
# A longer name gets a line of its own, if the figures leave no room for it.
_NAME_WIDTH = 20
_GAP = "  "


def render(report: Results) -> str:
    """Return the summary, the rows that changed, the tables and the notes. The last line is the verdict."""
    points = summary.points(report)
    page = _summary(report, points)
    _examples(page, report)
    shown, left_out = tables.shortened(report, SHOWN_TASKS)
    _tables(page, report, shown, left_out)
    page.block(*_notes(report, shown, said=[line for lines in points.values() for line in lines]), hang=2)
    if report.provenance:
        page.points(record.points(report.provenance), hang=2)
    page.block(f"Verdict: {report.verdict}")
    return "\n".join(page.lines)


def brief(report: Results) -> str:
    """Return the summary alone. The last line is the verdict."""
    page = _summary(report, summary.points(report))
    page.block(f"Verdict: {report.verdict}")
    return "\n".join(page.lines)


def _summary(report: Results, points: dict[str, list[str]]) -> "_Page":
    page = _Page()
    page.block(" ".join(filter(None, [learning.shortfall(report.target), summary.headline(report)])))
    page.points(points)
    return page


def render_exports(judged: exports.Judged) -> str:
    """Return the table that sets several new models side by side."""
    page = _Page()
    page.table(exports.table(judged))
    page.block(exports.LEGEND, hang=2)
    page.block(exports.choice(judged))
    return "\n".join(page.lines)


class _Page:
    """Lines of text, none wider than the terminal."""

    def __init__(self) -> None:
        self.width = min(max(shutil.get_terminal_size().columns, _LEAST_WIDTH), _MOST_WIDTH)
        self.lines: list[str] = []
        self._console = Console(file=io.StringIO(), force_jupyter=False)

    def line(self, text: str, label: str = "", indent: int = 0, hang: int = 0) -> None:
        """Wrap `text` between words, to the right of its label."""
        text = printable(text)
        fits = cell_len(text) <= self.width - indent and text.isprintable()
        parts = [Text(text)] if fits else Text(text).wrap(self._console, self.width - indent - hang)
        for index, part in enumerate(parts):
            self.lines.append(((" " * (indent + hang) if index else label.ljust(indent)) + part.plain).rstrip())

    def block(self, *texts: str, hang: int = 0) -> None:
        """Begin a paragraph."""
        if self.lines and self.lines[-1]:
            self.lines.append("")
        for text in texts:
            self.line(text, hang=hang)

    def points(self, points: dict[str, list[str]], hang: int = 0) -> None:
        """Print each heading's lines to the right of it."""
        self.block()
        for heading, lines in points.items():
            for index, line in enumerate(lines):
                self.line(line, "" if index else f"{heading}:", max(map(len, points)) + 2, hang)

    def table(self, table: tables.Table) -> None:
        """Print as many tables as it takes to fit the columns, each with the names down its side."""
        if not table.rows:
            return
        rows = [list(map(excerpts.one_line, row)) for row in (table.headings, *table.rows)]
        longest, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
        parts: list[list[int]] = [[]]
        for index in range(len(widths)):
            needed = sum(widths[one] + len(_GAP) for one in [*parts[-1], index])
            if parts[-1] and min(longest, _NAME_WIDTH) + needed > self.width:
                parts.append([])
            parts[-1].append(index)
        for part in parts:
            figures = sum(widths[index] + len(_GAP) for index in part)
            names = max(min(longest, self.width - figures), 0)
            self.block()
            for number, (name, *cells) in enumerate(rows):
                if cell_len(name) > names:
                    self.line(name)
                    name = ""
                padded = [_pad(cells[index], widths[index], index + 1 < table.text_columns) for index in part]
                self.line(_GAP.join([_pad(name, names, True), *padded]))
                if not number:
                    self.line("-" * min(names + figures, self.width))


def _pad(text: str, width: int, is_left: bool) -> str:
    spaces = " " * (width - cell_len(text))
    return text + spaces if is_left else spaces + text


def _examples(page: _Page, report: Results) -> None:
    if flipped := excerpts.flipped_rows(report):
        has_tokens = any(row.before or row.after for _, row in flipped)
        page.block(f"Flipped rows{', with the token that changed in [[ ]]' * has_tokens}:")
    for task, row in flipped:
        _prompt(page, task, row.input)
        _flip(page, row)
    if answers := excerpts.changed_answers(report):
        page.block("Old and new answers:")
    for task, pair in answers:
        _prompt(page, task, pair.prompt)
        old, new = (excerpt(excerpts.one_line(text)) or "(nothing)" for text in excerpts.where_they_part(pair))
        page.line(old, "  old answer:", 14)
        page.line(new, "  new answer:", 14)
        if pair.collapse:
            page.line(f"[collapsed: {pair.collapse}]", indent=14)


def _prompt(page: _Page, task: TaskResult, text: str) -> None:
    page.block(excerpts.one_line(f"[{task.name}] {excerpts.both_ends(text, 130)}"), hang=2)


def _flip(page: _Page, row: FlippedRow) -> None:
    old, new = excerpts.choice(row.old), excerpts.choice(row.new)
    sure = "" if row.probability is None else f" ({row.probability:.0%} sure)"
    if row.before or row.after:
        room = max(page.width - len(f"  old: [[]]{sure}") - max(cell_len(old), cell_len(new)), 24)
        before, after = excerpts.context(row, room - min(room // 3, len(excerpts.one_line(row.after))), room // 3)
        old, new = f"{before}[[{old}]]{after}", f"{before}[[{new}]]"
    page.line(old + sure, "  old:", 7)
    page.line(new, "  new:", 7)


def _tables(page: _Page, report: Results, shown: list[TaskResult], left_out: list[str]) -> None:
    for section in tables.sections(report, shown):
        page.table(section.table)
        page.block(*section.legend, hang=2)
    page.block(*left_out, *tables.general_notes(report), hang=2)
    page.table(learning.class_table(report.target, SHOWN_TASKS))
    page.block(*learning.class_legend(report.target, SHOWN_TASKS), hang=2)
    if report.finish:
        page.table(finish.table(report.finish))
        page.block(finish.LEGEND, hang=2)
    if before := report.before_repair:
        page.table(repair.table(report, before))
        page.block(repair.summary(before))
    if report.stages:
        for table in tables.stage_tables(report.stages, SHOWN_TASKS):
            page.table(table)
        page.block(*tables.stage_lines(report.stages, SHOWN_TASKS), hang=2)


def _notes(report: Results, shown: list[TaskResult], said: list[str]) -> list[str]:
    """Return the warnings, and the reasons and advice that the summary had no room for."""
    notes = [
        f"{task.name}: {task.verdict}, {why}."
        for task in shown
        if (why := tables.reason(task)) and not any(line.startswith(task.name) and why in line for line in said)
    ]
    notes += [f"Advice for {line}" for line in advice.further(shown, said)]
    warnings = advice.other_warnings(report, shown)
    notes += [f"Warning: {warning}" for warning in warnings[:SHOWN_WARNINGS]]
    if rest := warnings[SHOWN_WARNINGS:]:
        notes.append(f"Left out: {tables.count(len(rest), 'more warning')}. {REPORT_NAME} has all.")
    return notes
