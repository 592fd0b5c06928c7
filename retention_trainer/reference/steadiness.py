"""Refusing a user's loss that is random or depends on its batch. Its constraint's estimates would be noise."""

from itertools import chain, islice, zip_longest

import numpy as np

from ..errors import InputError
from ..tasks.task import Task
from .scorer import Scorer

TRIED_ROWS = 8
#: How far rounding can move a loss, as a share of it or of 1: in float32, and in less.
ROUNDING, HALF_ROUNDING = 1e-3, 5e-2


def require_steady_loss(scorer: Scorer, tasks: list[Task]) -> None:
    by_turns = chain.from_iterable(zip_longest(*(task.replay for task in tasks[:TRIED_ROWS])))
    rows = [item.row for item in islice(filter(None, by_turns), TRIED_ROWS)]

    def losses(batches: list[list[int]]) -> np.ndarray:
        def run(batch: list[int]) -> list[float]:
            outputs = scorer.objective.forward(scorer.model, [rows[index] for index in batch])
            return [output.losses.mean().item() for output in outputs]

        found = scorer.run_batches(run, batches, scorer.progress("", 0))
        return np.array([found[index] for index in range(len(rows))])

    numbers, size = range(len(rows)), max(scorer.objective.args.per_device_eval_batch_size, 2)
    together = [list(numbers[start : start + size]) for start in numbers[::size]]
    first, rounding = losses(together), ROUNDING if scorer.precision == "float32" else HALF_ROUNDING
    for batches, when, fix in (
        (together, "when it is read again", "Draw anything random, such as a mask, once, and store it in the row"),
        ([[index] for index in numbers], "alone", "Leave padding out of it, and give each row negatives of its own"),
    ):
        again = losses(batches)
        if not (is_same := np.isclose(first, again, rounding, rounding, equal_nan=True)).all():
            raise InputError(
                f"row_loss gives a protected row a loss of {first[is_same.argmin()]:.4g}, and of "
                f"{again[is_same.argmin()]:.4g} {when}, so no change in it can be measured. {fix}."
            )
