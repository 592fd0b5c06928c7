"""Classifiers of a text, or of a pair of texts. A row's payload is its token types, a byte each."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import datasets
import numpy as np
import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.auto import modeling_auto
from transformers.utils import find_labels

from ...config import RetentionConfig
from ...data.columns.labelled import LABEL, LabelReader, labelled_text
from ...data.columns.pairs import preference
from ...data.examples import Cells, Example
from ...data.files.lines import Record
from ...errors import InputError, UnusableRow
from ...modeling.loading import pretrained
from ..rows import Row, pad
from ..target_hooks import TOKENS
from .base import Classification
from .problem import REGRESSION
from .scores import is_preference


class TextClassification(Classification):
    name = "text_classification"
    model_class = AutoModelForSequenceClassification
    model_types = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    architecture = "ForSequenceClassification"
    peft_task = "SEQ_CLS"
    features: ClassVar = {"input_ids": TOKENS, "token_type_ids": TOKENS, "labels": datasets.Value("int64")}

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        # RoBERTa reads two tokens fewer than it has positions, which only its tokenizer knows.
        self.max_length = min(self.max_length, getattr(processor, "model_max_length", self.max_length))
        configs = (model_config and model_config.get_text_config(), model_config)
        ids = [getattr(config, "pad_token_id", None) for config in configs]
        ids += [getattr(processor, name, None) for name in ("pad_token_id", "eos_token_id")]
        self.pad_id = next((id_ for id_ in ids if id_ is not None), 0)
        # XLNet classifies by the last position, even if that is padding.
        self.padding_side = "left" if getattr(model_config, "summary_type", None) == "last" else "right"

    def read_input(self, cells: Cells, label_of: LabelReader) -> Example:
        is_query = cells.has_column("positive", "passage") and not (cells.has_column(*LABEL) or cells.label_columns)
        if is_query and "positive" not in cells.binary_columns():  # It may also be the column of a class.
            raise InputError('a pair of texts with no "label". To train an embedding model, set objective: embedding.')
        return preference(cells) if cells.has_column("chosen") else labelled_text(cells, label_of)

    def encode(self, example: Example, old_only: bool = False) -> Row:
        if not example.parts:
            return super().encode(example, old_only)
        if self.problem is None or len(self.classes.names) != 1:
            raise InputError('"chosen" and "rejected" need a model that gives one score. Give texts and labels.')
        chosen, rejected = map(self._side, example.parts)
        return Row.of(chosen + rejected, [len(chosen)])

    def encode_unlabelled(self, example: Example) -> list[Row]:
        """Return the example's rows: one for each side of a preference, whose score is kept."""
        return [Row.of(self._side(side)) for side in example.parts] or super().encode_unlabelled(example)

    def _side(self, side: Any) -> list[int]:
        """Return the tokens of one side of a preference, as TRL's `RewardTrainer` makes them."""
        tokenizer = self.require_tokenizer()
        if isinstance(side, str):
            ids = tokenizer(side.removesuffix(end := tokenizer.eos_token or "") + end, verbose=False)["input_ids"]
        elif tokenizer.chat_template or "chat_template" in (self.args.chat_template_kwargs or {}):
            ids = tokenizer.apply_chat_template(side, return_dict=True, **self.args.chat_template_kwargs or {})[
                "input_ids"
            ]
        else:
            raise InputError("the row is a conversation, and the tokenizer has no chat template. Give it as texts.")
        if len(ids) > self.max_length:
            raise UnusableRow(f"it has more than {self.max_length:,} tokens, and a score is of the whole text.")
        return ids

    def inputs_of(self, row: Row) -> list[Row]:
        if self.problem is None or self.problem.problem_type != REGRESSION or not is_preference(row):
            return [row]
        return [Row.of(ids.tolist()) for ids in np.split(row.input_ids, row.labels)]

    def encode_input(self, example: Example) -> Row:
        tokens = example.tokenised or self.require_tokenizer()(example.text, example.text_pair, verbose=False)
        if np.count_nonzero(tokens.get("attention_mask") or np.ones(len(tokens["input_ids"]))) > self.max_length:
            example.remarks.add(f"the text is cut to {self.max_length:,} tokens, by max_length or the model's limit.")
            # The tokenizer's own truncation keeps the end token and both texts.
            tokens = example.tokenised or self.tokenizer(
                example.text, example.text_pair, truncation=True, max_length=self.max_length
            )
        real = np.flatnonzero(tokens.get("attention_mask") or np.ones(len(tokens["input_ids"])))[: self.max_length]
        if not len(real):
            raise InputError("the text has no tokens. Fill it in, or remove the row.")
        types = np.array(tokens.get("token_type_ids") or np.zeros(len(tokens["input_ids"])), np.uint8)[real]
        return Row.of(np.array(tokens["input_ids"])[real].tolist(), payload=types.tobytes() if types.any() else b"")

    def input_record(self, row: Row, training: bool) -> Record:
        types = list(row.payload or bytes(len(row)))
        return {"input_ids": row.input_ids.tolist(), "token_type_ids": types}

    def input_of(self, record: Record) -> Row:
        types = record.get("token_type_ids", ())
        return Row.of(record["input_ids"], payload=bytes(types) if any(types) else b"")

    def check_collator(self) -> None:
        """Refuse the user's collator unless rows have one class, whose records suit any collator that pads tokens."""
        if self.problem is not None:
            super().check_collator()

    def collate_inputs(self, records: list[Record]) -> dict[str, torch.Tensor]:
        padded = partial(pad, side=self.padding_side)
        batch = {
            "input_ids": padded([record["input_ids"] for record in records], self.pad_id),
            "attention_mask": padded([[1] * len(record["input_ids"]) for record in records], 0),
        }
        if any(any(record.get("token_type_ids", ())) for record in records):  # Some models take no `token_type_ids`.
            batch["token_type_ids"] = padded([record["token_type_ids"] for record in records], 0)
        return batch

    def adapt(self, model: Any) -> None:
        super().adapt(model)
        # A decoder classifies by the last token that is not padding, so it needs the pad id.
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = self.pad_id
        self.adapt_processor(self.processor)
        if "labels" not in find_labels(type(pretrained(model))):  # Qwen3.5 takes them among its `**kwargs`.
            self.args.label_names = self.args.label_names or ["labels"]

    def adapt_processor(self, processor: Any) -> None:
        # Only an added token may be the pad token. An ordinary one would become special, and be split out of words.
        if self.pad_id in getattr(processor, "added_tokens_decoder", ()) and processor.pad_token_id != self.pad_id:
            processor.pad_token = processor.convert_ids_to_tokens(self.pad_id)

    def show_input(self, row: Row) -> str:
        ids = row.input_ids.tolist()
        return self.processor.decode(ids) if self.processor else str(ids)
