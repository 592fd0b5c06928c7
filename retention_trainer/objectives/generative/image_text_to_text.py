"""Vision-language models. A row is a language model's, with its images' files as the payload."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import datasets
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto import modeling_auto
from transformers.models.mllama.processing_mllama import get_cross_attention_token_mask

from ...config import RetentionConfig
from ...data.examples import Example, Message
from ...data.files.images import open_image
from ...data.files.lines import Record
from ...data.multimodal import IMAGE, image_files, multimodal_conversation
from ...errors import InputError
from ..chat.template import ChatTemplate
from ..rows import CUT, IGNORED, Output, Row
from .causal_lm import CausalLM

T = TypeVar("T")


class _MultimodalTemplate(ChatTemplate):
    def render(self, messages: list[Message], inputs: dict[str, Any] | None = None, *, open_turn: bool = False) -> str:
        def parts(text: str) -> list[dict[str, str]]:
            pieces = list(filter(None, re.split(f"({IMAGE})", text))) or [""]
            return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]

        turns = [turn | {"content": parts(turn["content"])} for turn in messages]
        return super().render(turns, inputs, open_turn=open_turn)


class ImageTextToText(CausalLM):
    name = "image_text_to_text"
    model_class = AutoModelForImageTextToText
    model_types = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    settings = ()
    processor_class = AutoProcessor
    features: ClassVar = CausalLM.features | {"payload": datasets.Value("binary")}
    read_columns = staticmethod(multimodal_conversation)
    can_cache_encoding = False
    template_class = _MultimodalTemplate
    can_be_sharded = False  # A process whose rows have no image would skip the encoder that the others gather.

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        if not hasattr(processor, "image_processor") or self.chat is None or collator is not None:
            raise InputError(
                "image_text_to_text needs a processor with a chat template, and makes its own batches. Pass one as "
                "processing_class, and no data_collator."
            )
        #: Whether the text attends to the images, as in Llama 3.2 Vision, in place of holding their tokens.
        self._cross_attends = "cross_attention_mask" in processor.model_input_names

    def encode(self, example: Example) -> Row | None:
        return self._with_images(super().encode(example), example, example.messages)

    @property
    def start_id(self) -> None:
        return None  # Text alone would not keep what the model sees.

    def encode_prompt(self, example: Example) -> Row | None:
        row = self._with_images(super().encode_prompt(example), example, example.prompt)
        return row if row is not None and len(row) < self.max_length else None

    def _with_images(self, row: Row | None, example: Example, turns: list[Message]) -> Row | None:
        """Give each image the tokens that the processor makes for it. No image's tokens may be cut off."""
        if row is None or (image := self._image_id) is None:
            return row
        images = list(map(open_image, image_files(example.payload or b"")))
        if not images:
            if image in row.input_ids:
                raise InputError(f"the text has {self.processor.image_token}, and no image. Add one, or remove it.")
            return row
        if (chat := self._template_for(example)) is None:
            raise InputError("the row has images, which only the chat template can place. Set apply_chat_template.")
        text = chat.render(turns, example.template_inputs, open_turn=not len(row.supervised))
        try:
            ids = np.array(self.processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0])
        except (ValueError, IndexError, StopIteration) as error:
            raise InputError(f"the processor rejects this row ({error}). Mend its images or their places.") from error
        # Gemma 3's processor names the token that opens an image, and its tokenizer the one that fills it.
        if np.isin(ids[self.max_length :], [image, getattr(self.tokenizer, "image_token_id", image)]).any():
            return None
        if len(ids) > self.max_length:
            example.remarks.add(CUT)
        grown = Row.of(ids.tolist(), _moved_labels(row, ids, image).tolist(), example.payload or b"")
        return self.shortened(grown) if len(row.supervised) else grown

    @property
    def _image_id(self) -> int | None:
        return getattr(self.processor, "image_token_id", None) or self.tokenizer.get_added_vocab().get(
            str(self.processor.image_token)
        )

    def record(self, row: Row, training: bool) -> Record:
        return super().record(row, training) | {"payload": row.payload}

    def backbone_inputs(self, rows: Sequence[Row]) -> None:
        return None  # Each family has its own way of matching images with rows.

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        return self._in_like_batches(partial(super().forward, model, as_old=as_old), rows)

    def generate(self, model: Any, rows: Sequence[Row], decoding: dict[str, Any] | None = None) -> list[list[int]]:
        return self._in_like_batches(partial(super().generate, model, decoding=decoding), rows)

    def can_continue(self, model: Any, decoding: dict[str, Any] | None) -> bool:
        return False  # An image's token in an answer would be taken for one more image.

    def _in_like_batches(self, run: Callable[[Sequence[Row]], list[T]], rows: Sequence[Row]) -> list[T]:
        """Call `run` on the rows. With cross-attention, which sees padding images, batch them by number of images."""
        if not self._cross_attends:
            return run(rows)
        counts = [len(image_files(row.payload)) for row in rows]
        batches = {count: [row for row, own in zip(rows, counts, strict=True) if own == count] for count in counts}
        results = {count: iter(run(batch)) for count, batch in batches.items()}
        return [next(results[count]) for count in counts]

    def _batch(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = super()._batch(rows)
        return batch | self._image_inputs(rows, batch["input_ids"])

    def prompt_batch(self, rows: Sequence[Row]) -> tuple[dict[str, Tensor], int]:
        batch, skip = super().prompt_batch(rows)
        return batch | self._image_inputs(rows, batch["input_ids"]), skip

    def _image_inputs(self, rows: Sequence[Row], input_ids: Tensor) -> dict[str, Tensor]:
        """Return the model's inputs for the rows' images. It fills the image tokens with them in order."""
        images = [list(map(open_image, image_files(row.payload))) for row in rows if row.payload]
        if not images:
            return {}
        assert self.chat is not None
        texts = [self.chat.render([{"role": "user", "content": IMAGE * len(own)}]) for own in images]
        inputs = dict(self.processor(text=texts, images=images, padding=True, return_tensors="pt"))
        own_ids, _ = inputs.pop("input_ids"), inputs.pop("attention_mask", None)
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.isin(input_ids, own_ids[inputs[name] != 0]).to(inputs[name].dtype)
        return self._cross_attention(inputs, rows, input_ids) if self._cross_attends else inputs

    def _cross_attention(self, inputs: dict[str, Tensor], rows: Sequence[Row], input_ids: Tensor) -> dict[str, Tensor]:
        """Give each row its own line of the image inputs, and each token the tiles that it may see."""
        del inputs["cross_attention_mask"]
        has_images = torch.tensor([bool(row.payload) for row in rows])
        for name, values in inputs.items():
            inputs[name] = values.new_zeros(len(rows), *values.shape[1:]).index_put((has_images,), values)
        tiles = inputs["aspect_ratio_mask"]
        mask = tiles.new_zeros(*input_ids.shape, *tiles.shape[1:])
        for row, ids in enumerate(input_ids.tolist()):
            for image, (start, end) in enumerate(get_cross_attention_token_mask(ids, self.processor.image_token_id)):
                mask[row, start : None if end == -1 else end, image] = tiles[row, image]
        return inputs | {"cross_attention_mask": mask}

    def show(self, row: Row) -> str:
        token = re.escape(str(getattr(self.tokenizer, "image_token", None) or self.processor.image_token))
        return re.sub(f"({token})+", r"\1", super().show(row))

    def image(self, row: Row) -> bytes | None:
        return next(iter(image_files(row.payload)), None)

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return self.processor.image_processor.to_dict()


def _moved_labels(row: Row, ids: np.ndarray, image: int) -> np.ndarray:
    """Return the row's labels aligned to `ids`: its tokens with each image expanded. No answer has an image."""
    labels, shift = np.full(len(ids), IGNORED), 0
    for run in filter(len, np.split(row.supervised, np.flatnonzero(np.diff(row.supervised) > 1) + 1)):
        # Search for the answer with the two tokens before it, since a question may hold its answer's words.
        # An image's token is not among those, as it has been expanded.
        start = max(run[0] - 2, 0, *np.flatnonzero(row.input_ids[: run[0]] == image) + 1)
        sought, shifts = row.input_ids[start : run[-1] + 1], range(shift, len(ids) - run[-1])
        found = next((s for s in shifts if np.array_equal(ids[start + s : run[-1] + 1 + s], sought)), None)
        if found is None:
            raise InputError("the processor changes the answer's tokens, so they cannot be found. Use another model.")
        shift = found
        labels[run + shift] = row.labels[run]
    return labels
