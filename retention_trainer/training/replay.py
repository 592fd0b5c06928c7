"""Replaying repair rows: the gradient that the constraints add to the target's."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..modeling.distributed import accumulate, is_sharded, with_gradients
from ..objectives.anchor import divergences, slips
from ..objectives.rows import Output, ScoredRow, to_device
from ..optim.sampling import cycled_row
from ..reference.batches import process_batches
from ..reference.scorer import Scorer
from ..run_warnings import RunWarnings
from .constraints import Constraint, warn_not_finite, worst_token_weight
from .prefetch import Prefetcher

#: A classifier's label counts at every draw of its row, with this part of the labels' weight.
CLASS_LABEL_SHARE = 0.5
#: Only its label keeps a row from going to a new class, so that has this weight even at an `anchor_weight` of 1.
LEAST_CLASS_LABEL = 0.125


@dataclass
class Repair:
    """A row, and the weight of each term of its loss."""

    row: ScoredRow
    #: Of its labels' mean loss, and of the part of that which is above the old model's.
    label_weight: float = 0.0
    rise_weight: float = 0.0
    #: Of the anchor: the mean of `KL(old || new)` over the row.
    anchor_weight: float = 0.0
    worst_token_weight: float = 0.0


_Pair = tuple[Repair, Output]


class Replayer:
    """Draws repair rows, and leaves this process's share of their gradient in `.grad`."""

    def __init__(
        self, constraints: list[Constraint], scorer: Scorer, prefetcher: Prefetcher, warnings: RunWarnings
    ) -> None:
        self.constraints, self.scorer, self.warnings, self.args = constraints, scorer, warnings, scorer.objective.args
        self.prefetcher, self.rows_drawn = prefetcher, [0] * len(constraints)

    def next_rows(self, numbers: list[int]) -> list[ScoredRow]:
        """Return the rows that `draw` will give for these constraints."""
        earlier: Counter[int] = Counter()
        rows = []
        for number in numbers:
            rows.append(self._row(number, self.rows_drawn[number] + earlier[number]))
            earlier[number] += 1
        return rows

    def _row(self, number: int, draw: int) -> ScoredRow:
        rows = self.constraints[number].repair_rows
        return rows[cycled_row(draw, len(rows), self.args.seed, "repair", number)]

    def draw(self, number: int, weight: float) -> list[Repair]:
        """Return the next repair row of constraint `number`, unless the old model's loss on it is not finite."""
        constraint, draw = self.constraints[number], self.rows_drawn[number]
        self.rows_drawn[number] += 1
        row = self._row(number, draw)
        if not math.isfinite(row.loss):
            warn_not_finite(constraint, self.warnings)
            return []
        method = self.args.method_class
        is_anchored = method.uses_anchor and row.has_anchor
        anchor, task = self.args.anchor_weight if is_anchored else 0.0, constraint.task
        shares = {"label_weight": 1 - anchor, "anchor_weight": anchor}
        needs_every_label = anchor == 0 or task.allow < 0  # A negative `allow` demands a gain.
        if self.scorer.objective.classifier:
            label = max((1 - anchor) * (1 if needs_every_label else CLASS_LABEL_SHARE), LEAST_CLASS_LABEL)
            shares = {"label_weight": label, "anchor_weight": 1 - label}
        elif not needs_every_label:
            # Labels would make the model surer of its own answers than the old one is, or keener on a rare class.
            if task.are_own_words or self.scorer.objective.predictor:
                shares = {"anchor_weight": 1.0, "rise_weight": method.rise_share * (1 - anchor)}
            elif draw >= len(constraint.repair_rows):
                shares = {"anchor_weight": 1.0}  # A label that is trained on twice gets memorised.
        shares["worst_token_weight"] = worst_token_weight(task, row, self.scorer.objective)
        return [Repair(row, **{term: weight * share for term, share in shares.items()})]

    def backward(self, repairs: list[Repair], batch_tokens: int) -> None:
        """Add the gradient of `repairs`, less any batch whose loss is not finite. `.grad` has to be empty."""
        accelerator, rows = self.scorer.accelerator, [repair.row for repair in repairs]
        batches = [
            [repairs[index] for index in batch] or [Repair(min(rows, key=len))]
            for batch in process_batches(rows, batch_tokens, accelerator)
        ]
        # The losses are read together, at the end, since each reading waits for the device.
        losses = self.scorer.spread([partial(self.backward_batch, batch) for batch in batches])
        if all(are_finite := torch.stack(losses).isfinite().tolist() if losses else []):
            return
        if not is_sharded(accelerator):
            self.scorer.model.zero_grad()
            for batch in compress(batches, are_finite):
                self.backward_batch(batch)
        elif accelerator.mixed_precision != "fp16":  # In fp16 the gradient scaler skips the whole step.
            raise FloatingPointError("a repair batch had a loss that is not finite. Lower the learning rate.")
        self.warnings.warn("a repair batch had a loss that is not finite, and was skipped. Lower the learning rate.")

    def backward_batch(self, repairs: list[Repair]) -> Tensor:
        """Add one batch's gradient, and return its loss."""
        accumulate(self.scorer.accelerator, loss := self._loss(repairs))
        return loss.detach()

    def _loss(self, repairs: list[Repair]) -> Tensor:
        accelerator, rows = self.scorer.accelerator, [repair.row for repair in repairs]
        with accelerator.autocast():
            outputs = self.scorer.objective.forward(
                with_gradients(accelerator, self.scorer.model), self.prefetcher.ready(rows)
            )
        losses = torch.stack([output.losses.mean() for output in outputs])
        terms = [_weighted_sum(losses, [repair.label_weight for repair in repairs])]
        if any(weights := [repair.rise_weight for repair in repairs]):
            old = to_device(np.array([row.loss for row in rows], np.float32), losses.device)
            terms.append(_weighted_sum((losses - old).relu(), weights))
        if any(weights := [repair.worst_token_weight for repair in repairs]):
            terms.append(_weighted_sum(slips(rows, outputs), weights))
        if self.scorer.objective.predictor and any(weights := [repair.anchor_weight for repair in repairs]):
            terms.append(_weighted_sum(divergences(rows, outputs), weights))
        groups = self._anchored(list(zip(repairs, outputs, strict=True)))
        return torch.stack(terms + [self._anchor(pairs, temperature) for (temperature, _, _), pairs in groups]).sum()

    def _anchored(self, pairs: list[_Pair]) -> Iterable[tuple[tuple[float, int, int], list[_Pair]]]:
        """Group the rows that have an anchor by its temperature and shape, so that each group is one computation."""
        groups = defaultdict(list)
        for repair, output in pairs:
            if repair.anchor_weight and (log_probs := output.log_probs) is not None:
                temperature = self.args.method_class.anchor_temperature or self.scorer.objective.temperature(log_probs)
                stored = len(repair.row.top_classes) // len(log_probs)
                groups[temperature, stored, log_probs.shape[1]].append((repair, output))
        return groups.items()

    def _anchor(self, pairs: list[_Pair], temperature: float) -> Tensor:
        rows, outputs = [repair.row for repair, _ in pairs], [output for _, output in pairs]
        weights = [np.full(output.positions, repair.anchor_weight / output.positions) for repair, output in pairs]
        # The old model gives a new class no probability. A softened anchor would go on pushing that class down long
        # after the row is safe, and so cost it its own rows.
        classifier = self.scorer.objective.classifier
        class_count = classifier.scored_class_count(rows[0]) if classifier else None
        return _weighted_sum(divergences(rows, outputs, temperature, class_count), np.concatenate(weights))


def _weighted_sum(values: Tensor, weights: np.ndarray | list[float]) -> Tensor:
    """A value of weight 0 does not count, even if it is infinite."""
    joined = to_device(np.array(weights, np.float32), values.device)
    return (joined * values.where(joined != 0, 0)).sum()
