"""What models that write answers have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList
from transformers.utils import GENERATION_CONFIG_NAME

from ...config import RetentionConfig, sharding
from ...data.conversations import conversation_or_text
from ...data.examples import Example, digest
from ...errors import InputError, UnusableRow
from ...modeling.generation import generation_settings
from ...modeling.loading import ModelSource, files_of, pretrained
from ..base import Objective
from ..capabilities import AS_SHIPPED, BY_SEED, UNSAMPLED, WITH_SCORES, WritesAnswers
from ..rows import IGNORED, Output, Row
from . import saving, stop_token
from .recording import Recorder

#: The log-probability of a token that the old model has, and that was cut from the new one's vocabulary.
CUT_TOKEN = -20.0
_PARSED_PARTS = {"tool_calls", "reasoning_content", "thinking"}
#: The settings of a generation config that have no say in a greedy answer's tokens, or that `generate` is given anew.
_NO_SAY_IN_GREEDY = {
    *("bos_token_id", "eos_token_id", "decoder_start_token_id", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_beams"),
}


class Generative(Objective, WritesAnswers):
    default_metric = "rougeL"
    kl_temperature = 1.0
    can_cache_encoding = True
    read_columns = staticmethod(conversation_or_text)

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        self._processor_files: dict[str, bytes] = {}
        self._old_vocab_size = getattr(model_config and model_config.get_text_config(), "vocab_size", 0)
        if hasattr(model_config, "vision_config") and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # A batch without images does not reach the vision tower.

    @abstractmethod
    def prompt_batch(self, rows: Sequence[Row]) -> tuple[dict[str, Any], int]:
        """Return the inputs of `generate`, and how many tokens of its output come before the answers."""

    def output_of(self, logits: torch.Tensor, labels: torch.Tensor) -> Output:
        """Return the output at the supervised positions, with a column for each token that the old model has."""
        log_probs = logits.float().log_softmax(-1)
        if (cut := self._old_vocab_size - log_probs.shape[-1]) > 0:
            log_probs = torch.nn.functional.pad(log_probs, (0, cut), value=CUT_TOKEN)
        return Output.of(log_probs, labels)

    def encode_imported(self, example: Example) -> Row | None:
        """Return the prompt, then the answer just as it was written. A template might rewrite or close it."""
        require_answer(example)
        if (turn := example.messages[-1])["role"] != "assistant" or turn.keys() & _PARSED_PARTS:
            raise InputError(
                'answers: imported takes the text that the model wrote, as "completion". For an answer that has been '
                "parsed into reasoning and tool calls, set answers: given."
            )
        answer = self.require_tokenizer()(turn["content"], add_special_tokens=False, verbose=False)["input_ids"]
        if not example.is_cut_off and not set(answer[-1:]) & set(self.end_ids):
            answer += self.end_ids[:1]
        prompt = self.encode_prompt(example)
        return prompt and self.shortened(prompt.with_answer(answer))

    def shortened(self, row: Row) -> Row | None:
        if len(row) > self.max_length:
            row = Row(row.input_ids[: self.max_length], row.labels[: self.max_length], payload=row.payload)
        return row if len(row.supervised) else None

    @property
    def pad_id(self) -> int:
        ids = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        return next((id_ for id_ in ids if id_ is not None), 0)

    @property
    def end_ids(self) -> list[int]:
        return [end for end in [getattr(self.tokenizer, "eos_token_id", None)] if end is not None]

    def answer_room(self, row: Row, max_new_tokens: int | None = None) -> int:
        return max_new_tokens or self.args.max_new_tokens

    def stop_ids(self, model: Any, as_shipped: bool = False) -> list[int]:
        return sorted({*([] if as_shipped else self.end_ids), *saving.configured_stops(model)})

    def class_for(self, source: ModelSource) -> Any:
        auto_class = type(self).model_class
        return source.causal_class() if auto_class is AutoModelForCausalLM else auto_class

    def load(self, source: ModelSource) -> Any:
        model = super().load(source)
        # PEFT ignores an adapter's generation config.
        if source.is_adapter and (file := source.file(GENERATION_CONFIG_NAME)):
            pretrained(model).generation_config = type(model.generation_config).from_pretrained(file.parent)
        return model

    def adapt(self, model: Any) -> None:
        self.adapt_processor(self.processor)
        if hasattr(model.config, "vision_config") and self.processor is self.tokenizer:
            # Even if trained on text alone, the saved model has a vision tower, which needs the processor's files.
            self._processor_files = files_of(model, saving.PROCESSOR_FILES, self.args.model_init_kwargs)
        try:
            model.generation_config.validate()
        except ValueError as error:
            raise InputError(f"the model's generation config could not be saved ({error}). Correct it.") from error

    def adapt_processor(self, processor: Any) -> None:
        if self.chat is not None and (template := (self.args.chat_template_kwargs or {}).get("chat_template")):
            saving.set_chat_template(processor, template)

    def complete_adapter(self, model: Any) -> None:
        for end in self.end_ids[:1]:
            if stop_token.cannot_learn(model, end):
                stop_token.make_trainable(model, end)

    def review_adapter(self, model: Any) -> list[str]:
        messages = []
        for end in self.end_ids[:1]:
            token = self.tokenizer.convert_ids_to_tokens(end)
            if stop_token.cannot_learn(model, end):
                messages.append(
                    f"the model was never trained to write {token}, which ends an answer, and this adapter cannot "
                    "teach it, so answers will not end. Train one with modules_to_save: [embed_tokens, lm_head]."
                )
            if self.chat is not None and end not in saving.configured_stops(model):
                messages.append(
                    f"the base model does not stop at {token}. The adapter is saved with a {GENERATION_CONFIG_NAME} "
                    "that does, and that from_pretrained does not read. Pass it to generate, or merge the adapter."
                )
        return messages

    def save(self, model: Any, folder: Path) -> None:
        self.adapt_processor(self.processor)  # `adapt` is never called on a model from `model_init`.
        saving.save_generation_config(pretrained(model), self.end_ids, folder)
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)

    def is_plain_greedy(self, model: Any, decoding: dict[str, Any] | None) -> bool:
        shipped = generation_settings(model.generation_config)
        return (decoding or {}).keys() <= {"max_new_tokens", WITH_SCORES} and shipped.keys() <= _NO_SAY_IN_GREEDY

    def generate(self, model: Any, rows: Sequence[Row], decoding: dict[str, Any] | None = None) -> list[list[int]]:
        settings, config = dict(decoding or {}), model.generation_config
        as_shipped, most = settings.pop(AS_SHIPPED, False), settings.pop("max_new_tokens", None)
        noise = _SeededNoise(rows) if settings.pop(BY_SEED, False) else None
        records = settings.pop(WITH_SCORES, False) and not as_shipped and self.is_plain_greedy(model, settings)
        (inputs, skip), stops = self.prompt_batch(rows), self.stop_ids(model, as_shipped)
        rooms = [self.answer_room(row, most) for row in rows]
        room = min(max(rooms), *(self.batch_room(row, most) for row in rows))
        recorder = Recorder(room, noise) if records else None
        if recorder or noise:
            settings["logits_processor"] = LogitsProcessorList([recorder or noise])
        if as_shipped:
            # Ask for one token more than is kept, or a forced end token would land where only this run cuts.
            length = min(room + 1, config.max_new_tokens or max((config.max_length or skip + room + 1) - skip, 1))
            decoding = {"do_sample": bool(config.do_sample) and as_shipped != UNSAMPLED}
            inputs = self._with_own_input_names(inputs)
        else:
            length = room
            decoding = _greedy_unless(settings) | {"eos_token_id": stops or None, "pad_token_id": self.pad_id}
        if config.stop_strings:
            decoding["tokenizer"] = self.tokenizer
        # Seeded by the prompts, so that no answer depends on the process that writes it, or on what came before.
        devices = [] if model.device.type == "cpu" else [model.device]
        with torch.random.fork_rng(devices, decoding["do_sample"], device_type=model.device.type):
            if decoding["do_sample"]:
                torch.manual_seed(digest(inputs["input_ids"].tolist()))
            output = model.generate(
                **{name: value.to(model.device) for name, value in inputs.items()},
                **decoding,
                max_new_tokens=length,
                max_length=None,
                num_return_sequences=1,
                return_dict_in_generate=False,
                use_cache=True,
                synced_gpus=sharding(self.args) is not None and self.args.world_size > 1,
            )
        answers = [ids[: min(own, room)] for ids, own in zip(output[:, skip:].tolist(), rooms, strict=True)]
        answers = [ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), None)] for ids in answers]
        return recorder.scored(answers) if recorder else answers

    def _with_own_input_names(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the inputs that the tokenizer makes, which its `model_input_names` can add to or take from."""
        if self.tokenizer is None or self.processor is not self.tokenizer:
            return inputs
        return {name: inputs.get(name, torch.zeros_like(inputs["input_ids"])) for name in self.tokenizer("a")}

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens).strip()

    def show(self, row: Row) -> str:
        parts = []
        for supervised, run in groupby(range(len(row)), key=lambda index: index > 0 and row.labels[index] != IGNORED):
            ids = row.input_ids[list(run)].tolist()
            text = self.tokenizer.decode(ids) if self.tokenizer else self.decode(ids)
            parts.append(f"«{text}»" if supervised else text)
        return "".join(parts) + ("" if len(row.supervised) else "«the old model's answer»")

    def check_collator(self) -> None:
        if self.user_collator is None:
            return
        try:
            self.user_collator([{"input_ids": [0] * length, "labels": [0] * length} for length in (2, 3)])
        except (ValueError, KeyError) as error:
            raise InputError(
                "data_collator: it cannot pad the input_ids and labels that raw rows become. Leave it out, use "
                "DataCollatorForSeq2Seq, or tokenise the rows for it."
            ) from error


