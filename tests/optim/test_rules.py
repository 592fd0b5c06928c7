"""The pure functions against numbers worked out by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from retention_trainer.optim import penalties
from retention_trainer.optim.methods.auto import Auto, Controller
from retention_trainer.optim.methods.base import StepRows
from retention_trainer.optim.methods.published import Sonex
from retention_trainer.optim.trackers import moving_average_update, msvr_update

t = torch.tensor


@pytest.mark.parametrize(
    ("name", "slopes"),
    [("squared_hinge", [0, 0, 0.1, 0.7]), ("hinge", [0, 0, 1, 1]), ("smoothed_hinge", [0, 0, 0.25, 1])],
)
def test_slope_of_a_penalty(name, slopes):
    assert penalties.SLOPES[name](t([-0.3, 0.0, 0.1, 0.7]), 0.4).tolist() == pytest.approx(slopes)


def test_moving_average():
    # 0.8 * 1.0 + 0.2 * -0.5 = 0.7
    assert_close(moving_average_update(t([0.3, 1.0]), t([1]), t([-0.5]), gamma=0.2), t([0.3, 0.7]))


@pytest.mark.parametrize(
    ("gamma_prime", "expected"),
    [
        # u_3 = 0.8 * 0.5 + 0.2 * 1.0 + gamma' * 0.2 and u_1 = 0.8 * -0.1 + 0.2 * 0.3 + gamma' * -0.1
        (0.1, [0.2, -0.03, 0.4, 0.62, 0.7, 0.0, 0.0]),
        # gamma' = (7 - 2) / (2 * 0.8) + 0.8 = 3.925
        (None, [0.2, -0.4125, 0.4, 1.385, 0.7, 0.0, 0.0]),
    ],
)
def test_msvr(gamma_prime, expected):
    u = t([0.2, -0.1, 0.4, 0.5, 0.7, 0.0, 0.0])
    result = msvr_update(u, t([3, 1]), t([1.0, 0.3]), t([0.8, 0.4]), gamma=0.2, gamma_prime=gamma_prime)
    assert_close(result, t(expected))
    assert_close(u, t([0.2, -0.1, 0.4, 0.5, 0.7, 0.0, 0.0]))


def test_auto_step():
    method = Auto(start=torch.zeros(4), width=t([0.05, 0.05, 0.1, 0.05]), block_size=2)
    method.update(t([0, 2]), g_now=t([0.5, 0.1]), g_prev=t([0.3, 0.0]))
    # u = 0.3 g + 0.1 (g - g_prev); e = (u - nu / 5) / nu = 1 (clipped), -0.2, 0.2, -0.2; rate = 0.05 sqrt(2)
    assert_close(method.estimates, t([0.17, 0.0, 0.04, 0.0]))
    rho = [0.25 * math.exp(0.0707107), 0.25, 0.25 * math.exp(0.0141421), 0.25]
    assert_close(method.multipliers, t(rho) * t([1.5, 0.9, 1.1, 0.9]))


def test_a_task_with_few_validation_rows_gets_at_least_the_mean_multiplier():
    method = Auto(start=torch.full((4,), 0.01), width=torch.full((4,), 0.05), validation_rows=t([29, 30, 2, 99]))
    method.rho = t([0.1, 0.1, 1.0, 0.4])
    assert_close(method.multipliers, t([0.4, 0.1, 1.0, 0.4]))


def test_penalties_adapt_at_a_limited_rate_between_floor_and_cap():
    rho = torch.full((1000,), 1e-3).index_copy(0, t([1, 2]), t([5.9e-3, 2.1e-5]))
    adapted = Controller().adapt(rho, torch.ones(1000).index_fill(0, t([2]), -1), t([0, 1, 2]), block_size=4)
    assert adapted[:4].tolist() == pytest.approx([1e-3 * math.exp(0.3), 6e-3, 2e-5, 1e-3])


def test_sonex_weighs_its_block_by_the_updated_estimates():
    method = Sonex(start=torch.zeros(5), width=torch.full((5,), 0.1), block_size=3, rho=6.0)
    block = method.block(probe=0)
    method.update(block, g_now=t([0.1, -0.2, 1.0]), g_prev=t([0.0, 0.0, 0.0]))
    tasks, weights = method.draws(step=0, batch_size=16)
    # u = 0.04, -0.08, 0.4, so (rho / B) f'(u) = 0.8, 0, 2
    assert tasks.tolist() == block[[0, 2]].tolist()
    assert_close(weights, t([0.8, 2.0]))


def test_a_penalty_from_an_earlier_stage_is_held_to_the_cap_of_this_one():
    method = Auto(start=torch.zeros(4), width=torch.ones(4))
    method.load_task_states([{"rho": 6.0, "estimates": 2.0}, {"rho": 0.5, "estimates": -1.0}, {}, {}])
    assert method.state_dict() == {"estimates": [2, -1, 0, 0], "rho": [1.5, 0.5, 0.25, 0.25]}


@pytest.mark.parametrize(
    ("own", "other", "rows"),
    [
        (0.0, 0.5, 16),
        (0.5, 0.0, 2),
        (2.0, 0.0, 16),
        (4.0, 0.0, 32),
        (1.0, 0.25, 12),
        (0.1, 0.0, 1),
        (1 / 64, 0.0, 0.5),
    ],
)
def test_own_answers_are_drawn_thinly_unless_they_weigh_much_and_lose_no_weight(own, other, rows):
    method = Auto(start=torch.full((2,), 0.2), width=torch.ones(2), is_thinned=torch.tensor([True, False]))
    method.rho = torch.tensor([own, other])  # With each estimate at its aim, these are the multipliers.
    weights = [method.draws(step, 32)[1] for step in range(400)]
    assert sum(map(len, weights)) / 400 == pytest.approx(rows, abs=0.06)
    assert sum(one.sum() for one in weights) / 400 == pytest.approx(own + other, rel=0.12)


@pytest.mark.parametrize(("is_thinned", "replayed"), [([False, False], 32), ([True, True], 4), ([True, False], 18)])
def test_the_cost_of_a_step_counts_only_the_rows_that_thinning_leaves(is_thinned, replayed):
    method = Auto(start=torch.zeros(2), width=torch.ones(2), is_thinned=t(is_thinned))
    # Twelve rows are read twice at every other step, each at a third of a replayed row's cost.
    assert method.cost(StepRows(probed=12, replayed=32, probe_interval=2)) == pytest.approx(4 + replayed)
