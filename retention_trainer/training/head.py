"""Fitting a classifier's last layer on protected and learnt rows, with the rest of the model held still."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, Self

import numpy as np
import torch
from accelerate.utils import broadcast
from torch import Tensor, nn

from ..errors import InputError, ignoring
from ..modeling.adapter_base import origin_of
from ..modeling.loading import ModelSource, class_names
from ..modeling.weights import gather_param, set_param
from ..objectives.rows import Row
from ..reference.batches import batches_by_length
from ..reference.scorer import Scorer
from ..tasks.inputs import Inputs
from ..tasks.roles import ONE_IN
from ..tasks.task import Task
from ..text import listed
from .regression import Features, Weights, logistic_regression

#: The most rows of a class that a fit reads: a rough one, which steps or further fits follow, and the last one.
ROUGH_FIT_ROWS, LAST_FIT_ROWS = 30, 200
#: The size of the sample of the target's rows that a fit chooses from.
TARGET_ROWS = 5000
#: A layer gives the model's logits if their log-probabilities differ by less than this.
_SAME_LOGITS = 1e-3


@dataclass
class HeadFit:
    """Fits `layer`, the model's last, on the protected rows and on those of `learnt`, the target.

    Attributes:
        old_classes: How many classes the old model has.
        rows_per_class: The most rows of a class that `fit_all_classes` reads.
    """

    scorer: Scorer
    inputs: Inputs
    layer: nn.Linear
    learnt: list[Task]
    old_classes: int
    rows_per_class: int

    @classmethod
    def of(cls, scorer: Scorer, inputs: Inputs, is_repair: bool) -> Self | None:
        """Return a fit if the run is a stage or the head has grown, and its last layer can be fitted."""
        if (classifier := scorer.objective.classifier) is None:
            return None
        old_classes = old_class_count(scorer.model, inputs)
        if not inputs.learnt and not (old_classes and old_classes < len(classifier.class_names)):
            return None
        learnt, layer = inputs.learnt or [_sample_of_target(inputs)], classifier.trainable_output_layer(scorer.model)
        # The logits may not be one layer's: distilled DeiT, for one, takes the mean of two.
        if layer is None or not learnt[0].replay or layer_features(scorer, layer, [learnt[0].replay[0].row]) is None:
            return None
        have_rows = {int(item.row.labels[0]) for task in inputs.tasks + learnt for item in task.replay}
        # A fit leaves the weights of a class with no rows alone, and may still give its inputs to another class.
        if names := [name for number, name in enumerate(classifier.class_names) if number not in have_rows]:
            inputs.warnings.warn(
                f"{len(names)} of the model's classes have no rows in the target or in a protected task, and may be "
                f"lost: {listed(names)}. To keep them, add their rows to protect."
            )
        rows = ROUGH_FIT_ROWS if is_repair else LAST_FIT_ROWS
        return cls(scorer, inputs, layer, learnt, old_classes or 0, rows)

    def fit_new_classes(self) -> None:
        """Fit the new classes' rows of the head before step 1. At a backbone's rate they would stay near 0."""
        if self.old_classes < self.layer.out_features:
            self._fit(self.old_classes, ROUGH_FIT_ROWS, guarded=[])

    def fit_all_classes(self) -> None:
        """Fit every class that has rows. The steps saw few rows of each old class, and so favour the new ones."""
        # No steps follow to win back what this fit loses, so each task is guarded. Earlier stages' count as one.
        together: dict[str | None, list[Task]] = defaultdict(list)
        for task in self.inputs.tasks:
            together[None if task.was_learnt else task.pool or task.name].append(task)
        self._fit(0, self.rows_per_class, guarded=list(together.values()))

    @contextmanager
    def tried(self) -> Iterator[None]:
        """Fit the layer for the length of a block. Further steps would only pull a fit back to the old head."""
        before = {name: values.clone() for name, values in self.layer.state_dict().items()}
        self.fit_all_classes()
        yield
        self.layer.load_state_dict(before)

    def _fit(self, first_class: int, rows_per_class: int, guarded: list[list[Task]]) -> None:
        """Fit the classes from `first_class` on, on replay rows.

        The fit is used only if it lowers the loss on all the validation rows, and raises that of no group of `guarded`
        tasks by more than their tolerance.
        """
        layer, tasks = self.layer, self.inputs.tasks + self.learnt
        names = {task.name for group in guarded for task in group}
        groups = [*guarded, [task for task in tasks if task.name not in names]]
        parts = [_some_of_each_class(tasks, "replay", rows_per_class)]
        parts += [_some_of_each_class(group, "validation", rows_per_class) for group in groups]
        if not any(parts[1:]) or (features := layer_features(self.scorer, layer, list(chain(*parts)))) is None:
            return
        replay, *validation = (features[start:end] for start, end in pairwise(accumulate(map(len, parts), initial=0)))
        old = Weights(
            gather_param(layer.weight).float(), None if layer.bias is None else gather_param(layer.bias).float()
        )
        new = logistic_regression(replay, old, first_class)
        for values in new.tensors():
            values.copy_(broadcast(values.clone()))  # Two GPUs need not round alike.

        def rise(rows: Features) -> float:
            return rows.mean_loss(new) - rows.mean_loss(old) if len(rows.labels) else 0.0

        limits = (min(task.tolerance for task in group) for group in guarded)
        holds = all(rise(rows) <= limit for rows, limit in zip(validation, limits, strict=False))
        if holds and rise(features[len(parts[0]) :]) < 0:
            for parameter, values in zip(layer.parameters(), new.tensors(), strict=True):
                set_param(parameter, values)
        else:
            self.inputs.warnings.say("a fit of the head was worse for the validation rows, and is not used.")


def old_class_count(model: Any, inputs: Inputs) -> int | None:
    """Return how many classes a model had when it was loaded. Under another trainer, the user has grown its head."""
    if (head := inputs.objective.head) is None:
        return None
    if not inputs.target.is_hosts:
        return head.old_class_count
    with ignoring(InputError):  # It was made in memory, or its folder is gone.
        return len(class_names(ModelSource(str(origin_of(model))).config))
    return None


def _sample_of_target(inputs: Inputs) -> Task:
    """Return some of the target's training rows as a task, with a share of each class to validate a fit on."""
    task, seen = Task(""), Counter[int]()
    with ignoring(InputError):  # Another trainer may accept rows that this objective does not.
        for item in inputs.target.training_items(TARGET_ROWS):
            seen[label := int(item.row.labels[0])] += 1
            (task.replay if seen[label] % ONE_IN["validation"] else task.validation).append(item)
    return task


def _some_of_each_class(tasks: list[Task], role: str, most: int) -> list[Row]:
    rows = defaultdict(list)
    for item in (item for task in tasks for item in getattr(task, role)):
        rows[int(item.row.labels[0])].append(item.row)
    # Evenly spaced, since several tasks may have rows of one class.
    return [own[index] for own in rows.values() for index in np.unique(np.arange(most) * len(own) // most)]


def layer_features(scorer: Scorer, layer: nn.Linear, rows: list[Row]) -> Features | None:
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

    batches = batches_by_length(list(map(len, rows)), (), scorer.objective.scoring_batch_size)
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
