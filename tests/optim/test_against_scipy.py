import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from retention_trainer.optim.methods.auto import Auto
from retention_trainer.optim.methods.published import Sonex

CENTRES = torch.tensor([[0.0, 0.0], [0.6, -0.4], [-0.2, 0.3], [0.3, 0.3], [0.1, -0.1]], dtype=torch.float64)
RADII = torch.tensor([1.0, 1.1, 1.6, 1.5, 1.8], dtype=torch.float64)


def objective(w):
    return ((w - w.new_tensor([1.2, 1.8])) ** 2).sum() / 4


def constraints(w):
    return ((w - CENTRES) ** 2).sum(1) - RADII**2


@pytest.mark.parametrize(("method_class", "settings"), [(Sonex, {"rho": 5.0}), (Auto, {})])
def test_noisy_sampled_constraints_reach_scipys_solution(method_class, settings):
    solution = minimize(
        lambda w: objective(torch.tensor(w)).item(),
        np.zeros(2),
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda w: -constraints(torch.tensor(w)).numpy()},
    ).x
    assert (constraints(torch.tensor(solution)).abs() < 1e-5).sum() == 2, "two constraints should bind"

    torch.manual_seed(0)
    w = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    previous = w.detach().clone()
    method = method_class(start=constraints(previous), width=torch.full((5,), 0.02), block_size=2, **settings)
    optimizer = torch.optim.SGD([w], lr=0.02, momentum=0.9, dampening=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8000)
    probes = 0
    for step in range(8000):
        if method.probes_at(step, probes):
            block, noise = method.block(probes), 0.02 * torch.randn(2)
            method.update(block, constraints(w)[block] + noise, constraints(previous)[block] + noise)
            previous, probes = w.detach().clone(), probes + 1
        tasks, weights = method.draws(step, batch_size=4)
        optimizer.zero_grad()
        (objective(w) + (weights * constraints(w)[tasks]).sum() + 0.05 * torch.randn(2).double() @ w).backward()
        optimizer.step()
        schedule.step()

    assert w.tolist() == pytest.approx(solution, abs=0.03)
    assert constraints(w).max() < 0.02
