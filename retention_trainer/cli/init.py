"""The `init` command: a short commented recipe that suits a model and a file."""

import math
import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml

from ..config import ANSWER_TOKENS, RetentionConfig
from ..errors import InputError
from ..modeling.loading import ModelSource, locate_model
from ..objectives.base import Objective
from ..objectives.registry import make_objective
from ..secrets import map_secrets
from ..tasks.reading import read
from ..text import printable
from .recipes.load import recipe_keys
from .recipes.parts import read_config, read_row_loss, read_source, setting_types
from .recipes.tree import Node

#: A model with more weights than this gets an adapter.
LARGE_MODEL = 100_000_000
#: A small file gets as many epochs as give it this many steps, up to `MOST_EPOCHS`.
LEAST_STEPS, MOST_EPOCHS = 300, 5
BATCH_SIZE = 8
_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
#: The keys whose values are paths if such a file exists, and those whose values always are.
_DATA_KEYS = ("model_name_or_path", "train", "eval", "path", "watch", "row_loss", "metric", "checks")
_FOLDER_KEYS = ("output_dir", "reference_cache_dir", "include_path")
_COMMENTS = {
    "train": "The rows to learn. Add eval: FILE to measure that on held-out rows.",
    "protect": "What to keep. Give each task at least 300 rows.",
    "lora": "Leave this out to train all weights, at a tenth of the rate.",
    "tolerance": "The rise in a task's loss, in nats, that still counts as kept.",
    "max_new_tokens": "How much of each answer is protected.",
}


def write_recipe(path: Path | None, tree: Node) -> None:
    if path is None:
        raise InputError("init needs the name of the recipe to write, as in: init recipe.yaml --train ...")
    given = tree.entries("the flags", recipe_keys())
    name = locate_model(given["model_name_or_path"].typed("model_name_or_path", str), Path())
    args = read_config(
        {key: node for key, node in given.items() if key in setting_types()}, tree.place, "eval" in given
    )
    source = ModelSource(name, args.model_init_kwargs)
    objective = make_objective(
        source, args, row_loss=read_row_loss(given["row_loss"]) if "row_loss" in given else None
    )
    examples = read(read_source(given["train"], "train"), objective)
    rows = sum(1 for _ in islice(examples, LEAST_STEPS * BATCH_SIZE))
    keys = {"model_name_or_path": None, "train": None} | _suggested(source, objective, rows, path, "lora" in given)
    for key, node in given.items():
        value = _relative_to(path.parent, key, node.untyped())
        keys[key] = _LORA | value if key == "lora" and isinstance(value, dict) else value
    if (public := map_secrets(keys, lambda _: None)) != keys:
        print("The recipe leaves out your token. Set HF_TOKEN, or run hf auth login.")
    lines = [
        (f"# {_COMMENTS[key]}\n" if key in _COMMENTS else "")
        + yaml.safe_dump(
            {key: value}, default_flow_style=None if isinstance(value, dict | list) else False, allow_unicode=True
        )
        for key, value in public.items()
    ]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.writelines(
                ["# Paths are relative to this file. Any key of TrainingArguments can be added.\n", *lines]
            )
    except OSError as error:
        raise InputError(f"{path}: cannot write the recipe ({error.strerror}). Name a new file.") from error
    to_do = (
        "" if "protect" in given or _has_starter_set(objective) else " Put the path of your old rows under protect."
    )
    print(printable(f"Wrote {path}.{to_do} Then run train on it, first with --dry_run."))


def _has_starter_set(objective: Objective) -> bool:
    return bool(objective.writer and objective.writer.has_starter_set)


def _suggested(source: ModelSource, objective: Objective, rows: int, path: Path, wants_lora: bool) -> dict[str, Any]:
    old_rows = {"path": "OLD_ROWS"} | ({"split_by": "label"} if objective.classifier else {})
    keys: dict[str, Any] = {"protect": {"starter": "starter"} if _has_starter_set(objective) else {"old": old_rows}}
    layers = source.skeleton(objective.model_class)
    has_linear = any(isinstance(layer, torch.nn.Linear) for layer in layers.base_model.modules())
    is_large = layers.num_parameters() > LARGE_MODEL
    if is_adapted := wants_lora or (is_large and has_linear and not source.is_adapter):
        keys["lora"] = _LORA
    keys |= {"output_dir": f"runs/{path.stem}", "learning_rate": 2e-4 if is_adapted or source.is_adapter else 5e-5}
    keys["num_train_epochs"] = min(math.ceil(LEAST_STEPS * BATCH_SIZE / rows), MOST_EPOCHS)
    keys |= {"per_device_train_batch_size": BATCH_SIZE, "tolerance": RetentionConfig.tolerance}
    # A model that thinks gets its lengths from the run, which raises `max_length` only if neither is set.
    is_plain_writer = (writer := objective.writer) and not (writer.chat and writer.chat.thinks)
    return keys | ({"max_new_tokens": ANSWER_TOKENS} if is_plain_writer else {})


def _relative_to(folder: Path, key: str, value: Any) -> Any:
    """Rewrite the paths in a flag's value, which start from the working folder, to start from the recipe's."""
    if key in ("protect", "benchmarks") and isinstance(value, dict):
        return {name: _relative_to(folder, "path", own) for name, own in value.items()}
    if key not in (*_DATA_KEYS, *_FOLDER_KEYS):
        return value
    if isinstance(value, dict):
        return {name: _relative_to(folder, name, own) for name, own in value.items()}
    if isinstance(value, list):
        return [_relative_to(folder, key, own) for own in value]
    if not isinstance(value, str) or value.startswith(("/", "~")):
        return value
    is_there = os.path.exists(value.partition(":")[0]) or "*" in value  # noqa: PTH110 (Path's raises on long text)
    return os.path.relpath(value, folder) if is_there or key in _FOLDER_KEYS else value
