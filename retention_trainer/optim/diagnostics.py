"""How near a point is to a solution, and how hard its constraints are to reach.

The noise of a batch inflates a norm, so give these functions a problem on all the data if you can.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from ..errors import InputError
from .point import Point
from .problem import Problem, require_count, require_positive
from .sampling import seeded, systematic_sample

#: `regularity` reads the gradients of at most this many constraints, and shortens longer ones to this many entries.
MOST_GRADIENTS, SKETCH_SIZE = 256, 2**16


@dataclass
class Residuals:
    """How far a point is from meeting the Karush-Kuhn-Tucker (KKT) conditions for a solution.

    The point is eps-KKT if the first three figures are at most eps, and nearly so if `distance` is of that order too.

    Attributes:
        stationarity: `||grad f0 + sum_k lambda_k grad g_k||`.
        feasibility: `max_k [g_k]+`, with `|g_k|` for an equality.
        complementarity: `max_k |lambda_k g_k|`, over the inequalities.
        distance: From the given point to the one that the other figures describe.

    Example:
        >>> residuals = kkt_residuals(problem, [w], solver.multipliers)
        >>> is_feasible = residuals.feasibility <= 0.01
    """

    stationarity: float
    feasibility: float
    complementarity: float
    distance: float = 0.0


def kkt_residuals(
    problem: Problem, parameters: Iterable[Tensor], multipliers: Tensor, draws: int = 1, block_size: int | None = None
) -> Residuals:
    """Return the residuals at the parameters' present values.

    Args:
        problem: The objective and the constraints.
        parameters: The tensors that are optimised, as given to the optimizer.
        multipliers: `lambda`, shape (m,), such as a solver's `multipliers`.
        draws: How many batches to average. Their noise inflates a norm.
        block_size: The most constraints to ask `problem` for at once. By default, all of them.

    Example:
        >>> kkt_residuals(problem, [w], solver.multipliers, draws=8).stationarity
    """
    point, means = Point(parameters), _means(problem, draws, block_size)
    multipliers = _checked(problem, multipliers).to(means)
    gradient = sum(point.gradient(problem.loss(generator)) for generator in _batches(draws, "objective")) / draws
    for index in _blocks(multipliers.nonzero().flatten().cpu(), block_size):
        gradient += _gradient(problem, point, index, multipliers[index], means, draws)
    return _residuals(problem, float(torch.linalg.norm(gradient)), means, multipliers)


def nearly_kkt_residuals(
    problem: Problem,
    parameters: Iterable[Tensor],
    multipliers: Tensor,
    mu: float,
    steps: int = 1000,
    draws: int = 1,
    block_size: int | None = None,
) -> Residuals:
    """Return the residuals at a point `x` near the parameters `w`, which are left as they were.

    Beside a kink no single subgradient is small. So `steps` stochastic subgradient steps, of size `2 / (mu (j + 2))`,
    find `x = argmin f0 + sum_k lambda_k g_k + (mu / 2) ||x - w||^2`, where `mu (w - x)` is a subgradient of the
    Lagrangian.

    Args:
        problem: The objective and the constraints.
        parameters: The tensors that are optimised, as given to the optimizer.
        multipliers: `lambda`, shape (m,), such as a solver's `multipliers`.
        mu: Has to exceed the Lagrangian's weak convexity, and should be near the curvature of its smooth part.
        steps: The number of subgradient steps.
        draws: How many batches to average. Their noise inflates a norm.
        block_size: The most constraints to ask `problem` for at once. By default, all of them.

    Example:
        >>> nearly_kkt_residuals(problem, [w], solver.multipliers, mu=10.0, steps=200).distance
    """
    require_positive(mu=mu)
    require_count(steps=steps)
    point, means = Point(parameters), _means(problem, draws, block_size)
    multipliers = _checked(problem, multipliers).to(means)
    x = w = point.read()
    with point.at(w):
        for step in range(steps):
            index, weights = _sampled(multipliers, block_size, seeded("nearly", "block", step))
            z = point.gradient(problem.loss(seeded("nearly", "objective", step)))
            if len(index):
                now = problem.means(index, seeded("nearly", "constraints", step))
                tracked = now
                if problem.outer and draws > 1:  # `outer`'s slope at one batch's means would be biased.
                    tracked = problem.average_means(index, _batches(draws, "values"))
                z += point.gradient(problem.weighted(index, weights, now, tracked))
            point.move_to(x := x.lerp(w - z / mu, 2 / (step + 2)))
        distance = float(torch.linalg.norm(x - w))
        return _residuals(problem, mu * distance, _means(problem, draws, block_size), multipliers, distance)


def regularity(
    problem: Problem, parameters: Iterable[Tensor], margin: float = 0.0, draws: int = 1, block_size: int | None = None
) -> float | None:
    """Estimate delta: the least singular value of the Jacobian of the constraints with `g_k > -margin`.

    delta bounds that value at every infeasible point, so take the least over a run. Near 0, the constraints pull
    against each other, and need a large penalty. Returns `None` if there is no such constraint.

    Args:
        problem: The objective and the constraints.
        parameters: The tensors that are optimised, as given to the optimizer.
        margin: How far within its bound a constraint may be and still count. At 0, only violated ones do.
        draws: How many batches to average. Their noise inflates a norm.
        block_size: The most constraints to ask `problem` for at once. By default, all of them.

    Example:
        >>> delta = regularity(problem, [w], margin=0.05)
    """
    point, means = Point(parameters), _means(problem, draws, block_size)
    values = problem.values(problem.everything, means).cpu().clone()
    values[: problem.equalities] = torch.inf
    worst = values.argsort(descending=True)[:MOST_GRADIENTS]
    if not len(worst := worst[values[worst] > -margin]):
        return None
    rows = [_sketch(_gradient(problem, point, k, means.new_ones(1), means, draws)) for k in worst.split(1)]
    return float(torch.linalg.svdvals(torch.stack(rows).cpu().double())[-1]) if len(rows) <= len(rows[0]) else 0.0


def _batches(draws: int, stream: str) -> Iterator[Generator]:
    return (seeded("diagnostics", stream, draw) for draw in range(draws))


def _blocks(index: Tensor, size: int | None) -> tuple[Tensor, ...]:
    return index.split(size or len(index)) if len(index) else ()


def _means(problem: Problem, draws: int, block_size: int | None) -> Tensor:
    require_count(draws=draws, block_size=1 if block_size is None else block_size)
    blocks = _blocks(problem.everything, block_size)
    return torch.cat([problem.average_means(index, _batches(draws, "values")) for index in blocks])


def _gradient(problem: Problem, point: Point, index: Tensor, weights: Tensor, means: Tensor, draws: int) -> Tensor:
    total = torch.zeros(())
    for generator in _batches(draws, "gradients"):
        total = total + point.gradient(problem.weighted(index, weights, problem.means(index, generator), means[index]))
    return total / draws


def _sampled(multipliers: Tensor, size: int | None, generator: Generator) -> tuple[Tensor, Tensor]:
    """Return at most `size` constraints, and weights under which they stand for all."""
    if len(index := multipliers.nonzero().flatten().cpu()) <= (size or len(index)):
        return index, multipliers[index]
    index, counts = systematic_sample(multipliers.abs().cpu(), size or 0, generator).unique(return_counts=True)
    return index, multipliers[index].sign() * multipliers.abs().sum() * counts.to(multipliers) / counts.sum()


def _sketch(vector: Tensor) -> Tensor:
    """Shorten a vector by a CountSketch, which keeps inner products to about 0.4% of the norms' product."""
    if len(vector) <= SKETCH_SIZE:
        return vector
    generator, total = seeded("sketch"), vector.new_zeros(SKETCH_SIZE, dtype=torch.float32)
    for part in vector.split(SKETCH_SIZE):
        signs = torch.randint(2, part.shape, generator=generator).to(total) * 2 - 1
        total.index_add_(
            0, torch.randperm(SKETCH_SIZE, generator=generator)[: len(part)].to(part.device), signs * part.float()
        )
    return total


def _checked(problem: Problem, multipliers: Tensor) -> Tensor:
    multipliers = torch.as_tensor(multipliers)
    if multipliers.shape != (problem.count,):
        raise InputError(f"multipliers has shape {tuple(multipliers.shape)}. Give one for each of the constraints.")
    if not multipliers.isfinite().all() or (multipliers[problem.equalities :] < 0).any():
        raise InputError("a multiplier is not finite, or is negative for an inequality. Pass solver.multipliers.")
    return multipliers.detach()


def _residuals(
    problem: Problem, stationarity: float, means: Tensor, multipliers: Tensor, distance: float = 0.0
) -> Residuals:
    values = problem.values(problem.everything, means)
    is_equality = (problem.everything < problem.equalities).to(values.device)
    feasibility = torch.where(is_equality, values.abs(), values.relu()).max()
    complementarity = (multipliers * values).abs().masked_fill(is_equality, 0).max()
    return Residuals(stationarity, float(feasibility), float(complementarity), distance)
