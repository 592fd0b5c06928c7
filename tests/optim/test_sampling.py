import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retention_trainer.optim.sampling import (
    cycled_row,
    cyclic_block,
    proportional_draws,
    seeded,
    systematic_sample,
    uniform_block,
)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 3))
def test_a_cycle_visits_every_constraint_in_distinct_blocks(m, size, cycle):
    size = min(size, m)
    steps = math.ceil(m / size)
    blocks = [cyclic_block(m, size, cycle * steps + step, seed=1).tolist() for step in range(steps)]
    assert all(len(set(block)) == size for block in blocks)
    assert {task for block in blocks for task in block} == set(range(m))


def test_uniform_blocks_are_uniform():
    counts = torch.cat([uniform_block(5, 2, step, seed=0) for step in range(2000)]).bincount()
    assert counts.tolist() == pytest.approx([800] * 5, abs=70)


@given(st.lists(st.floats(0, 10), min_size=1, max_size=12).filter(lambda w: sum(w) > 0.01), st.integers(1, 40))
def test_systematic_counts_are_within_one_of_their_share(weights, count):
    weights = torch.tensor(weights, dtype=torch.float64)
    counts = systematic_sample(weights, count, seeded(count)).bincount(minlength=len(weights))
    assert counts.sum() == count
    assert ((counts - count * weights / weights.sum()).abs() < 1 + 1e-9).all()


@pytest.mark.parametrize(("total", "rows"), [(0.05, 0.4), (0.3, 2.4), (3.0, 8)])
def test_draws_are_unbiased_even_below_one_row_a_step(total, rows):
    multipliers = total * torch.tensor([0.6, 0.3, 0.1])
    draws = [proportional_draws(multipliers, rows, seeded(step)) for step in range(6000)]
    tasks, weights = (torch.cat(parts) for parts in zip(*draws, strict=True))
    assert (tasks.bincount(weights) / 6000).tolist() == pytest.approx(multipliers.tolist(), abs=0.03 * total)
    assert len(tasks) / 6000 == pytest.approx(rows, rel=0.04)


def test_rows_cycle_with_each_read_once_a_lap():
    laps = [[cycled_row(lap * 9 + draw, 9, "task") for draw in range(9)] for lap in range(3)]
    assert [sorted(lap) for lap in laps] == [list(range(9))] * 3
    assert laps[0] != laps[1] != laps[2]
