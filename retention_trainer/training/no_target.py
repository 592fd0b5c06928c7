"""Training on the constraints alone. `Trainer`'s loop still needs batches, so it gets some that count for nothing."""

from typing import Any

from torch import Tensor

from ..data.files.lines import Record
from ..objectives.base import Objective
from ..tasks.task import Task

NO_TARGET = "there are no rows of the new skill, so what it lost in the repair cannot be measured. Give them as train."
STEPS_PER_EPOCH = 10


def placeholder_rows(tasks: list[Task], objective: Objective, batch_size: int) -> list[Record]:
    """Return copies of a protected row, whose length sets the size of the protected passes."""
    row = tasks[0].replay[0].row
    if tasks[0].own_answers and objective.writer:
        row = row.with_answer(row.prompt_ids[-1:] * objective.writer.answer_room(row))
    return [objective.record(row, training=False)] * batch_size * STEPS_PER_EPOCH


def first_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Return the batch's first row, or all of it if some input is not laid out by row."""
    sizes = {len(value) if isinstance(value, Tensor) and value.dim() else None for value in batch.values()}
    return {name: value[:1] for name, value in batch.items()} if len(sizes) == 1 and None not in sizes else batch
