"""Saving a language model's target pass the logits that carry no loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationMixin

from ..objectives.causal_lm import head_at, next_labels
from ..objectives.rows import IGNORED
from .passes import eval_mode


class Trimming:
    """Has the head read the supervised positions alone, as one row. The model still computes its own loss.

    That is wrong for a loss that depends on where a token stands, so the first batch is read both ways.
    """

    def __init__(self) -> None:
        self.is_exact: bool | None = None

    @contextmanager
    def __call__(self, model: Any, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the batch that the model is to be given inside the block."""
        if self.is_exact is None:
            self.is_exact = _is_exact(model, batch)
        if self.is_exact:
            with _trimmed(model, batch) as trimmed:
                yield trimmed
        else:
            yield batch


@contextmanager
def _trimmed(model: Any, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    labels = next_labels(batch["labels"])
    keep = labels != IGNORED
    keep[-1, -1] = True  # It has no label, and so takes the place that the model's own shift drops.
    with head_at(model, keep):
        yield {**batch, "labels": labels[keep].roll(1)[None]}


@torch.no_grad()
def _is_exact(model: Any, batch: dict[str, Any]) -> bool:
    with eval_mode(model):
        for module in model.modules():
            if isinstance(module, GenerationMixin):
                module.training = True  # Liger's kernels go round the head in training alone.
        try:
            whole = model(**batch)["loss"]
            with _trimmed(model, batch) as trimmed:
                return torch.allclose(model(**trimmed)["loss"], whole, rtol=1e-4)
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError, AttributeError):
            return False  # If the batch is at fault, the ordinary pass will say so.
