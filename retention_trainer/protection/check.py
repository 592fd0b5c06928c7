"""Measuring a model on the held-out rows, against the old model's scores."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from ..objectives.losses import label_loss
from ..report.collapse import collapse
from ..report.results import AnswerPair, Report, TargetResult
from ..report.verdict import OPENING_TOKENS, Evidence, RowReading, finite_mean, judge
from .cache import Scored
from .inputs import Inputs
from .passes import Reader
from .reference import HeldOut
from .tasks import Task, distinct_prompts


def check(
    reader: Reader,
    inputs: Inputs,
    old: HeldOut,
    multipliers: Sequence[float] | None = None,
) -> Report:
    """Judge the reader's model."""
    old_target, old_tasks = old.target, old.tasks
    limit = reader.objective.args.compared_answers
    answered = [distinct_prompts(task.eval, limit) for task in inputs.tasks]
    evidence = []
    work = len(old_target) + sum(map(len, old_tasks)) + sum(map(len, answered))
    with reader.progress("New model, held-out rows", work) as bar:
        for index, task in enumerate(inputs.tasks):
            rows = list(old_tasks[index])
            evidence.append(
                Evidence(
                    name=task.name,
                    allow=task.allow,
                    tolerance=task.tolerance,
                    rows=_read_rows(reader, task, rows, bar),
                    answers=_compare_answers(reader, task, rows, answered[index], bar),
                    multiplier=None if multipliers is None else multipliers[index],
                    pool=task.pool,
                )
            )
        rows = list(old_target)
        after = reader.score(rows, lambda _, log_probs, labels: label_loss(log_probs, labels).mean().item(), bar)
    before = finite_mean(np.array([row.loss for row in rows]))
    target = TargetResult(before, finite_mean(np.array(after)), len(rows), inputs.target_is_held_out)
    return judge(evidence, target, list(inputs.notes.warnings))


def _read_rows(reader: Reader, task: Task, rows: list[Scored], bar: tqdm) -> list[RowReading]:
    def measure(index: int, log_probs: Tensor, labels: Tensor) -> RowReading:
        row, losses = rows[index], label_loss(log_probs, labels).cpu().numpy()
        reading = RowReading(task.eval[index].group, row.loss, float(losses.mean()), row.divergence(log_probs).item())
        if row.has_prompt:
            first = len(losses) - len(row.answer_ids)
            reading.opening_change = float((losses - row.token_losses)[first : first + OPENING_TOKENS].mean())
            reading.same_first_token = row.likeliest(first) == int(log_probs[first].topk(1).indices)
        return reading

    return reader.score(rows, measure, bar)


def _compare_answers(
    reader: Reader, task: Task, rows: list[Scored], indices: list[int], bar: tqdm
) -> list[AnswerPair]:
    decode, pairs = reader.objective.decode, []
    for index, new_ids in zip(indices, reader.answer([rows[index] for index in indices], bar), strict=True):
        row, new = rows[index], decode(new_ids)
        question = task.eval[index].question or decode(row.prompt_ids)
        protected = decode(row.answer_ids[: reader.objective.answer_room(row)])
        old = protected if row.old_answer is None else decode(row.old_answer.tolist())
        pairs.append(AnswerPair(question.strip(), old, new, collapse(question, new, [old, protected])))
    return pairs
