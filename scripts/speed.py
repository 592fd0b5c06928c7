"""Measure the cost of `RetentionTrainer` against TRL's `SFTTrainer` on the target alone. Needs `.[benchmarks]`.

It uses no network and no data: the model has random weights, and the rows are random tokens. What a step costs depends
on how much is being forgotten, so `allow` is set to bring about each extreme. Every run has a process of its own.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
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
#: No loss can fall or rise by this many nats, so every task is always violated, or never.
ALLOW = {"every task violated": -100.0, "nothing forgotten": 100.0}


@dataclass
class Case:
    lora: bool = True
    #: `None` trains with `SFTTrainer`.
    allow: float | None = None
    tasks: int = 4
    task_rows: int = 250


@dataclass
class Cost:
    preparation: float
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


def run(options: argparse.Namespace, case: Case) -> Cost:
    set_seed(0)
    shape = dict(zip(_SHAPE, SIZES[options.size], strict=True))
    config = LlamaConfig(**shape, num_key_value_heads=shape["num_attention_heads"] // 3, tie_word_embeddings=True)
    words = WordLevel({str(number): number for number in range(config.vocab_size)}, unk_token="0")
    clock, on_cpu = Clock(), options.device == "cpu"
    parts = {
        "model": LlamaForCausalLM(config),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0", pad_token="0"),
        "train_dataset": random_rows(options.steps * options.batch_size, config.vocab_size, seed=0),
        "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if case.lora else None,
        "callbacks": [clock],
    }
    tasks = {f"task{n}": random_rows(case.task_rows, config.vocab_size, seed=n + 1) for n in range(case.tasks)}
    shared = {"max_steps": options.steps, "per_device_train_batch_size": options.batch_size, "use_cpu": on_cpu}
    shared |= {"bf16": not on_cpu, "gradient_checkpointing": False, "save_strategy": "no", "logging_strategy": "no"}

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if case.allow is None:
            SFTTrainer(args=SFTConfig(folder, **shared), **parts).train()
        else:
            args = RetentionConfig(folder, reference_cache_dir=f"{folder}/cache", **shared)
            protected = {name: ProtectedTask(rows, allow=case.allow) for name, rows in tasks.items()}
            trainer = RetentionTrainer(args=args, protected_datasets=protected, **parts)
            trainer.train()
            trainer.check()
        whole_run = time.perf_counter() - start
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # The second half, by when the penalties have settled.
    step = float(np.diff(clock.times[len(clock.times) // 2 :]).mean())
    peak_bytes = resident if on_cpu else torch.accelerator.max_memory_allocated()
    return Cost(clock.times[0] - start, step, whole_run, peak_bytes)


def alone(options: argparse.Namespace, case: Case) -> Cost:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, (options, case))


def ratios(cost: Cost, baseline: Cost, *names: str) -> str:
    return " | ".join(f"{getattr(cost, name) / getattr(baseline, name):.2f}x" for name in names)


def against_trl(options: argparse.Namespace) -> Iterator[str]:
    yield "| Weights | Case | Step time | Whole run | Peak memory |\n" + "|---" * 5 + "|"
    for weights, lora in (("LoRA", True), ("All", False)):
        plain = alone(options, Case(lora))
        for name, allow in ALLOW.items():
            ours = alone(options, Case(lora, allow))
            yield f"| {weights} | {name} | {ratios(ours, plain, 'step', 'whole_run', 'peak_bytes')} |"


def scaling(options: argparse.Namespace) -> Iterator[str]:
    yield "| LoRA, every task violated | Preparation | Step time | Peak memory |\n" + "|---" * 4 + "|"
    violated = partial(Case, allow=ALLOW["every task violated"])
    pairs = {
        "2,500 rows a task against 250": (violated(task_rows=2500), violated(task_rows=250)),
        "10,000 tasks of 5 rows against 10": (violated(tasks=10_000, task_rows=5), violated(tasks=10, task_rows=5)),
    }
    for name, cases in pairs.items():
        large, small = (alone(options, case) for case in cases)
        yield f"| {name} | {ratios(large, small, 'preparation', 'step', 'peak_bytes')} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--size", choices=list(SIZES), help="default: small on a CPU, 135m on a GPU")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--scaling", action="store_true", help="compare many tasks and rows with few instead")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Use --device cpu.")
    options.size = options.size or ("small" if options.device == "cpu" else "135m")
    print("\n".join(scaling(options) if options.scaling else against_trl(options)))


if __name__ == "__main__":
    main()
