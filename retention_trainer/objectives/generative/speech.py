"""Whisper. A row's payload is its audio file, and its answer has the tokens of language and task before its words."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import datasets
import torch
from torch import Tensor
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ...config import RetentionConfig
from ...data.columns.audio import recording, samples_of, seconds_of
from ...data.examples import Example
from ...data.files.lines import Record
from ...errors import InputError, UnusableRow, require_extra, suggest
from ..capabilities import AS_SHIPPED
from ..modes import MODE, HasModes
from ..rows import IGNORED, Output, Row, pad, tensors_in, to_device
from ..target_hooks import TOKENS
from .base import Generative, require_answer

#: The first byte of a payload that is an audio file. Otherwise the payload holds its features, as a tensor.
_FILE = b"F"
#: Whisper's codes for Norwegian, Javanese and Filipino, by those of locales.
_OWN_CODES = {"nb": "no", "jv": "jw", "fil": "tl"}
#: Each mode's mark in a row's prompt, and the arguments of `generate` that ask for it.
_MODES: dict[str, tuple[str, dict[str, Any]]] = {
    "translation": ("<|translate|>", {"task": "translate"}),
    "timestamps": ("<|notimestamps|>", {"return_timestamps": True}),
}


def word_error_rate(normalise: Callable[[str], str], predictions: list[str], references: list[str]) -> float:
    import jiwer

    return float(jiwer.wer(list(map(normalise, references)), list(map(normalise, predictions))))


class Speech(Generative, HasModes):
    name = "speech"
    has_float_inputs = True
    model_class = AutoModelForSpeechSeq2Seq
    model_types = ("whisper",)
    architecture = "WhisperForConditionalGeneration"
    processor_class = AutoProcessor
    is_encoder_decoder = True
    default_metric = "wer"
    can_cache_encoding = False
    can_decode_ahead = True
    features: ClassVar = {"payload": datasets.Value("binary"), "labels": TOKENS}
    read_columns = staticmethod(recording)

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        require_extra("speech", "soundfile", "jiwer")
        super().__init__(processor, model_config, args, collator)
        if not hasattr(processor, "feature_extractor"):
            raise InputError("speech needs the model's whole processor. Pass a WhisperProcessor as processing_class.")
        if args.generation_kwargs:
            raise InputError("generation_kwargs is not for speech, whose transcripts are greedy. Remove it.")
        self.max_length = min(self.max_length, model_config.max_target_positions)
        self._start, self._tokens = model_config.decoder_start_token_id, model_config.vocab_size

    def meet(self, model: Any) -> None:
        config = model.generation_config
        config = config() if callable(config) else config
        self._is_multilingual = getattr(config, "is_multilingual", False)
        can_translate = self._is_multilingual and "translate" in getattr(config, "task_to_id", {})
        # The tokens of times follow the one that turns them off.
        last = getattr(config, "no_timestamps_token_id", None)
        self.modes = ["translation"] * can_translate + ["timestamps"] * (self._tokens > (last or self._tokens) + 1)
        self._language = self.tokenizer.language or getattr(config, "language", None)
        #: The languages of the rows that have been read.
        self._languages = {_code(self._language or "en")}

    def own_metric(self, name: str) -> Callable[..., float] | None:
        if name != "wer":
            return None
        metric: Any = partial(word_error_rate, self._normalise)
        metric.greater_is_better = False
        return metric

    def _normalise(self, text: str) -> str:
        """Normalise a transcript as Whisper does. In English, that also makes "seven" and "7" the same word."""
        is_english = self._languages <= {"en"} and self.tokenizer.english_spelling_normalizer is not None
        return self.tokenizer.normalize(text) if is_english else self.tokenizer.basic_normalize(text)

    def _language_of(self, example: Example) -> str | None:
        """Return the code of a row's language. The processor's stands in for none, and for one that Whisper lacks."""
        own = example.template_kwargs.get("language")
        if own and (_spelt_as_code(own) in LANGUAGES or not self._language):
            return _code(own)
        if own:
            example.remarks.add(f'Whisper has no language "{own}", so the token of {self._language} is used.')
        return _code(self._language) if self._language else None

    def _language_token(self, example: Example) -> int | None:
        if not self._is_multilingual or not (code := self._language_of(example)):
            return None
        self._languages.add(code)
        return self.tokenizer.convert_tokens_to_ids(f"<|{code}|>")

    def survey(self, target: Iterable[Example]) -> list[str]:
        if not self._is_multilingual or self._language or all(example.template_kwargs for example in target):
            return []
        return [
            'the transcripts are taken for English. If they are not, add a "language" column, or '
            "processor_kwargs: {language: NAME}."
        ]

    def encode_prompt(self, example: Example) -> Row:
        assert example.payload is not None
        if not 0 < (seconds := seconds_of(example.payload)) <= (most := self.processor.feature_extractor.chunk_length):
            raise UnusableRow(
                f"the audio lasts {seconds:.0f} s, and the model hears up to {most} s. Cut it, or remove it."
            )
        # The prompt stands for the audio. It begins with the row's language, if that is not to be detected.
        marks = [_MODES[mode][0]] if (mode := example.template_kwargs.get(MODE)) else []
        ids = [self._language_token(example) or self.pad_id, *self.tokenizer.convert_tokens_to_ids(marks), self._start]
        return Row.of(ids, [IGNORED] * len(ids), _FILE + example.payload)

    def generate_kwargs(self, row: Row) -> dict[str, Any]:
        """Return the arguments of `generate` that ask for a row's language and mode."""
        language, mark = self.tokenizer.convert_ids_to_tokens(row.input_ids[:2].tolist())
        return ({} if row.input_ids[0] == self.pad_id else {"language": language}) | dict(_MODES.values()).get(
            mark, {}
        )

    def encode(self, example: Example) -> Row | None:
        require_answer(example)
        language = self._language_of(example) or "en"
        opening = [f"<|{language}|>", "<|transcribe|>"] * self._is_multilingual + ["<|notimestamps|>"]
        # Whisper itself writes a space before the first word.
        words = self.tokenizer(" " + example.messages[-1]["content"], add_special_tokens=False)["input_ids"]
        answer = [*self.tokenizer.convert_tokens_to_ids(opening), *words, *self.end_ids]
        return self.encode_prompt(example).with_answer(answer) if len(answer) < self.max_length else None

    def encode_imported(self, example: Example) -> Row | None:
        return self.encode(example)

    def answer_room(self, row: Row, max_new_tokens: int | None = None) -> int:
        return self.max_length - 1  # A word error rate is of whole transcripts.

    def _features(self, payload: bytes) -> Tensor:
        if not payload.startswith(_FILE):
            return tensors_in(payload)["input_features"]
        extractor = self.processor.feature_extractor
        samples = samples_of(payload[1:], extractor.sampling_rate)
        with torch.autocast("cpu", enabled=False):  # It hands its result to NumPy, which has no bfloat16.
            return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"][0]

    def decoded(self, payload: bytes) -> bytes:
        return Row.of().with_tensors({"input_features": self._features(payload)}).payload

    def record(self, row: Row, training: bool) -> Record:
        return {"payload": row.payload, "labels": row.answer_ids}

    def check_collator(self) -> None:
        if self.user_collator is not None:
            raise InputError("data_collator: the rows are audio files, so it cannot take them. Leave it out.")

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        features = torch.stack([self._features(record["payload"]) for record in records])
        return {"input_features": features, "labels": pad([record["labels"] for record in records], IGNORED)}

    def for_outside_loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        shifted = torch.nn.functional.pad(batch["labels"][:, :-1], (1, 0), value=self._start)
        return {**batch, "decoder_input_ids": shifted.where(shifted != IGNORED, self.pad_id)}

    def batch_size(self, batch: dict[str, Any]) -> int:
        return batch["labels"].numel()

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        batch = self.collate([self.record(row, training=False) for row in rows])
        features, labels = (to_device(value, model.device) for value in batch.values())
        logits = model(input_features=features.to(model.dtype), labels=labels, use_cache=False).logits
        return [
            self.output_of(own[:length], ids[:length])
            for own, ids, length in zip(logits, labels, (len(row.answer_ids) for row in rows), strict=True)
        ]

    def prompt_batch(self, rows: Sequence[Row]) -> tuple[dict[str, Tensor], int]:
        return {"input_features": torch.stack([self._features(row.payload) for row in rows])}, 1

    def is_plain_greedy(self, model: Any, decoding: dict[str, Any] | None) -> bool:
        return False  # Whisper's `generate` forces its opening, and suppresses some tokens.

    def generate(self, model: Any, rows: Sequence[Row], decoding: dict[str, Any] | None = None) -> list[list[int]]:
        greedy = {"num_beams": 1, "do_sample": False, "return_timestamps": False}
        settings = {} if (decoding or {}).get(AS_SHIPPED) else greedy | {"max_length": self.answer_room(rows[0])}
        answers: dict[int, list[int]] = {}
        for opening in sorted({tuple(row.input_ids[:2]) for row in rows}):
            chosen = [index for index, row in enumerate(rows) if tuple(row.input_ids[:2]) == opening]
            alike = [rows[index] for index in chosen]
            own = self._transcribe(model, alike, settings | self.generate_kwargs(alike[0]))
            answers.update(zip(chosen, own, strict=True))
        return [answers[index] for index in range(len(rows))]

    def _transcribe(self, model: Any, rows: list[Row], settings: dict[str, Any]) -> list[list[int]]:
        room = self.answer_room(rows[0])
        features = self.prompt_batch(rows)[0]["input_features"].to(model.device, model.dtype)
        output = model.generate(
            input_features=features,
            attention_mask=torch.ones_like(features[:, 0], dtype=torch.long),
            return_dict_in_generate=True,  # The opening is otherwise cut off.
            force_unique_generate_call=True,
            **settings,
        )
        answers, stops = output.sequences[:, 1 : room + 1].tolist(), self.stop_ids(model)
        return [ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), None)] for ids in answers]

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return self.processor.feature_extractor.to_dict()

    def show(self, row: Row) -> str:
        said = self.tokenizer.decode(row.answer_ids) if len(row.supervised) else "the old model's transcript"
        return f"{seconds_of(row.payload[1:]):.1f} s of audio «{said}»"


def _spelt_as_code(language: str) -> str:
    """Return the code in a name, a token or a locale such as `sv-SE`."""
    name = language.lower().strip("<|>")
    code = TO_LANGUAGE_CODE.get(name, name.replace("_", "-").partition("-")[0])
    return _OWN_CODES.get(code, code)


def _code(language: str) -> str:
    if (code := _spelt_as_code(language)) not in LANGUAGES:
        raise InputError(
            f'Whisper has no language "{language}". {suggest(language.lower(), TO_LANGUAGE_CODE)} To teach it under '
            "another's token, set processor_kwargs: {language: NAME}."
        )
    return code
