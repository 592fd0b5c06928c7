"""Measure what protection costs a pretrained model, from a cold cache to the verdict.

DATA is laid out as for `scripts.scoreboard`. Times are the processor's. The baseline is
the faster of the stock `Trainer`'s step and the run's own pass over the target. A whole run is set against such steps
alone, so loading counts against it. A part's floor is the cost of the tokens that it scored, with no padding and no
writing, at the baseline's speed, or three times that without gradients. Further flags replace a setting's own.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from peft import PeftModel
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainingArguments

from retention_trainer import RetentionTrainer
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.objectives.rows import Output, Row
from retention_trainer.optim.methods import register_method
from retention_trainer.optim.methods.auto import Auto
from retention_trainer.optim.methods.base import FORWARD_COST
from retention_trainer.reference.scorer import Scorer
from retention_trainer.workflow import trainer_arguments
from scripts import harness
from scripts.data import classifiers
from scripts.data.public import FLAN_T5_SKILLS, LORA, SMOLLM2
from scripts.scoreboard.settings import Place, new_classes
from scripts.verdict.smollm2 import TOPICS

STOCK_STEPS = 12
PARTS = ("probe", "replay", "old model", "verdict")
#: The processor's seconds in each part of the run so far.
SPENT: Counter[str] = Counter()
#: The tokens, or images, that each part has read. The target's include its padding.
READ: Counter[str] = Counter()


@dataclass
class Mark:
    spent: Counter[str]
    read: Counter[str]

    @classmethod
    def now(cls) -> "Mark":
        return cls(SPENT.copy(), READ.copy())

    def __sub__(self, earlier: "Mark") -> "Mark":
        return Mark(self.spent - earlier.spent, self.read - earlier.read)

    def floor(self, part: str) -> float:
        """Return the part's share of the baseline, were its tokens read as fast as the target's."""
        return self.read[part] / self.read["target"] * (1 if part == "replay" else FORWARD_COST)


class Stopwatch:
    """Books the time that passes to one part of the run after another."""

    part, since = "start", 0.0

    @classmethod
    def switch(cls, part: str) -> None:
        now = time.process_time()
        SPENT[cls.part] += now - cls.since  # type: ignore[assignment]
        cls.part, cls.since = part, now

    @classmethod
    @contextmanager
    def during(cls, part: str) -> Iterator[None]:
        before = cls.part
        cls.switch(part)
        yield
        cls.switch(before)


@register_method
class BookedAuto(Auto):
    name = "booked_auto"
    most_rows: ClassVar[int | None] = None

    def draws(self, step: int, batch_size: int) -> tuple[Tensor, Tensor]:
        Stopwatch.switch("replay")
        return super().draws(step, min(batch_size, self.most_rows or batch_size))


class BookedScorer(Scorer):
    is_judging = False

    def run_batches(self, *args: Any, **kwargs: Any) -> dict[int, Any]:
        is_old = not self.is_judging or (
            isinstance(self.model, PeftModel) and not self.model.get_model_status().enabled
        )
        with Stopwatch.during("old model" if is_old else "verdict"):
            return super().run_batches(*args, **kwargs)


class BookedTrainer(RetentionTrainer):
    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        #: `SPENT` and `READ` as each step begins.
        self.marks: list[Mark] = []
        forward = self._objective.forward

        def counted(model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
            READ[Stopwatch.part] += sum(map(len, rows))
            return forward(model, rows, as_old)

        self._objective.forward = counted  # type: ignore[method-assign]

    @property
    def _scorer(self) -> Scorer:
        scorer = BookedScorer(self.model, self._objective, self.accelerator)
        scorer.is_judging = Stopwatch.part == "verdict"
        return scorer

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        Stopwatch.switch("probe")
        self.marks.append(Mark.now())
        return super().training_step(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        Stopwatch.switch("target")
        READ["target"] += self._objective.batch_size(inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.process_time())


class StopAtOnce(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = True


def stock_step(ours: RetentionTrainer, folder: str) -> float:
    """Return the seconds of a step of the stock `Trainer`, on the batches that `ours` began with."""
    shared = ("per_device_train_batch_size", "bf16", "use_cpu", "seed", "remove_unused_columns")
    settings = {name: getattr(ours.args, name) for name in shared}
    args = TrainingArguments(folder, max_steps=STOCK_STEPS, save_strategy="no", disable_tqdm=True, **settings)
    model = ours.accelerator.unwrap_model(ours.model, keep_fp32_wrapper=False)
    Trainer(model, args, ours.data_collator, ours.train_dataset, callbacks=[clock := StepTimes()]).train()
    return float(np.diff(clock.times).mean())


def nl2bash(data: Path, work: Path) -> dict[str, Any]:
    folder = data / "text" / "targets" / "nl2bash"
    held_out = harness.write_rows(work / "test.jsonl", harness.read_rows(folder / "test.jsonl")[:100])
    return {"train": str(folder / "train.jsonl"), "eval": held_out, "lora": LORA, "per_device_train_batch_size": 8}


def smollm2(data: Path, work: Path, _: str | None, protected: str = TOPICS) -> dict[str, Any]:
    keys = {"model_name_or_path": SMOLLM2, "protect": {"starter": protected}, "max_steps": 200, "learning_rate": 1e-3}
    return nl2bash(data, work) | keys


def flan_t5(data: Path, work: Path, _: str | None) -> dict[str, Any]:
    protect = {skill: str(data / "text" / "skills" / skill / "train.jsonl") for skill in FLAN_T5_SKILLS}
    keys = {"model_name_or_path": "google/flan-t5-small", "protect": protect, "max_steps": 200, "learning_rate": 3e-3}
    return nl2bash(data, work) | keys


def signs(data: Path, work: Path, backbone: str | None) -> dict[str, Any]:
    new_classes(classifiers.signs, Place(data, work, validation=False, model=backbone))
    new, old = ({"path": f"data/{name}.parquet", "columns": {"label": "name"}} for name in ("new", "old"))
    keys = {"train": new, "protect": {"old": old | {"split_by": "label", "group_by": "track"}}, "max_steps": 200}
    return keys | {"model_name_or_path": "old", "learning_rate": 1e-4, "per_device_train_batch_size": 16}


SETTINGS: dict[str, Callable[[Path, Path, str | None], dict[str, Any]]] = {
    "smollm2": smollm2,
    "all-of-starter": partial(smollm2, protected="starter"),
    "flan-t5": flan_t5,
    "resnet": signs,
}


def main() -> None:
    parser = harness.parser(__doc__, "data", "work")
    parser.add_argument("--setting", choices=list(SETTINGS), required=True)
    parser.add_argument("--backbone", help="for resnet, in place of the pretrained one")
    parser.add_argument("--until", choices=["step 1", "the last step", "the verdict"], default="the verdict")
    parser.add_argument("--replay_rows", type=int, help="the most in a step, each weighing that much more")
    options, flags = parser.parse_known_args()
    BookedAuto.most_rows = options.replay_rows
    keys = SETTINGS[options.setting](options.data, options.work, options.backbone)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        keys |= {"method": BookedAuto.name, "output_dir": f"{folder}/run", "reference_cache_dir": f"{folder}/cache"}
        path = harness.write_recipe(options.work / "recipe.yaml", keys | {"save_strategy": "no"})
        SPENT.clear()
        READ.clear()
        Stopwatch.part, Stopwatch.since = "start", time.process_time()
        trainer = BookedTrainer(**trainer_arguments(load_recipe(path, flags)))
        if options.until == "step 1":
            trainer.add_callback(StopAtOnce())
        trainer.train()
        Stopwatch.switch("verdict")
        if options.until == "the verdict":
            print(trainer.check())
        Stopwatch.switch("end")
        end, marks = Mark.now(), trainer.marks
        stock = stock_step(trainer, folder) if len(marks) > STOCK_STEPS else None
    seconds = ", ".join(f"{part} {own:.0f} s" for part, own in end.spent.items())
    print(f"To step 1: {marks[0].spent.total():.0f} s. In all: {seconds}")
    print("Tokens or images read: " + ", ".join(f"{part} {end.read[part]:,}" for part in ("target", *PARTS)))
    if stock is not None:
        print(ratios(end, marks, stock))


def ratios(end: Mark, marks: list[Mark], stock: float) -> str:
    """The first steps are on the stock `Trainer`'s batches, and so tell which of the two passes is faster."""
    against_own = stock / ((marks[STOCK_STEPS] - marks[1]).spent["target"] / (STOCK_STEPS - 1))
    half = marks[len(marks) // 2]

    def row(name: str, mark: Mark, added: Sequence[str]) -> list[str]:
        baseline = min(against_own, 1) * mark.spent["target"]
        shares = {part: (mark.spent[part] / baseline, mark.floor(part)) for part in added}
        ratio, floor = np.sum([*shares.values(), (mark.spent["target"] / baseline, 1)], axis=0)
        listed = ", ".join(f"{part} {own:.2f} ({least:.2f})" for part, (own, least) in shares.items())
        return [name, f"{ratio:.2f}x", f"{floor:.2f}x", listed]

    rows = [
        ["The stock `Trainer`'s step, against our own pass", f"{against_own:.2f}x", "", ""],
        row("A step", end - marks[0], PARTS[:2]),
        row("A step, second half", end - half, PARTS[:2]),
        row("The whole run", end, ["start", *PARTS]),
    ]
    return harness.table(["What", "Ratio", "Floor", "Of which (its floor)"], rows)


if __name__ == "__main__":
    main()
