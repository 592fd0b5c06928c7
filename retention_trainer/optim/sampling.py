"""Which constraints and rows a step sees.

Every draw is a function of a seed and a counter. So all processes agree without talking, a resumed run needs only
the counters, and the global generator is left to the target's dropout.
"""

import hashlib
import math
from functools import lru_cache

import torch
from torch import Tensor


def seeded(*parts: int | str) -> torch.Generator:
    """Return the generator of the stream that `parts` names."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8]))


def uniform_block(constraints: int, size: int, step: int, seed: int) -> Tensor:
    """Return `size` distinct constraints, drawn afresh at each step."""
    return torch.randperm(constraints, generator=seeded(seed, "block", step))[:size]


def cyclic_block(constraints: int, size: int, step: int, seed: int) -> Tensor:
    """Return the next `size` constraints of a shuffled cycle. A cycle's last block is filled from its start."""
    cycle, block = divmod(step, math.ceil(constraints / size))
    order = torch.randperm(constraints, generator=seeded(seed, "cycle", cycle))
    return order[torch.arange(block * size, (block + 1) * size) % constraints]


def systematic_sample(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` indices, with each `k` appearing `count * weights[k] / sum(weights)` times on average.

    Evenly spaced points with one random offset keep every count within one of that mean.
    """
    edges = weights.double().cumsum(0)
    points = (torch.arange(count) + torch.rand(1, generator=generator, dtype=torch.float64)) / count
    return torch.searchsorted(edges / edges[-1], points, right=True)


def proportional_draws(multipliers: Tensor, rows: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return a constraint and a weight for each row of an unbiased estimate of `sum_k lambda_k grad g_k`.

    Their number is `rows`, rounded at random, and their weights sum to `sum(lambda)` on average.
    """
    count = int(rows + torch.rand(1, generator=generator).item())
    if count == 0:
        return torch.zeros(0, dtype=torch.long), torch.zeros(0)
    # Below one row some steps draw nothing, and the others have to make up for them.
    weight = float(multipliers.sum()) / (count if rows >= 1 else rows)
    return systematic_sample(multipliers, count, generator), torch.full((count,), weight)


def cycled_row(draw: int, rows: int, *stream: int | str) -> int:
    """Return the row that a task's `draw`-th draw reads: in order the first time round, then shuffled anew."""
    lap, position = divmod(draw, rows)
    return position if lap == 0 else int(_shuffled(rows, lap, stream)[position])


@lru_cache(maxsize=1024)
def _shuffled(rows: int, lap: int, stream: tuple[int | str, ...]) -> Tensor:
    return torch.randperm(rows, generator=seeded(*stream, lap))
