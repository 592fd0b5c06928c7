"""A language model's loss on the target, without computing the logits that carry no loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationMixin

from ..errors import unless_unsupported
from ..modeling.modes import eval_mode
from ..objectives.generative.head import chunk_positions, has_known_logits, head_at, next_labels, read_in_chunks
from ..objectives.rows import IGNORED


class ChunkedHeadLoss:
    """Runs the LM head on the supervised positions alone: as one sequence if they are few, and otherwise in chunks.

    On one sequence the model still computes its own loss, which is wrong if that depends on a token's position. In
    chunks, the loss is plain cross-entropy, with no auxiliary term. So both are checked against the model's own
    loss on the first batch.
    """

    def __init__(self) -> None:
        self.works_at_labels: bool | None = None
        self.works_in_chunks = False

    def loss_in_chunks(self, model: Any, wrapped: Any, batch: dict[str, Any]) -> torch.Tensor | None:
        """Return the batch's mean loss, or `None` if it needs no chunks or cannot have them. It calls `wrapped`."""
        if self.works_at_labels is None:
            self.works_at_labels, self.works_in_chunks = _compare(model, batch)
        if not self.works_in_chunks or batch["labels"].numel() <= (most := chunk_positions(model)):
            return None
        return _in_chunks(model, wrapped, batch) if (batch["labels"] != IGNORED).sum() > most else None

    @contextmanager
    def __call__(self, model: Any, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Run the head on the supervised positions alone inside the block, and yield the batch to give the model."""
        if self.works_at_labels:
            with _at_labels(model, batch) as at_labels:
                yield at_labels
        else:
            yield batch


@contextmanager
def _at_labels(model: Any, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    labels = next_labels(batch["labels"])
    keep = labels != IGNORED
    keep[-1, -1] = True  # The model's own label shift drops the last position, so keep one that has no label.
    with head_at(model, keep):
        yield {**batch, "labels": labels[keep].roll(1)[None]}


def _in_chunks(model: Any, wrapped: Any, batch: dict[str, Any]) -> torch.Tensor:
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return read_in_chunks(model, lambda: wrapped(**inputs), next_labels(batch["labels"])).losses.mean()


@torch.no_grad()
def _compare(model: Any, batch: dict[str, Any]) -> tuple[bool, bool]:
    """Return whether each shortcut, one sequence and chunks, gives the model's own loss. All processes call this."""
    works_at_labels = works_in_chunks = False
    with eval_mode(model), unless_unsupported("a loss on the supervised logits alone"):
        for module in model.modules():
            if isinstance(module, GenerationMixin):
                module.training = True  # Liger's fused kernels bypass the head only in training mode.
        small = _cropped(batch, chunk_positions(model))
        full = model(**small)["loss"]
        with _at_labels(model, small) as at_labels:
            works_at_labels = torch.allclose(model(**at_labels)["loss"], full, rtol=1e-4)
        if has_known_logits(model):
            chunked = _in_chunks(model, model, small)
            works_in_chunks = torch.allclose(chunked, full.to(chunked), rtol=1e-4)
    return works_at_labels, works_in_chunks


def _cropped(batch: dict[str, Any], most: int) -> dict[str, Any]:
    """Return the batch if its logits fit in a chunk, or else two rows' starts with unequal numbers of labels."""
    shape = batch["labels"].shape
    if shape.numel() <= most:
        return batch
    by_token = {name: value for name, value in batch.items() if getattr(value, "shape", None) == shape}
    small = {name: value[:2, : max(most // 2, 3)] for name, value in by_token.items()}
    small["labels"] = small["input_ids"].clone()
    small["labels"][0, :2] = IGNORED
    return small
