"""The new model as it ships: with its own tokenizer, chat template, processor and generation settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from operator import add
from typing import Any, Self

import torch

from ..errors import InputError, located
from ..modeling.differences import answers_alike, generation_settings, processor_differences
from ..modeling.loading import ModelSource
from ..objectives.capabilities import AS_SHIPPED
from ..objectives.rows import ScoredRow
from ..reference.answers import is_cut
from ..reference.scorer import Scorer
from ..reference.scores import WHOLE_ANSWERS, HeldOut
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task
from .outputs import answered_rows
from .reencoding import Reencoder

_LENGTHS = {"max_new_tokens", "max_length"}
#: The new tokens that `generate` writes if nothing sets a length.
_DEFAULT_LENGTH = 20


class Shipment:
    """What a saved model brings besides its weights. The constructor refuses a model that cannot be compared.

    Args:
        old_generation: The old model's `generation_settings`, if it writes.

    Attributes:
        objective: The old model's, with the new model's tokenizer or processor.
        differences: How that differs from the old model's.
        has_other_rows: Whether it gives some held-out row other tokens.
        answers_alike: Whether the two models' generation settings give the same answers.
        source: The new model, in the precision that it is to be read in.
    """

    def __init__(self, inputs: Inputs, new: ModelSource, old_generation: dict[str, Any] | None) -> None:
        self.inputs, self._old = inputs, inputs.objective
        processor = new.processor(self._old.processor_class, **self._old.args.processor_kwargs or {})
        if processor is None or self._old.processor is None:
            self.objective = self._old
            lacks = processor is None and self._old.processor is not None
            self.differences = ["no tokenizer or processor is saved with it, so the old model's is used"] * lacks
            self.has_other_rows = False
        else:
            with located(new.name):
                self.objective = self._old.with_processor(processor)
                rows = (item.row for task in inputs.tasks for item in task.held_out)
                self.objective.longest_row = max((len(row.input_ids) for row in rows), default=0)
                self.differences = [*processor_differences(self._old.processor, processor), *self._old.new_differences]
                self.has_other_rows = Reencoder(inputs, self.objective).check()
            if self.has_other_rows and not self.differences:
                self.differences = ["tokenizer or processor: it gives some held-out rows other tokens"]
        writer = self._old.writer
        before, after = old_generation or {}, generation_settings(new.generation_config()) if writer else {}
        self.answers_alike = writer is None or answers_alike(before, after, writer.end_ids)
        self._has_lost_length = bool(before.keys() & _LENGTHS) and not after.keys() & _LENGTHS
        if self._has_lost_length:
            self.differences.append(f"its generation config has no length, so generate stops at {_DEFAULT_LENGTH}")
        self.source = new

    @classmethod
    def of_saved_models(cls, inputs: Inputs, old: ModelSource, new: ModelSource) -> Self:
        """As the constructor, and the new model is read in its own precision if that is lower than the old one's."""
        self = cls(inputs, new, generation_settings(old.generation_config()) if inputs.objective.writer else None)
        # Half precision can overflow, which float32 would hide.
        if (dtype := new.config.dtype) != old.config.dtype and dtype in (torch.float16, torch.bfloat16):
            self.differences.append(f"dtype: from {old.config.dtype} to {dtype}".replace("torch.", ""))
            if not (asked := self._old.args.model_init_kwargs or {}).keys() & {"dtype", "torch_dtype"}:
                self.source = ModelSource(new.name, asked | {"dtype": dtype}, new.base)
        return self

    def adapt(self, model: Any) -> None:
        """Have the new model answer as its own `generate` would, where the run's settings would otherwise apply."""
        if self._has_lost_length:
            model.generation_config.max_new_tokens = _DEFAULT_LENGTH

    @contextmanager
    def running(self) -> Iterator[None]:
        """Refuse a model that fails on rows that the old one has read, if it ships with other settings."""
        try:
            yield
        except (ValueError, RuntimeError, IndexError) as error:
            if isinstance(error, InputError | torch.OutOfMemoryError) or (self.answers_alike and not self.differences):
                raise
            changes = "; ".join(self.differences + ["other generation settings"] * (not self.answers_alike))
            raise InputError(
                f"{self.source.name}: it cannot be run as it ships ({error}). It differs from the old model in: "
                f"{changes}. Correct or undo that, and check again."
            ) from error

    def held_out(self, old: HeldOut, old_scorer: Scorer | None = None) -> HeldOut:
        """Return the old model's scores on rows as the new model encodes them.

        With `old_scorer`, the old model also answers by its own generation settings, if the new one's differ.
        """
        answers_again = old_scorer if not self.answers_alike else None
        tasks, target = self.inputs.tasks, self.inputs.target
        reencoder = Reencoder(self.inputs, self.objective)
        with located(self.source.name):
            reencoder.check_answers(chain(*old.tasks, (item.row for items in old.whole_answers for item in items)))

        def prepared(
            task: Task | None, items: list[Item], rows: Sequence[ScoredRow], most: int | None
        ) -> Sequence[ScoredRow]:
            if answers_again:
                count = self._old.args.compared_answers if task else target.answer_count
                rows = answered_rows(answers_again, items, rows, count, {AS_SHIPPED: True, "max_new_tokens": most})
            if not self.has_other_rows:
                return rows
            return list(map(reencoder.scored, rows, reencoder.encoded(task, items)))

        def whole(task: Task, items: list[Item]) -> list[Item]:
            scored = [item.row for item in items if isinstance(item.row, ScoredRow)]
            rows = prepared(task, items, scored, self._old.args.whole_answer_tokens)
            return [replace(item, row=row) for item, row in zip(items, rows, strict=True)]

        def cut_given_answers(task: Task, rows: Sequence[ScoredRow], answered: Sequence[ScoredRow]) -> list[Item]:
            """A given answer's flips are read to its end, but what generation settings do shows only in writing."""
            if not answers_again or task.own_answers or (writer := self._old.writer) is None:
                return []
            stops, most = writer.stop_ids(answers_again.model), self._old.args.whole_answer_tokens
            return [
                replace(item, row=row)
                for item, row, one in zip(task.held_out, rows, answered, strict=True)
                if one.old_answer is not None
                and is_cut(one.old_answer.tolist(), writer.answer_room(row), stops, old.generation or {})
                and writer.answer_room(row, most or 1) > len(one.old_answer)
            ][:WHOLE_ANSWERS]

        answered = [prepared(task, task.held_out, rows, None) for task, rows in zip(tasks, old.tasks, strict=True)]
        given = map(cut_given_answers, tasks, old.tasks, answered)
        return replace(
            old,
            target=prepared(None, target.items, old.target, None),
            as_shipped=answers_again is not None,
            tasks=answered,
            whole_answers=list(map(whole, tasks, map(add, old.whole_answers, given))),
        )
