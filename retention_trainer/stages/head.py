"""Fitting a classifier's last layer on protected and learnt rows, with the rest of the model held still."""

from collections import defaultdict
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from accelerate.utils import broadcast
from torch import Tensor, nn

from ..objectives.rows import Row
from ..reference.batches import batches_by_length
from ..reference.scorer import Scorer
from ..tasks.inputs import Inputs
from ..tasks.task import Task
from ..text import listed
from .regression import Features, Weights, logistic_regression

#: The most rows of a class that are read: before a stage's steps, where a rough fit will do, and after them.
FIRST_FIT_ROWS, LAST_FIT_ROWS = 30, 200
#: A layer gives the model's logits if their log-probabilities differ by less than this.
_SAME_LOGITS = 1e-3


def warn_of_classes_without_rows(scorer: Scorer, inputs: Inputs, learnt: list[Task]) -> None:
    """A fit leaves such a class's weights alone, and may still give its inputs to another class."""
    if (classifier := scorer.objective.classifier) is not None and classifier.trainable_output_layer(scorer.model):
        have_rows = {int(item.row.labels[0]) for task in inputs.tasks + learnt for item in task.repair}
        if names := [name for number, name in enumerate(classifier.class_names) if number not in have_rows]:
            inputs.warnings.warn(
                f"{len(names)} of the model's classes have no rows in the target or in a protected task, and may be "
                f"lost: {listed(names)}. To keep them, add their rows to protect."
            )


def gives_the_logits(scorer: Scorer, layer: nn.Linear, row: Row) -> bool:
    """Whether `layer` can be fitted. Distilled DeiT, for one, takes the mean of two layers."""
    return _features(scorer, layer, [row]) is not None


def fit_new_classes(scorer: Scorer, inputs: Inputs) -> None:
    """Give the new classes their first weights. Steps at a rate that suits the backbone would take too long to."""
    classifier = scorer.objective.classifier
    if classifier is not None and classifier.old_class_count < len(classifier.class_names):
        _fit(scorer, inputs, inputs.learnt, classifier.old_class_count, FIRST_FIT_ROWS, guarded=[])


def fit_all_classes(scorer: Scorer, inputs: Inputs, learnt: list[Task], rows_per_class: int = LAST_FIT_ROWS) -> None:
    """Fit every class that has rows. The steps saw few rows of each old class, and so favour the new ones."""
    # No steps follow to repair what this fit breaks. Earlier stages' classes may trade with one another.
    together: dict[str | None, list[Task]] = defaultdict(list)
    for task in inputs.tasks:
        together[None if task.was_learnt else task.pool or task.name].append(task)
    _fit(scorer, inputs, learnt, 0, rows_per_class, guarded=list(together.values()))


def _fit(
    scorer: Scorer,
    inputs: Inputs,
    learnt: list[Task],
    first_class: int,
    rows_per_class: int,
    guarded: list[list[Task]],
) -> None:
    """Fit the classes from `first_class` on, on the repair rows of the protected tasks and of `learnt`, the target's.

    The fit is used only if it lowers the loss on all the watch rows, and raises that of no group of `guarded` tasks by
    more than their tolerance.
    """
    classifier, tasks = scorer.objective.classifier, inputs.tasks + learnt
    if classifier is None or (layer := classifier.trainable_output_layer(scorer.model)) is None:
        return
    names = {task.name for group in guarded for task in group}
    groups = [*guarded, [task for task in tasks if task.name not in names]]
    parts = [_some_of_each_class(tasks, "repair", rows_per_class)]
    parts += [_some_of_each_class(group, "watch", rows_per_class) for group in groups]
    if not any(parts[1:]) or (features := _features(scorer, layer, list(chain(*parts)))) is None:
        return
    repair, *watch = (features[start:end] for start, end in pairwise(accumulate(map(len, parts), initial=0)))
    old = Weights(layer.weight.detach().float(), None if layer.bias is None else layer.bias.detach().float())
    new = logistic_regression(repair, old, first_class)
    for values in new.tensors():
        values.copy_(broadcast(values.clone()))  # Two GPUs need not round alike.

    def rise(rows: Features) -> float:
        return rows.mean_loss(new) - rows.mean_loss(old) if len(rows.labels) else 0.0

    limits = (min(task.tolerance for task in group) for group in guarded)
    holds = all(rise(rows) <= limit for rows, limit in zip(watch, limits, strict=False))
    if holds and rise(features[len(parts[0]) :]) < 0:
        for parameter, values in zip(layer.parameters(), new.tensors(), strict=True):
            parameter.detach().copy_(values)
    else:
        inputs.warnings.say("a fit of the head was worse for the watch rows, and is not used.")


def _some_of_each_class(tasks: list[Task], role: str, most: int) -> list[Row]:
    rows = defaultdict(list)
    for item in (item for task in tasks for item in getattr(task, role)):
        rows[int(item.row.labels[0])].append(item.row)
    # Evenly spaced, since several tasks may have rows of one class.
    return [own[index] for own in rows.values() for index in np.unique(np.arange(most) * len(own) // most)]


def _features(scorer: Scorer, layer: nn.Linear, rows: list[Row]) -> Features | None:
    """Return what `layer` reads for each row, or `None` if the model's logits are not that layer's alone."""
    calls: list[tuple[Tensor, Tensor]] = []

    def run(batch: list[int]) -> list[bytes]:
        calls.clear()
        outputs = scorer.objective.forward(scorer.model, [rows[index] for index in batch])
        if len(calls) != 1:
            return [b""] * len(batch)
        log_probs = torch.cat([output.log_probs for output in outputs if output.log_probs is not None])
        # A decoder applies the layer at every position, and keeps one.
        inputs, logits = (values.float().reshape(len(batch), -1, values.shape[-1]) for values in calls[0])
        errors, positions = (logits.log_softmax(-1) - log_probs[:, None]).abs().amax(-1).min(-1)
        chosen = zip(inputs[torch.arange(len(batch)), positions].cpu().numpy(), errors.tolist(), strict=True)
        return [values.tobytes() if error < _SAME_LOGITS else b"" for values, error in chosen]

    batches = batches_by_length(list(map(len, rows)), (), scorer.objective.args.per_device_eval_batch_size)
    with (
        layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))),
        scorer.progress("Fitting the head", len(rows)) as bar,
    ):
        found = scorer.run_batches(run, batches, bar)
    if not all(found.values()):
        return None
    values = np.stack([np.frombuffer(found[index], np.float32) for index in range(len(rows))])
    labels, device = [int(row.labels[0]) for row in rows], layer.weight.device
    return Features(torch.tensor(values, device=device), torch.tensor(labels, device=device))
