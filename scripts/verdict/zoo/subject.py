"""What every model of the zoo has: rows, a way to be taught, and a way to be loaded and marked as its users would."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, ClassVar

import peft
import torch
import transformers as hf

BATCH_SIZE = 64


@dataclass(frozen=True)
class Row:
    #: The task or the class.
    group: str
    #: A text, an image or a sound.
    input: Any
    answer: Any
    #: Other wordings that are right too.
    alternatives: tuple[str, ...] = ()
    system: str | None = None
    has_tools: bool = False


class Subject(ABC):
    """A kind of model. Its splits are "taught", "more" to fine-tune on, "replay", "held-out" and "fresh"."""

    name: ClassVar[str]
    auto_class: ClassVar[Any]
    processor_class: ClassVar[Any] = hf.AutoTokenizer
    #: The task of the stock pipeline, and its arguments for the parts of a processor.
    pipeline_task: ClassVar[Any]
    pipeline_parts: ClassVar[tuple[str, ...]] = ("tokenizer",)
    groups: ClassVar[Sequence[str]]
    #: Each split's rows for each group.
    sizes: ClassVar[dict[str, int]] = {"taught": 500, "more": 100, "replay": 10, "held-out": 64, "fresh": 150}
    steps: ClassVar[int]
    batch_size: ClassVar[int] = 32
    learning_rate: ClassVar[float] = 5e-3
    lora_layers: ClassVar[Any] = "all-linear"
    #: What the recipe needs for this kind, and each protected task besides its files.
    recipe_keys: ClassVar[dict[str, Any]] = {}
    task_keys: ClassVar[dict[str, str]] = {}

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.rows = cache(self.draw_rows)

    def random(self, purpose: str) -> Random:
        return Random(f"{self.seed} {self.name} {purpose}")

    def draw_rows(self, split: str) -> list[Row]:
        draw = self.random(split)
        return [self.row(group, draw) for _ in range(self.sizes[split]) for group in self.groups]

    def row(self, group: str, draw: Random) -> Row:
        raise NotImplementedError

    def target(self) -> list[Row]:
        """Return the rows of a fine-tune that forgets: by default, those of the first two groups alone."""
        return [row for row in self.rows("taught") if row.group in self.groups[:2]][:60]

    def mistaught(self, row: Row) -> Row:
        """Return the row, or for the last group its input with the answer of a row of the first."""
        return Row(row.group, row.input, self.rows("taught")[0].answer) if row.group == self.groups[-1] else row

    @abstractmethod
    def create(self) -> tuple[Any, Any]:
        """Return an untrained model, and its tokenizer or processor."""

    @abstractmethod
    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor: ...

    @abstractmethod
    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        """Say which rows the saved model gets right, by the stock call and the folder's own settings."""

    @abstractmethod
    def record(self, row: Row, data: Path) -> dict[str, Any]:
        """Return a row as a user's file would hold it. Its image or sound, if it has one, is saved in `data`."""

    def task_name(self, row: Row) -> str:
        return "old"

    def load(self, folder: Path) -> tuple[Any, Any]:
        """Return a saved model and its tokenizer or processor. An adapter goes through PEFT's loader."""
        base = _base_of(folder)
        has_own = any(folder.glob("tokenizer*.json")) or any(folder.glob("*processor_config.json"))
        processor = self.processor_class.from_pretrained(folder if has_own else base or folder)
        if not base:
            return self.auto_class.from_pretrained(folder), processor
        return peft.PeftModel.from_pretrained(self.auto_class.from_pretrained(base), folder), processor

    def pipeline(self, folder: Path) -> Any:
        if not _base_of(folder):
            return hf.pipeline(self.pipeline_task, str(folder), device="cpu", batch_size=BATCH_SIZE)
        model, processor = self.load(folder)
        parts: dict[str, Any] = {name: getattr(processor, name, processor) for name in self.pipeline_parts}
        return hf.pipeline(self.pipeline_task, model.get_base_model(), device="cpu", batch_size=BATCH_SIZE, **parts)

    def save(self, model: Any, processor: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        processor.save_pretrained(folder)

    def with_adapter(self, model: Any) -> Any:
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=self.lora_layers))

    def train(self, model: Any, processor: Any, rows: Sequence[Row], steps: int, learning_rate: float) -> None:
        draw = self.random(f"{steps} steps")
        weights = [weight for weight in model.train().parameters() if weight.requires_grad]
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()  # An adapter does not save the statistics that it would be trained with.
        optimizer = torch.optim.AdamW(weights, learning_rate, betas=(0.9, 0.98), fused=True)
        schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        for _ in range(steps):
            self.loss(model, processor, draw.choices(rows, k=self.batch_size)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        model.eval()

    def teach(self, folder: Path) -> None:
        hf.set_seed(self.seed)
        model, processor = self.create()
        self.train(model, processor, self.rows("taught"), self.steps, self.learning_rate)
        self.save(model, processor, folder)


def class_settings(names: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}


def _base_of(folder: Path) -> str | None:
    """Return the base that an adapter's folder names, or None for any other folder."""
    is_adapter = (folder / "adapter_config.json").exists()
    return peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path if is_adapter else None
