"""A trial of the most memory that a protected pass could need, so that a run fails at once or not at all."""

from collections.abc import Callable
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
from ..reference.scorer import Scorer
from .constraints import Constraint


def try_longest_row(
    constraints: list[Constraint], scorer: Scorer, backward: Callable[[ScoredRow], Any], tokens: int, optimizer: Any
) -> None:
    """Call `backward` on the longest row, if it is longer than a batch of `tokens`, and discard the gradient."""
    longest, model, args = None, scorer.model, scorer.objective.args
    longest_answer = args.max_new_tokens
    for constraint in constraints:
        task = constraint.task
        unwritten = longest_answer if task.own_answers else 0
        if max(len(item.row) for item in task.replay + task.validation) + unwritten > tokens:
            row = _longest_row(constraint, scorer.objective.writer, longest_answer)
            if len(row) > tokens:
                longest, name, tokens = row, task.name, len(row)
    if longest is None:
        return
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # AdamW allocates its two moments only at its first step, so reserve them here, unless DeepSpeed already has.
    awaits_state = type(getattr(optimizer, "optimizer", None)) is torch.optim.AdamW and not optimizer.state
    try:
        moments = [torch.empty_like(weight) for weight in weights * 2] if awaits_state else []
        with eval_mode(model, checkpointing=True):
            backward(longest)
        del moments
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f'task "{name}": its longest row, of {len(longest):,} tokens, does not fit in memory. Set '
            "gradient_checkpointing, use lora, or lower max_length or max_new_tokens."
        ) from error
    if not is_sharded(scorer.accelerator):
        model.zero_grad()


def _longest_row(constraint: Constraint, writer: WritesAnswers | None, longest_answer: int) -> ScoredRow:
    """Return a constraint's longest row or, if some are not scored yet, the longest that it could get."""
    task = constraint.task
    if writer is None or not isinstance(constraint.replay_rows, RowsOnDemand):
        return max(chain(constraint.replay_rows, constraint.probe_rows), key=len)
    row = max((item.row for item in task.replay + task.validation), key=len)
    if task.own_answers:
        row = row.with_answer(row.prompt_ids[-1:] * writer.answer_room(row, longest_answer))
    return ScoredRow(row.input_ids, row.labels, np.zeros(len(row.supervised)), 0.0, payload=row.payload)
