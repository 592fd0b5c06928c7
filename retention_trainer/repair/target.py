"""What a repair goes on learning: the user's rows, the tuned model's answers to their prompts, or nothing."""

import gc
from itertools import islice
from typing import Any

from accelerate import Accelerator

from ..data.files.lines import Record
from ..data.sources import Source
from ..data.tally import Tally
from ..errors import InputError
from ..modeling.loading import ModelSource
from ..objectives.base import Objective
from ..reference.scorer import Scorer
from ..run_warnings import RunWarnings
from ..tasks.reading import encoded, one_row, read, report_tally
from ..tasks.roles import sample
from ..tasks.task import Task

#: The most prompts that the tuned model answers. A repair seldom takes enough steps to use more.
MOST_PROMPTS = 1000
#: How many rows tell whether a file has prompts alone.
_SAMPLE = 100


def with_answers(source: Source | None, tuned: ModelSource, objective: Objective, warnings: RunWarnings) -> Any:
    """Return `source` or, if it has prompts alone, token rows with the tuned model's answers to them."""
    if source is None or (writer := objective.writer) is None:
        return source
    if not all(example.is_unanswered for example in islice(read(source, objective), _SAMPLE)):
        return source
    examples = sample(read(source, objective, tally=(tally := Tally(source.label))), MOST_PROMPTS)[""]
    if tally.rows > MOST_PROMPTS:
        warnings.say(f"{source.label}: the tuned model answers {MOST_PROMPTS:,} of its {tally.rows:,} prompts.")
    pairs = encoded("the target", examples, lambda one: one_row(writer.encode_prompt, one), tally, objective, warnings)
    prompts, args = [row for _, row in pairs], objective.args
    report_tally(tally, warnings)
    if any(row.payload for row in prompts):
        raise InputError(
            f"{source.label}: prompts with images or audio need their answers. Add them, or leave out train."
        )
    accelerator = Accelerator(cpu=args.use_cpu, mixed_precision=args.mixed_precision)
    model = objective.load(tuned)
    scorer = Scorer(model if hasattr(model, "hf_device_map") else model.to(accelerator.device), objective, accelerator)
    with scorer.progress("Tuned model, the target's answers", len(prompts)) as bar:
        answers = scorer.answer(prompts, bar)
    del model, scorer
    gc.collect()
    return [objective.record(row.with_answer(ids), training=True) for row, ids in zip(prompts, answers, strict=True)]


def placeholder_rows(tasks: list[Task], objective: Objective, count: int) -> list[Record]:
    """Return rows for `Trainer` to iterate over where there is no target. They give no gradient."""
    row = tasks[0].repair[0].row
    if tasks[0].own_answers and objective.writer:
        row = row.with_answer(row.prompt_ids[-1:] * objective.writer.answer_room(row))
    return [objective.record(row, training=False)] * count
