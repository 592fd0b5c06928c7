"""Setting up, before the first step, what changes the steps and what follows the last."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import nn
from transformers import TrainerCallback

from ..modeling.weights import gather_param
from ..reference.scorer import Scorer
from ..run import Run
from ..training.head import HeadFit, old_class_count
from ..training.layer_inputs import LEAST_ROW_TOKENS, adapter_inputs, rows_in_turn, trained_layers
from ..training.new_classes import NewClassRate
from ..training.preconditioner import Preconditioner
from ..training.step import ProtectedStep
from .finish import Finish
from .share import Pairs, Snapshot

#: The tokens that the preconditioner reads: protected ones for its directions, and the target's for its scale.
PROTECTED_TOKENS, TARGET_TOKENS = 8192, 1024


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
            layers, fresh = adapter_inputs(self.model)
            layers |= trained_layers(self.model, run.objective)
            # A repair has to move in the very directions that protected rows use.
            if layers and args.preconditioner == "auto" and not is_repair:
                protected = rows_in_turn((one.replay_rows for one in step.constraints), PROTECTED_TOKENS)
                target = rows_in_turn([run.inputs.target.some_rows(TARGET_TOKENS // LEAST_ROW_TOKENS)], TARGET_TOKENS)
                # Another trainer's rows may be ones that the objective cannot read.
                target = target or rows_in_turn((one.probe_rows for one in step.constraints), TARGET_TOKENS)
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


def _new_class_rate(run: Run, scorer: Scorer) -> NewClassRate | None:
    head, old_count = run.objective.head, old_class_count(scorer.model, run.inputs)
    if head is None or old_count is None or old_count == len(head.class_names):
        return None
    layers = [
        one for _, one in head.class_layers(scorer.model) if isinstance(one, nn.Linear) and one.weight.requires_grad
    ]
    rows = [item.row for task in run.inputs.tasks + run.inputs.learnt for item in task.replay[:4]][:4]
    return NewClassRate.of(scorer, layers, slice(old_count, len(head.class_names)), rows, run.args.learning_rate)
