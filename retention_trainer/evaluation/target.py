"""The target, class by class."""

from collections import Counter, defaultdict
from statistics import fmean

import numpy as np

from ..report.results import ClassResult
from .metrics import load_metric
from .outputs import HeldOutOutputs


def class_results(outputs: HeldOutOutputs) -> list[ClassResult]:
    """Score each class that the target's rows have, worst first. A kind with no classes gives none."""
    found = _of_one_class_a_row(outputs) if outputs.objective.classifier else _of_several(outputs)
    return sorted((one for one in found if np.isfinite([one.before, one.after]).all()), key=_worst_first)


def _worst_first(one: ClassResult) -> tuple[float, str]:
    return one.after, one.name


def _of_one_class_a_row(outputs: HeldOutOutputs) -> list[ClassResult]:
    """Return the accuracy on each class's rows."""
    assert outputs.objective.classifier is not None
    names, rows = outputs.objective.classifier.class_names, defaultdict(list)
    for row in outputs.predictions.values():
        if isinstance(row.reference, int) and 0 <= row.reference < len(names):  # A captioned image has no class.
            rows[row.reference].append(row)
    return [
        ClassResult(
            names[number],
            len(own),
            "accuracy",
            fmean(row.old == number for row in own),
            fmean(row.new == number for row in own),
        )
        for number, own in rows.items()
    ]


def _of_several(outputs: HeldOutOutputs) -> list[ClassResult]:
    """Return the kind's own metric for each class. It is read on all the rows, so that false positives count."""
    objective, predictor = outputs.objective, outputs.objective.predictor
    if predictor is None or not outputs.items:
        return []
    counts = Counter(name for item in outputs.items for name in set(predictor.classes_in(item.row)))
    if not counts:
        return []
    metric = load_metric(
        predictor.default_metric_for(outputs.items[0].row), objective, predictor.example_predictions()
    )
    predictions = {name: list(outputs.predicted(outputs.compare(name)).values()) for name in counts}
    return [
        ClassResult(name, counts[name], metric.name, *metric.compare(rows, spread=False)[:2])
        for name, rows in predictions.items()
        if rows
    ]
