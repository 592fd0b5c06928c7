"""Replaying repair rows: the gradient that the constraints add to the target's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..modeling.distributed import accumulate, is_sharded, with_gradients
from ..objectives.anchor import divergences
from ..objectives.rows import OPENING_TOKENS, Output, ScoredRow, to_device
from ..optim.sampling import cycled_row
from ..reference.batches import process_batches
from ..reference.scorer import Scorer
from ..run_warnings import RunWarnings
from .constraints import Constraint, warn_not_finite


@dataclass
class Repair:
    """A row, and the weights of its labels' loss and of its anchor, `KL(old || new)`."""

    row: ScoredRow
    label_weight: float = 0.0
    anchor_weight: float = 0.0
    #: Whether only the answer's first `OPENING_TOKENS` tokens have labels.
    opening_only: bool = False

    def label_weights(self, positions: int) -> np.ndarray:
        """Return the weight of the loss at each position."""
        # A mean over the row would give a short answer's first token the most weight, and so teach brevity.
        counted = OPENING_TOKENS if self.opening_only else positions
        return (np.arange(positions) < counted) * self.label_weight / counted


_Pair = tuple[Repair, Output]


class Replayer:
    """Draws repair rows, and leaves this process's share of their gradient in `.grad`."""

    def __init__(self, constraints: list[Constraint], scorer: Scorer, warnings: RunWarnings) -> None:
        self.constraints, self.scorer, self.warnings, self.args = constraints, scorer, warnings, scorer.objective.args
        self.rows_drawn = [0] * len(constraints)

    def draw(self, number: int, weight: float) -> list[Repair]:
        """Return the next repair row of constraint `number`, unless the old model's loss on it is not finite."""
        constraint, draw = self.constraints[number], self.rows_drawn[number]
        self.rows_drawn[number] += 1
        rows = constraint.repair_rows
        row = rows[cycled_row(draw, len(rows), self.args.seed, "repair", number)]
        if not math.isfinite(row.loss):
            warn_not_finite(constraint, self.warnings)
            return []
        is_anchored = self.args.method_class.uses_anchor and len(row.top_classes)
        anchor, opening_only = self.args.anchor_weight if is_anchored else 0.0, False
        if anchor > 0 and constraint.task.allow >= 0:  # A negative `allow` demands a gain, which needs every label.
            if constraint.task.are_own_words:
                opening_only = True  # With no labels at all, the model begins to echo its prompts.
            elif draw >= len(rows):
                anchor = 1.0  # A label that is trained on twice gets memorised.
        return [Repair(row, weight * (1 - anchor), weight * anchor, opening_only)]

    def backward(self, repairs: list[Repair], batch_tokens: int) -> None:
        rows = [repair.row for repair in repairs]
        for batch in process_batches(rows, batch_tokens, self.scorer.accelerator):
            self.backward_batch([repairs[index] for index in batch] or [Repair(min(rows, key=len))])

    def backward_batch(self, repairs: list[Repair]) -> None:
        accelerator, loss = self.scorer.accelerator, self._loss(repairs)
        if loss.isfinite():
            accumulate(accelerator, loss)
            return
        if is_sharded(accelerator):  # The other processes are waiting in their backward pass.
            if accelerator.mixed_precision != "fp16":
                raise FloatingPointError("a repair batch had a loss that is not finite. Lower the learning rate.")
            accumulate(accelerator, loss)  # The gradient scaler then skips the whole step.
        self.warnings.warn("a repair batch had a loss that is not finite, and was skipped. Lower the learning rate.")

    def _loss(self, repairs: list[Repair]) -> Tensor:
        objective, accelerator = self.scorer.objective, self.scorer.accelerator
        with accelerator.autocast():
            outputs = objective.forward(with_gradients(accelerator, self.scorer.model), [one.row for one in repairs])
        pairs = list(zip(repairs, outputs, strict=True))
        weights = [repair.label_weights(len(output.losses)) for repair, output in pairs]
        loss = _weighted_sum(torch.cat([output.losses for output in outputs]), weights)
        return sum((self._anchor(alike, temperature) for (temperature, *_), alike in self._anchored(pairs)), loss)

    def _anchored(self, pairs: list[_Pair]) -> Iterable[tuple[tuple[float, int, int], list[_Pair]]]:
        """Group the rows that have an anchor by its temperature and shape, so that each group is one computation."""
        groups = defaultdict(list)
        for repair, output in pairs:
            if repair.anchor_weight and (log_probs := output.log_probs) is not None:
                temperature = self.args.method_class.anchor_temperature or self.scorer.objective.temperature(log_probs)
                stored = len(repair.row.top_classes) // len(log_probs)
                groups[temperature, stored, log_probs.shape[1]].append((repair, output))
        return groups.items()

    @staticmethod
    def _anchor(pairs: list[_Pair], temperature: float) -> Tensor:
        rows, outputs = [repair.row for repair, _ in pairs], [output for _, output in pairs]
        weights = [np.full(output.positions, repair.anchor_weight / output.positions) for repair, output in pairs]
        return _weighted_sum(divergences(rows, outputs, temperature), weights)


def _weighted_sum(values: Tensor, weights: list[np.ndarray]) -> Tensor:
    """A value of weight 0 does not count, even if it is infinite."""
    joined = to_device(np.concatenate(weights, dtype=np.float32), values.device)
    return (joined * values.where(joined != 0, 0)).sum()
