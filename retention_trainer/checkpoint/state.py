"""What a checkpoint holds of retention, in `trainer_state.json`, and whether this run may continue from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from ..config import RetentionConfig
from ..errors import InputError, ignoring, require_format
from ..migrations import as_once_hashed, migrate_checkpoint, state_without_checkpoint, with_todays_hashes
from ..report.results import REPORT_NAME
from ..run_warnings import RunWarnings
from ..tasks.inputs import Inputs
from ..tasks.task import rows_digest
from .folders import checkpoints_in, is_complete
from .record import RECORD_NAME
from .resuming import target_digest

FORMAT_VERSION = 1
#: The version of the rules by which rows become tokens.
ENCODING = 3
STATE_KEY = "RetentionTrainer"
_STAGE = "the stage's name or data"


def describe(inputs: Inputs, old_model: str, trainable: str, target: object = None) -> dict[str, Any]:
    """Return the settings and hashes that a resumed run has to match, keyed by the names that an error would use."""
    tasks, args = inputs.tasks, inputs.objective.args
    settings = {name: getattr(args, name) for name in ("method", *args.method_class.settings)}
    settings |= {"class_temperature": args.class_temperature, "packing": args.packing or None}
    settings |= {"the old model": old_model, "the weights to train (lora)": trainable}
    if target is not None:
        settings["the target's rows"] = target
    settings["the list of tasks"] = [task.name for task in tasks]
    for task in tasks:
        settings[f'the data of task "{task.name}"'] = rows_digest(task.replay + task.validation + task.held_out)
        settings[f'tolerance and allow of task "{task.name}"'] = [task.tolerance, task.allow]
    if inputs.learnt:  # A stage resumes automatically, so it must not take another stage's checkpoint.
        rows = [item for task in inputs.learnt for item in task.replay + task.validation]
        settings[_STAGE] = [inputs.learnt[0].family, rows_digest(rows)]
    if any(task.own_answers for task in tasks):
        settings |= {"max_new_tokens": args.max_new_tokens, "generation_kwargs": args.generation_kwargs or None}
    return settings


def pack(
    step: int, settings: dict[str, Any], constraints: dict | None, engine: str | None, reading: Mapping[str, Any]
) -> dict[str, Any]:
    saved = {"step": step, "settings": settings, "constraints": constraints, "engine": engine, **reading}
    return {"format_version": FORMAT_VERSION, "encoding": ENCODING} | saved


def read(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / TRAINER_STATE_NAME
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))["stateful_callbacks"][STATE_KEY]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: missing, cut short or not written by RetentionTrainer. Resume from another checkpoint."
        ) from error
    require_format(saved.get("format_version"), FORMAT_VERSION, str(path))
    return migrate_checkpoint(saved)


def checkpoint_to_resume(args: RetentionConfig) -> Path | None:
    """Return the checkpoint that a trainer with `args` will resume, if any.

    `train(resume_from_checkpoint=...)` is not known yet. But a trainer that may not overwrite the checkpoints in its
    `output_dir` can only resume them.
    """
    if isinstance(resume := args.resume_from_checkpoint, str):
        return Path(resume)
    starts_afresh = args.overwrite_output_dir and not resume
    return None if starts_afresh else next(filter(is_complete, checkpoints_in(Path(args.output_dir))), None)


def stored_run(folder: Path | None) -> dict[str, Any]:
    """Return the state of the run in a checkpoint or an `output_dir`, or nothing if none of ours wrote it."""
    if folder is None:
        return {}
    if checkpoint := next(filter(is_complete, [folder, *checkpoints_in(folder)]), None):
        with ignoring(InputError):  # The checkpoint is another program's.
            return read(checkpoint)
    return state_without_checkpoint((folder / REPORT_NAME).exists(), (folder / RECORD_NAME).exists())


def require_engine(checkpoint: Path, engine: str | None) -> None:
    if (before := read(checkpoint).get("engine")) != engine:
        then, now = (name or "one process or DDP" for name in (before, engine))
        raise InputError(f"{checkpoint}: saved under {then}, it cannot resume under {now}. Launch it as before.")


def require_settings(checkpoint: Path, settings: dict[str, Any], warnings: RunWarnings, target: Any) -> None:
    """Refuse a checkpoint that was saved under other `settings`. `target` is the trainer's encoded dataset."""
    saved = read(checkpoint)
    before = saved["settings"]
    if saved["encoding"] != ENCODING:
        before = with_todays_hashes(before, settings, map(target_digest, as_once_hashed(target)), warnings)
    changed = [
        name if name.startswith("the ") else f"{name} (from {before[name]} to {value})"
        for name, value in settings.items()
        if before.get(name, value) != value
    ]
    if changed:
        afresh = f"delete {checkpoint.parent}" if _STAGE in settings else "start a new run in another output_dir"
        raise InputError(
            f"{checkpoint}: cannot resume, as these have changed since it was saved: {'; '.join(changed)}. "
            f"Change them back, or {afresh}."
        )
