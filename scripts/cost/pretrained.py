"""Measure what a run, a check or a repair costs, from a cold cache to the verdict, against plain fine-tuning's steps.

DATA is laid out as for `scripts.scoreboard`. Times are the processor's. The plain steps are the stock `Trainer`'s, or
for the mixin `SFTTrainer`'s. They are taken in between ours, so that both meet the same load on the machine, and are
scaled to the run's tokens. Loading counts against us alone. Further flags replace a setting's own.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from retention_trainer import RetentionMixin, RetentionTrainer, check, repair
from retention_trainer.cli import commands
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.modeling.modes import replaced
from retention_trainer.recipe import Recipe
from retention_trainer.reference.scores import Reference
from retention_trainer.workflow import trainer_arguments
from scripts import harness
from scripts.cost.speed_inputs import random_inputs
from scripts.data import classifiers
from scripts.data.public import FLAN_T5_SKILLS, LORA, SMOLLM2, SMOLLM2_SKILLS
from scripts.scoreboard.settings import Place, new_classes
from scripts.verdict.smollm2 import TOPICS

STEPS, PROMPTS, SMALL = 200, 160, "small"
#: One plain step is taken for this many of ours.
PLAIN_INTERVAL = 12
START, OLD_MODEL, TRAINING, END, PLAIN = "set-up", "old model", "steps", "finish and verdict", "plain"
_SHARED = ("per_device_train_batch_size", "learning_rate", "max_steps", "bf16", "use_cpu", "seed", "save_strategy")


class Stopwatch(TrainerCallback):
    """Books the time that passes to one part of the run after another, and has `plain` take a step now and then."""

    def __init__(self, plain: Trainer) -> None:
        self.plain, self.optimizer, self.tokens = plain, plain.create_optimizer(), 0
        self.batches, plain.current_gradient_accumulation_steps = _endless(plain), 1
        self.seconds: dict[str, float] = defaultdict(float)
        self.part, self.since = START, time.process_time()

    def switch(self, part: str) -> None:
        now = time.process_time()
        self.seconds[self.part] += now - self.since
        self.part, self.since = part, now

    @contextmanager
    def during(self, part: str) -> Iterator[None]:
        before = self.part
        self.switch(part)
        yield
        self.switch(before)

    def on_step_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.switch(TRAINING)

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step % PLAIN_INTERVAL == 0:
            self.plain_step()
        if state.global_step == state.max_steps:
            self.switch(END)

    def plain_step(self) -> None:
        with self.during(PLAIN), torch.random.fork_rng(devices=[]):
            self.plain.training_step(self.plain.model, batch := next(self.batches))
            torch.nn.utils.clip_grad_norm_(self.plain.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.tokens += _tokens(batch)

    def plain_run(self) -> float:
        """Return the seconds of all of plain fine-tuning's steps."""
        tokens = sum(map(_tokens, islice(_endless(self.plain), self.plain.args.max_steps)))
        return self.seconds[PLAIN] * tokens / self.tokens


def _endless(trainer: Trainer) -> Iterator[Any]:
    return chain.from_iterable(repeat(trainer.get_train_dataloader().base_dataloader))


def _tokens(batch: dict[str, Any]) -> int:
    return batch["input_ids"].numel() if "input_ids" in batch else len(batch["labels"])


def plain_trainer(recipe: Recipe, door: str) -> Trainer:
    if door == "mixin":
        return sft_trainer(recipe)
    ours = RetentionTrainer(**trainer_arguments(recipe))
    settings = {name: getattr(ours.args, name) for name in (*_SHARED, "remove_unused_columns")}
    return Trainer(
        ours.model, TrainingArguments(ours.args.output_dir, **settings), ours.data_collator, ours.train_dataset
    )


def sft_trainer(recipe: Recipe, *mixins: type, **parts: Any) -> Any:
    from trl import SFTConfig, SFTTrainer

    assert recipe.train is not None
    settings = {name: getattr(recipe.args, name) for name in _SHARED}
    args = SFTConfig(recipe.args.output_dir, gradient_checkpointing=False, **settings)
    rows = datasets.Dataset.from_list(harness.read_rows(Path(recipe.train.rows)))
    host = type("SFT", (*mixins, SFTTrainer), {})
    return host(recipe.model, args=args, train_dataset=rows, peft_config=recipe.lora, **parts)


def train(recipe: Recipe, door: str, watch: Stopwatch) -> None:
    if door == "command":
        return commands.train(recipe, [watch])
    if door == "mixin":
        own = {"reference_cache_dir": recipe.args.reference_cache_dir}
        parts = {"protected_datasets": recipe.protect, "retention_kwargs": own, "callbacks": [watch]}
        trainer = sft_trainer(recipe, RetentionMixin, **parts)
    else:
        trainer = RetentionTrainer(**trainer_arguments(recipe), callbacks=[watch])
    trainer.train()
    trainer.save_model()
    print(trainer.check())


