"""Every solver, with sampling and noise, against SciPy and published optima."""

import pytest
import torch

from retention_trainer.optim import Problem, make_solver
from retention_trainer.optim.solvers import SOLVERS

from .problems import CONVEX, EQUALITY, NON_CONVEX, NON_SMOOTH

pytestmark = pytest.mark.slow
SAMPLED = {"block_size": 1, "rho": 3}
#: The learning rate and the settings of each method, for all the problems.
SETTINGS = {
    "sox": (0.01, SAMPLED | {"rho": 50, "gamma": 0.9}),
    "sonx": (0.02, SAMPLED | {"gamma": 0.9}),
    "sonex": (0.02, SAMPLED | {"gamma": 0.9, "width": 0.03}),
    "alexr2": (0.1, SAMPLED | {"gamma": 0.9, "width": 0.03}),
    "spider": (0.02, {"rho": 3, "width": 0.03}),
    "switching": (0.04, {}),
    "proximal_switching": (0.2, {}),
    "conex": (0.05, {}),
    "augmented_lagrangian": (0.1, {}),
    "quadratic_penalty": (0.018, {"period": 3000}),
}
FOR_EQUALITIES = ["augmented_lagrangian", "quadratic_penalty"]


def solve(method, w, problem, rate=None, optimizer=torch.optim.SGD, **changes):
    own_rate, settings = SETTINGS[method]
    optimizer = optimizer([w], lr=rate or own_rate)
    solver = make_solver(method, problem, optimizer, **settings | changes)
    steps = 800 if method == "quadratic_penalty" else 500
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = (rate or own_rate) * min(1, 2.5 * (1 - step / steps)) ** 2
        solver.step()
    solver.finish()
    return solver


@pytest.mark.parametrize("known", [CONVEX, NON_CONVEX, EQUALITY], ids=["HS22", "HS29", "HS7"])
def test_scipy_finds_the_published_optimum(known):
    assert known.scipys_solution() == pytest.approx(known.published, abs=1e-4)


@pytest.mark.parametrize("known", [CONVEX, NON_CONVEX], ids=["HS22", "HS29"])
@pytest.mark.parametrize("method", SOLVERS)
def test_every_method_reaches_scipys_solution(method, known):
    w, problem = known.noisy()
    solver = solve(method, w, problem)
    assert w.tolist() == pytest.approx(known.scipys_solution(), rel=0.04)
    # By hand, from the gradients at the optimum.
    assert solver.multipliers.tolist() == pytest.approx([2 / 3] * 2 if known is CONVEX else [0.5**0.5, 0], abs=0.2)


@pytest.mark.parametrize("method", ["sonx", "alexr2", "spider", "switching", "proximal_switching", "conex"])
def test_a_non_smooth_problem(method):
    w, problem = NON_SMOOTH.noisy()
    solve(method, w, problem)
    assert w.tolist() == pytest.approx(NON_SMOOTH.published, abs=0.04)


@pytest.mark.parametrize("method", FOR_EQUALITIES)
@pytest.mark.parametrize("known", [EQUALITY, CONVEX], ids=["HS7", "HS22"])
def test_equalities_and_squared_slacks(method, known):
    w, problem = known.noisy()
    solve(method, w, problem, slack="squared", rate=0.004 if method == "quadratic_penalty" else 0.05)
    assert w.tolist() == pytest.approx(known.published, abs=0.04)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("sox", {"penalty": "hinge", "rho": 3}),
        ("sonx", {"penalty": "smoothed_hinge", "width": 0.03, "reuse_batch": False}),
        ("sonex", {"penalty": "squared_hinge", "rho": 80, "optimizer": torch.optim.Adam}),
        ("switching", {"step_size": "polyak"}),
    ],
)
def test_other_penalties_and_steps(method, changes):
    w, problem = CONVEX.noisy()
    solve(method, w, problem, **changes)
    assert w.tolist() == pytest.approx([1, 1], abs=0.04)


def test_tracking_the_means_removes_the_bias_of_a_non_linear_constraint():
    # Maximise w under E[w + noise]^2 <= 1. The square of a batch's mean is too large by its variance, 0.36.
    def means(_, generator):
        return w + 0.6 * torch.randn(1, 1, generator=generator)

    def outer(_, means):
        return means[:, 0] ** 2 - 1

    ends = []
    for constraints, keys in ((means, {"outer": outer}), (lambda *args: outer(None, means(*args)), {})):
        for seed in range(6):  # One run ends within about 0.05.
            w = torch.tensor([0.5], requires_grad=True)
            problem = Problem(lambda _, w=w: -w[0], constraints, 1, **keys)
            solve("sonex", w, problem, rate=0.01, rho=1, gamma=0.01, gamma_prime=None, seed=seed)
            ends.append(w.item())
    assert torch.tensor(ends).view(2, -1).mean(1).tolist() == pytest.approx([1, 0.8], abs=0.06)
