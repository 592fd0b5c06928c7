"""Refusing a run that would lose something: a result that it was not asked to replace, an input or a user's file."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config import BenchmarkSettings, ProtectedTask, RetentionConfig
from ..data.files.locations import local_files
from ..data.sources import Source
from ..errors import InputError, ignoring
from ..report.card import CARD_NAME
from ..text import listed
from .contents import MODEL_FILES, REPORT_FILES, TRAINING_FILES, named_in
from .folders import checkpoints_in, is_complete, step_of, steps_taken
from .lock import is_writable, require_writable
from .record import FileRecord

#: The files and folders that a run reads, by what an error calls them.
InputFiles = Mapping[str, list[Path]]


def input_files(models: Iterable[str], data: Iterable[Any], scripts: Iterable[Any] = ()) -> InputFiles:
    """Return the local files that a run reads.

    `data` holds tasks, benchmarks, and rows in any form. A script is a path, with or without `:function`.
    """
    rows, scripts = [], list(scripts)
    for given in data:
        if isinstance(given, ProtectedTask):
            rows += [given.path, given.watch, given.eval]
            scripts += [given.metric, *(given.checks or ())]
        elif isinstance(given, BenchmarkSettings):
            rows += [given.harness_task or given.path, given.include_path]
            scripts.append(given.metric)
        else:
            rows.append(given.rows if isinstance(given, Source) else given)
    models = [name for model in models if model for name in (model, _base_of(model))]
    kinds = {"the old model": models, "the run's data": rows, "the run's recipe or script": scripts}
    return {kind: [path for one in given for path in local_files(one)] for kind, given in kinds.items()}


def _base_of(adapter: str) -> str:
    with ignoring(OSError, ValueError, KeyError, TypeError):  # Not an adapter on disk.
        return json.loads(Path(adapter, "adapter_config.json").read_bytes())["base_model_name_or_path"]
    return ""


def check_output_dir(
    args: RetentionConfig, resume: str | bool | None, inputs: InputFiles, is_own: bool = False
) -> Path | None:
    """Refuse an `output_dir` whose files would be lost, and return the checkpoint to resume from, if any.

    `is_own` says that the caller continues the results that are there, so that they are no reason to refuse.
    """
    folder = Path(args.output_dir)
    check_cache(args)
    checkpoint = _to_resume_from(resume, folder, args.overwrite_output_dir) if resume else None
    if not args.should_save:
        return checkpoint
    record, goes_on = FileRecord(folder), is_own or is_inside(checkpoint, folder)
    results = [path for one in (record, *record.stages()) for path in one.owned() if path.name != CARD_NAME]
    foreign = users_files_in_the_way(record, args, steps_taken(checkpoint) if checkpoint and goes_on else 0)
    refuse_to_lose_inputs(inputs, results + foreign, f"{folder}: output_dir")
    if record.path.exists() or not goes_on:  # A run that lost its record goes on, and sets aside what is in its way.
        refuse_users_files(folder, foreign)
    if results and not (args.overwrite_output_dir or goes_on):
        raise InputError(
            f"{folder}: output_dir already holds a result ({results[0].relative_to(folder).parts[0]}). Choose another "
            "output_dir, set resume_from_checkpoint to go on with it, or set overwrite_output_dir to replace it."
        )
    return checkpoint


def check_cache(args: RetentionConfig) -> None:
    """Refuse a reference cache that is both empty and read-only."""
    if not is_writable(folder := args.cache_folder) and not any(folder.glob("*.arrow")):
        require_writable(folder, "reference_cache_dir")


def users_files_in_the_way(record: FileRecord, args: RetentionConfig, resumed_at: int) -> list[Path]:
    """Return what no run wrote, and would be replaced, or be taken for part of the new model or of a checkpoint."""
    paths = named_in(record.folder, MODEL_FILES + REPORT_FILES)
    for checkpoint in checkpoints_in(record.folder):
        if args.save_strategy != "no" and step_of(checkpoint) > resumed_at:
            paths += [checkpoint] if checkpoint.is_symlink() else named_in(checkpoint, MODEL_FILES + TRAINING_FILES)
    return [path for path in paths if not record.owns(path)]


def refuse_users_files(folder: Path, paths: list[Path]) -> None:
    if paths:
        names = listed([str(path.relative_to(folder)) for path in paths])
        raise InputError(
            f"{folder}: output_dir already holds a result ({names}). Choose another output_dir, or move those files "
            "away: no run wrote them as they are, so not even overwrite_output_dir replaces them."
        )


def refuse_to_lose_inputs(inputs: InputFiles, at_risk: list[Path], place: str) -> None:
    if not (lost := {path.parent.resolve() / path.name for path in at_risk}):
        return
    for kind, paths in inputs.items():
        for file in (file for path in paths for file in _entries(path)):
            if (real := Path(os.path.realpath(file))) in lost:
                through = "" if real == file.absolute() else f", as {file}"
                raise InputError(f"{place} holds {kind} ({real}{through}), which would be replaced. Choose another.")


def _entries(path: Path) -> Iterator[Path]:
    """Yield `path` and, if it is a folder, its direct entries and the links at any depth.

    Deeper files are left out, because a data folder may have the `output_dir` inside it.
    """
    yield path
    if path.is_dir():
        yield from (entry for entry in path.rglob("*") if entry.parent == path or entry.is_symlink())


def _to_resume_from(resume: str | bool, folder: Path, may_start_afresh: bool) -> Path | None:
    candidates = checkpoints_in(folder) if isinstance(resume, bool) else [Path(resume)]
    if (checkpoint := next(filter(is_complete, candidates), None)) or (resume is True and may_start_afresh):
        return checkpoint
    if candidates and candidates[0].is_dir():
        raise InputError(
            f"{candidates[0]}: the checkpoint is cut short. Resume from another, or start again with "
            "overwrite_output_dir."
        )
    raise InputError(
        f"{folder if resume is True else resume}: no checkpoint to resume from. "
        "Correct or remove resume_from_checkpoint."
    )


def is_inside(checkpoint: Path | None, folder: Path) -> bool:
    places = [checkpoint, checkpoint.parent] if checkpoint else []  # The checkpoint may be a link to another disk.
    return any(place.resolve().is_relative_to(folder.resolve()) for place in places)
