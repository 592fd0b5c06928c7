"""The anchor: how far the new model's distribution on a row has moved from the old model's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .losses import coarsen
from .rows import SURE, Output, ScoredRow, to_device


def divergences(rows: Sequence[ScoredRow], outputs: Sequence[Output], temperature: float = 1.0) -> Tensor:
    """Return `KL(old || new)` at each position of each row, joined. The rows must store equally many classes."""
    return anchor_loss(*_joined(rows, outputs), temperature)


def ranking_divergences(rows: Sequence[ScoredRow], outputs: Sequence[Output], temperature: float) -> Tensor:
    """As `divergences`, but with both distributions held to the stored classes that the old model has.

    The old model gives a new class no probability at all. A softened anchor would go on pushing that class down long
    after the row is safe, and so cost it its own rows.
    """
    log_probs, classes, old = _joined(rows, outputs)
    is_counted = old.exp() > 0
    if classes.shape[1] < log_probs.shape[1] - 1:  # The remainder is several classes, and some may be new.
        is_counted[:, -1] = False
    old, new = (own.masked_fill(~is_counted, -1e9) / temperature for own in (old, coarsen(log_probs, classes)))
    return _softened_kl(old.log_softmax(-1), new.log_softmax(-1), temperature)


def _joined(rows: Sequence[ScoredRow], outputs: Sequence[Output]) -> tuple[Tensor, Tensor, Tensor]:
    log_probs = torch.cat([output.log_probs for output in outputs if output.log_probs is not None])
    classes, old = (
        to_device(np.concatenate(parts).reshape(len(log_probs), -1), log_probs.device)
        for parts in zip(*((row.top_classes, row.top_log_probs) for row in rows), strict=True)
    )
    return log_probs, outputs[0].columns(classes.long()), old


def anchor_loss(log_probs: Tensor, old_classes: Tensor, old_log_probs: Tensor, temperature: float = 1.0) -> Tensor:
    """`T KL(old || new)` over the old model's top classes and the remainder, with both softened by `T`.

    With the factor `T`, the gradient has the same bound as cross-entropy's. Classes of old probability 0 are skipped.
    """
    new_log_probs = coarsen(log_probs, old_classes)
    if temperature != 1:
        old_log_probs, new_log_probs = ((own / temperature).log_softmax(-1) for own in (old_log_probs, new_log_probs))
    return _softened_kl(old_log_probs, new_log_probs, temperature)


def _softened_kl(old_log_probs: Tensor, new_log_probs: Tensor, temperature: float) -> Tensor:
    old = old_log_probs.exp()
    return temperature * (old * torch.where(old > 0, old_log_probs - new_log_probs, 0)).sum(-1)


def slips(rows: Sequence[ScoredRow], outputs: Sequence[Output]) -> Tensor:
    """Return, for each answer, how many nats its worst token is past halfway to a flip, or 0.

    Only the tokens count that the old model was sure of. One that keeps a probability above 1/2 cannot have flipped.
    """
    losses = torch.cat([output.losses for output in outputs])
    old = np.exp(-np.concatenate([row.token_losses for row in rows]))
    limits = to_device(np.where(old >= SURE, -np.log((old + 0.5) / 2), np.inf).astype(np.float32), losses.device)
    owners = to_device(np.repeat(np.arange(len(rows)), [len(row.token_losses) for row in rows]), losses.device)
    return losses.new_zeros(len(rows)).scatter_reduce(0, owners, (losses - limits).relu(), "amax")
