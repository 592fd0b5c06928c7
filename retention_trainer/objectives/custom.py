"""Any other model, through the user's `row_loss` function. A row's payload is the row itself, as JSON."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import datasets
import torch
import transformers
from torch import Tensor

from ..config import RetentionConfig
from ..data.examples import Cells, Example
from ..data.files.lines import Record
from ..errors import InputError
from ..modeling.loading import ModelSource
from .base import Objective
from .classification.classes import head_modules
from .rows import Output, Row, to_device


class Custom(Objective):
    name = "custom"
    can_be_sharded = False
    processor_class = transformers.AutoProcessor
    has_labels = False
    features: ClassVar = {"payload": datasets.Value("binary")}

    def __init__(
        self,
        processor: Any,
        model_config: Any,
        args: RetentionConfig,
        collator: Callable[..., Any] | None,
        row_loss: Callable[..., Any],
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        self.row_loss = row_loss
        self._known_as: list[str] | None = None
        saved_as = (getattr(model_config, "architectures", None) or ["AutoModel"])[0]
        self.model_class = getattr(transformers, saved_as, transformers.AutoModel)

    @staticmethod
    def read_columns(cells: Cells) -> Example:
        row = cells.as_lists() | {ours: cells.values.get(ours) for ours in cells.columns}
        try:
            return cells.example(payload=json.dumps(row, sort_keys=True).encode())
        except TypeError as error:
            raise InputError(f"{error}. For row_loss, rows hold text, numbers, lists and arrays.") from error

    def encode(self, example: Example) -> Row:
        return Row.of(payload=example.payload or b"")

    def record(self, row: Row, training: bool) -> Record:
        return {"payload": row.payload}

    def check_collator(self) -> None:
        """The user's collator gets the rows as they were given."""

    @property
    def collator(self) -> Callable[..., Any]:
        return self.collate

    def collate(self, records: list[Record]) -> dict[str, Any]:
        rows = [json.loads(record["payload"]) for record in records]
        return dict(self.user_collator(rows)) if self.user_collator else {"rows": rows}

    def batch_size(self, batch: dict[str, Any]) -> int:
        return self.args.per_device_train_batch_size

    def _call(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        result = self.row_loss(model, batch if self.user_collator else batch["rows"], self.processor)
        losses, logits = result if isinstance(result, tuple) else (result, None)
        if not isinstance(losses, Tensor) or losses.ndim != 1 or (logits is not None and len(logits) != len(losses)):
            raise InputError(
                "row_loss must return a tensor with one loss for each row, or that and each row's logits. "
                'Compute the loss with reduction="none".'
            )
        return losses, logits

    def temperature(self, log_probs: Tensor) -> float:
        # Only a row with one prediction is softened. On a token classifier, softening holds back the target.
        return self.anchor_temperature if len(log_probs) == 1 else 1.0

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        losses, logits = self._call(model, batch)
        return losses.mean(), {"logits": logits} if isinstance(logits, Tensor) else {}

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        batch = self.collate([self.record(row, training=False) for row in rows])
        device = next(model.parameters()).device
        batch = {
            name: to_device(value, device) if isinstance(value, Tensor) else value for name, value in batch.items()
        }
        losses, logits = self._call(model, batch)
        if len(losses) != len(rows):
            raise InputError(f"row_loss returned {len(losses)} losses for {len(rows)} rows. Return one for each.")
        if logits is None:
            return [Output(loss[None].float(), None) for loss in losses]
        if isinstance(logits, Tensor) and logits.ndim > 2 and self.user_collator:
            raise InputError(
                "row_loss returned padded logits, whose shape depends on the batch. Return a list with each row's "
                "own positions, as in [row[mask] for row, mask in zip(logits, masks)]."
            )
        return [
            Output(
                loss[None].float(), torch.atleast_2d(row).flatten(0, -2).float().log_softmax(-1) if len(row) else None
            )
            for loss, row in zip(losses, logits, strict=True)
        ]

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        # The source of `row_loss` omits the functions that it calls, so also hash the old model's losses on some rows.
        if self._known_as is None:
            self._known_as = [f"{loss:.4g}" for loss in sample_losses()]
            with suppress(OSError, TypeError):
                self._known_as.append(inspect.getsource(self.row_loss))
        return self._known_as

    def load(self, source: ModelSource) -> Any:
        model, _ = source.load_backbone(self.model_class)
        return source.with_adapter(model)

    def modules_to_save(self, model: Any) -> list[str]:
        return [name for name in head_modules(model) if name in ("classifier", "score", "qa_outputs")]

    def show(self, row: Row) -> str:
        return json.dumps(json.loads(row.payload), ensure_ascii=False)
