"""The default method's multipliers: a smoothed hinge with a floor, under a penalty that adapts for each task."""

import math

import torch
from torch import Tensor

# Bounds on `m * rho_k`. Without a cap, a task that cannot be held would take over the gradient.
PENALTY_FLOOR = 0.02
PENALTY_CAP = 6.0
# Where an estimate is held, as a share of its tolerance. Any learning adds to a distance, so that gets more room.
LOSS_AIM, DISTANCE_AIM = 0.2, 0.5


def constraint_error(u: Tensor, width: Tensor, aim: Tensor | float = LOSS_AIM) -> Tensor:
    """`e_k = clip((u_k - aim width) / width, -1, 1)`: how far each estimate is from where training holds it."""
    return ((u - aim * width) / width).clamp(-1, 1)


def floored_multipliers(rho: Tensor, error: Tensor) -> Tensor:
    """`lambda_k = rho_k (1 + e_k / 2)`. It never reaches zero, so a satisfied task is not let go at once."""
    return rho * (1 + error / 2)


def adapt_penalties(
    rho: Tensor, sampled: Tensor, error: Tensor, *, block_size: int, cap: float = PENALTY_CAP
) -> Tensor:
    """Return the penalties after `rho_k *= exp(min(0.05 sqrt(m / B), 0.3) e_k)`, for the sampled `k` only."""
    m = len(rho)
    rate = min(0.05 * math.sqrt(m / block_size), 0.3)
    adapted = rho[sampled] * torch.exp(rate * error[sampled])
    return rho.index_copy(0, sampled, adapted.clamp(PENALTY_FLOOR / m, cap / m))
