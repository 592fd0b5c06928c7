"""What the `check` command does, for one new model or for several side by side."""

import sys
from pathlib import Path

from accelerate import PartialState

from ..comparison import checking_run, judge
from ..errors import InputError
from ..evaluation.report import Report
from ..recipe import Recipe
from ..report.results import VERDICTS
from ..report.terminal import brief, render_exports
from ..run import Run
from ..served.run import ServedRun
from ..text import printable
from .dry_run import describe_run
from .estimate import SayHowLong
from .report_file import check_report_path, save_report


def _runs(recipe: Recipe, old: str | None, names: list[str | None]) -> list[Run]:
    """Return a run for each new model. They have the same rows, so the old model's work is shared by its cache."""
    together = list(filter(None, names)) if len(names) > 1 else []
    return [checking_run(recipe, old, name, together) for name in names]


def dry_run(recipe: Recipe, old: str | None, names: list[str | None]) -> None:
    runs = _runs(recipe, old, names)
    lines = [run.describe() for run in runs if isinstance(run, ServedRun)]
    if len(runs) > 1:
        lines.append(f"The old model's part is done once, and the verdict's for each of the {len(runs)} new models.")
    print(printable("\n".join([describe_run(runs[0]), *lines])))


def check(recipe: Recipe, old: str | None, names: list[str | None], report_path: Path | None) -> str | None:
    """Judge each new model, and return the worst verdict, or `None` if one of several could not be judged."""
    count, is_main = len(names), recipe.args.process_index == 0
    paths = [report_path]
    if count > 1:
        paths = [report_path and report_path.with_stem(f"{report_path.stem}-{n}") for n in range(1, count + 1)]
    for file in filter(None, paths):
        check_report_path(recipe, file)
    runs = _runs(recipe, old, names)
    for run in runs:
        if isinstance(run, ServedRun):
            run.connect()
    SayHowLong().on_run_begin(runs[0])

    reports: list[Report | None] = []
    for number, (name, run, path) in enumerate(zip(names, runs, paths, strict=True), 1):
        if count > 1 and is_main:
            print(printable(f"New model {number} of {count}: {name}\n"), flush=True)
        reports.append(report := judge(run) if count == 1 else _unless_it_fails(run))
        if report is not None and is_main:
            print(report if count == 1 else f"{brief(report)}\n")
            if path is not None:
                save_report(report, path)
    if count > 1 and is_main:
        print(render_exports(list(zip(map(str, names), reports, strict=True))))
    PartialState().destroy_process_group()
    verdicts = [report.verdict for report in reports if report is not None]
    return max(verdicts, key=VERDICTS.index) if len(verdicts) == count else None


def _unless_it_fails(run: Run) -> Report | None:
    """Judge one of several models. If it cannot be run, the others still are."""
    try:
        return judge(run)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return None
