"""Penalties `f` on a constraint's value `a`, and their slopes `f'`, which set the multipliers."""

from collections.abc import Callable

import torch
from torch import Tensor


def squared_hinge(a: Tensor) -> Tensor:
    """`[a]+^2 / 2`: smooth, but it needs a large `rho` to get close to feasible."""
    return a.relu().square() / 2


def squared_hinge_slope(a: Tensor) -> Tensor:
    """`[a]+`."""
    return a.relu()


def hinge(a: Tensor) -> Tensor:
    """`[a]+`: exact at a finite `rho`, but not smooth."""
    return a.relu()


def hinge_slope(a: Tensor) -> Tensor:
    """1 where `a > 0`, else 0."""
    return (a > 0).to(a.dtype)


def smoothed_hinge(a: Tensor, width: Tensor | float) -> Tensor:
    """`[a]+^2 / (2 width)` below `width`, else `a - width / 2`. It allows a violation of up to `width`."""
    return torch.where(a < width, a.relu().square() / (2 * width), a - width / 2)


def smoothed_hinge_slope(a: Tensor, width: Tensor | float) -> Tensor:
    """`clip(a / width, 0, 1)`."""
    return (a / width).clamp(0, 1)


#: Each penalty's `f'(a, width)`, by its name.
SLOPES: dict[str, Callable[[Tensor, Tensor | float], Tensor]] = {
    "squared_hinge": lambda a, _: squared_hinge_slope(a),
    "hinge": lambda a, _: hinge_slope(a),
    "smoothed_hinge": smoothed_hinge_slope,
}


def default_rho(penalty: str) -> float:
    """Return a penalty's default `rho`. The squared hinge's makes it as steep as a smoothed hinge of width 0.05."""
    return 200.0 if penalty == "squared_hinge" else 10.0
