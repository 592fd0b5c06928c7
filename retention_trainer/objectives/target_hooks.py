"""How the target's rows reach `Trainer`, and how their loss is computed. The defaults suit rows of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import datasets
from torch import Tensor

from ..data.files.lines import Record
from ..errors import InputError
from .rows import Row

TOKENS = datasets.List(datasets.Value("int32"))


class TargetHooks(ABC):
    """The part of `Objective` that serves the target's own pass."""

    #: The columns of the target's dataset, which `record` fills and `collate` reads.
    features: ClassVar[dict[str, Any]] = {"input_ids": TOKENS, "labels": TOKENS}
    #: Whether the model itself weighs its loss by `num_items_in_batch`. If not, `target_loss` is used.
    model_scales_loss: ClassVar[bool] = False
    #: Whether the target's loss is that of the batch's `labels`.
    has_labels: ClassVar[bool] = True
    #: Whether the target's pass can leave out the logits that carry no loss.
    can_chunk_logits: ClassVar[bool] = False
    #: Whether a row's record depends on its cells, the processor and the settings alone: on no file, and on no other
    #: row. Several processes can then encode a target, and a large one is kept for later runs.
    can_cache_encoding: ClassVar[bool] = False
    user_collator: Callable[..., Any] | None

    @abstractmethod
    def collate(self, records: list[Record]) -> dict[str, Any]:
        """Make a batch of the target's records."""

    def record(self, row: Row, training: bool) -> Record:
        return {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}

    def check_collator(self) -> None:
        """Refuse a collator of the user's that cannot take what `record` makes."""
        if self.user_collator is not None:
            raise InputError("data_collator: the rows are raw, so it cannot take them. Leave it out, or encode them.")

    @property
    def collator(self) -> Callable[..., Any]:
        return self.user_collator or self.collate

    def batch_size(self, batch: dict[str, Any]) -> int:
        """Return the size of a batch of the target, in the units of `len(row)`."""
        return batch["input_ids"].numel()

    def prepare_step(self, batches: list[dict[str, Any]]) -> None:  # noqa: B027 (most kinds need nothing)
        """See an optimizer step's batches before the first pass, for a loss that is divided by a count in them all."""

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return the batch's mean loss, and the model's outputs. `model` may be wrapped for DDP."""
        outputs = model(**batch)
        return outputs["loss"], outputs

    def for_outside_loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Prepare a batch for `compute_loss_func` or label smoothing, where `Trainer` takes the labels out of it."""
        return batch

    def label_smoother(self, factor: float) -> Any:
        """Return what to use in place of `Trainer`'s own label smoother, if anything."""
        return None
