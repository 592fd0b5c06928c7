"""How far the new model has moved from the old one on a row: its KL, its change in loss, and any flip."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .losses import coarsen
from .rows import Output, ScoredRow, to_device
from .values import PredictsValues, ValueOutput, counts_as_flip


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


def row_flip(row: ScoredRow, output: Output, own_words: bool, predictor: PredictsValues | None) -> Tensor:
    """Return 1 if a row has flipped, or else 0; then 1 if it is lost, -1 if it is won, or else 0.

    This is the verdict's rule for one row, in a form that need not wait for the device.
    """
    if predictor and isinstance(output, ValueOutput) and row.has_distribution:
        (one,) = predictor.compare([row], [output.values.float().cpu().numpy()], None)
        fall = 0 if own_words else one.is_lost - one.is_won
        return to_device(np.array([one.is_sure, fall], np.float32), output.losses.device)
    if output.log_probs is None or not len(row.top_classes) or len(row.targets) != output.positions:
        return output.losses.new_zeros(2).float()
    old, before = (to_device(own.copy(), output.losses.device) for own in row.first_choices(output.positions))
    after = output.log_probs.gather(-1, output.columns(old[:, None].long()))[:, 0].float().exp()
    flipped = (output.first_choices() != old) & counts_as_flip(before, after)
    if own_words:
        return torch.stack([flipped.any().float(), after.new_zeros(())])
    was_right = to_device(row.is_right, after.device)
    is_right = output.first_choices() == to_device(row.targets, after.device)
    return torch.stack([(flipped & was_right).any().float(), was_right.all().float() - is_right.all().float()])
