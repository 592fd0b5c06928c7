"""How far the new model has moved from the old one on a row: its KL, its change in loss and its worst token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .losses import coarsen
from .rows import SURE, Output, ScoredRow, to_device
from .values import ValueOutput


def row_change(row: ScoredRow, output: Output, as_kl: bool) -> Tensor:
    """Return how much a row's mean loss has risen from the old model's or, with `as_kl`, its mean `KL(old || new)`."""
    return divergences([row], [output]).mean() if as_kl else output.losses.mean() - row.loss


def divergences(
    rows: Sequence[ScoredRow], outputs: Sequence[Output], temperature: float = 1.0, class_count: int | None = None
) -> Tensor:
    """Return `KL(old || new)` at each position of each row, joined. The rows must store equally many classes.

    With `class_count`, the new model is read as if it had only that many classes. A `ValueOutput` has one position,
    and its own measure in place of the KL.
    """
    if kls := [output.kl for output in outputs if isinstance(output, ValueOutput)]:
        return torch.stack(kls)
    log_probs = torch.cat([output.log_probs for output in outputs if output.log_probs is not None])
    if class_count is not None:
        is_new = torch.arange(log_probs.shape[1], device=log_probs.device) >= class_count
        log_probs = log_probs.masked_fill(is_new, -1e9).log_softmax(-1)  # Not -inf, whose gradient would be NaN.
    classes, old = (
        to_device(np.concatenate(parts).reshape(len(log_probs), -1), log_probs.device)
        for parts in zip(*((row.top_classes, row.top_log_probs) for row in rows), strict=True)
    )
    return top_k_kl(log_probs, outputs[0].columns(classes.long()), old, temperature)


def top_k_kl(log_probs: Tensor, old_classes: Tensor, old_log_probs: Tensor, temperature: float = 1.0) -> Tensor:
    """Return `T KL(old || new)` over the old model's top classes and the remainder, with both softened by `T`.

    With the factor `T`, the gradient has the same bound as cross-entropy's. Classes of old probability 0 are skipped.
    """
    new_log_probs = coarsen(log_probs, old_classes)
    if temperature != 1:
        old_log_probs, new_log_probs = ((own / temperature).log_softmax(-1) for own in (old_log_probs, new_log_probs))
    old = old_log_probs.exp()
    return temperature * (old * torch.where(old > 0, old_log_probs - new_log_probs, 0)).sum(-1)


def slips(rows: Sequence[ScoredRow], outputs: Sequence[Output]) -> Tensor:
    """Return, for each answer, how many nats its worst token is past halfway to a flip, or 0.

    Only tokens that the old model was sure of count. One that keeps a probability above 1/2 cannot have flipped.
    """
    losses = torch.cat([output.losses for output in outputs])
    old = np.exp(-np.concatenate([row.token_losses for row in rows]))
    limits = to_device(np.where(old >= SURE, -np.log((old + 0.5) / 2), np.inf).astype(np.float32), losses.device)
    owners = to_device(np.repeat(np.arange(len(rows)), [len(row.token_losses) for row in rows]), losses.device)
    return losses.new_zeros(len(rows)).scatter_reduce(0, owners, (losses - limits).relu(), "amax")
