"""Any other model, through the user's `row_loss` function. A row's payload is the row itself, as JSON."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import datasets
import torch
import transformers
from torch import Tensor

from ..config import RetentionConfig
from ..data.columns.any_row import row_as_json, row_from_json
from ..data.columns.labelled import LABEL
from ..data.examples import Cells, Example
from ..data.files.lines import Record
from ..errors import InputError, ignoring
from ..modeling.loading import ModelSource
from .classification.classes import head_modules
from .embedding.saving import KeepsSentenceFiles
from .rows import Output, Row, ScoredRow, to_device


class Custom(KeepsSentenceFiles):
    name = "custom"
    has_float_inputs = True
    has_users_loss = True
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
        self._numbers = dict(getattr(model_config, "label2id", None) or {})
        self._known_as: list[str] | None = None
        saved_as = (getattr(model_config, "architectures", None) or ["AutoModel"])[0]
        self.model_class = getattr(transformers, saved_as, transformers.AutoModel)

    @staticmethod
    def read_columns(cells: Cells) -> Example:
        row = cells.as_lists() | {ours: cells.values.get(ours) for ours in cells.columns}
        return cells.example(payload=row_as_json(row, cells.folder))

    def encode(self, example: Example) -> Row:
        return Row.of(payload=example.payload or b"")

    def record(self, row: Row, training: bool) -> Record:
        return {"payload": row.payload}

    def check_collator(self) -> None:
        """Accept any collator, since it gets the rows as they were given."""

    @property
    def collator(self) -> Callable[..., Any]:
        return self.collate

    def collate(self, records: list[Record]) -> dict[str, Any]:
        rows = [row_from_json(record["payload"]) for record in records]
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
        return self.kl_temperature if len(log_probs) == 1 else 1.0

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

    def _reference(self, row: Row) -> Any:
        """Return the row's label or labels, with the model's numbers for any names."""
        cells = json.loads(row.payload)
        label = next((cells[name] for name in LABEL if name in cells), None)
        labels = label if isinstance(label, list) else [label]
        numbers = [self._numbers.get(one, one) if isinstance(one, str) else one for one in labels]
        return numbers if isinstance(label, list) else numbers[0]

    def row_predictions(self, row: ScoredRow, output: Output) -> tuple[Any, Any, Any] | None:
        if output.log_probs is None or not len(row.top_classes) or (reference := self._reference(row)) is None:
            return None
        old, new = row.first_choices(output.positions)[0].tolist(), output.first_choices().tolist()
        return (reference, old, new) if isinstance(reference, list) or len(old) > 1 else (reference, old[0], new[0])

    def trial_predictions(self, rows: Sequence[Row]) -> list[Any]:
        if None in (references := list(map(self._reference, rows))):
            raise InputError(
                'metric: with row_loss, it compares the likeliest classes with a row\'s "label". Add that column, or '
                "map it, as in columns: {label: NAME}."
            )
        return references or [0, 1]

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        # The source of `row_loss` omits the functions that it calls, so also hash the old model's losses on some rows.
        if self._known_as is None:
            self._known_as = [f"{loss:.4g}" for loss in sample_losses()]
            with ignoring(OSError, TypeError):
                self._known_as.append(inspect.getsource(self.row_loss))
        return self._known_as

    def load(self, source: ModelSource) -> Any:
        model, _ = source.load_backbone(self.model_class)
        return source.with_adapter(model)

    def modules_to_save(self, model: Any) -> list[str]:
        return [name for name in head_modules(model) if name in ("classifier", "score", "qa_outputs")]

    def show(self, row: Row) -> str:
        return json.dumps(
            row_from_json(row.payload), ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>"
        )
