"""What a checkpoint holds of retention, in `trainer_state.json`, and whether this run may continue from it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError, require_format
from ..tasks.inputs import Inputs
from ..tasks.task import rows_digest

FORMAT_VERSION = 1
#: Versions of the rules by which rows become tokens and get their roles. A checkpoint that records none has the first.
LEGACY_ENCODING, ENCODING = 1, 2
STATE_KEY = "RetentionTrainer"
_STAGE = "the stage's name or data"


def describe(inputs: Inputs, old_model: str, trainable: str, target: object = None) -> dict[str, Any]:
    """Return the settings and hashes that a resumed run has to match, keyed by the names that an error would use."""
    tasks, args = inputs.digested_tasks, inputs.objective.args
    settings = {name: getattr(args, name) for name in ("method", *args.method_class.settings)}
    settings |= {"class_temperature": args.class_temperature, "packing": args.packing or None}
    settings |= {"the old model": old_model, "the weights to train (lora)": trainable}
    if target is not None:
        settings["the target's rows"] = target
    settings["the list of tasks"] = [task.name for task in tasks]
    for task in tasks:
        settings[f'the data of task "{task.name}"'] = rows_digest(task.repair + task.watch + task.eval)
        settings[f'tolerance and allow of task "{task.name}"'] = [task.tolerance, task.allow]
    if inputs.learnt:  # A stage resumes automatically, so it must not take another stage's checkpoint.
        rows = [item for task in inputs.learnt for item in task.repair + task.watch]
        settings[_STAGE] = [inputs.learnt[0].family, rows_digest(rows)]
    if any(task.own_answers for task in tasks):
        settings |= {"max_new_tokens": args.max_new_tokens, "generation_kwargs": args.generation_kwargs or None}
    return settings


def pack(
    step: int, settings: dict[str, Any], constraints: dict | None, engine: str | None, is_legacy: bool
) -> dict[str, Any]:
    saved = {"step": step, "settings": settings, "constraints": constraints, "engine": engine}
    return {"format_version": FORMAT_VERSION, "encoding": LEGACY_ENCODING if is_legacy else ENCODING} | saved


def read(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / TRAINER_STATE_NAME
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))["stateful_callbacks"][STATE_KEY]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: missing, cut short or not written by RetentionTrainer. Resume from another checkpoint."
        ) from error
    require_format(saved.get("format_version"), FORMAT_VERSION, str(path))
    return saved


def holds(checkpoint: Path) -> bool:
    """Whether the checkpoint was judged when it was saved, and had every task within its tolerance."""
    with suppress(InputError):  # The checkpoint is another program's.
        return read(checkpoint).get("holds", False)
    return False


def require_engine(checkpoint: Path, engine: str | None) -> None:
    if (before := read(checkpoint).get("engine")) != engine:
        then, now = (name or "one process or DDP" for name in (before, engine))
        raise InputError(f"{checkpoint}: saved under {then}, it cannot resume under {now}. Launch it as before.")


def load(checkpoint: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return the constraints' state in a checkpoint, which must have been saved under the same `settings`."""
    saved = read(checkpoint)
    # Older checkpoints lack these keys, which then count as `None`.
    before = dict.fromkeys(("penalty", "class_temperature", "generation_kwargs", "packing")) | saved["settings"]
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
    return saved["constraints"]
