"""Old classifiers: pretrained backbones that the stock `Trainer` fine-tunes on the classes of a public dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from retention_trainer.objectives.classification.classes import grow_head, output_layers
from scripts import harness
from scripts.data import public
from scripts.harness import Rows

NEW_SIGNS = range(37, 43)
NEW_DOMAIN = "travel"
RESNET, MINILM = "microsoft/resnet-18", "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Setting:
    backbone: str
    model_class: Any
    processor: Any
    #: Rows to the model's inputs.
    inputs: Callable[[Rows], dict[str, torch.Tensor]]
    label: str
    is_new: Callable[[dict[str, Any]], bool]
    train: Rows
    held_out: Rows
    write: Callable[[Rows, Path], object]
    training: dict[str, Any]

    @property
    def parts(self) -> dict[str, Rows]:
        """The rows of `new`, `new_eval`, `old` and `old_eval`."""
        return {
            age + suffix: [row for row in rows if self.is_new(row) == (age == "new")]
            for suffix, rows in (("", self.train), ("_eval", self.held_out))
            for age in ("old", "new")
        }


def signs(data: Path, validation: bool, model: str | None) -> Setting:
    rows = public.read_signs(data, "train")
    tracks = set(sorted({row["track"] for row in rows})[::5])
    train, aside = ([row for row in rows if (row["track"] in tracks) == is_aside] for is_aside in (False, True))
    held_out = aside if validation else public.read_signs(data, "test")
    # The images are 32 pixels wide, so 224 would only be slower.
    processor = AutoImageProcessor.from_pretrained(model or RESNET, size={"shortest_edge": 64}, crop_pct=1.0)
    return Setting(
        model or RESNET,
        AutoModelForImageClassification,
        processor,
        lambda rows: processor([datasets.Image().decode_example(row["image"]) for row in rows], return_tensors="pt"),
        "name",
        lambda row: row["label"] in NEW_SIGNS,
        train,
        held_out,
        lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path.with_suffix(".parquet")),
        {"learning_rate": 1e-3, "num_train_epochs": 3},
    )


def intents(data: Path, validation: bool, model: str | None) -> Setting:
    tokenizer = AutoTokenizer.from_pretrained(model or MINILM)
    return Setting(
        tokenizer.name_or_path,
        AutoModelForSequenceClassification,
        tokenizer,
        lambda rows: tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt"),
        "label",
        lambda row: row["domain"] == NEW_DOMAIN,
        public.read_intents(data, "train"),
        public.read_intents(data, "val" if validation else "test"),
        lambda rows, path: harness.write_rows(path.with_suffix(".jsonl"), rows),
        {"learning_rate": 3e-4, "num_train_epochs": 2, "train_sampling_strategy": "group_by_length"},
    )


def train_classifier(setting: Setting, rows: Rows, folder: Path) -> Any:
    """Fine-tune the backbone on `rows` with the stock `Trainer`, unless `folder` holds the result."""
    if (folder / "config.json").exists():
        return setting.model_class.from_pretrained(folder)
    numbers = {name: number for number, name in enumerate(sorted({row[setting.label] for row in rows}))}

    def collate(batch: Rows) -> dict[str, torch.Tensor]:
        return {**setting.inputs(batch), "labels": torch.tensor([numbers[row[setting.label]] for row in batch])}

    set_seed(0)
    labels = {"label2id": numbers, "id2label": dict(enumerate(numbers))}
    model = setting.model_class.from_pretrained(setting.backbone, ignore_mismatched_sizes=True, **labels)
    shared = {"per_device_train_batch_size": 48, "warmup_steps": 30, "save_strategy": "no", "use_cpu": True}
    args = TrainingArguments(folder, remove_unused_columns=False, **shared, **setting.training)
    if "text" in rows[0]:  # For the sampler, which groups rows by length.
        rows = [row | setting.processor(row["text"]).data for row in rows]
    trainer = Trainer(model, args, collate, rows, processing_class=setting.processor)
    trainer.train()
    trainer.save_model()
    return model


def save_grown(setting: Setting, model: Any, folder: Path) -> None:
    """Save the model with the new classes in its head. They start at random, as a new head's do in Transformers."""
    count = model.config.num_labels
    grow_head(model, [*model.config.label2id, *sorted({row[setting.label] for row in setting.parts["new"]})])
    set_seed(0)
    torch.nn.init.normal_(output_layers(model)[0].weight[count:], std=0.02)
    model.save_pretrained(folder)
    setting.processor.save_pretrained(folder)


def train_multi_label(backbone: str, rows: Rows, folder: Path) -> None:
    """Fine-tune the backbone on rows with a list of `labels`, unless `folder` holds the result."""
    if (folder / "config.json").exists():
        return
    names = sorted({name for row in rows for name in row["labels"]})
    set_seed(0)
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}
    model = AutoModelForSequenceClassification.from_pretrained(backbone, **labels)
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    encoded = [
        tokenizer(row["text"]).data | {"labels": [float(name in row["labels"]) for name in names]} for row in rows
    ]
    model.classifier.bias.data = torch.tensor([row["labels"] for row in encoded]).mean(0).logit()  # Most are rare.
    # At the backbone's rate, the head would learn none but the commonest labels.
    head, backbone_weights = model.classifier.parameters(), model.base_model.parameters()
    optimizer = torch.optim.AdamW([{"params": head, "lr": 1e-2}, {"params": backbone_weights, "lr": 1e-4}], fused=True)
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 16}
    args = TrainingArguments(folder, train_sampling_strategy="group_by_length", save_strategy="no", **settings)
    trainer = Trainer(model, args, train_dataset=encoded, processing_class=tokenizer, optimizers=(optimizer, None))
    trainer.train()
    trainer.save_model()


@torch.no_grad()
def accuracy(setting: Setting, model: Any, rows: Rows) -> float:
    batches = (setting.inputs(rows[start : start + 64]) for start in range(0, len(rows), 64))
    numbers = torch.cat([model.eval()(**batch).logits.argmax(-1) for batch in batches]).tolist()
    return fmean(model.config.id2label[n] == row[setting.label] for n, row in zip(numbers, rows, strict=True))
