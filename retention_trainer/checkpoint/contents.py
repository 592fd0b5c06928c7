"""The files of a result, and how to tell by their contents that a run wrote them, in a folder with no record."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from huggingface_hub import ModelCard, ModelCardData
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ..modeling.adapter_base import BASE_NAME
from ..modeling.loading import CLASSES_NAME
from ..modeling.sentence_transformers import INPUT_SETTINGS_NAME, MODEL_SETTINGS_NAME, MODULES_NAME
from ..report.card import CARD_NAME, without_report
from ..report.results import REPORT_NAME
from .folders import checkpoints_in, step_of
from .state import STATE_KEY

#: Where a finished stage keeps the tasks that it hands on.
FOLDER_NAME = "protected"
INDEX_NAME, ROWS_NAME = "tasks.json", "rows.arrow"
PAGE_NAME = "retention.html"
_SAFETENSORS, _TORCH, _TEMPLATE, _ANYTHING = rb'\A.{8}\{"', rb"\APK", rb"\{[{%]", rb""
# Each table below maps a file's name, or a glob, to a regular expression that such a file's first bytes match.
#: What saving a model writes, or loading one reads.
MODEL_FILES = {
    "config.json": rb'"transformers_version"',
    "generation_config.json": rb'"transformers_version"',
    "adapter_config.json": rb'"peft_type"',
    "model.safetensors": _SAFETENSORS,
    "model-*-of-*.safetensors": _SAFETENSORS,
    "model.safetensors.index.json": rb'"weight_map"',
    "adapter_model.safetensors": _SAFETENSORS,
    "class_heads.safetensors": _SAFETENSORS,
    BASE_NAME: rb'"format_version".*"subfolder"',
    CLASSES_NAME: rb'"format_version".*"classes"',
    "tokenizer.json": rb'"added_tokens"',
    "tokenizer_config.json": rb'"tokenizer_class"',
    "special_tokens_map.json": rb'_tokens?":',
    "added_tokens.json": rb'\A\{\s*(".*": \d|\})',
    "vocab.json": rb'\A\{\s*".*": ?\d',
    "merges.txt": rb"\A#version",
    **dict.fromkeys(("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"), rb"\A\n"),
    "chat_template.jinja": _TEMPLATE,
    "chat_template.json": rb'"chat_template"',
    "additional_chat_templates/*.jinja": _TEMPLATE,
    **dict.fromkeys(
        ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
        rb'"processor_class"|_(processor|extractor)_type"',
    ),
    MODULES_NAME: rb'"type": "sentence_transformers',
    INPUT_SETTINGS_NAME: rb'"(max_seq_length|transformer_task)"',
    MODEL_SETTINGS_NAME: rb'"__version__"',
    "*_Pooling/config.json": rb'"pooling_mode',
    "*_Normalize/config.json": rb"\A\{",
    "*_Dense/config.json": rb'"in_features"',
    "*_Dense/model.safetensors": _SAFETENSORS,
    TRAINING_ARGS_NAME: _TORCH,
}
#: What `Trainer`, FSDP and DeepSpeed put beside the model in a checkpoint.
TRAINING_FILES = {
    TRAINER_STATE_NAME: rb'"best_metric"',
    **dict.fromkeys(("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth", "rng_state_[0-9]*.pth"), _TORCH),
    **dict.fromkeys(("optimizer.bin", "pytorch_model_fsdp.bin", "global_step*/*_states.pt"), _TORCH),
    **dict.fromkeys(("*_0/*.distcp", "*_0/.metadata"), _ANYTHING),
    "latest": rb"\Aglobal_step",
    **dict.fromkeys(("zero_to_fp32.py", "zero_to_torch.py"), rb"DeepSpeed"),
    "denominators.safetensors": _SAFETENSORS,
}
REPORT_FILES = {REPORT_NAME: rb'\A\{\s*"format_version": \d+,\s*"verdict"', PAGE_NAME: rb"<title>Retention report: "}
STAGE_FILES = {
    f"{FOLDER_NAME}/{INDEX_NAME}": rb'\A\{"format_version": \d+, "max_new_tokens"',
    f"{FOLDER_NAME}/{ROWS_NAME}": rb"\AARROW1",
}


def named_in(folder: Path, table: Iterable[str]) -> list[Path]:
    """Return the paths in `folder` that have a name in `table`, whatever they hold. Broken links count."""
    found = (path for name in table for path in (folder.glob(name) if "*" in name else [folder / name]))
    return [path for path in found if path.is_symlink() or path.exists()]


def is_report(path: Path) -> bool:
    return any(_holds(path, mark) for mark in REPORT_FILES.values())


def recognised_results(folder: Path) -> Iterator[Path]:
    """Yield the files that show by their contents that a run wrote them."""
    checkpoints = _recognised_checkpoints(folder)
    for checkpoint in checkpoints:
        yield from _matching(checkpoint, MODEL_FILES | TRAINING_FILES)
        yield from filter(_is_blank_card, [checkpoint / CARD_NAME])
    yield from (reports := [path for path in _matching(folder, REPORT_FILES) if is_report(path)])
    yield from (path for path in _matching(folder, STAGE_FILES) if path.stat().st_size)
    # `check --report` can put one report beside anybody's model. Only a run writes both.
    has_run = len(reports) == len(REPORT_FILES) or _has_our_arguments(folder)
    if has_run or any(_has_config_of(folder, checkpoint) for checkpoint in checkpoints):
        yield from _matching(folder, MODEL_FILES)
        yield from filter(_is_blank_card, [folder / CARD_NAME])


def _matching(folder: Path, table: dict[str, bytes]) -> Iterator[Path]:
    for path in named_in(folder, table):
        mark = next(mark for name, mark in table.items() if fnmatchcase(path.relative_to(folder).as_posix(), name))
        if path.is_file() and (not path.stat().st_size or _holds(path, mark)):  # A kill can leave a file empty.
            yield path


def _holds(path: Path, mark: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return re.search(mark, file.read(1 << 22), re.DOTALL) is not None
    return False


def _recognised_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints that hold retention's state, and the next one if a kill cut it short."""
    found, next_steps = [], range(0)
    for checkpoint in reversed(checkpoints_in(folder)):
        try:
            state = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
            if STATE_KEY in state["stateful_callbacks"]:
                found.append(checkpoint)
                next_steps = range(state["global_step"], state["max_steps"] + 1)
        except (KeyError, TypeError):  # The checkpoint is another program's.
            continue
        except (OSError, ValueError):
            if _has_our_arguments(checkpoint) or step_of(checkpoint) in next_steps:
                found.append(checkpoint)
            next_steps = range(0)
    return found


def _has_our_arguments(folder: Path) -> bool:
    """Whether `training_args.bin` names `RetentionConfig`'s module. Its bytes are searched, and never unpickled."""
    with suppress(OSError, BadZipFile), ZipFile(folder / TRAINING_ARGS_NAME) as archive:
        return any(b"retention_trainer.config" in archive.read(name) for name in archive.namelist())
    return False


def _has_config_of(folder: Path, checkpoint: Path) -> bool:
    pairs = ((folder / name, checkpoint / name) for name in ("config.json", "adapter_config.json"))
    return any(one.is_file() and other.is_file() and one.read_bytes() == other.read_bytes() for one, other in pairs)


def _is_blank_card(path: Path) -> bool:
    """Whether a card holds only a report, and the form that PEFT writes with nothing filled in."""
    if not path.is_file():
        return False
    text = without_report(path.read_bytes().decode(errors="replace")).strip()
    form = re.escape(ModelCard.from_template(ModelCardData()).text.strip())
    blank = rf"---\n.*?\n---\s*{form}\s*### Framework versions(\s*- PEFT \S+)+"
    return not text or re.fullmatch(blank, text, re.DOTALL) is not None
