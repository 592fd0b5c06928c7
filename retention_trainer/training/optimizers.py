"""Handing `Trainer` the optimizer that a method brings."""

from typing import Any

from transformers import TrainerCallback

from ..config import RetentionConfig
from ..errors import InputError


class _SwapWeights(TrainerCallback):
    """Gives a two-loop optimizer its inner weights for each step. Between steps the model holds the outer ones."""

    def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        optimizer.optimizer.swap()

    on_optimizer_step = on_step_begin


def optimizer_arguments(args: RetentionConfig, given: dict[str, Any]) -> dict[str, Any]:
    """Return what to add to `given`, the user's arguments to `Trainer`, so that it uses the method's optimizer."""
    method = args.method_class
    if method.optimizer_class is None:
        return {}
    has_two_loops = hasattr(method.optimizer_class, "swap")  # No other optimizer can stand in for a two-loop one.
    if given.get("optimizer_cls_and_kwargs") or given.get("optimizers", [None])[0]:
        if not has_two_loops:
            return {}
        raise InputError(f"optimizers: {method.name} brings its own. Leave yours out, or use another method.")
    added: dict[str, Any] = {"optimizer_cls_and_kwargs": (method.optimizer_class, method.optimizer_kwargs(args))}
    if has_two_loops:
        added["callbacks"] = [_SwapWeights(), *(given.get("callbacks") or ())]
    return added
