"""Giving the new classes of a grown head a rate of their own."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn
from transformers import TrainerCallback

from ..modeling.weights import master_param, set_param
from ..objectives.rows import Row
from ..reference.scorer import Scorer
from .layer_inputs import watch_inputs

#: How far one of Adam's steps, at the full rate, can move a new class's logit.
LOGIT_STEP = 1.0


class NewClassRate(TrainerCallback):
    """Lengthens the optimizer's steps in the `classes` rows of a head. At a backbone's rate they would hardly move."""

    def __init__(self, factors: dict[nn.Module, float], classes: slice) -> None:
        self.factors, self.classes = factors, classes
        self._before: dict[Tensor, Tensor] = {}

    @classmethod
    def of(cls, scorer: Scorer, layers: list[Any], classes: slice, rows: Sequence[Row], rate: float) -> Self:
        """Adam moves each weight by about `rate`, and so a logit by `rate` times the sum of its inputs' sizes."""
        sizes: dict[nn.Module, Tensor] = {}
        watch_inputs(scorer, layers, rows, lambda layer, inputs: sizes.setdefault(layer, inputs.abs().sum(-1).mean()))
        steps = {layer: rate * (float(size) + 1) for layer, size in sizes.items()}
        return cls({layer: max(LOGIT_STEP / step, 1) for layer, step in steps.items() if step}, classes)

    @property
    def rows(self) -> dict[Tensor, slice]:
        """The new classes' rows of each weight."""
        return {one: self.classes for layer in self.factors for one in layer.parameters()}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._before = {one: master_param(one).clone() for one in self.rows}

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        for weight, factor in {one: own for layer, own in self.factors.items() for one in layer.parameters()}.items():
            values = master_param(weight).clone()
            values[self.classes] = self._before[weight][self.classes].lerp(values[self.classes], factor)
            set_param(weight, values)
