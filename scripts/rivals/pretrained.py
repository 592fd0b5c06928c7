"""The pretrained settings of `frontier.py`. They are kept out of tuning, and so have test rows alone."""

from functools import partial
from pathlib import Path

from scripts import harness
from scripts.data import public
from scripts.harness import Rows
from scripts.retention import new_classes
from scripts.retention.nl2bash import FLAN_T5_SKILLS, LORA, SMOLLM2, SMOLLM2_SKILLS
from scripts.rivals.settings import Builder, Setting, spaced_rows

REPLAY_WEIGHTS = (0.3, 1, 3)


def skill_rows(data: Path, skills: list[str], split: str, count: int) -> Rows:
    folder = data / "text" / "skills"
    return [
        row | {"task": skill}
        for skill in skills
        for row in harness.read_rows(folder / skill / f"{split}.jsonl")[:count]
    ]


def smollm2(data: Path, work: Path, model: str | None) -> Setting:
    """SmolLM2 learns gsm8k, and protects its own answers."""
    target, test = public.read_text_task(data / "text" / "targets" / "gsm8k", validation=False)
    return Setting(
        lambda: model or SMOLLM2,
        target,
        skill_rows(data, SMOLLM2_SKILLS, "train", 75),
        {"test": (test[:30], skill_rows(data, SMOLLM2_SKILLS, "test", 40))},
        steps=30,
        learning_rate=1e-3,
        task={"answers": "model"},
        args={"per_device_train_batch_size": 4, "per_device_eval_batch_size": 8, "max_new_tokens": 32, "bf16": True},
        lora=LORA,
    )


def flan_t5(data: Path, work: Path, model: str | None) -> Setting:
    """flan-t5-small learns nl2bash, and protects given answers."""
    target, test = public.read_text_task(data / "text" / "targets" / "nl2bash", validation=False)
    return Setting(
        lambda: model or "google/flan-t5-small",
        target,
        skill_rows(data, FLAN_T5_SKILLS, "train", 250),
        {"test": (test[:150], skill_rows(data, FLAN_T5_SKILLS, "test", 100))},
        steps=60,
        learning_rate=3e-3,
        args={"per_device_train_batch_size": 8, "per_device_eval_batch_size": 16},
        lora=LORA,
    )


def resnet(data: Path, work: Path, model: str | None, rows: int | None = None) -> Setting:
    """ResNet-18 learns six more traffic signs. It protects the rows that it was trained on, or `rows` a class."""
    signs, folder = new_classes.signs(data, validation=False, model=model), work / "resnet-18"

    def part(rows: Rows, new: bool) -> Rows:
        chosen = (row for row in rows if signs.is_new(row) == new)
        return [{"image": row["image"], "label": row["name"], "track": row["track"]} for row in chosen]

    if not (folder / "config.json").exists():
        new_classes.train_classifier(signs, [row for row in signs.train if not signs.is_new(row)], folder)
    return Setting(
        lambda: str(folder),
        part(signs.train, new=True),
        spaced_rows(part(signs.train, new=False), rows),
        {"test": (part(signs.held_out, new=True), part(signs.held_out, new=False))},
        steps=400,
        learning_rate=1e-4,
        task={"split_by": "label", "group_by": "track"},
        twin="resnet",
        is_classifier=True,
    )


PRETRAINED: dict[str, Builder] = {"smollm2": smollm2, "flan-t5": flan_t5, "resnet": resnet}
PRETRAINED |= {f"resnet-{rows}": partial(resnet, rows=rows) for rows in (10, 5)}
