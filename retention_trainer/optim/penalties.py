"""The slopes `f'` of the penalties `f` on a constraint's value `a`, which set the multipliers."""

from collections.abc import Callable

from torch import Tensor

#: Each penalty's `f'(a, width)`, by its name.
SLOPES: dict[str, Callable[[Tensor, Tensor | float], Tensor]] = {
    # `f = [a]+^2 / 2` is smooth, but needs a large `rho` to get close to feasible.
    "squared_hinge": lambda a, _: a.relu(),
    # `f = [a]+` is exact at a finite `rho`, but not smooth.
    "hinge": lambda a, _: (a > 0).to(a.dtype),
    # `f = [a]+^2 / (2 width)` below `width`, else `a - width / 2`. It allows a violation of up to `width`.
    "smoothed_hinge": lambda a, width: (a / width).clamp(0, 1),
}


def default_rho(penalty: str) -> float:
    """Return a penalty's default `rho`. The squared hinge's makes it as steep as a smoothed hinge of width 0.05."""
    return 200.0 if penalty == "squared_hinge" else 10.0
