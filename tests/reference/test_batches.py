"""How a step's protected rows are grouped into passes."""

import pytest

from retention_trainer.objectives.rows import Row
from retention_trainer.reference.batches import token_batches


@pytest.mark.parametrize(
    ("budget", "most_padding", "expected"),
    [
        (2000, 2000, [[400, 110, 100, 90, 50]]),
        (800, 2000, [[400, 110], [100, 90, 50]]),
        (800, 30, [[400], [110, 100, 90], [50]]),
        (800, 29, [[400], [110, 100], [90], [50]]),
        (300, 2000, [[400], [110, 100], [90, 50]]),
    ],
)
def test_a_batch_ends_at_its_budget_or_where_padding_would_cost_more_than_a_pass(budget, most_padding, expected):
    rows = [Row.of([0] * length) for length in (100, 400, 50, 110, 90)]
    assert [[len(rows[i]) for i in batch] for batch in token_batches(rows, budget, most_padding)] == expected
