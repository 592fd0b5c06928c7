"""Having the old model label the protected rows that have no labels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..objectives.rows import ScoredRow
from ..tasks.inputs import Inputs
from ..tasks.task import ROLES, OwnLabels
from .requests import Request


def label_protected_rows(inputs: Inputs, score: Callable[[list[Request], str], list[Sequence[ScoredRow]]]) -> None:
    """Give each row that waits for a label the old model's prediction. `score` is `Reference.scores`."""
    waiting = [
        [item for role in ROLES for item in getattr(task, role) if item.has_own_label and not len(item.row.labels)]
        for task in inputs.tasks
    ]
    if not (requests := [Request(items, distributions=True) for items in waiting if items]):
        return
    for request, rows in zip(requests, score(requests, "Old model, labelling the protected rows"), strict=True):
        for item, labels in zip(request.items, inputs.labeller.own_labels(rows), strict=True):
            item.row = replace(item.row, labels=labels)
            if example := item.example:  # The new model's tokenizer encodes it again.
                earlier = example.context if isinstance(example.context, OwnLabels) else ()
                example.context = OwnLabels([*earlier, labels])
