"""Causal language models: next-token loss on the answer's tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import RetentionConfig
from ..data.columns import Example
from ..data.files import Record
from ..errors import InputError
from .chat import ChatTemplate

IGNORED = -100
#: TRL's names for the columns that mark the supervised tokens of a tokenised row.
_MASK_COLUMNS = ("completion_mask", "assistant_masks")


@dataclass
class Row:
    """A tokenised row. `labels[i]` is `input_ids[i]` where that token is supervised, and `IGNORED` elsewhere."""

    input_ids: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.input_ids)

    @classmethod
    def from_mask(cls, input_ids: Sequence[int], supervised: Sequence[bool]) -> "Row":
        ids = np.array(input_ids, dtype=np.int32)
        return cls(ids, np.where(supervised, ids, IGNORED).astype(np.int32))

    @property
    def supervised(self) -> np.ndarray:
        """Positions that carry a loss. The first token never does: nothing predicts it."""
        return np.flatnonzero(self.labels[1:] != IGNORED) + 1

    @property
    def answer_start(self) -> int:
        """Where the last answer begins, or the length of a prompt that has none. A plain text is all answer."""
        positions = self.supervised
        if not len(positions):
            return len(self)
        return int(positions[np.flatnonzero(np.diff(positions, prepend=-1) > 1)[-1]])

    @property
    def has_prompt(self) -> bool:
        return self.answer_start > 1

    @property
    def prompt_ids(self) -> list[int]:
        return self.input_ids[: self.answer_start].tolist()

    @property
    def answer_ids(self) -> list[int]:
        return self.input_ids[self.supervised[self.supervised >= self.answer_start]].tolist()

    def with_answer(self, answer: list[int]) -> "Row":
        prompt = self.prompt_ids
        return Row.from_mask(prompt + answer, [False] * len(prompt) + [True] * len(answer))


class CausalLM:
    """Encodes, scores and answers rows for a causal language model.

    Args:
        tokenizer: May be `None` if all the data is tokenised.
        model_config: Gives the longest input that the model can read.
        args: Gives the lengths and the chat template's settings.
        collator: The user's own, which is then what makes the labels of tokenised rows.
    """

    def __init__(
        self, tokenizer: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        self.tokenizer, self.args, self.user_collator = tokenizer, args, collator
        text_config = model_config and model_config.get_text_config()
        limits = (args.max_length, getattr(text_config, "max_position_embeddings", None))
        self.max_length = min((limit for limit in limits if limit), default=2**31)
        has_template = getattr(tokenizer, "chat_template", None) or "chat_template" in (
            args.chat_template_kwargs or {}
        )
        self.chat = ChatTemplate(tokenizer, args.chat_template_kwargs) if has_template else None
        self.pad_id = getattr(tokenizer, "pad_token_id", None) or getattr(tokenizer, "eos_token_id", None) or 0

    def encode(self, example: Example) -> Row | None:
        """Return the row with its answers supervised, or `None` if `max_length` leaves none of them."""
        if example.tokenised is not None:
            row = self._from_tokens(example.tokenised)
        elif example.text is not None:
            row = self._join("", example.text)
        elif all(turn["role"] != "assistant" for turn in example.messages[example.first_supervised :]):
            raise InputError(
                'no answer to learn. Add a "completion" or an assistant turn, or map the column that holds it with '
                "columns. For a protected task, answers: model has the old model answer."
            )
        elif chat := self._template_for(example):
            text, spans = chat.assistant_spans(example.messages, example.tools, example.first_supervised)
            ids, offsets = self._tokenise(text, add_special_tokens=False)
            row = Row.from_mask(ids, [any(a < end and b > start for start, end in spans) for a, b in offsets])
        else:
            row = self._join(example.messages[0]["content"], example.messages[1]["content"])
        row = Row(row.input_ids[: self.max_length], row.labels[: self.max_length])
        return row if len(row.supervised) else None

    def encode_prompt(self, example: Example) -> Row | None:
        """Return the prompt, ready to be answered, or `None` if `max_length` leaves no room for an answer."""
        if example.tokenised is not None:
            row = self._from_tokens(example.tokenised)
            ids = row.prompt_ids if row.has_prompt else []
        elif not example.prompt:
            ids = []
        elif chat := self._template_for(example):
            ids, _ = self._tokenise(chat.render(example.prompt, example.tools, open_turn=True), False)
        else:
            ids, _ = self._tokenise(example.prompt[0]["content"], add_special_tokens=True)
            ids = ids[:-1] if ids[-1] == self.tokenizer.eos_token_id else ids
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
        if self.tokenizer is None:
            raise InputError("the row is text, and there is no tokenizer. Pass one as processing_class.")
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        encoding = self.tokenizer(
            text, add_special_tokens=add_special_tokens and not has_bos, return_offsets_mapping=True, verbose=False
        )
        return encoding["input_ids"], encoding["offset_mapping"]

    def _join(self, prompt: str, completion: str) -> Row:
        # Tokenised together, as the model would meet them. A token that spans the boundary is the answer's.
        ids, offsets = self._tokenise(prompt + completion, add_special_tokens=True)
        first = next((index for index, (_, end) in enumerate(offsets) if end > len(prompt)), len(ids))
        if self.tokenizer.eos_token_id not in (None, *ids[-1:]):
            ids.append(self.tokenizer.eos_token_id)
        return Row.from_mask(ids, [index >= first for index in range(len(ids))])

    def _from_tokens(self, record: Record) -> Row:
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

    def check_collator_pads_labels(self) -> None:
        if self.user_collator is None:
            return
        try:
            self.user_collator([{"input_ids": [0] * length, "labels": [0] * length} for length in (2, 3)])
        except (ValueError, KeyError) as error:
            raise InputError(
                "data_collator: it cannot pad the input_ids and labels that raw rows become. Leave it out, use "
                "DataCollatorForSeq2Seq, or tokenise the rows for it."
            ) from error

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        """Pad the target's rows into a batch. Padding goes by position, so an end token that pads is learnt."""
        return self._batch([Row(np.array(record["input_ids"]), np.array(record["labels"])) for record in records])

    def _batch(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return {
            "input_ids": _pad([row.input_ids for row in rows], self.pad_id),
            "attention_mask": _pad([np.ones(len(row)) for row in rows], 0),
            "labels": _pad([row.labels for row in rows], IGNORED),
        }

    def log_probs(self, model: Any, rows: Sequence[Row]) -> list[tuple[Tensor, Tensor]]:
        """Return each row's log-probabilities, shape (positions, vocabulary), and labels, where it is supervised."""
        batch = {name: value.to(model.device) for name, value in self._batch(rows).items()}
        next_labels = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=IGNORED)
        keep = next_labels != IGNORED
        # The head is the largest layer of a small model, and most positions are prompt or padding.
        hook = model.get_output_embeddings().register_forward_pre_hook(
            lambda _, args: (args[0][:, -keep.shape[1] :][keep.to(args[0].device)][None],)
        )
        try:
            logits = model(**batch, use_cache=False).logits[0]
        finally:
            hook.remove()
        counts = keep.sum(1).tolist()
        labels = next_labels[keep].to(logits.device).split(counts)
        return list(zip(logits.float().log_softmax(-1).split(counts), labels, strict=True))

    def answer_room(self, row: Row) -> int:
        return min(self.args.max_new_tokens, self.max_length - row.answer_start)

    def generate(self, model: Any, rows: Sequence[Row]) -> list[list[int]]:
        """Return the model's greedy answer to each row's prompt, with its end token if it wrote one."""
        prompts, stops = [row.prompt_ids for row in rows], self.stop_ids(model)
        input_ids = _pad(prompts, self.pad_id, side="left").to(model.device)
        output = model.generate(
            input_ids=input_ids,
            attention_mask=_pad([[1] * len(prompt) for prompt in prompts], 0, side="left").to(model.device),
            max_new_tokens=min(map(self.answer_room, rows)),
            max_length=None,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=stops or None,
            pad_token_id=self.pad_id,
            use_cache=True,
        )
        answers = output[:, input_ids.shape[1] :].tolist()
        return [ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), None)] for ids in answers]

    def stop_ids(self, model: Any) -> list[int]:
        configured = model.generation_config.eos_token_id
        stops = {getattr(self.tokenizer, "eos_token_id", None)}
        stops.update(configured if isinstance(configured, list) else [configured])
        if self.chat is not None:
            stops.update(
                id_ for token, id_ in self.tokenizer.get_added_vocab().items() if self.chat.turn_end.endswith(token)
            )
        return sorted(stop for stop in stops if stop is not None)

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()


def _pad(sequences: Sequence[Any], value: int, side: str = "right") -> Tensor:
    tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
