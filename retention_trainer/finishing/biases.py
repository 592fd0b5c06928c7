"""Raising a classifier's biases until each protected class is as accurate as it was, and their loss holds."""

from collections.abc import Iterable

import numpy as np
import torch
from accelerate.utils import broadcast
from torch import Tensor

from ..modeling.weights import gather_param, set_param
from ..objectives.rows import ScoredRow
from ..reference.scorer import Scorer

#: A row counts as right by the sigmoid of its label's lead over the other classes, in units of this many logits.
SOFTNESS = 0.25
STEPS, RATE = 300, 1.0
#: How many standard errors above its old accuracy a class is put, since other rows will differ.
MARGIN = 1.5
#: The share of its limit to which the rows' rise in loss is brought, with two standard errors.
LOSS_SHARE = 0.9


def fit_biases(scorer: Scorer, protected: Iterable[ScoredRow], most_rise: float) -> bool:
    """Raise the bias of each class whose rows have become less accurate. Return whether there was any to raise."""
    classifier = scorer.objective.classifier
    layer = classifier and classifier.trainable_output_layer(scorer.model)
    if not layer or layer.bias is None or not (rows := [row for row in protected if len(row.top_classes)]):
        return False
    found = scorer.score(rows, lambda _, output: _as_bytes(output.log_probs), scorer.progress("", 0))
    logits = torch.tensor(np.stack([np.frombuffer(one, np.float32) for one in found]))
    labels = torch.tensor([int(row.labels[0]) for row in rows])
    most_losses = torch.tensor([row.loss + LOSS_SHARE * most_rise for row in rows])
    shift = bias_shifts(logits, labels, torch.tensor(list(map(_old_lead, rows))), most_losses)
    values = gather_param(layer.bias)
    set_param(layer.bias, broadcast(values + shift.to(values)))
    return bool(shift.any())


def bias_shifts(logits: Tensor, labels: Tensor, old_leads: Tensor, most_losses: Tensor) -> Tensor:
    """Return what to add to each class's logit. It is never negative, and 0 for a class that has no rows."""
    counts = labels.bincount(minlength=logits.shape[1]).clamp(min=1)
    shift, old = torch.zeros(logits.shape[1]), (old_leads / SOFTNESS).sigmoid()

    def by_class(values: Tensor) -> Tensor:
        return torch.zeros_like(shift).index_add(0, labels, values) / counts

    for _ in range(STEPS):
        own = (shifted := logits + shift).gather(1, labels[:, None])[:, 0]
        falls = old - ((own - shifted.scatter(1, labels[:, None], -torch.inf).amax(1)) / SOFTNESS).sigmoid()
        errors = (by_class((falls - by_class(falls)[labels]).square()) / counts).sqrt()
        excess = shifted.logsumexp(1) - own - most_losses
        excess = excess.mean() + 2 * excess.std(correction=0) / len(excess) ** 0.5
        shortfalls = (by_class(falls) + MARGIN * errors).maximum(by_class(excess.expand_as(falls)))
        shift = (shift + RATE * shortfalls).clamp(min=0)
    return shift


def _as_bytes(log_probs: Tensor | None) -> bytes:
    assert log_probs is not None
    return log_probs[0].float().cpu().numpy().tobytes()


def _old_lead(row: ScoredRow) -> float:
    """Return how far the old model put a row's label ahead of the likeliest other class."""
    others = row.top_log_probs[:-1][row.top_classes != row.labels[0]]
    return -row.loss - float(others[0] if len(others) else row.top_log_probs[-1])
