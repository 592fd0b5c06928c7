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
    # u = 0.3 g + 0.1 (g - g_prev); e = u / nu - 0.3 = 1 (clipped), -0.3, 0.1, -0.3; rate = 0.05 sqrt(2)
    assert_close(method.estimates, t([0.17, 0.0, 0.04, 0.0]))
    rho = [0.25 * math.exp(0.0707107), 0.25, 0.25 * math.exp(0.00707107), 0.25]
    assert_close(method.multipliers, t(rho) * t([1.5, 0.85, 1.05, 0.85]))


def test_a_tasks_strain_is_the_worst_of_its_loss_its_flips_and_its_fall():
    limits, are_written = t([0.01, 0.05]), t([False, False, False, True, False])
    method = Auto(
        start=t([0.02, 0.02, 0.02, 0.02, -0.02]), width=torch.full((5,), 0.1), limits=limits, are_written=are_written
    )
    # Ten rows against a limit of 1% enter with a weight of 0.1.
    method.update_flips(t([1, 2]), t([[0.1, 0.0], [0.0, 0.3]]), rows=10)
    assert_close(method.strain, t([0.2, 1.0, 0.6, 2.0, -0.2]))


def test_penalties_adapt_at_a_limited_rate_between_floor_and_cap():
    rho = torch.full((1000,), 1e-3).index_copy(0, t([1, 2]), t([5.9e-3, 2.1e-5]))
    adapted = Controller().adapt(rho, torch.full((1000,), 2.0).index_fill(0, t([2]), -1), t([0, 1, 2]), block_size=4)
    assert adapted[:4].tolist() == pytest.approx([1e-3 * math.exp(0.3), 6e-3, 2e-5, 1e-3])


def test_sonex_weighs_its_block_by_the_updated_estimates():
    method = Sonex(start=torch.zeros(5), width=torch.full((5,), 0.1), block_size=3, rho=6.0)
    block = method.block(probe=0)
    method.update(block, g_now=t([0.1, -0.2, 1.0]), g_prev=t([0.0, 0.0, 0.0]))
    tasks, weights = method.draws(step=0, batch_size=16)
    # u = 0.04, -0.08, 0.4, so (rho / B) f'(u) = 0.8, 0, 2
    assert tasks.tolist() == block[[0, 2]].tolist()
    assert_close(weights, t([0.8, 2.0]))


@pytest.mark.parametrize(("is_written", "strain", "steps"), [(True, 0.8, 4), (True, 1.2, 1), (False, 0.8, 1)])
def test_a_task_that_is_seldom_read_adapts_further_each_time(is_written, strain, steps):
    value = t([strain * (0.1 if is_written else 1)])
    method = Auto(start=value, width=torch.ones(1), are_written=t([is_written]))
    method.update(t([0]), value, value)
    assert method.rho.log().item() == pytest.approx(steps * 0.05 * (strain - 0.3), rel=1e-4)


@pytest.mark.parametrize(("strain", "rho", "rows"), [(0.3, 0.25, 2), (0.3, 8.0, 4), (2, 8.0, 32)])
def test_written_answers_alone_take_an_eighth_of_a_batch_while_they_hold(strain, rho, rows):
    method = Auto(start=t([0.1 * strain]), width=torch.ones(1), are_written=t([True]))
    method.rho = t([rho])
    tasks, weights = method.draws(0, 32)
    assert len(tasks) == rows and weights.sum() == pytest.approx(method.multipliers.item())


@pytest.mark.parametrize(
    ("own", "other", "rows"), [(0.0, 0.5, 16), (0.5, 0.0, 4), (8.0, 0.0, 32), (1.0, 0.25, 16), (1 / 16, 0.0, 0.5)]
)
def test_written_answers_are_drawn_a_quarter_as_often_and_lose_no_weight(own, other, rows):
    method = Auto(start=t([0.03, 0.3]), width=torch.ones(2), are_written=t([True, False]))
    method.rho = t([own, other])  # With each strain at the aim, these are the multipliers.
    weights = [method.draws(step, 32)[1] for step in range(400)]
    assert sum(map(len, weights)) / 400 == pytest.approx(rows, abs=0.06)
    assert sum(one.sum() for one in weights) / 400 == pytest.approx(own + other, rel=0.12)


@pytest.mark.parametrize(("are_written", "replayed"), [([False, False], 32), ([True, True], 4), ([True, False], 20)])
def test_the_cost_of_a_step_counts_only_the_rows_that_are_drawn(are_written, replayed):
    method = Auto(start=torch.zeros(2), width=torch.ones(2), are_written=t(are_written))
    # Twelve rows are read twice at every other step, each at a third of a replayed row's cost.
    probes = 4 / 8 if all(are_written) else 4  # Written answers are probed by their draws.
    assert method.cost(StepRows(probed=12, replayed=32, probe_interval=2)) == pytest.approx(probes + replayed)
