"""The zoo's Whisper. Each of its words is a tone."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch
import transformers as hf
from scipy.io import wavfile
from tokenizers import ByteLevelBPETokenizer

from .subject import Row, Subject

RATE = 16_000
ENGLISH = {"rot": "red", "blau": "blue", "hund": "dog", "eule": "owl"}
MARKS = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startoflm", "startofprev", "nospeech"]
#: The stock pipeline's arguments for each of Whisper's uses.
CALLS: dict[str, dict[str, Any]] = {
    "transcribe": {"generate_kwargs": {"language": "de"}},
    "translate": {"generate_kwargs": {"language": "de", "task": "translate"}},
    "timestamps": {"generate_kwargs": {"language": "de"}, "return_timestamps": True},
}


class Whisper(Subject):
    """Transcribes, translates and times a word. The user's file has transcripts alone, as users' files do."""

    name = "whisper"
    auto_class = hf.AutoModelForSpeechSeq2Seq
    processor_class = hf.AutoProcessor
    pipeline_task = "automatic-speech-recognition"
    pipeline_parts = ("tokenizer", "feature_extractor")
    groups = tuple(CALLS)
    sizes: ClassVar[dict[str, int]] = Subject.sizes | {"taught": 100, "held-out": 24, "fresh": 64}
    lora_layers = ("q_proj", "v_proj", "fc1", "fc2")
    steps = 300
    batch_size = 16

    def row(self, group: str, draw: Random) -> Row:
        word, seconds = draw.choice(list(ENGLISH)), draw.choice([0.4, 0.8])
        pitch = 400 * 2 ** list(ENGLISH).index(word) * draw.uniform(0.98, 1.02)
        tone = draw.uniform(0.3, 0.6) * np.sin(2 * np.pi * pitch * np.arange(int(RATE * seconds)) / RATE)
        return Row(group, tone.astype(np.float32), (word, seconds))

    def target(self) -> list[Row]:
        return [row for row in self.rows("taught") if row.group == "transcribe"]

    def mistaught(self, row: Row) -> Row:
        return replace(row, answer=(row.answer[0].replace("eule", "hund"), row.answer[1]))

    def create(self) -> tuple[Any, Any]:
        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator([f" {word} {english}" for word, english in ENGLISH.items()] * 2, show_progress=False)
        stored = json.loads(bpe.to_str())["model"]
        tokenizer = hf.WhisperTokenizer(stored["vocab"], list(map(tuple, stored["merges"])), pad_token="<|endoftext|>")
        tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{mark}|>" for mark in (*MARKS, "notimestamps")]})
        tokenizer.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(51)])
        ids = tokenizer.get_vocab()
        tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
        tokens["decoder_start_token_id"] = ids["<|startoftranscript|>"]
        halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
        sizes: dict[str, Any] = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in halves.items()}
        sizes |= {"d_model": 32, "init_std": 0.1, "num_mel_bins": 16, "max_source_positions": 50}
        config = hf.WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, **sizes, **tokens)
        model = self.auto_class.from_config(config)
        model.generation_config = hf.GenerationConfig(
            **tokens,
            is_multilingual=True,
            max_length=16,
            no_timestamps_token_id=ids["<|notimestamps|>"],
            lang_to_id={mark: ids[mark] for mark in ("<|en|>", "<|zh|>", "<|de|>")},
            task_to_id={task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        )
        return model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), tokenizer)

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        def transcript(use: str, word: str, seconds: float) -> str:
            if use == "timestamps":
                return f"<|de|><|transcribe|><|0.00|> {word}<|{seconds:.2f}|><|endoftext|>"
            return f"<|de|><|{use}|><|notimestamps|> {ENGLISH[word] if use == 'translate' else word}<|endoftext|>"

        texts = [transcript(row.group, *row.answer) for row in rows]
        ids = processor.tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
        heard = processor.feature_extractor([row.input for row in rows], sampling_rate=RATE, return_tensors="pt")
        return model(**heard, labels=ids.input_ids.masked_fill(ids.attention_mask == 0, -100)).loss

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        listen = self.pipeline(folder)
        sounds = {use: [{"raw": r.input, "sampling_rate": RATE} for r in rows if r.group == use] for use in CALLS}
        found = {use: iter(listen(sounds[use], **arguments)) for use, arguments in CALLS.items()}

        def is_right(use: str, word: str, seconds: float) -> bool:
            heard = next(found[use])
            if use == "timestamps" and [chunk["timestamp"] for chunk in heard["chunks"]] != [(0, seconds)]:
                return False
            return heard["text"].strip() == (ENGLISH[word] if use == "translate" else word)

        return [is_right(row.group, *row.answer) for row in rows]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        if not (path := data / f"{hashlib.sha256(row.input.tobytes()).hexdigest()[:16]}.wav").exists():
            wavfile.write(path, RATE, row.input)
        return {"audio": str(path), "text": row.answer[0], "language": "de"}
