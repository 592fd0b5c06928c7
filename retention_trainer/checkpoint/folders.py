"""Telling a complete checkpoint from one that a killed job or a full disk cut short."""

import json
import re
from pathlib import Path
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open
from transformers.trainer import TRAINER_STATE_NAME

from ..config import RetentionConfig
from ..errors import ignoring
from ..run_warnings import RunWarnings

_WEIGHTS = ("*model*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*/*.pt")
_OPTIMIZER = ("optimizer*", "global_step*/*.pt")
_WRITTEN_BY_TORCH = (
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("optimizer.bin", "pytorch_model_fsdp.bin", "global_step*/*.pt"),  # FSDP's and DeepSpeed's.
)


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoints, newest first."""
    return sorted(filter(is_checkpoint, folder.glob("*")), key=step_of, reverse=True)


def is_checkpoint(path: Path) -> bool:
    return re.fullmatch(r"checkpoint-\d+", path.name) is not None and path.is_dir()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_complete(checkpoint: Path) -> bool:
    """Whether every file of the checkpoint was written to its end.

    `Trainer` writes its state last, but that is no proof: a slower process or a broken copy may have cut another file
    short.
    """
    with ignoring(OSError, ValueError, SafetensorError):
        json.loads((checkpoint / TRAINER_STATE_NAME).read_text(encoding="utf-8"))
        for path in checkpoint.glob("*.safetensors"):
            with safe_open(path, "pt"):
                pass
        return (
            _has_any(checkpoint, _WEIGHTS)
            and all(is_zipfile(path) for pattern in _WRITTEN_BY_TORCH for path in checkpoint.glob(pattern))
            and all((shard.parent / ".metadata").exists() for shard in checkpoint.glob("*/*.distcp"))
        )
    return False


def _has_any(checkpoint: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(checkpoint.glob(pattern)) for pattern in patterns)


def warn_of_missing_state(checkpoint: Path, args: RetentionConfig, is_latest: bool, warnings: RunWarnings) -> None:
    """Warn if a later checkpoint was cut short, or if this one lacks the optimizer's or the scheduler's state."""
    newest = checkpoints_in(Path(args.output_dir))[:1] if is_latest else []
    if newest and newest[0] != checkpoint:
        warnings.warn(f"{newest[0].name} is cut short, so training goes on from step {steps_taken(checkpoint)}.")
    if not args.save_only_model and not (_has_any(checkpoint, _OPTIMIZER) and (checkpoint / "scheduler.pt").exists()):
        warnings.warn(f"{checkpoint.name} lacks the optimizer's or the scheduler's state, so they start afresh.")


def steps_taken(checkpoint: Path) -> int:
    return json.loads((checkpoint / TRAINER_STATE_NAME).read_text(encoding="utf-8"))["global_step"]