def mend_or_judge(feature: str, door: str, path: Path, flags: list[str], new: str) -> None:
    recipe = load_recipe(path, flags)
    if door == "command":
        harness.command(feature, path, "--new", new, *flags, *["--lora", "null"] * (feature == "repair"))
    elif feature == "check":
        print(check(recipe.model, new, protected_datasets=recipe.protect, args=recipe.args))
    else:
        parts: dict[str, Any] = {
            "train_dataset": recipe.train and recipe.train.rows,
            "protected_datasets": recipe.protect,
        }
        print(repair(recipe.model, new, recipe.args.output_dir, args=recipe.args, **parts))


def nl2bash(data: Path, work: Path) -> dict[str, Any]:
    folder = data / "text" / "targets" / "nl2bash"
    held_out = harness.write_rows(work / "test.jsonl", harness.read_rows(folder / "test.jsonl")[:100])
    keys = {"train": str(folder / "train.jsonl"), "eval": held_out, "lora": LORA, "learning_rate": 3e-4}
    return keys | {"per_device_train_batch_size": 8}


def smollm2(data: Path, work: Path, _: str | None) -> dict[str, Any]:
    return nl2bash(data, work) | {"model_name_or_path": SMOLLM2, "protect": {"starter": TOPICS}}


def distilgpt2(data: Path, work: Path, _: str | None) -> dict[str, Any]:
    """Four files of prompts, for a model that seldom stops."""
    protect = {}
    for skill in SMOLLM2_SKILLS:
        rows = harness.read_rows(data / "text" / "skills" / skill / "train.jsonl")[:PROMPTS]
        protect[skill] = harness.write_rows(work / f"{skill}.jsonl", ({"prompt": row["prompt"]} for row in rows))
    return nl2bash(data, work) | {"model_name_or_path": "distilbert/distilgpt2", "protect": protect}


def flan_t5(data: Path, work: Path, _: str | None) -> dict[str, Any]:
    protect = {skill: str(data / "text" / "skills" / skill / "train.jsonl") for skill in FLAN_T5_SKILLS}
    return nl2bash(data, work) | {"model_name_or_path": "google/flan-t5-small", "protect": protect}


def signs(data: Path, work: Path, backbone: str | None) -> dict[str, Any]:
    if not (work / "old").exists():
        new_classes(classifiers.signs, Place(data, work, validation=False, model=backbone))
    new, old = ({"path": f"data/{name}.parquet", "columns": {"label": "name"}} for name in ("new", "old"))
    keys = {"train": new, "protect": {"old": old | {"split_by": "label", "group_by": "track"}}}
    return keys | {"model_name_or_path": "old", "learning_rate": 1e-4, "per_device_train_batch_size": 16}


def small(_: Path, work: Path, __: str | None) -> dict[str, Any]:
    """A random Llama of 4M parameters, in which the bookkeeping weighs more."""
    torch.manual_seed(0)
    inputs = random_inputs(SMALL, "cpu", 8 * STEPS, 4, PROMPTS, work)
    for part in (inputs.model, inputs.tokenizer):
        part.save_pretrained(work / "old")
    keys = {"train": harness.write_rows(work / "new.jsonl", inputs.target), "lora": LORA, "learning_rate": 3e-4}
    return keys | {"model_name_or_path": "old", "protect": {"old": {"path": inputs.protected, "split_by": "task"}}}


SETTINGS: dict[str, Callable[[Path, Path, str | None], dict[str, Any]]] = {
    "smollm2": smollm2,
    "distilgpt2": distilgpt2,
    "flan-t5": flan_t5,
    "resnet": signs,
    "small": small,
}


def main() -> None:
    parser = harness.parser(__doc__, "data", "work")
    parser.add_argument("--setting", choices=list(SETTINGS), required=True)
    parser.add_argument("--door", choices=["python", "command", "mixin"], default="command")
    parser.add_argument("--feature", choices=["train", "check", "repair"], default="train")
    parser.add_argument("--new", help="the fine-tune to check or repair")
    parser.add_argument("--backbone", help="for resnet, in place of the pretrained one")
    options, flags = parser.parse_known_args()
    keys = SETTINGS[options.setting](options.data, options.work, options.backbone) | {"save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        keys |= {"output_dir": f"{folder}/run", "reference_cache_dir": f"{folder}/cache"}
        path = harness.write_recipe(options.work / "recipe.yaml", keys | {"max_steps": STEPS})
        watch = Stopwatch(plain_trainer(load_recipe(path, flags), options.door))
        with replaced(Reference, "scores", watch.during(OLD_MODEL)(Reference.scores)):
            if options.feature == "train":
                train(load_recipe(path, flags), options.door, watch)
            else:
                del keys["learning_rate"]  # A repair chooses its own, and its steps.
                mend_or_judge(options.feature, options.door, harness.write_recipe(path, keys), flags, options.new)
        for _ in range(0 if watch.tokens else PLAIN_INTERVAL):
            watch.plain_step()
        watch.switch("")
        plain = watch.plain_run()
    ours = {part: seconds / plain for part, seconds in watch.seconds.items() if part != PLAIN}
    rows = [[part, f"{ratio:.2f}x"] for part, ratio in (ours | {"in all": sum(ours.values())}).items()]
    print(harness.table(["Part", f"Against plain fine-tuning's {plain:.0f} s"], rows))


if __name__ == "__main__":
    main()
