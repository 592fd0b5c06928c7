"""Fine-tune a model on something new, under the constraint that it keeps what it could do."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .comparison import check
    from .config import ProtectedTask, RetentionConfig
    from .errors import InputError
    from .evaluation.report import Report
    from .mixin import RetentionMixin
    from .repairing.run import repair
    from .trainer import RetentionTrainer

__all__ = [
    "InputError",
    "ProtectedTask",
    "Report",
    "RetentionConfig",
    "RetentionMixin",
    "RetentionTrainer",
    "check",
    "repair",
]

# Loaded on first use, so that `optim` and `--help` do not import Transformers.
_MODULES = {
    "InputError": ".errors",
    "ProtectedTask": ".config",
    "Report": ".evaluation.report",
    "RetentionConfig": ".config",
    "RetentionMixin": ".mixin",
    "RetentionTrainer": ".trainer",
    "check": ".comparison",
    "repair": ".repairing.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
