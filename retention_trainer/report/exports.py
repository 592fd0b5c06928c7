"""Several new models side by side, so that a user can pick the smallest that holds."""

from collections.abc import Sequence
from statistics import fmean

from .results import Results
from .tables import Table, number

#: Each model's name and report. One that could not be judged has none.
Judged = Sequence[tuple[str, Results | None]]
LEGEND = "size: its weights on disk, with an adapter's base. flips, KL: over all the protected rows that were read."


def table(judged: Judged) -> Table:
    rows = [[name, *(cells(report) if report else ["error", "-", "-", "-"])] for name, report in judged]
    return Table(["new model", "verdict", "size", "flips", "KL"], rows, 2)


def choice(judged: Judged) -> str:
    """Return the sentence that names the smallest model that was kept."""
    kept = {name: _size(report) for name, report in judged if report and report.verdict == "kept"}
    if sized := [name for name, size in kept.items() if size]:
        return f"The smallest that is kept: {min(sized, key=kept.__getitem__)}"
    return f"Kept: {', '.join(kept) or 'none'}"


def cells(report: Results) -> list[str]:
    """Return a model's verdict, size, flips and KL."""
    # A pool stands for its members, some of which may share rows.
    tasks = [task for task in report.pooled + report.tasks if task.pool is None and not task.is_benchmark]
    flips = [task.flips for task in tasks if task.flips]
    kls = [(task.kl, task.rows) for task in tasks if task.kl is not None]
    return [
        report.verdict,
        _in_units(_size(report)),
        f"{sum(one.flipped for one in flips)}/{sum(one.rows for one in flips)}" if flips else "-",
        number(fmean([kl for kl, _ in kls], [rows for _, rows in kls]) if kls else None),
    ]


def _size(report: Results) -> int:
    """Return the bytes of the new model's weights, or 0 if they are unknown, as a server's are."""
    new = report.provenance.new if report.provenance else None
    return sum(one.size or 0 for one in (new, new and new.base) if one)


def _in_units(size: int) -> str:
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next((f"{size / scale:.1f} {unit}" for unit, scale in units if size >= scale), "-")
