"""Measure the cost of `RetentionTrainer` against plain fine-tuning: the stock `Trainer`, and TRL's if installed.

It uses no network and no data: the model has random weights, and the rows are random tokens. What a step
costs depends on how much is being forgotten, so `allow` is set to bring about each case. Every run has a process of
its own. The baseline is the faster of the stock `Trainer` and `method: none`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import astuple, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments, set_seed

from retention_trainer import ProtectedTask, RetentionConfig, RetentionTrainer
from scripts import harness
from scripts.cost.speed_inputs import SIZES, random_inputs
from scripts.data.public import LORA

#: No loss can fall or rise by 100 nats. At a rate of 0 none moves at all, and so each stays on its bound.
ALLOW = {"every task violated": -100.0, "every task on its bound": 0.0, "every task well within": 100.0}
TASK_ROWS, MANY_ROWS, MANY_TASKS = 250, 2500, 10_000
STOCK, TRL, UNPROTECTED, PROTECTED = "Trainer", "SFTTrainer", "method: none", "auto"


@dataclass
class Case:
    trainer: str = PROTECTED
    lora: bool = True
    allow: float = 0.0
    tasks: int = 4
    task_rows: int | None = None
    #: Whether the run is set to be so long that it draws every row. It still stops after `--steps`.
    draws_all_rows: bool = False


@dataclass
class Cost:
    """Seconds and bytes. A step is the mean over the run's second half."""

    preparation: float
    early_step: float
    step: float
    verdict: float
    whole_run: float
    #: Above what the imports take, or on a GPU; and of the whole process.
    peak_bytes: int
    process_bytes: int


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(now())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.times.append(now())
        control.should_training_stop |= state.global_step >= self.steps


def make_trainer(options: argparse.Namespace, case: Case, folder: str) -> Trainer:
    on_cpu, rows = options.device == "cpu", options.steps * options.batch_size
    inputs = random_inputs(options.size, options.device, rows, case.tasks, case.task_rows or TASK_ROWS, Path(folder))
    model = get_peft_model(inputs.model, LoraConfig(**LORA, task_type="CAUSAL_LM")) if case.lora else inputs.model
    parts = {"model": model, "processing_class": inputs.tokenizer, "train_dataset": inputs.target}
    shared = {"max_steps": options.steps, "per_device_train_batch_size": options.batch_size, "use_cpu": on_cpu}
    shared |= {"learning_rate": 0, "bf16": options.bf16 or not on_cpu}
    shared |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    if case.trainer == STOCK:
        collator = DataCollatorForSeq2Seq(inputs.tokenizer)
        return Trainer(args=TrainingArguments(folder, **shared), data_collator=collator, **parts)
    if case.trainer == TRL:
        from trl import SFTConfig, SFTTrainer

        # TRL turns checkpointing on by default. Transformers 5.17 knows it only by its older name.
        is_renamed = hasattr(SFTConfig, "activation_checkpointing")
        shared["activation_checkpointing" if is_renamed else "gradient_checkpointing"] = False
        return SFTTrainer(args=SFTConfig(folder, **shared), **parts)
    shared["reference_cache_dir"] = f"{folder}/cache"
    if case.trainer == UNPROTECTED:
        args = RetentionConfig(folder, method="none", compared_answers=0, **shared)
        least = {"some": ProtectedTask(inputs.protected, max_rows=5)}  # A run needs some task.
        return RetentionTrainer(args=args, protected_datasets=least, **parts)
    args = RetentionConfig(folder, **shared)
    if options.scaling:
        args.compared_answers = 0
    if case.draws_all_rows:
        args.max_steps += case.tasks * (case.task_rows or TASK_ROWS)
    protected = {"old": ProtectedTask(inputs.protected, split_by="task", allow=case.allow)}
    return RetentionTrainer(args=args, protected_datasets=protected, **parts)


