"""Signs, in the old model's own scores and answers, that a task will not be protected as the user means."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..objectives.chat.answer import CUT_THOUGHTS, are_cut_in_thought
from ..objectives.rows import ScoredRow
from ..run_warnings import RunWarnings
from ..tasks.roles import LEAST_ROWS_FORGOT
from ..tasks.task import Item, Task
from ..text import excerpt
from .scorer import Scorer

#: Given answers are far from the model's own if its loss on them exceeds its entropy by this, in nats a token.
FAR_FROM_MODEL = 0.5
REVIEWED_ANSWERS = 32
#: Validation rows look memorised if the old model's loss on them is under this share of its held-out loss.
MEMORISED_SHARE = 0.8
_MEMORISED = (
    "the old model's loss is far lower on the validation rows than on the held-out rows, as if it had been trained on "
    "them. Such rows hold while new ones are lost. Protect rows that it has not seen."
)


def review_answers(
    tasks: list[Task],
    items: list[list[Item]],
    scores: Sequence[Sequence[ScoredRow]],
    scorer: Scorer,
    warnings: RunWarnings,
) -> None:
    """Warn of given answers that the model would never write, and show some of its own.

    `items` has some rows of each task, and `scores` the old model's scores of those, or of the first of them.
    """
    pairs = list(zip(tasks, scores, strict=True))
    warnings.warn_about(
        [task.name for task, rows in pairs if not task.own_answers and not task.was_learnt and _is_far(rows)],
        "the given answers are far from what the old model would write, so their loss can hold, or even fall, "
        "while the model breaks. Set answers: model to protect the model's own answers.",
    )
    if (writer := scorer.objective.writer) is None:
        return
    stops, cut = writer.stop_ids(scorer.model), []
    answered = (one for one in zip(tasks, items, scores, strict=True) if one[0].own_answers and len(one[2]))
    for number, (task, prompts, rows) in enumerate(answered):
        sample = zip(prompts[:REVIEWED_ANSWERS], rows, strict=False)
        answers = [writer.as_written(row, row.answer_ids, stops, item.question, item.tools) for item, row in sample]
        cut += [task.name] * are_cut_in_thought(answers)
        if number < 4 and scorer.objective.args.process_index == 0:
            question, answer = answers[0].question, writer.decode(rows[0].answer_ids)
            print(excerpt(f"Protecting the old model's answers in {task.name}, such as:"), file=sys.stderr)
            asked = "(sampled with no prompt)" if task.is_sampled else repr(excerpt(question))
            print(f"  {asked}\n  -> {excerpt(answer)!r}", file=sys.stderr)
    warnings.warn_about(cut, f"{CUT_THOUGHTS}.")


def _is_far(rows: Sequence[ScoredRow]) -> bool:
    excess = [row.loss - row.entropy for row in rows if row.has_prompt]
    return bool(excess) and float(np.mean(excess)) > FAR_FROM_MODEL


def warn_of_memorised_rows(
    tasks: list[Task],
    validation: Sequence[Sequence[ScoredRow]],
    held_out: Sequence[Sequence[ScoredRow]],
    warnings: RunWarnings,
) -> None:
    """Advise the tasks whose validation rows the old model seems to know by heart."""
    losses: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    tolerances = {}
    for task, *roles in zip(tasks, validation, held_out, strict=True):
        tolerances[task.pool or task.name] = task.tolerance
        for found, rows in zip(losses[task.pool or task.name], roles, strict=True):
            found += [row.loss for row in rows]
    warnings.advise([name for name, pair in losses.items() if _is_memorised(*pair, tolerances[name])], _MEMORISED)


def _is_memorised(validation: list[float], held_out: list[float], tolerance: float) -> bool:
    if min(len(validation), len(held_out)) < LEAST_ROWS_FORGOT or not np.isfinite(validation + held_out).all():
        return False
    seen, unseen = np.array(validation), np.array(held_out)
    noise = np.hypot(*(sample.std(ddof=1) / np.sqrt(sample.size) for sample in (seen, unseen)))
    return seen.mean() < MEMORISED_SHARE * unseen.mean() and unseen.mean() - seen.mean() > max(3 * noise, tolerance)
