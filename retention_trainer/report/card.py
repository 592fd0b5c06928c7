"""The report as a section of a model card."""

import re
from pathlib import Path

from ..errors import without_quoted
from ..text import printable
from . import learning, record, repair, summary, tables
from .results import Results

CARD_NAME = "README.md"
SHOWN_TASKS = 50
START, END = "<!-- retention-trainer: start -->", "<!-- retention-trainer: end -->"
# Matches from the last start marker before an end marker, so that a stray start takes none of the author's text.
_SECTION = re.compile(rf"^{START}(?:(?!{START}).)*?^{END}", re.DOTALL | re.MULTILINE)
# What could begin markup, maths or a link in the middle of a line, or end a cell.
_MARKUP = re.compile(r"[\\`*_\[\]<|&~$@]|(?<! -)>|:(?=\S)|(?<=www)\.", re.IGNORECASE)
# Where a backslash keeps the start of a list's item from being a heading, a rule or another list.
_BLOCK = re.compile(r"^(?=[#+-])|^\d+(?=[.)](\s|$))")


def add_to_model_card(path: Path, report: Results) -> None:
    """Put the report in the card at `path`, in place of an earlier one. Every other byte stays as it is."""
    card = _read(path)
    newline = "\r\n" if "\r\n" in card else "\n"
    section = _section(report).replace("\n", newline)
    card, replaced = _SECTION.subn(lambda _: section, card, count=1)
    if not replaced:
        while card and not card.endswith(newline * 2):
            card += newline
        card += section + newline
    _write(path, card)


def has_report(path: Path) -> bool:
    return _SECTION.search(_read(path)) is not None


def without_report(card: str) -> str:
    return re.sub(rf"{_SECTION.pattern}(\r?\n)?", "", card, flags=_SECTION.flags)


def remove_from_model_card(path: Path) -> None:
    _write(path, without_report(_read(path)))


def _read(path: Path) -> str:
    return path.read_bytes().decode("utf-8", "surrogateescape") if path.exists() else ""


def _write(path: Path, card: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(card.encode("utf-8", "surrogateescape"))


def _section(report: Results) -> str:
    """Return the card's section. A card is published with its model, so it has no row and no local path."""
    shown, left_out = tables.shortened(report, SHOWN_TASKS)
    points = {
        heading: [record.without_paths(line, report.provenance) for line in lines]
        for heading, lines in summary.points(report).items()
    }
    shortfall = learning.shortfall(report.target)
    blocks = [
        "## Retention",
        f"**{_text(shortfall)}**" if shortfall else "",
        f"**Verdict: {report.verdict}.** {_text(summary.headline(report))}",
        _points(points),
    ]
    for section in tables.sections(report, shown):
        blocks += [f"### {section.title}", _table(section.table), _list(section.legend)]
    blocks.append(_text(" ".join(left_out + tables.general_notes(report))))
    if report.target.classes:
        blocks += ["### The target's classes", _table(learning.class_table(report.target, SHOWN_TASKS))]
        blocks.append(_list(learning.class_legend(report.target, SHOWN_TASKS)))
    if before := report.before_repair:
        blocks += ["### Repair", _text(repair.summary(before)), _table(repair.table(report, before))]
    if report.stages:
        blocks += ["### Stages", *map(_table, tables.stage_tables(report.stages, SHOWN_TASKS))]
        blocks.append(_list(tables.stage_lines(report.stages, SHOWN_TASKS)))
    if report.provenance:
        blocks += [f"### {record.TITLE}", _points(record.points(report.provenance, is_public=True))]
    return "\n\n".join([START, *filter(None, blocks), END])


def _points(points: dict[str, list[str]]) -> str:
    return "\n".join(_point(heading, lines) for heading, lines in points.items())


def _point(heading: str, lines: list[str]) -> str:
    return f"- **{heading}:**" + (f" {_text(lines[0])}" if len(lines) == 1 else "\n" + _list(lines, "  "))


def _list(lines: list[str], indent: str = "") -> str:
    return "\n".join(f"{indent}- " + _BLOCK.sub(r"\g<0>\\", _text(line)) for line in lines)


def _table(table: tables.Table) -> str:
    headings, *rows = [list(map(_text, row)) for row in (table.headings, *table.rows)]
    rule = ["---" if index < table.text_columns else "---:" for index in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(without_quoted(text).split())))
