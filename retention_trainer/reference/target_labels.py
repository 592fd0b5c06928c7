"""Having the old model label, in the target's rows, the old classes that those leave out."""

from itertools import islice

import datasets

from ..tasks.task import Item
from .cache import Joined
from .requests import Request
from .scores import Reference

#: The rows that are in memory at once, and that share a file of the cache.
ROWS_AT_ONCE = 2048
_STREAMED = (
    "the target is not a stored dataset, so the old model cannot label the classes that its rows leave out, and only "
    "the protected rows hold those. Give it as a file, a list or a Dataset of raw rows."
)


def label_target(reference: Reference) -> None:
    predictor, target = reference.inputs.objective.predictor, reference.inputs.target.train
    if predictor is None or target is None or (rows := predictor.unlabelled_rows(target)) is None:
        return
    if not isinstance(target, datasets.Dataset) or reference.inputs.target.is_users_dataset:
        reference.inputs.warnings.warn(_STREAMED)
        return
    items, parts = (Item(row, 0, 0, 0, None) for row in rows), []
    while some := list(islice(items, ROWS_AT_ONCE)):
        parts += reference.scores([Request(some)], "Old model, labelling the target")
    predictor.label_target(Joined(parts, ROWS_AT_ONCE))