def run(options: argparse.Namespace, case: Case) -> Cost:
    set_seed(0)
    on_cpu, imports = options.device == "cpu", harness.peak_bytes()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        start = now()
        trainer = make_trainer(options, case, folder)
        trainer.add_callback(clock := Clock(options.steps))
        trainer.train()
        if case.trainer == PROTECTED and not options.scaling:
            trainer.check()
        end = now()
    half, steps = options.steps // 2, np.diff(clock.times)
    cost = Cost(
        preparation=clock.times[0] - start,
        early_step=float(steps[:half].mean()),
        step=float(steps[half:].mean()),
        verdict=end - clock.times[-1],
        whole_run=end - start,
        peak_bytes=harness.peak_bytes() - imports if on_cpu else torch.accelerator.max_memory_allocated(),
        process_bytes=harness.peak_bytes(),
    )
    print(case, cost, file=sys.stderr)
    return cost


def ratio(cost: Cost, baseline: Cost, name: str, *parts: str) -> str:
    """Return `name`'s ratio, and how much of it each of `parts` is."""
    whole, *shares = (getattr(cost, part) / getattr(baseline, name) for part in (name, *parts))
    return f"{whole:.2f}x" + (f" ({', '.join(f'{share:.2f}' for share in shares)})" if shares else "")


def against_plain_training(options: argparse.Namespace) -> str:
    rows = []
    for weights, lora in [("LoRA", True), ("All", False)]:
        cases = {name: Case(name, lora) for name in (STOCK, TRL, UNPROTECTED) if name != TRL or find_spec("trl")}
        for name, allow in ALLOW.items():
            cases[name] = Case(PROTECTED, lora, allow)
        costs = {name: harness.alone(run, options, case) for name, case in cases.items()}
        plain = Cost(*map(min, astuple(costs[STOCK]), astuple(costs[UNPROTECTED])))
        for name, cost in costs.items():
            of = partial(ratio, cost, plain)
            whole_run = of("whole_run", *["preparation", "verdict"] * (cases[name].trainer == PROTECTED))
            rows.append(
                [weights, name, f"{cost.early_step / plain.step:.2f}x", of("step"), whole_run, of("peak_bytes")]
            )
    times = ["Step, first half", "Step, second half", "Whole run (preparation, verdict)"]
    return harness.table(["Weights", "Case", *times, "Peak memory"], rows)


def scaling(options: argparse.Namespace) -> str:
    violated = partial(Case, allow=ALLOW["every task violated"])
    counts = {tasks: max(5 * MANY_TASKS // tasks, 5) for tasks in (MANY_TASKS, 10)}
    pairs: dict[str, Iterable[Case]] = {
        f"{MANY_ROWS:,} rows a task against {TASK_ROWS}": (violated(task_rows=MANY_ROWS), violated()),
        f"{MANY_TASKS:,} tasks of 5 rows against 10 of as many in all": (
            violated(tasks=tasks, task_rows=rows) for tasks, rows in counts.items()
        ),
        "The same, in a run long enough to draw every row": (
            violated(tasks=tasks, task_rows=rows, draws_all_rows=True) for tasks, rows in counts.items()
        ),
    }
    rows = []
    for name, (large, small) in pairs.items():
        of = partial(ratio, harness.alone(run, options, large), harness.alone(run, options, small))
        rows.append([name, of("preparation"), of("step"), of("process_bytes"), of("peak_bytes")])
    return harness.table(
        ["LoRA, every task violated", "Preparation", "Step", "The process's peak", "Above the imports, or on a GPU"],
        rows,
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--size", choices=list(SIZES), help="default: small on a CPU, 1b on a GPU")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--bf16", action="store_true", help="on a CPU too")
    parser.add_argument("--scaling", action="store_true", help="compare many tasks and rows with few instead")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Use --device cpu.")
    options.size = options.size or ("small" if options.device == "cpu" else "1b")
    print(scaling(options) if options.scaling else against_plain_training(options))


if __name__ == "__main__":
    main()
