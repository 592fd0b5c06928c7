"""The new model as it ships: with its own tokenizer, chat template, processor and generation settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from operator import add
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from ..errors import InputError, is_out_of_memory, located, quoted
from ..modeling.differences import differences, processor_files
from ..modeling.generation import GREEDY, answers_alike, generation_settings
from ..modeling.loading import NO_PROCESSOR, ModelSource, pretrained
from ..modeling.precision import HALF
from ..objectives.capabilities import AS_SHIPPED, UNSAMPLED
from ..objectives.rows import Row, ScoredRow
from ..reference.answers import AnswerStore, is_cut
from ..reference.scorer import Scorer
from ..reference.scores import WHOLE_ANSWERS, HeldOut, Reference
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task
from .confirming import MOST_ANSWERS, CannotRun, StockPredictions
from .outputs import answered_rows
from .reencoding import Reencoder

_LENGTHS = {"max_new_tokens", "max_length"}
#: The new tokens that `generate` writes if nothing sets a length.
_DEFAULT_LENGTH = 20


class Shipment:
    """What a saved model brings besides its weights. The constructor refuses a model that cannot be compared.

    Args:
        old: The old model, if it can be loaded.
        old_generation: Otherwise its `generation_settings`, if it writes.

    Attributes:
        objective: The old model's, with the new model's tokenizer or processor.
        differences: How its files differ from the old model's.
        has_other_rows: Whether it gives some held-out row other tokens.
        generation: The `generation_settings` of the old model, and of the new one.
        as_shipped: The value of `AS_SHIPPED` that both models answer with, or `False` while greedy answers will do.
        source: The new model, in the precision that it is to be read in.
    """

    def __init__(
        self, inputs: Inputs, old: ModelSource | None, new: ModelSource, old_generation: dict[str, Any] | None = None
    ) -> None:
        self.inputs, self._old, self._old_source = inputs, inputs.objective, old
        args, writer = self._old.args, self._old.writer
        # Half precision can overflow, which float32 would hide.
        is_halved = old and new.config.dtype != old.config.dtype and new.config.dtype in HALF
        if is_halved and not (args.model_init_kwargs or {}).keys() & {"dtype", "torch_dtype"}:
            new = copy(new)
            new.init_kwargs = new.init_kwargs | {"dtype": new.config.dtype}
        self.source, self.objective, self.has_other_rows = new, self._old, False
        self.stock = StockPredictions(self._old, old, new)
        processor = new.processor(self._old.processor_class, **args.processor_kwargs or {})
        before = {"config.json": old.config.to_dict()} if old else {}
        after = {"config.json": new.config.to_dict()} if old else {}
        if processor is not None and self._old.processor is not None:
            before, after = before | processor_files(self._old.processor), after | processor_files(processor)
            if writer is not None and old and not _pads(processor) and _pads(old.processor(self._old.processor_class)):
                self.stock.failure = CannotRun(
                    "its tokenizer has lost its pad_token, so it cannot make a batch", False
                )
            with new.reading("a tokenizer or processor that reads the rows"), located(new.name):
                self.objective = self._old.with_processor(processor)
                self.has_other_rows = Reencoder(inputs, self.objective).check()
        elif self._old.processor is not None:
            new.mending = NO_PROCESSOR
            self.stock.notes.append("No tokenizer or processor is saved with the model, so the old one's was used.")
        self.generation: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self.as_shipped: bool | str = False
        if writer is not None:
            known = generation_settings(old.generation_config()) if old else old_generation or {}
            self.generation = known, generation_settings(new.generation_config())
            before[GENERATION_CONFIG_NAME], after[GENERATION_CONFIG_NAME] = self.generation
            self.as_shipped = not answers_alike(*self.generation, writer.end_ids)
            # A penalty or beams may change too few answers for a sample to show.
            if old and any(known.get(name, GREEDY[name]) != GREEDY[name] for name in GREEDY.keys() - {"do_sample"}):
                self.as_shipped = self.as_shipped or UNSAMPLED
        if new.compared_files is not None:
            before, after = ({name: one.get(name) for name in new.compared_files} for one in (before, after))
        self.differences = [*differences(before, after), *self._old.new_differences]
        self._has_lost_length = bool(self.generation[0].keys() & _LENGTHS) and not self.generation[1].keys() & _LENGTHS
        if self._has_lost_length:
            self.differences.append(f"its generation config has no length, so generate stops at {_DEFAULT_LENGTH}")

    @contextmanager
    def running(self, scorer: Scorer) -> Iterator[None]:
        """Have the scorer's model, the new one, read and answer as it ships. Raise `CannotRun` if that fails."""
        scorer.objective = self.objective
        if self._old.writer is not None:
            config = _ship(scorer.model, self.source)
            config.max_new_tokens = _DEFAULT_LENGTH if self._has_lost_length else config.max_new_tokens
            # Where the old model has only its greedy answers, what those left out and both ship with stays out.
            for name, value in GREEDY.items() if self._old_source is None else ():
                if self.generation[0].get(name) == self.generation[1].get(name):
                    setattr(config, name, value)
        try:
            yield
        except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, InputError) or is_out_of_memory(error) or not self.differences:
                raise
            raise CannotRun(
                f"{self.source.name}: it cannot be run as it ships ({quoted(error)}). It differs in: "
                f"{'; '.join(self.differences)}. Correct or undo that, and check again."
            ) from error

    def needs_own_answers(self, scorer: Scorer, old: HeldOut, prompts: list[Row]) -> bool:
        """Whether a sample shows that greedy answers are not what `generate` gives. If so, `as_shipped` is set."""
        if self.as_shipped or self._old.writer is None:
            return False
        count = min(MOST_ANSWERS, self._old.args.compared_answers)
        tasks: list[list[Row]] = [list(islice(rows, count)) for rows in (*old.tasks, old.target)]
        self.as_shipped = not self.stock.answers_agree(scorer, [*tasks, prompts]) and UNSAMPLED
        return bool(self.as_shipped)

    def held_out(self, old: HeldOut, reference: Reference | None = None) -> HeldOut:
        """Return the old model's scores on rows as the new model encodes them.

        With `reference`, the old model also answers by its own generation settings, if greedy answers will not do.
        """
        answers_again = reference.scorer if reference and self.as_shipped else None
        if answers_again and self._old_source:
            _ship(answers_again.model, self._old_source)
        tasks, target = self.inputs.tasks, self.inputs.target
        reencoder = Reencoder(self.inputs, self.objective)
        with located(self.source.name):
            reencoder.check_answers(chain(*old.tasks, (item.row for items in old.whole_answers for item in items)))

        def prepared(
            task: Task | None, items: list[Item], rows: Sequence[ScoredRow], most: int | None
        ) -> Sequence[ScoredRow]:
            if reference and answers_again:
                count = self._old.args.compared_answers if task else target.answer_count
                decoding = {AS_SHIPPED: self.as_shipped, "max_new_tokens": most}
                rows = answered_rows(answers_again, items, rows, count, decoding, _store(reference, decoding))
            if not self.has_other_rows:
                return rows
            return list(map(reencoder.scored, rows, reencoder.encoded(task, items)))

        def whole(task: Task, items: list[Item]) -> list[Item]:
            scored = [item.row for item in items if isinstance(item.row, ScoredRow)]
            rows = prepared(task, items, scored, self._old.args.whole_answer_tokens)
            return [replace(item, row=row) for item, row in zip(items, rows, strict=True)]

        def cut_given_answers(task: Task, rows: Sequence[ScoredRow], answered: Sequence[ScoredRow]) -> list[Item]:
            """Return the given-answer rows whose written answer was cut. Generation settings show only in writing."""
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
            tasks=answered,
            whole_answers=list(map(whole, tasks, map(add, old.whole_answers, given))),
        )


def _store(reference: Reference, decoding: dict[str, Any]) -> AnswerStore:
    """Return where the old model's answers by its own generation settings are kept, so that it writes them once."""
    scorer, objective = reference.scorer, reference.scorer.objective
    device = [scorer.accelerator.mixed_precision, scorer.accelerator.device.type]
    settings = [
        generation_settings(scorer.model.generation_config),
        objective.args.max_new_tokens,
        objective.max_length,
    ]
    key = [reference.old_model, objective.cache_key(list), device, settings, decoding]
    return AnswerStore(reference.folder, reference.write_folder, key)


def _pads(processor: Any) -> bool:
    return getattr(getattr(processor, "tokenizer", processor), "pad_token", None) is not None


def _ship(model: Any, source: ModelSource) -> Any:
    """Give a loaded model the generation config that stock `generate` reads, and return that."""
    inner = pretrained(model)
    if source.is_adapter:
        inner.generation_config = source.generation_config()
    if inner.config.is_encoder_decoder:  # The loss is to be of answers that start as written ones do.
        config = inner.generation_config
        start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        inner.config.decoder_start_token_id = inner.config.decoder_start_token_id if start is None else start
    return inner.generation_config
