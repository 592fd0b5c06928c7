"""Stepping where the protected tasks do not look.

A layer with weight `W` trains as if it were `V P`, with the optimizer on `V`. `P` shrinks the directions that the
layer's inputs take on protected rows, so those rows hardly feel a step. The model itself only ever holds `W`: its
gradient is multiplied by `P`, and so is the step that the optimizer then takes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import TrainerCallback
from transformers.pytorch_utils import Conv1D

from ..modeling.weights import own_rows, set_own_rows
from ..objectives.rows import Row
from ..reference.scorer import Scorer
from .layer_inputs import watch_inputs
from .sketches import Sketch, sketch_inputs

#: The least `tau`, as a share of the mean variance. Where inputs fill few directions the median is near 0, and `P`
#: would then lengthen the other directions so much that training is unstable.
LEAST_TAU = 0.1


@dataclass(eq=False)
class Shrinking:
    """`P = scale (I + C / tau)^-1`, for a covariance `C` that is known by its leading `directions`."""

    directions: Tensor
    #: The share of each direction that is taken away.
    shares: Tensor
    scale: float = 1.0

    @classmethod
    def of(cls, sketch: Sketch) -> Self:
        """Return `P`, with the median variance as `tau`. Directions that the sketch lacks share the rest evenly."""
        (variances, directions), (width, rank), energy = sketch.spectrum(), sketch.basis.shape, float(sketch.energy)
        others = ((energy - variances.sum()) / max(width - rank, 1)).expand(width - rank)
        tau = max(float(torch.cat([variances, others]).median()), LEAST_TAU * energy / width, 1e-30)
        parts = (directions, variances / (variances + tau))
        return cls(*(broadcast(one.to(sketch.product).contiguous()) for one in parts))

    def __call__(self, rows: Tensor) -> Tensor:
        """Return `rows P`."""
        values = rows.to(self.directions)
        with torch.autocast(values.device.type, enabled=False):
            along = values @ self.directions * self.shares
            values = values.addmm(along, self.directions.T, beta=self.scale, alpha=-self.scale)
        return values.to(rows)


class Preconditioner(TrainerCallback):
    """Holds each layer's `P`, and applies it around the optimizer's step."""

    def __init__(self, shrinkings: dict[Any, Shrinking]) -> None:
        self.shrinkings = shrinkings
        self._before: list[Tensor] = []

    @classmethod
    def of(
        cls, scorer: Scorer, layers: dict[nn.Module, nn.Module], protected: Sequence[Row], target: Sequence[Row]
    ) -> Self:
        """Measure each layer's `P`.

        Args:
            layers: The layers to precondition, by the module that is given their input.
            protected: The rows whose inputs `P` shrinks.
            target: The rows whose inputs keep their length under `P`, so that the learning rate keeps its meaning.
        """
        sketches = sketch_inputs(scorer, list(layers), protected)
        made = {sketch: Shrinking.of(sketch) for sketch in dict.fromkeys(sketches.values())}
        shrinkings = {module: made[sketch] for module, sketch in sketches.items()}
        energies: dict[Shrinking, Any] = defaultdict(float)
        first = {shrinking: module for module, shrinking in reversed(shrinkings.items())}

        def see(module: nn.Module, inputs: Tensor) -> None:
            shrunk = shrinkings[module](inputs)
            energies[shrinkings[module]] += torch.stack([inputs.square().sum(), shrunk.square().sum()])

        watch_inputs(scorer, list(first.values()), target, see)
        for shrinking, (before, after) in energies.items():
            shrinking.scale = float(broadcast((before / after).sqrt().nan_to_num(1, 1)))
        return cls({layers[module]: shrinking for module, shrinking in shrinkings.items()})

    def restart(self, layers: Sequence[Any]) -> None:
        """Take these layers' random start for `V`, as the optimizer does."""
        for layer in filter(self.shrinkings.__contains__, layers):
            set_own_rows(layer.weight, self._times_p(layer, own_rows(layer.weight)))

    def _times_p(self, layer: nn.Module, values: Tensor) -> Tensor:
        shrinking = self.shrinkings[layer]
        return shrinking(values.T).T.contiguous() if isinstance(layer, Conv1D) else shrinking(values)

    @contextmanager
    def on_gradients(self) -> Iterator[None]:
        """Multiply each gradient by `P`, for the length of a block."""
        handles = WeakTensorKeyDictionary()

        def hook(layer: nn.Module, running: Any, *_: Any) -> None:
            # Under FSDP, the weight that gets the gradient is there only during a pass.
            if (weight := running.weight).is_leaf and weight.requires_grad and weight not in handles:
                handles[weight] = weight.register_hook(partial(self._times_p, layer))

        with ExitStack() as stack:
            stack.callback(lambda: [handle.remove() for handle in handles.values()])
            for layer in self.shrinkings:
                hook(layer, layer)  # `DataParallel` runs only its replicas.
                stack.enter_context(layer.register_forward_pre_hook(partial(hook, layer)))
            yield

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._before = [own_rows(layer.weight).clone() for layer in self.shrinkings]

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        for layer, before in zip(self.shrinkings, self._before, strict=True):
            set_own_rows(layer.weight, before.add_(self._times_p(layer, own_rows(layer.weight) - before)))
        self._before = []
