"""Measure the cost of `RetentionTrainer` against TRL's `SFTTrainer` on the target alone. Needs `pip install trl`.

It uses no network and no data: the model has random weights, and the rows are random tokens. What a step costs depends
on how much is being forgotten, so `allow` is set to bring about each extreme. Every run has a process of its own.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from retention_trainer import ProtectedTask, RetentionConfig, RetentionTrainer

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
#: "135m" is the shape of SmolLM2-135M.
SIZES = {"small": (8192, 192, 512, 6, 3), "135m": (49152, 576, 1536, 30, 9)}
TASKS, TASK_ROWS = 4, 250
#: No loss can fall or rise by this many nats, so every task is always violated, or never.
ALLOW = {"every task violated": -100.0, "nothing forgotten": 100.0}


@dataclass
class Cost:
    step: float
    whole_run: float
    peak_bytes: int


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self.times.append(time.perf_counter())


def random_rows(count: int, vocabulary: int, seed: int) -> datasets.Dataset:
    generator, rows = np.random.default_rng(seed), []
    for prompt, answer in zip(generator.integers(16, 65, count), generator.integers(8, 49, count), strict=True):
        ids = generator.integers(1, vocabulary, prompt + answer).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return datasets.Dataset.from_list(rows)


def run(options: argparse.Namespace, lora: bool, allow: float | None) -> Cost:
    """Train with `SFTTrainer` if `allow` is `None`."""
    set_seed(0)
    shape = dict(zip(_SHAPE, SIZES[options.size], strict=True))
    config = LlamaConfig(**shape, num_key_value_heads=shape["num_attention_heads"] // 3, tie_word_embeddings=True)
    words = WordLevel({str(number): number for number in range(config.vocab_size)}, unk_token="0")
    clock, on_cpu = Clock(), options.device == "cpu"
    parts = {
        "model": LlamaForCausalLM(config),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0", pad_token="0"),
        "train_dataset": random_rows(options.steps * options.batch_size, config.vocab_size, seed=0),
        "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
        "callbacks": [clock],
    }
    tasks = {f"task{n}": random_rows(TASK_ROWS, config.vocab_size, seed=n + 1) for n in range(TASKS)}
    shared = {"max_steps": options.steps, "per_device_train_batch_size": options.batch_size, "use_cpu": on_cpu}
    shared |= {"bf16": not on_cpu, "gradient_checkpointing": False, "save_strategy": "no", "logging_strategy": "no"}

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if allow is None:
            SFTTrainer(args=SFTConfig(folder, **shared), **parts).train()
        else:
            args = RetentionConfig(folder, reference_cache_dir=f"{folder}/cache", **shared)
            protected = {name: ProtectedTask(rows, allow=allow) for name, rows in tasks.items()}
            trainer = RetentionTrainer(args=args, protected_datasets=protected, **parts)
            trainer.train()
            trainer.check()
        whole_run = time.perf_counter() - start
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # The second half, by when the penalties have settled.
    step = float(np.diff(clock.times[len(clock.times) // 2 :]).mean())
    return Cost(step, whole_run, resident if on_cpu else torch.accelerator.max_memory_allocated())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--size", choices=list(SIZES), help="default: small on a CPU, 135m on a GPU")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=8)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Use --device cpu.")
    options.size = options.size or ("small" if options.device == "cpu" else "135m")

    def alone(lora: bool, allow: float | None) -> Cost:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(run, (options, lora, allow))

    lines = ["| Weights | Case | Step time | Whole run | Peak memory |", "|---" * 5 + "|"]
    for weights, lora in (("LoRA", True), ("All", False)):
        plain = alone(lora, None)
        for case, allow in ALLOW.items():
            ours = alone(lora, allow)
            ratios = (f"{value / getattr(plain, name):.2f}x" for name, value in vars(ours).items())
            lines.append(f"| {weights} | {case} | {' | '.join(ratios)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
