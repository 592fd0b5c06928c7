"""The held-out rows by the new model's tokenizer or processor, and the refusal of what cannot be compared."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from os.path import commonprefix

import numpy as np

from ..data.examples import Example
from ..errors import InputError, located
from ..objectives.base import Objective
from ..objectives.chat.turns import turns_to_learn
from ..objectives.rows import IGNORED, Row, ScoredRow
from ..tasks.inputs import Inputs
from ..tasks.protected import task_encoder
from ..tasks.reading import Encoder, given_answers
from ..tasks.task import Item, Task
from ..text import excerpt

_REMEDY = (
    "so the two models cannot be compared. Give both one template with chat_template_kwargs: {chat_template: ...}, "
    "set apply_chat_template: false, or save the new model with the old one's tokenizer."
)


class Reencoder:
    """Encodes the rows of `inputs` again with `new`, which is their objective with another processor."""

    def __init__(self, inputs: Inputs, new: Objective) -> None:
        self.inputs, self._old, self._new = inputs, inputs.objective, new

    def check_answers(self, rows: Iterable[Row]) -> None:
        """Refuse a tokenizer that decodes answers to other text, as it does once a token has become special."""
        old, new = self._old.writer, self._new.writer
        if old is None or new is None or old is new:
            return
        ends = {*old.end_ids, *new.end_ids}
        for row in rows:
            if old.decode(ids := [id_ for id_ in row.answer_ids if id_ not in ends]) != new.decode(ids):
                raise InputError(
                    f"its tokenizer turns the tokens of {excerpt(old.decode(ids))!r} into other "
                    "text, so the two models cannot be compared. Save it with the old one's special tokens."
                )

    def check(self) -> bool:
        """Return whether the new model gives any held-out row other tokens than the old one does."""
        parts = [*((task, task.held_out) for task in self.inputs.tasks), (None, self.inputs.target.items)]
        self._check_tokenised_rows()
        old, differs = self._old.writer, False
        for task, items in parts:
            for item, row in zip(items, self.encoded(task, items), strict=True):
                differs |= not (np.array_equal(row.input_ids, item.row.input_ids) and row.payload == item.row.payload)
                if old and item.example and _has_other_answer(item.row, row):
                    raise InputError(f"it gives the answer of {item.example.place} other tokens, {_REMEDY}")
        return differs

    def _check_tokenised_rows(self) -> None:
        """Refuse a change in how text is encoded if some rows have only tokens, since it would go unseen on them."""
        old, new = self._old.tokenizer, self._new.tokenizer
        if not hasattr(old, "get_vocab"):
            return
        keeps_template = (
            not getattr(self._old.processor, "chat_template", None)
            or "chat_template" in (self._old.args.chat_template_kwargs or {})
            or self._old.processor.chat_template == self._new.processor.chat_template
        )
        for task in self.inputs.tasks:
            for item in task.held_out:
                if len(item.row.input_ids) and (item.example is None or item.example.tokenised is not None):
                    text = old.decode(item.row.input_ids.tolist())
                    if not keeps_template or old.encode(text, verbose=False) != new.encode(text, verbose=False):
                        raise InputError(
                            f'its tokenizer or template encodes text in another way, and the rows of "{task.name}" '
                            "are tokens. Give them as text, or save the new model with the old one's tokenizer."
                        )

    def encoded(self, task: Task | None, items: list[Item]) -> Iterator[Row]:
        """Yield each item's row by the new model's tokenizer. One long text may have given several items."""
        encoder: Callable[[Objective], Encoder] = partial(task_encoder, task) if task else _target_encoder
        for _, together in groupby(items, lambda item: id(item.example)):
            first, *others = together
            if (example := first.example) is None:
                yield from (item.row for item in (first, *others))
                continue
            with located(example.place):
                rows = encoder(self._new)(example)
            windows = [row.input_ids.tobytes() for row in encoder(self._old)(example)] if len(rows) > 1 else []
            if not rows or len(rows) != max(len(windows), 1):
                raise InputError(f"it cuts {example.place} elsewhere at max_length, {_REMEDY}")
            for item in (first, *others):
                row = rows[windows.index(item.row.input_ids.tobytes()) if windows else 0]
                yield self._as_used(example, item.row, row)

    def _as_used(self, example: Example, old: Row, new: Row) -> Row:
        """Return `new`, or its prompt alone if encoding the answer with it did what never happens in use.

        A template may open a turn otherwise than it writes a finished one, a normaliser may rewrite the answer's
        words, and a space that ends the prompt may join the answer's first word. In use the prompt is encoded alone,
        and the old tokens can follow it.
        """
        writer, old_writer = self._new.writer, self._old.writer
        if writer is None or old_writer is None or not old.has_prompt or not len(new.supervised):
            return new
        for asked in _questions(example):
            if (old_prompt := old_writer.encode_prompt(asked)) is not None:
                break
        else:
            return new
        if (prompt := writer.encode_prompt(asked)) is None:
            raise InputError(f"its prompt for {example.place} leaves no room for an answer at max_length, {_REMEDY}")
        # A gap that the old template has too is no change, and the old model was scored across it.
        if any(gap := _gap(prompt, new)) and gap != _gap(old_prompt, old):
            return prompt
        if old.answer_ids == new.answer_ids:
            return new
        texts = [writer.decode(row.answer_ids) for row in (old, new)]
        if commonprefix(texts) not in texts:
            return prompt
        if not _has_other_answer(old, new):
            return new
        text = writer.decode(prompt.with_answer(old.answer_ids).input_ids.tolist())
        return prompt if writer.decode(new.input_ids.tolist()).startswith(text) else new

    def scored(self, old: ScoredRow, new: Row) -> ScoredRow:
        """Return the row `new`, with the old model's scores of the same answer."""
        if (writer := self._new.writer) is not None:
            old_answer = old.old_answer
            if not len(new.supervised):  # A prompt alone, which gets the old row's last answer.
                answer = old.answer_ids
                old = old.only(np.flatnonzero(old.supervised >= old.answer_start))
                old_answer = np.array(answer, dtype=np.int32) if old_answer is None else old_answer
                if self._old.writer and answer[-1] in set(self._old.writer.end_ids) - set(writer.end_ids):
                    answer = answer[:-1] or answer  # The generated answers show whether it stops in its own way.
                new = new.with_answer(answer[: writer.answer_room(new, len(answer))])
            shared = max(_shared_tokens(old, new), 1)
            old = replace(old.only(np.arange(shared)), old_answer=old_answer)
            labels = new.labels.copy()
            labels[new.supervised[shared:]] = IGNORED
            new = replace(new, labels=labels)
        elif len(new.labels) != len(old.labels):  # A tagger's loss is compared token by token.
            return old
        return replace(old, input_ids=new.input_ids, labels=new.labels, payload=new.payload)


def _questions(example: Example) -> list[Example]:
    """Return the example up to each answer that has a loss and a prompt, the last first. Media stay with all turns."""
    if example.payload is not None or len(example.messages) in (0, 2):  # A lone answer may be empty, as T5's may.
        return [example]
    return [replace(example, messages=example.messages[: at + 1]) for at in reversed(turns_to_learn(example)) if at]


def _gap(prompt: Row, row: Row) -> list[list[int]]:
    """Return the tokens of a prompt that is encoded alone, and of the prompt in a whole row, from where they part."""
    both = [prompt.prompt_ids, row.prompt_ids]
    return [ids[len(commonprefix(both)) :] for ids in both]


def _shared_tokens(old: Row, new: Row) -> int:
    """Return how far two rows' answers have the same tokens. Another template may end them otherwise, or sooner."""
    return len(commonprefix([row.labels[row.supervised].tolist() for row in (old, new)]))


def _has_other_answer(old: Row, new: Row) -> bool:
    return 2 * _shared_tokens(old, new) < min(len(old.supervised), len(new.supervised))


def _target_encoder(objective: Objective) -> Encoder:
    return partial(given_answers, objective)
