"""Causal language models: next-token loss on the answer's tokens."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.models.auto import modeling_auto
from transformers.trainer_pt_utils import LabelSmoother

from ...config import sharding
from ...data.files.lines import Record
from ..losses import TOP_CLASSES
from ..rows import IGNORED, Output, Row, pad, to_device
from .base import CUT_TOKEN
from .causal_encoding import CausalEncoding
from .head import chunk_positions, has_known_logits, head_at, next_labels, read_in_chunks, text_config
from .unmasked import without_mask


class NextTokenSmoother(LabelSmoother):
    """Label smoothing that always shifts the labels. `Trainer`'s misses vision-language and FSDP models."""

    def __call__(self, model_output: Any, labels: Tensor, shift_labels: bool = True, **kwargs: Any) -> Tensor:
        logits = model_output["logits"][:, -labels.shape[1] :]  # An adapter's virtual tokens come first.
        return super().__call__({"logits": logits}, labels, shift_labels=True, **kwargs)


class CausalLM(CausalEncoding):
    name = "causal_lm"
    model_class = AutoModelForCausalLM
    model_types = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    settings: ClassVar[tuple[str, ...]] = ("packing",)
    peft_task = "CAUSAL_LM"
    model_scales_loss = True
    can_chunk_logits = True

    @classmethod
    def accepts(cls, config: Any, model: Any) -> bool:
        """Whether a model is a decoder. BERT and BART would load as causal models without being them."""
        fills_masks = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return not config.is_encoder_decoder and (not fills_masks or getattr(config, "is_decoder", False))

    def label_smoother(self, factor: float) -> LabelSmoother:
        return NextTokenSmoother(factor)

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        """Pad the target's rows into a batch. Padding is masked by position, so EOS is learnt even if it also pads."""
        batch = self._batch([Row.of(one["input_ids"], one["labels"], one.get("payload", b"")) for one in records])
        # With no attention mask, the model tells packed rows apart by `position_ids`.
        if "position_ids" in records[0]:
            batch["position_ids"] = pad([record["position_ids"] for record in records], 0)
            del batch["attention_mask"]
        return batch

    def _batch(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return {
            "input_ids": pad([row.input_ids for row in rows], self.pad_id),
            "attention_mask": pad([np.ones(len(row)) for row in rows], 0),
            "labels": pad([row.labels for row in rows], IGNORED),
        }

    def backbone_inputs(self, rows: Sequence[Row]) -> dict[str, Tensor] | None:
        return {name: values for name, values in self._batch(rows).items() if name != "labels"}

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        batch = self._batch(rows)
        shifted = next_labels(batch.pop("labels"))  # These stay on the host, where counting them costs no wait.
        batch = without_mask(model, {name: to_device(value, model.device) for name, value in batch.items()})
        keep = shifted != IGNORED
        counts = keep.sum(1).tolist()
        is_long = sum(counts) > chunk_positions(model)
        # `has_known_logits` may run the model, so under sharding every process has to call it, even with short rows.
        can_chunk = (is_long or sharding(self.args)) and has_known_logits(model)
        if is_long and can_chunk:
            width = min(TOP_CLASSES, text_config(model).vocab_size - 1)
            own = (row.kl_classes for row in rows)
            parts = [np.full((n, width), -1) if part is None else part for part, n in zip(own, counts, strict=True)]
            classes = np.concatenate(parts, dtype=np.int64)
            is_cut = classes >= text_config(model).vocab_size
            # A token that the model lacks is read as another of its position's, which leaves "the rest" as it is.
            kept = to_device(np.where(is_cut, classes.min(1, keepdims=True), classes), model.device)
            output = read_in_chunks(model, lambda: model(**batch, use_cache=False), shifted, kept)
            if is_cut.any() and output.log_probs is not None:
                columns = to_device(np.pad(is_cut, ((0, 0), (0, 1))), output.log_probs.device)
                output.log_probs = output.log_probs.masked_fill(columns, CUT_TOKEN)
            return output.split(counts)
        with head_at(model, keep):
            logits = model(**batch, use_cache=False).logits[0]
        return self.output_of(logits, to_device(shifted[keep], logits.device)).split(counts)

    def answer_room(self, row: Row, max_new_tokens: int | None = None) -> int:
        return min(super().answer_room(row, max_new_tokens), self.max_length - row.answer_start)

    def batch_room(self, row: Row, max_new_tokens: int | None = None) -> int:
        room, positions = max_new_tokens or self.args.max_new_tokens, self._positions or 0
        return min(room, positions - row.answer_start) if positions > 0 else room

    def can_continue(self, model: Any, decoding: dict[str, Any] | None) -> bool:
        return self.is_plain_greedy(model, decoding)

    def prompt_batch(self, rows: Sequence[Row]) -> tuple[dict[str, Tensor], int]:
        prompts = [row.prompt_ids for row in rows]
        inputs = {
            "input_ids": pad(prompts, self.pad_id, side="left"),
            "attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0, side="left"),
        }
        return inputs, max(map(len, prompts))
