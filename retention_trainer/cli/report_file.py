"""The file that `check --report` names."""

import re
import tempfile
from pathlib import Path

from ..checkpoint.contents import REPORT_FILES
from ..checkpoint.lock import FolderLock, require_writable
from ..checkpoint.record import RECORD_NAME
from ..checkpoint.refusals import refuse_to_lose_inputs
from ..checkpoint.results import writing
from ..errors import InputError
from ..evaluation.report import Report
from ..recipe import Recipe
from ..report import html


def _is_report(path: Path) -> bool:
    """Whether a file is a report. `check` keeps no record of those that it writes."""
    start = rb'\A\{\s*"format_version": \d+,\s*"verdict"|<title>Retention report: '
    with path.open("rb") as file:
        return re.search(start, file.read(2**12)) is not None


def _is_a_runs_report(path: Path) -> bool:
    return path.name in REPORT_FILES and path.with_name(RECORD_NAME).exists()


def check_report_path(recipe: Recipe, path: Path) -> None:
    require_writable(path.parent, "--report")
    if path.is_symlink() or (path.exists() and not (path.is_file() and _is_report(path))):
        refuse_to_lose_inputs(recipe.input_files(), [path], f"{path}: --report")
        raise InputError(f"{path}: already exists, and is not a report that may be replaced. Name a new file.")
    if path.exists() and not recipe.args.overwrite_output_dir:
        raise InputError(f"{path}: already exists. Name a new file, or add --overwrite_output_dir.")
    if _is_a_runs_report(path):
        with FolderLock("the folder of --report", recipe.args.process_index == 0).together(path.parent):
            pass


def save_report(report: Report, path: Path) -> None:
    def save(folder: Path) -> Path:
        if path.suffix.lower() == ".html":
            (folder / path.name).write_text(html.render(report), encoding="utf-8")
        else:
            report.save(folder / path.name)
        return folder / path.name

    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_a_runs_report(path):
        with FolderLock("the folder of --report", True).alone(path.parent), writing(path.parent) as draft:
            save(draft)
    else:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            save(Path(scratch)).replace(path)
