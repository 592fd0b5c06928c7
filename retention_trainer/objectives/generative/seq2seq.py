"""Encoder-decoder models, such as T5 and BART. A row holds the prompt's tokens, then the answer's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto
from transformers.models.bart.modeling_bart import shift_tokens_right

from ...data.examples import Example
from ...data.files.lines import Record
from ...errors import InputError
from ..chat.turns import thought_fields, turns_to_learn
from ..rows import CUT, IGNORED, Output, Row, pad, to_device
from .base import Generative, require_answer


class Seq2Seq(Generative):
    name = "seq2seq"
    model_class = AutoModelForSeq2SeqLM
    model_types = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    is_encoder_decoder = True
    peft_task = "SEQ_2_SEQ_LM"

    @classmethod
    def accepts(cls, config: Any, model: Any) -> bool:
        return config.model_type in cls.model_types or config.is_encoder_decoder

    def encode(self, example: Example) -> Row | None:
        prompt = self.encode_prompt(example)
        if example.tokenised is not None:
            answer = [label for label in example.tokenised.get("labels") or () if label != IGNORED]
            if not answer:
                raise InputError('the row has no "labels". Tokenise its answer with text_target.')
        else:
            require_answer(example)
            _require_text_answer(example)
            answer = self._tokenise(example, text_target=example.messages[-1]["content"])
        if len(answer) > self.max_length:
            example.remarks.add(CUT)
        return prompt.with_answer(answer[: self.max_length])

    def encode_prompt(self, example: Example) -> Row:
        if (record := example.tokenised) is not None:
            mask = record.get("attention_mask") or [1] * len(record["input_ids"])
            ids = np.compress(mask, record["input_ids"])[: self.max_length].tolist()
            if sum(mask) > self.max_length:
                example.remarks.add(CUT)
        elif len(example.prompt) == 1:
            ids = self._tokenise(example, text=example.prompt[0]["content"])
        else:
            raise InputError('this model reads one prompt and writes one answer. Give "prompt" and "completion".')
        if not ids:
            raise InputError("the prompt has no tokens. Fill it in, or remove the row.")
        return Row.from_mask(ids, [False] * len(ids))

    def _tokenise(self, example: Example, **text: str) -> list[int]:
        tokenizer = self.require_tokenizer()
        ids = tokenizer(**text, verbose=False)["input_ids"]
        if len(ids) <= self.max_length:
            return ids
        example.remarks.add(CUT)
        # The tokenizer's own truncation keeps the end token.
        return tokenizer(**text, truncation=True, max_length=self.max_length)["input_ids"]

    def record(self, row: Row, training: bool) -> Record:
        return {"input_ids": row.prompt_ids, "labels": row.answer_ids}

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        masks = [record.get("attention_mask") or [1] * len(record["input_ids"]) for record in records]
        return {
            "input_ids": pad([record["input_ids"] for record in records], self.pad_id),
            "attention_mask": pad(masks, 0),
            "labels": pad([record["labels"] for record in records], IGNORED),
        }

    def for_outside_loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if "decoder_input_ids" in batch:
            return batch
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return {**batch, "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])}
        shifted = shift_tokens_right(batch["labels"], self.pad_id, model.config.decoder_start_token_id)
        return {**batch, "decoder_input_ids": shifted}

    def batch_size(self, batch: dict[str, Any]) -> int:
        return batch["input_ids"].numel() + batch["labels"].numel()

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        batch = self.collate([self.record(row, training=False) for row in rows])
        # The model makes its decoder's input from the labels, in its own way.
        inputs = {name: to_device(value, model.device) for name, value in batch.items()}
        logits, lengths = model(**inputs, use_cache=False).logits, (batch["labels"] != IGNORED).sum(1).tolist()
        return [
            self.output_of(row[:length], labels[:length])
            for row, labels, length in zip(logits, inputs["labels"].to(logits.device), lengths, strict=True)
        ]

    def prompt_batch(self, rows: Sequence[Row]) -> tuple[dict[str, Tensor], int]:
        batch = self.collate([self.record(row, training=False) for row in rows])
        del batch["labels"]
        return batch, 1  # The decoder's start token.


def _require_text_answer(example: Example) -> None:
    answer = example.messages[turns_to_learn(example)[-1]]
    if answer.get("tool_calls") or thought_fields(answer):
        raise InputError(
            'the answer has a thought or a tool call, and this model learns its text alone. Write them into "content".'
        )
