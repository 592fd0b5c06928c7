"""What a repair goes on learning: the user's rows, or the tuned model's answers to their prompts."""

import gc
from itertools import islice
from typing import Any

from accelerate import Accelerator

from ..data.sources import Source
from ..data.tally import Tally
from ..errors import InputError
from ..modeling.loading import ModelSource
from ..modeling.placement import loaded_for_scoring
from ..modeling.precision import can_keep_dtype
from ..objectives.base import Objective
from ..reference.scorer import Scorer
from ..run_warnings import RunWarnings
from ..tasks.reading import encoded, one_row, read, report_tally
from ..tasks.roles import sample

#: The most prompts that the tuned model answers. A repair seldom takes enough steps to use more.
MOST_PROMPTS = 1000
#: How many rows tell whether a file has prompts alone.
_SAMPLE = 100


def has_prompts_alone(source: Source | None, objective: Objective) -> bool:
    if source is None or objective.writer is None:
        return False
    return all(example.is_unanswered for example in islice(read(source, objective), _SAMPLE))


def with_answers(source: Source, tuned: ModelSource, objective: Objective, warnings: RunWarnings) -> Any:
    """Return token rows of a source's prompts, with the tuned model's answers to them."""
    writer = objective.writer
    assert writer is not None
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
    tuned.load_in(can_keep_dtype(tuned, args, objective.has_float_inputs))
    scorer = Scorer(loaded_for_scoring(lambda: objective.load(tuned), args, accelerator), objective, accelerator)
    with scorer.progress("Tuned model, the target's answers", len(prompts)) as bar:
        answers = scorer.answer(prompts, bar)
    del scorer
    gc.collect()
    return [objective.record(row.with_answer(ids), training=True) for row, ids in zip(prompts, answers, strict=True)]
