"""Having the old model label, in the target's rows, the old classes that those leave out."""

import math
from collections.abc import Iterable
from itertools import islice

import datasets

from ..objectives.joined_rows import JoinedRows
from ..objectives.rows import Row
from ..objectives.values import LabelCounts
from ..run_warnings import RunWarnings
from ..tasks.task import Item
from .requests import Request
from .scores import Reference

#: The rows that are in memory at once.
ROWS_AT_ONCE = 2048
#: How many of a target's rows tell whether the old model has to label it.
SAMPLE_ROWS = 1024
_STREAMED = (
    "the target is not a stored dataset, so the old model cannot label the classes that its rows leave out, and only "
    "the protected rows hold those. Give it as a file, a list or a Dataset of raw rows."
)


def label_target(reference: Reference) -> None:
    predictor, target = reference.inputs.objective.predictor, reference.inputs.target.train
    if predictor is None or target is None or (rows := predictor.unlabelled_rows(target)) is None:
        return
    if not isinstance(target, datasets.Dataset) or reference.inputs.target.is_users_dataset:
        if not predictor.names_old_classes:
            reference.inputs.warnings.warn(_STREAMED)
        return
    if predictor.names_old_classes and len(target) > SAMPLE_ROWS:
        sample = predictor.unlabelled_rows(target.select(spread_over(len(target)))) or ()
        if not predictor.count_labels((row, row.old_values) for row in _scored(reference, sample)).stray:
            return
    scored = _scored(reference, rows)
    counts = predictor.count_labels((row, row.old_values) for row in scored)
    warn_of_strays(counts, counts.stray, reference.inputs.warnings)
    predictor.label_target(scored, counts.stray)


def spread_over(count: int) -> range:
    """Return the numbers of a sample of `count` rows."""
    return range(0, count, math.ceil(count / SAMPLE_ROWS))


def warn_of_strays(counts: LabelCounts, stray: Iterable[str], warnings: RunWarnings) -> None:
    for name in sorted(name for name in stray if counts.given[name]):
        warnings.warn(
            f"the target labels {name} in {counts.given[name]} rows, and the old model finds it unlabelled in "
            f"{counts.missed[name]}. So the old model labels it too, and the given labels are kept."
        )


def _scored(reference: Reference, rows: Iterable[Row]) -> JoinedRows:
    items, parts = (Item(row, 0, 0, 0, None) for row in rows), []
    while some := list(islice(items, ROWS_AT_ONCE)):
        parts += reference.scores([Request(some)], "Old model, labelling the target")
    return JoinedRows(parts)