class _SeededNoise:
    """Adds Gumbel noise to the logits, which makes the greedy token a sample at temperature 1.

    `do_sample` has one random stream for a whole batch, so a row's text would depend on the rows beside it.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self._seeds = [row.seed for row in rows]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for own, seed in zip(noise, self._seeds, strict=True):
            own.uniform_(generator=generator.manual_seed(digest([seed, input_ids.shape[1]])))
        return scores - noise.log_().neg_().log_()


def _greedy_unless(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `generate` for the user's `settings`, whatever the model's own config asks for."""
    decoding = {"repetition_penalty": 1.0, "num_beams": 1} | settings
    samples = bool(decoding.keys() & {"temperature", "top_k", "top_p", "min_p"})
    decoding["do_sample"] = decoding.get("do_sample", samples) and decoding.get("temperature") != 0
    for name in decoding.keys() & {"temperature", "repetition_penalty"}:
        decoding[name] = float(decoding[name]) or 1.0  # Transformers refuses whole numbers.
    return decoding


def require_answer(example: Example) -> None:
    if all(turn["role"] != "assistant" for turn in example.messages[example.first_supervised :]):
        raise UnusableRow(
            'no answer to learn. Add a "completion" or an assistant turn, or map the column that holds it with '
            "columns. For a protected task, answers: model has the old model answer."
        )
