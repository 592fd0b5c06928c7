"""Losses at each supervised position."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

#: How many of the old model's likeliest classes, or tokens, are stored at a position. The rest share one entry.
TOP_CLASSES = 64


def label_loss(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy at each position."""
    return -log_probs.gather(-1, labels[:, None]).squeeze(-1)


def entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(-1)


def binary_divergence(old: Tensor, new: Tensor) -> Tensor:
    """Return `KL(old || new)` for each logit of a yes or no."""
    yes, no = (logsigmoid(sign * old) - logsigmoid(sign * new) for sign in (1, -1))
    return old.sigmoid() * yes + (-old).sigmoid() * no


def top_classes(log_probs: Tensor) -> Tensor:
    """Return the likeliest classes at each position. At least one class is left over, to make up the remainder."""
    return log_probs.topk(min(TOP_CLASSES, log_probs.shape[-1] - 1)).indices


def coarsen(log_probs: Tensor, classes: Tensor) -> Tensor:
    """Return the log-probabilities of `classes`, shape (positions, k), followed by that of all other classes."""
    rest = log_probs.scatter(-1, classes, torch.finfo(log_probs.dtype).min).logsumexp(-1, keepdim=True)
    return torch.cat([log_probs.gather(-1, classes), rest], dim=-1)
