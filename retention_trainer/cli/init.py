"""The `init` command: a short commented recipe that suits a model and a file."""

import math
import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml

from ..config import RetentionConfig
from ..errors import InputError
from ..modeling.loading import ModelSource, locate_model
from ..objectives.base import Objective
from ..objectives.registry import make_objective
from ..tasks.reading import read
from ..text import printable
from .recipes.parts import read_source
from .recipes.tree import Node

#: A model with more weights than this gets an adapter.
LARGE_MODEL = 100_000_000
#: A small file gets as many epochs as give it this many steps, up to `MOST_EPOCHS`.
LEAST_STEPS, MOST_EPOCHS = 300, 5
BATCH_SIZE = 8
_COMMENTS = {
    "train": "The rows to learn. Add eval: FILE to measure that on held-out rows.",
    "protect": "What to keep. Give each task at least 150 rows.",
    "lora": "Leave this out to train all weights, at a tenth of the rate.",
    "tolerance": "The rise in a task's loss, in nats, that still counts as kept.",
    "max_new_tokens": "How much of each answer is protected. A model that thinks needs far more.",
}


def write_recipe(path: Path | None, tree: Node) -> None:
    if path is None:
        raise InputError("init needs the name of the recipe to write, as in: init recipe.yaml --train ...")
    given = tree.entries("the flags")
    name = locate_model(given["model_name_or_path"].typed("model_name_or_path", str), Path())
    source = ModelSource(name)
    objective = make_objective(source, RetentionConfig())
    examples = read(read_source(given["train"], "train"), objective)
    rows = sum(1 for _ in islice(examples, LEAST_STEPS * BATCH_SIZE))
    keys = {"model_name_or_path": None, "train": None} | _suggested(source, objective, rows, path)
    keys |= {key: _relative_to(path.parent, node.untyped(), key == "output_dir") for key, node in given.items()}
    lines = [
        (f"# {_COMMENTS[key]}\n" if key in _COMMENTS else "")
        + yaml.safe_dump(
            {key: value}, default_flow_style=None if isinstance(value, dict | list) else False, allow_unicode=True
        )
        for key, value in keys.items()
    ]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.writelines(
                ["# Paths are relative to this file. Any key of TrainingArguments can be added.\n", *lines]
            )
    except OSError as error:
        raise InputError(f"{path}: cannot write the recipe ({error.strerror}). Name a new file.") from error
    to_do = "" if "protect" in given or _is_chat(objective) else " Put the path of your old rows under protect."
    print(printable(f"Wrote {path}.{to_do} Then run train on it, first with --dry_run."))


def _is_chat(objective: Objective) -> bool:
    return bool(objective.writer and objective.writer.chat)


def _suggested(source: ModelSource, objective: Objective, rows: int, path: Path) -> dict[str, Any]:
    old_rows = {"path": "OLD_ROWS"} | ({"split_by": "label"} if objective.classifier else {})
    keys: dict[str, Any] = {"protect": {"starter": "starter"} if _is_chat(objective) else {"old": old_rows}}
    layers = source.skeleton(objective.model_class)
    has_linear = any(isinstance(layer, torch.nn.Linear) for layer in layers.base_model.modules())
    if is_adapted := layers.num_parameters() > LARGE_MODEL and has_linear and not source.is_adapter:
        keys["lora"] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    keys |= {"output_dir": f"runs/{path.stem}", "learning_rate": 2e-4 if is_adapted or source.is_adapter else 5e-5}
    keys["num_train_epochs"] = min(math.ceil(LEAST_STEPS * BATCH_SIZE / rows), MOST_EPOCHS)
    keys |= {"per_device_train_batch_size": BATCH_SIZE, "tolerance": RetentionConfig.tolerance}
    return keys | ({"max_new_tokens": RetentionConfig.max_new_tokens} if objective.writer else {})


def _relative_to(folder: Path, value: Any, is_path: bool = False) -> Any:
    """Rewrite the paths in a flag's value, which start from the working folder, to start from the recipe's."""
    if isinstance(value, dict):
        return {key: _relative_to(folder, own) for key, own in value.items()}
    if isinstance(value, list):
        return [_relative_to(folder, own) for own in value]
    is_local = isinstance(value, str) and (is_path or os.path.exists(value) or "*" in value)  # noqa: PTH110
    return os.path.relpath(value, folder) if is_local and not Path(value).is_absolute() else value
