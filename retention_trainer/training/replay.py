"""The loss of the rows that a step replays."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..objectives.base import Objective
from ..objectives.kl import divergences
from ..objectives.rows import ROUNDING, Output, ScoredRow, to_device
from ..optim.methods.base import RowLoss


@dataclass
class Replayed:
    """A row that a step replays, and adds `weight * loss` for. The default adds nothing."""

    row: ScoredRow
    loss: RowLoss = RowLoss()
    weight: float = 0.0
    #: The task that this draw also probes, if any; and what the pass has read for that.
    probes: int | None = None
    reading: Tensor | None = None


def replay_loss(objective: Objective, batch: list[Replayed], outputs: list[Output]) -> Tensor:
    """Return each term of `RowLoss`, summed over the rows."""
    losses = torch.stack([output.losses.mean() for output in outputs])
    terms = [_weighted_sum(losses, [one.weight * one.loss.label for one in batch])]
    if any(weights := [one.weight * one.loss.rise for one in batch]):
        old = to_device(np.array([one.row.loss for one in batch], np.float32), losses.device)
        # At the old weights, rounding alone would switch a whole gradient on or off.
        terms.append(_weighted_sum((losses - old - ROUNDING).relu(), weights))
    return torch.stack([*terms, *_kl_terms(objective, batch, outputs)]).sum()


def _kl_terms(objective: Objective, batch: list[Replayed], outputs: list[Output]) -> Iterator[Tensor]:
    """Yield the batch's weighted KL, in one term for each group of rows that share a temperature and a shape."""
    weights = [one.weight * one.loss.kl for one in batch]
    if objective.predictor and any(weights):
        yield _weighted_sum(divergences([one.row for one in batch], outputs), weights)
    groups = defaultdict(list)
    for one, output, weight in zip(batch, outputs, weights, strict=True):
        if weight and (log_probs := output.log_probs) is not None:
            temperature = one.loss.temperature or objective.temperature(log_probs)
            shape = len(one.row.top_classes) // len(log_probs), log_probs.shape[1]
            by_position = np.full(output.positions, weight / output.positions)
            if one.loss.spares_mistakes and len(one.row.targets) == output.positions:
                by_position *= one.row.is_right
            # New classes are left out. The old model gives them no probability, so a softened KL would go on
            # pushing them down long after the row is safe, at the cost of their own rows.
            class_count = objective.classifier.classes_of_its_time(one.row) if objective.classifier else None
            groups[temperature, class_count, shape].append((one.row, output, by_position))
    for (temperature, class_count, _), members in groups.items():
        rows, own_outputs, own_weights = zip(*members, strict=True)
        yield _weighted_sum(divergences(rows, own_outputs, temperature, class_count), np.concatenate(own_weights))


def _weighted_sum(values: Tensor, weights: np.ndarray | list[float]) -> Tensor:
    """Return the sum of `weights * values`. A value of weight 0 does not count, even if it is infinite."""
    joined = to_device(np.array(weights, np.float32), values.device)
    return (joined * values.where(joined != 0, 0)).sum()
