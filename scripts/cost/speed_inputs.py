"""The models and tokenised rows that `speed.py` times."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from scripts import harness

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads")
#: "135m" is the shape of SmolLM2-135M, and "1b" of Llama 3.2 1B. In "tiny", a step's bookkeeping weighs the most.
SIZES = {
    "tiny": (512, 48, 96, 2, 3, 1),
    "small": (8192, 192, 512, 6, 3, 1),
    "135m": (49152, 576, 1536, 30, 9, 3),
    "1b": (128256, 2048, 8192, 16, 32, 8),
}
#: The longest prompt and the longest answer, in tokens. The short ones would leave a GPU idle.
LENGTHS = {"cpu": (64, 48), "cuda": (256, 192)}


@dataclass
class Inputs:
    model: Any
    tokenizer: Any
    target: datasets.Dataset
    #: A file of every task's rows. Held as lists, they would count as the trainer's memory.
    protected: str


def random_inputs(size: str, device: str, target_rows: int, tasks: int, task_rows: int, folder: Path) -> Inputs:
    """A Llama with random weights, and rows of random tokens."""
    config = LlamaConfig(**dict(zip(_SHAPE + _HEADS, SIZES[size], strict=True)), tie_word_embeddings=True)
    words = WordLevel({str(number): number for number in range(config.vocab_size)}, unk_token="0")
    generator, (prompt, answer) = np.random.default_rng(0), LENGTHS[device]
    with torch.device(device):
        model = LlamaForCausalLM(config)

    def tokens(least: int, most: int) -> list[int]:
        return generator.integers(1, config.vocab_size, generator.integers(least, most + 1)).tolist()

    def rows(count: int) -> harness.Rows:
        return [harness.token_row(tokens(prompt // 4, prompt), tokens(answer // 6, answer)) for _ in range(count)]

    protected = (rows(1)[0] | {"task": number} for number in range(tasks) for _ in range(task_rows))
    return Inputs(
        model,
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0", pad_token="0"),
        datasets.Dataset.from_list(rows(target_rows)),
        harness.write_rows(folder / "protected.jsonl", protected),
    )
