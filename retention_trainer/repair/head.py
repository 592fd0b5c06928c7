"""Refitting the head of a classifier that gained classes. Steps alone are slow to balance the old and the new ones."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from ..reference.scorer import Scorer
from ..stages.head import FIRST_FIT_ROWS, fit_all_classes, gives_the_logits, warn_of_classes_without_rows
from ..tasks.inputs import Inputs
from ..tasks.roles import ONE_IN
from ..tasks.task import Task

#: The size of the sample of the target's rows that a fit chooses from.
TARGET_ROWS = 5000


@dataclass
class HeadFit:
    """Fits `layer`, the model's last, on the protected rows and on the `target`'s."""

    scorer: Scorer
    inputs: Inputs
    layer: nn.Linear
    target: Task

    @classmethod
    def of(cls, scorer: Scorer, inputs: Inputs) -> "HeadFit | None":
        """Return `None` unless the model has new classes, and a last layer that trains and can be fitted."""
        classifier = scorer.objective.classifier
        if classifier is None or classifier.old_class_count == len(classifier.class_names):
            return None
        layer = classifier.trainable_output_layer(scorer.model)
        if layer is None or not gives_the_logits(scorer, layer, inputs.tasks[0].repair[0].row):
            return None
        target, seen = Task(""), Counter[int]()
        for item in inputs.target.training_items(TARGET_ROWS):
            seen[label := int(item.row.labels[0])] += 1
            (target.repair if seen[label] % ONE_IN["watch"] else target.watch).append(item)
        warn_of_classes_without_rows(scorer, inputs, [target])
        return cls(scorer, inputs, layer, target)

    def apply(self) -> None:
        fit_all_classes(self.scorer, self.inputs, [self.target], FIRST_FIT_ROWS)

    @contextmanager
    def tried(self) -> Iterator[None]:
        """Fit the layer for the length of a block. Further steps would only pull a fit back to the old head."""
        before = {name: values.clone() for name, values in self.layer.state_dict().items()}
        self.apply()
        yield
        self.layer.load_state_dict(before)
