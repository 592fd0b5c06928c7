"""Running estimates `u_k` of the constraints. A penalty's slope at one noisy batch value would be biased."""

from torch import Tensor


def moving_average_update(u: Tensor, sampled: Tensor, g_now: Tensor, *, gamma: float) -> Tensor:
    """Return the estimates after `u_k <- (1 - gamma) u_k + gamma g_now`, for the sampled `k` only."""
    return u.index_copy(0, sampled, (1 - gamma) * u[sampled] + gamma * g_now.detach())


def msvr_update(
    u: Tensor, sampled: Tensor, g_now: Tensor, g_prev: Tensor, *, gamma: float, gamma_prime: float | None = None
) -> Tensor:
    """Return the estimates after one MSVR step (Jiang et al., 2022); `u` is not modified.

        u_k <- (1 - gamma) u_k + gamma g_now + gamma' (g_now - g_prev)

    Args:
        u: Estimates, shape (m,). Only the sampled ones change.
        sampled: Distinct constraint indices, shape (B,).
        g_now: Batch values at the current weights, shape (B,).
        g_prev: Values of the same batches at the previous weights.
        gamma: Weight of the new value, in (0, 1).
        gamma_prime: Weight of the correction. Defaults to `(m - B) / (B (1 - gamma)) + 1 - gamma`.
    """
    if gamma_prime is None:
        gamma_prime = msvr_gamma_prime(len(u), len(sampled), gamma)
    average = moving_average_update(u, sampled, g_now, gamma=gamma)
    return average.index_add(0, sampled, gamma_prime * (g_now - g_prev).detach())


def msvr_gamma_prime(constraints: int, block_size: int, gamma: float) -> float:
    """Return the correction weight that MSVR's analysis prescribes."""
    return (constraints - block_size) / (block_size * (1 - gamma)) + 1 - gamma


def storm_update(v: Tensor, z_now: Tensor, z_prev: Tensor, *, beta: float) -> Tensor:
    """Return `z_now + (1 - beta) (v - z_prev)`, with both `z` from one batch. With `beta = 0` it is SPIDER's step."""
    return z_now + (1 - beta) * (v - z_prev)
