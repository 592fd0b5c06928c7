"""From a text or a conversation to a causal language model's tokens and labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from math import ceil
from typing import Any, Self

import numpy as np
from torch import Tensor

from ...config import RetentionConfig
from ...data.examples import Example
from ...errors import InputError
from ..chat.spans import supervised_spans
from ..chat.template import ChatTemplate
from ..rows import CUT, IGNORED, Row
from .base import Generative, require_answer

#: TRL's names for the columns that mark the supervised tokens of a tokenised row.
_MASK_COLUMNS = ("completion_mask", "assistant_masks")


class CausalEncoding(Generative):
    """Encodes rows for a causal model. The user's collator, if there is one, makes the labels of tokenised rows."""

    template_class = ChatTemplate

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        self.chat = self._chat_template()
        #: Whether a prompt keeps the EOS that the tokenizer puts after any text.
        self._closes_prompts = False
        self._text_config = model_config and model_config.get_text_config()

    @property
    def start_id(self) -> int | None:
        if self.chat is not None:
            return None
        # A model with no BOS was trained on texts that EOS parts, so a new one begins after that.
        for name in ("bos_token_id", "eos_token_id"):
            for owner in (self.tokenizer, self._text_config):
                if isinstance(token := getattr(owner, name, None), int) and token >= 0:
                    return token
        return self.tokenizer and next(reversed(self.tokenizer.encode("\n", add_special_tokens=False)), None)

    def _chat_template(self) -> ChatTemplate | None:
        kwargs = self.args.chat_template_kwargs or {}
        has_template = getattr(self.processor, "chat_template", None) or "chat_template" in kwargs
        return self.template_class(self.processor, self.tokenizer, kwargs) if has_template else None

    def with_processor(self, processor: Any) -> Self:
        other = super().with_processor(processor)
        other.chat = other._chat_template()
        if other.chat and self.chat and self.chat.date:
            other.chat.set_date(self.chat.date)
        # If only the new tokenizer appends EOS, prompts keep it: code written for the old model does not strip it.
        other._closes_prompts = _appends_eos(other.tokenizer) and not _appends_eos(self.tokenizer)
        return other

    def encode(self, example: Example) -> Row | None:
        """Return the row with its answers supervised, or `None` if `max_length` leaves none of them."""
        if example.messages:
            require_answer(example)
        if example.tokenised is not None:
            row = self._from_tokens(example.tokenised)
        elif example.text is not None:
            row = self._join("", example.text)
        elif chat := self._template_for(example):
            row = self._from_turns(chat, self._unmarked(example))
        else:
            row = self._join(example.messages[0]["content"], example.messages[1]["content"])
        if len(row) > self.max_length:
            example.remarks.add(CUT)
        return self.shortened(row)

    def windows(self, example: Example) -> list[Row]:
        rows = super().windows(example)
        if not rows or example.text is None or CUT not in example.remarks:
            return rows
        example.remarks.remove(CUT)
        ids = self._join("", example.text).input_ids
        has_bos = ids[0] == self.tokenizer.bos_token_id
        rows = []
        # Nothing predicts a row's first token, so each window opens with one more: BOS, or the token before it.
        for positions in np.array_split(np.arange(1, len(ids)), ceil((len(ids) - 1) / (self.max_length - 1))):
            window = ids[positions].tolist()
            rows.append(Row.of([ids[0 if has_bos else positions[0] - 1], *window], [IGNORED, *window]))
        return rows

    def encode_prompt(self, example: Example) -> Row | None:
        if example.tokenised is not None:
            row = self._from_tokens(example.tokenised)
            ids = row.prompt_ids if row.has_prompt else []
        elif not example.prompt:
            ids = []
        elif chat := self._template_for(example):
            turns = self._unmarked(example).prompt
            ids, _ = self._tokenise(chat.render(turns, example.template_inputs, open_turn=True), False)
        else:
            ids, _ = self._tokenise(example.prompt[0]["content"], add_special_tokens=True)
            ids = ids[:-1] if ids[-1] == self.tokenizer.eos_token_id and not self._closes_prompts else ids
        if not ids:
            raise InputError('answers: model needs a prompt, and this row has none. Give it as "prompt".')
        return Row.from_mask(ids, [False] * len(ids)) if len(ids) < self.max_length else None

    def _template_for(self, example: Example) -> ChatTemplate | None:
        if example.from_strings:
            return self.chat if self.args.apply_chat_template else None
        if self.chat is None:
            raise InputError(
                "the row is a conversation, but the tokenizer has no chat template. Use an instruction-tuned model, "
                "or give a Jinja template with chat_template_kwargs: {chat_template: ...}."
            )
        return self.chat

    def _tokenise(self, text: str, add_special_tokens: bool) -> tuple[list[int], list[tuple[int, int]]]:
        tokenizer = self.require_tokenizer()
        has_bos = bool(tokenizer.bos_token) and text.lstrip().startswith(tokenizer.bos_token)
        encoding = tokenizer(
            text, add_special_tokens=add_special_tokens and not has_bos, return_offsets_mapping=True, verbose=False
        )
        return encoding["input_ids"], encoding["offset_mapping"]

    def _end_token(self, text: str) -> str:
        """Return the end token that the text ends in, white space aside, or "" if it ends in none."""
        tokens = self.require_tokenizer().convert_ids_to_tokens(self.end_ids)
        return next(filter(text.rstrip().endswith, tokens), "")

    def _unmarked(self, example: Example) -> Example:
        """Take typed start and end tokens out of the turns, since the chat template writes its own."""
        turns, start = [dict(turn) for turn in example.messages], self.require_tokenizer().bos_token
        for turn in turns:
            if not isinstance(text := turn.get("content"), str):
                continue
            if start and turn is turns[0] and text.lstrip().startswith(start):
                text = turn["content"] = text.lstrip().removeprefix(start)
            if turn["role"] == "assistant" and (end := self._end_token(text)) and text.strip() != end:
                turn["content"] = text.rstrip().removesuffix(end)
        return replace(example, messages=turns)

    def _from_turns(self, chat: ChatTemplate, example: Example) -> Row:
        text = chat.render(example.messages, example.template_inputs)
        ids, offsets = self._tokenise(text, add_special_tokens=False)
        if len(ids) > self.max_length:
            example.remarks.add(CUT)
        del ids[self.max_length :], offsets[self.max_length :]
        # Finding a turn may render the whole conversation again, so those past the cut are not looked for.
        starts, ends = np.fromiter(chain.from_iterable(offsets), int).reshape(-1, 2).T
        cut = int(ends.max(initial=0))
        supervised = np.zeros(len(ids), dtype=bool)
        for start, end in supervised_spans(chat, text, example, cut):
            supervised |= (starts < end) & (ends > start)
        return Row.from_mask(ids, supervised)

    def _join(self, prompt: str, completion: str) -> Row:
        has_ended = bool(self._end_token(completion))
        completion = completion.rstrip() if has_ended else completion
        # Tokenised together, as the model would meet them. A token that spans the boundary is the answer's.
        ids, offsets = self._tokenise(prompt + completion, add_special_tokens=True)
        if has_ended and offsets[-1][0] == offsets[-1][1]:  # The tokenizer has appended its own.
            del ids[-1], offsets[-1]
        first = next((index for index, (_, end) in enumerate(offsets) if end > len(prompt)), len(ids))
        if prompt and self._closes_prompts:
            ids.insert(first, self.tokenizer.eos_token_id)
            first += 1
        if not has_ended and self.tokenizer.eos_token_id not in (None, *ids[-1:]):
            ids.append(self.tokenizer.eos_token_id)
        return Row.from_mask(ids, [index >= first for index in range(len(ids))])

    def _from_tokens(self, given: Mapping[str, Any]) -> Row:
        record = dict(given)
        if self.user_collator is not None:
            tokens = {name: value for name, value in record.items() if isinstance(value, list) and value}
            batch = self.user_collator([{name: value for name, value in tokens.items() if isinstance(value[0], int)}])
            record = {name: value[0].tolist() for name, value in batch.items() if isinstance(value, Tensor)}
        elif len(record.get("seq_lengths") or ()) > 1 or (record.get("position_ids") or []).count(0) > 1:
            raise InputError("the row is packed, and would lose its boundaries. Unpack it, or pass its data_collator.")
        ids = record["input_ids"]
        columns = {
            name: record[name]
            for name in ("input_ids", "labels", "attention_mask", *_MASK_COLUMNS)
            if record.get(name) is not None
        }
        for name, values in columns.items():
            if not isinstance(values, list) or len(values) != len(ids) or not all(isinstance(v, int) for v in values):
                raise InputError(f'"{name}" must be a list with one whole number for each token. Tokenise it again.')
        labels = np.array(columns.get("labels", ids), dtype=np.int32)
        for name in columns.keys() & _MASK_COLUMNS:
            labels[np.logical_not(columns[name])] = IGNORED
        real = np.array(columns.get("attention_mask", [True] * len(ids)), dtype=bool)
        return Row(np.array(ids, dtype=np.int32)[real], labels[real])

    @property
    def end_ids(self) -> list[int]:
        if self.chat is None:
            return super().end_ids
        return [*self.chat.stops.values(), *super().end_ids]


def _appends_eos(tokenizer: Any) -> bool:
    return tokenizer is not None and tokenizer("a")["input_ids"][-1:] == [tokenizer.eos_token_id]
