"""A trial of the most memory that a protected pass could need, so that a run fails at once or not at all."""

from itertools import chain
from typing import Any

import numpy as np
import torch

from ..errors import InputError, is_out_of_memory
from ..modeling.distributed import is_sharded
from ..modeling.modes import eval_mode
from ..objectives.capabilities import WritesAnswers
from ..objectives.rows import ScoredRow
from ..reference.on_demand import RowsOnDemand
from .constraints import Constraint
from .replay import Repair, Replayer


def try_longest_row(replayer: Replayer, batch_tokens: int, optimizer: Any, longest_answer: int) -> None:
    """Take the gradient of the longest row, if it is longer than a batch of `batch_tokens`, and discard it."""
    longest, model = None, replayer.scorer.model
    for constraint in replayer.constraints:
        task = constraint.task
        unwritten = longest_answer * task.own_answers
        may_be_longer = max(len(item.row) for item in task.repair + task.watch) + unwritten > batch_tokens
        if may_be_longer:
            row = _longest_row(constraint, replayer.scorer.objective.writer, longest_answer)
            if len(row) > batch_tokens:
                longest, batch_tokens = (task.name, row), len(row)
    if longest is None:
        return
    with eval_mode(model, checkpointing=True):
        _try_row(*longest, replayer, optimizer)
    if not is_sharded(replayer.scorer.accelerator):
        model.zero_grad()


def _longest_row(constraint: Constraint, writer: WritesAnswers | None, longest_answer: int) -> ScoredRow:
    """Return a constraint's longest row or, if some are not scored yet, the longest that it could get."""
    task = constraint.task
    if writer is None or not isinstance(constraint.repair_rows, RowsOnDemand):
        return max(chain(constraint.repair_rows, constraint.probe_rows), key=len)
    row = max((item.row for item in task.repair + task.watch), key=len)
    if task.own_answers:
        row = row.with_answer(row.prompt_ids[-1:] * writer.answer_room(row, longest_answer))
    return ScoredRow(row.input_ids, row.labels, np.zeros(len(row.supervised)), 0.0, payload=row.payload)


def _try_row(name: str, row: ScoredRow, replayer: Replayer, optimizer: Any) -> None:
    weights = [weight for weight in replayer.scorer.model.parameters() if weight.requires_grad]
    # AdamW allocates its two moments only at its first step, so reserve them here, unless DeepSpeed already has.
    awaits_state = type(getattr(optimizer, "optimizer", None)) is torch.optim.AdamW and not optimizer.state
    try:
        moments = [torch.empty_like(weight) for weight in weights * 2 * awaits_state]
        replayer.backward_batch([Repair(row)])
        del moments
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f'task "{name}": its longest row, of {len(row):,} tokens, does not fit in memory. Set '
            "gradient_checkpointing, use lora, or lower max_length, max_new_tokens or max_whole_answer_tokens."
        ) from error
