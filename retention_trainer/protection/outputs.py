"""Guarding `output_dir`: a result in it is never replaced unasked."""

import os
import re
import shutil
from pathlib import Path

from transformers.trainer_utils import get_last_checkpoint

from ..config import RetentionConfig
from ..errors import InputError
from ..report.results import REPORT_NAME
from .reference import cache_folder

_RESULT = re.compile(
    r"retention\.json|checkpoint-\d+|(adapter_)?config\.json"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def results_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _RESULT.fullmatch(path.name))


def check_output_dir(
    args: RetentionConfig, resume: str | bool | None, model_path: str, is_own: bool = False
) -> Path | None:
    """Refuse a run that would lose something. Return the checkpoint to resume from, if any.

    `is_own` says that the caller wrote what is there, and goes on with it.
    """
    folder = Path(args.output_dir)
    require_writable(folder, "output_dir")
    require_writable(cache_folder(args), "reference_cache_dir")
    results = results_in(folder)
    if model_path and results and Path(model_path).resolve() in map(Path.resolve, [folder, *results]):
        raise InputError(f"{folder}: output_dir holds the old model, which the run would replace. Choose another.")
    checkpoint = None
    if resume:
        found = resume if resume is not True else get_last_checkpoint(folder) if folder.is_dir() else None
        if found is None or not Path(found).is_dir():
            raise InputError(
                f"{found or folder}: no checkpoint to resume from. Correct or remove resume_from_checkpoint."
            )
        checkpoint = Path(found)
    if results and not (args.overwrite_output_dir or is_own or _is_inside(checkpoint, folder)):
        raise InputError(
            f"{folder}: output_dir already holds a result ({results[0].name}). Choose another output_dir, set "
            "resume_from_checkpoint to go on with it, or set overwrite_output_dir to replace it."
        )
    return checkpoint


def clear_output_dir(args: RetentionConfig, checkpoint: Path | None, is_own: bool) -> None:
    """Remove what would pass for this run's work: an earlier run's files, or the report of one that now goes on."""
    folder = Path(args.output_dir)
    for path in results_in(folder):
        if (is_own or _is_inside(checkpoint, folder)) and path.name != REPORT_NAME:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _is_inside(checkpoint: Path | None, folder: Path) -> bool:
    return checkpoint is not None and checkpoint.resolve().is_relative_to(folder.resolve())


def require_writable(folder: Path, setting: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{folder}: cannot write there, as {existing} is not a writable folder. Change {setting}.")
