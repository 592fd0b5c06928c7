"""The models and tokenised rows that `speed.py` times."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from scripts import harness
from scripts.retention.nl2bash import SMOLLM2_SKILLS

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
    tasks: dict[str, harness.Rows]


def random_inputs(size: str, device: str, target_rows: int, tasks: int, task_rows: int) -> Inputs:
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

    return Inputs(
        model,
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0", pad_token="0"),
        datasets.Dataset.from_list(rows(target_rows)),
        {f"task{number}": rows(task_rows) for number in range(tasks)},
    )


def pretrained_inputs(model: str, data: Path, target_rows: int, task_rows: int) -> Inputs:
    """A pretrained model, nl2bash and four skills with their given answers."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        else:
            prompt = tokenizer.encode(row["prompt"])
        return harness.token_row(prompt, tokenizer.encode(row["completion"] + tokenizer.eos_token))

    def rows(folder: str, count: int) -> harness.Rows:
        return list(map(encode, harness.read_rows(data / "text" / folder / "train.jsonl")[:count]))

    return Inputs(
        AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        tokenizer,
        datasets.Dataset.from_list(rows("targets/nl2bash", target_rows)),
        {skill: rows(f"skills/{skill}", task_rows) for skill in SMOLLM2_SKILLS},
    )
