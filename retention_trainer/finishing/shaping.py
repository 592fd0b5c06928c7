"""Setting up, before the first step, what changes the steps and what follows the last."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, zip_longest
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import TrainerCallback
from transformers.pytorch_utils import Conv1D

from ..modeling.weights import gather_param
from ..objectives.base import Objective
from ..objectives.rows import Row
from ..reference.scorer import Scorer
from ..run import Run
from ..training.head import HeadFit, old_class_count
from ..training.new_classes import NewClassRate
from ..training.preconditioner import Preconditioner
from ..training.step import ProtectedStep
from .finish import Finish
from .share import Pairs, Snapshot

#: The tokens that the preconditioner reads: protected ones for its directions, and the target's for its scale.
PROTECTED_TOKENS, TARGET_TOKENS = 8192, 1024
#: A row counts as at least this many tokens. An image has none.
LEAST_ROW_TOKENS = 16


class Shaping:
    """What a method does to one model's weights, besides adding a gradient. Make it before a checkpoint loads.

    Args:
        old_weights: For a repair, the old model's.
        has_trained: Whether this run has trained the model before.
    """

    def __init__(
        self, run: Run, scorer: Scorer, step: ProtectedStep | None, old_weights: Pairs | None, has_trained: bool
    ) -> None:
        self.model, self.step = scorer.model, step
        args, method, is_repair = run.args, run.args.method_class, run.new is not None
        self.head = HeadFit.of(scorer, run.inputs, is_repair) if method.fits_head else None
        if self.head and not (is_repair or has_trained):
            self.head.fit_new_classes()
        self.rate = _new_class_rate(run, scorer) if method.fits_head and not (self.head or is_repair) else None
        self.preconditioner = start = None
        if step and method.shapes_weights:
            layers, fresh = _adapter_inputs(self.model)
            layers |= _trained_layers(self.model, run.objective)
            # A repair has to move in the very directions that protected rows use.
            if layers and args.preconditioner == "auto" and not is_repair:
                protected = _some((one.replay_rows for one in step.constraints), PROTECTED_TOKENS)
                target = _some([run.inputs.target.some_rows(TARGET_TOKENS // LEAST_ROW_TOKENS)], TARGET_TOKENS)
                # Another trainer's rows may be ones that the objective cannot read.
                target = target or _some((one.probe_rows for one in step.constraints), TARGET_TOKENS)
                self.preconditioner = Preconditioner.of(scorer, layers, protected, target)
                self.preconditioner.restart(fresh)
            if args.finish and old_weights != []:  # A repair may be unable to pair any weight with an old value.
                # A new adapter's change is a product, so scaling one factor gives a share of it.
                trained = set(self.model.parameters()) - {layer.weight for layer in fresh}
                own = (
                    (one, gather_param(one)) for one in self.model.parameters() if one.requires_grad and one in trained
                )
                start = Snapshot.of(own if old_weights is None else old_weights, scorer.accelerator)
        self.finish = Finish(run, scorer, step, self.head, start, self.rate.rows if self.rate else {})

    @contextmanager
    def applied(self, callbacks: list[TrainerCallback]) -> Iterator[None]:
        """Be first among a trainer's `callbacks`, so that the user's see the weights that result."""
        callbacks[:0] = own = [one for one in (self.preconditioner, self.rate, self.finish) if one]
        try:
            with self.preconditioner.on_gradients() if self.preconditioner else nullcontext():
                yield
        finally:
            callbacks[:] = [one for one in callbacks if one not in own]


def _adapter_inputs(model: Any) -> tuple[dict[nn.Module, nn.Module], list[nn.Module]]:
    """Return each LoRA `A` that trains, by the layer that it is in; and those of them whose `B` is still 0."""
    layers, fresh = dict[nn.Module, nn.Module](), list[nn.Module]()
    for module in model.modules():
        if isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper):
            for name, layer in module.lora_A.items():
                if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                    layers[module] = layer
                    fresh += [] if gather_param(module.lora_B[name].weight).any() else [layer]
    return layers, fresh


def _trained_layers(model: Any, objective: Objective) -> dict[nn.Module, nn.Module]:
    """Return the linear layers that train themselves. A head is left out, since it may gain rows or share weights."""
    apart = [getattr(model, "get_output_embeddings", lambda: None)()]
    apart += [layer for _, layer in objective.head.class_layers(model)] if objective.head else []
    apart += [inner for one in model.modules() if isinstance(one, BaseTunerLayer) for inner in one.modules()]
    skipped = set(apart)
    layers = (one for one in model.modules() if type(one) in (nn.Linear, Conv1D) and one not in skipped)
    return {layer: layer for layer in {one.weight: one for one in layers if one.weight.requires_grad}.values()}


def _new_class_rate(run: Run, scorer: Scorer) -> NewClassRate | None:
    head, old_count = run.objective.head, old_class_count(scorer.model, run.inputs)
    if head is None or old_count is None or old_count == len(head.class_names):
        return None
    layers = [
        one for _, one in head.class_layers(scorer.model) if isinstance(one, nn.Linear) and one.weight.requires_grad
    ]
    rows = [item.row for task in run.inputs.tasks + run.inputs.learnt for item in task.replay[:4]][:4]
    return NewClassRate.of(scorer, layers, slice(old_count, len(head.class_names)), rows, run.args.learning_rate)


def _some(tasks: Iterable[Iterable[Row]], tokens: int) -> list[Row]:
    """Return a row of each task in turn, until they have that many tokens."""
    rows = []
    for row in chain.from_iterable(zip_longest(*tasks)):
        if row is not None:
            rows.append(row)
            if (tokens := tokens - max(len(row), LEAST_ROW_TOKENS)) <= 0:
                break
    return sorted(rows, key=lambda row: row.input_ids.tolist())  # Raw and tokenised rows then round alike.
