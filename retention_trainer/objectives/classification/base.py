"""What classifiers have in common: a row's logits, read as one class unless the head is of another `problem_type`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...config import RetentionConfig, Unset
from ...data.columns.labelled import LabelReader, read_optional_label
from ...data.examples import Cells, Example
from ...data.files.lines import Record
from ...errors import InputError
from ...modeling.loading import ModelSource, pretrained
from ..capabilities import HasClasses
from ..model_hooks import ModelHooks
from ..own_labels import LabelsItsRows
from ..rows import Output, Row, ScoredRow, to_device
from .classes import output_layers
from .growing import GrowingHead
from .multi_label import MultiLabel
from .problem import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSurvey, Problem
from .scores import Scores

_PROBLEMS: dict[str, type[Problem]] = {MULTI_LABEL: MultiLabel, REGRESSION: Scores}
#: By default, this many images or rows of up to this many tokens are read at once. Fewer leave a device half idle.
SHORT_ROWS, SHORT_ROW = 32, 512
_NOW_SEVERAL = (
    "the rows have several labels and the model states no problem_type, so each of its logits is read as a yes or a "
    "no. If it was trained to pick one class, give one label a row."
)


class Classification(GrowingHead, HasClasses, LabelsItsRows):
    default_metric = "accuracy"

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        #: How the logits are read, unless they pick one class.
        self.problem: Problem | None = None
        self._stated_type = getattr(model_config, "problem_type", None)
        self._choose_problem(self._stated_type or (REGRESSION if self.classes.old_count == 1 else None))

    @property
    def scoring_batch_size(self) -> int:
        size, is_short = super().scoring_batch_size, self.has_float_inputs or self.max_length <= SHORT_ROW
        return SHORT_ROWS if is_short and isinstance(size, Unset) else size

    def _choose_problem(self, problem_type: str | None) -> None:
        if self.problem is None and problem_type in _PROBLEMS:
            self.problem = _PROBLEMS[problem_type](self)
            self.features = self.features | self.problem.features  # type: ignore[misc]

    @property
    def classifier(self) -> HasClasses | None:
        return None if self.problem else self

    @property
    def predictor(self) -> Problem | None:
        return self.problem

    def classes_of_its_time(self, row: ScoredRow) -> int:
        return row.class_count or self.classes.old_count

    def trainable_output_layer(self, model: Any) -> torch.nn.Linear | None:
        trained = (layer for layer in output_layers(model) if all(one.requires_grad for one in layer.parameters()))
        return next(trained, None)

    @abstractmethod
    def read_input(self, cells: Cells, label_of: LabelReader) -> Example: ...

    @abstractmethod
    def encode_input(self, example: Example) -> Row:
        """Return the row, with no labels."""

    @abstractmethod
    def input_record(self, row: Row, training: bool) -> Record: ...

    @abstractmethod
    def input_of(self, record: Record) -> Row:
        """Undo `input_record`."""

    @abstractmethod
    def collate_inputs(self, records: list[Record]) -> dict[str, Tensor]: ...

    @abstractmethod
    def show_input(self, row: Row) -> str: ...

    def inputs_of(self, row: Row) -> list[Row]:
        """Return what the model reads for a row. Only a preference has more than one input."""
        return [row]

    def read_columns(self, cells: Cells) -> Example:
        return self.read_input(cells, self.problem.read_label if self.problem else read_optional_label)

    def survey(self, target: Iterable[Example]) -> list[str]:
        labels, messages = LabelSurvey(self.classes), []
        for example in target:
            labels.add(example)
        if self.problem is None and (found := labels.problem_type()):
            has_fitting_head = found == MULTI_LABEL and self._stated_type != SINGLE_LABEL
            if self.classes.names and not has_fitting_head:
                raise labels.refusal(found)
            self._choose_problem(found)
            messages += [_NOW_SEVERAL] * bool(self.classes.names)
        return messages + (self.problem.survey(labels) if self.problem else self.add_classes(labels.places.items()))

    def encode(self, example: Example, old_only: bool = False) -> Row:
        if self.problem:
            labels = self.problem.encode_label(example, old_only)
        elif isinstance(example.label, list):
            raise InputError(
                f"the label is a list, and the model's problem_type is not {MULTI_LABEL}. Give one label."
            )
        elif example.label is None:
            raise InputError(example.flaw)
        else:
            labels = [self.classes.number(example.label, old_only)]
        return replace(self.encode_input(example), labels=np.array(labels, np.int32))

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        return not isinstance(self.problem, MultiLabel)

    def encode_unlabelled(self, example: Example) -> list[Row]:
        return [self.encode_input(example)]

    def own_labels(self, rows: Sequence[ScoredRow]) -> list[np.ndarray]:
        return self.problem.own_labels(rows) if isinstance(self.problem, Scores) else super().own_labels(rows)

    def encode_protected(self, example: Example) -> Row:
        return self.encode(example, old_only=True)

    def record(self, row: Row, training: bool) -> Record:
        return self.input_record(row, training) | {
            "labels": row.labels.tolist() if self.problem else int(row.labels[:1].sum())
        }

    def row_of(self, record: Record) -> Row:
        return replace(self.input_of(record), labels=np.array(record["labels"], np.int32))

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        if self.problem is None:
            return self.collate_inputs(records) | {"labels": torch.tensor([record["labels"] for record in records])}
        rows = list(map(self.row_of, records))
        inputs = [
            self.input_record(part, record.get("training", False))
            for row, record in zip(rows, records, strict=True)
            for part in self.inputs_of(row)
        ]
        return self.collate_inputs(inputs) | {"labels": self.problem.target_labels(rows)}

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        if self.problem is None:
            return super().target_loss(model, batch)
        outputs = model(**{name: value for name, value in batch.items() if name != "labels"})
        logits = outputs["logits"].float().reshape(len(batch["labels"]), -1)  # A preference has both its scores.
        return self.problem.target_loss(logits, batch["labels"]), {"logits": logits}

    def label_smoother(self, factor: float) -> Any:
        if self.problem is not None:
            raise InputError(f"label_smoothing_factor is not for {self.problem.problem_type}. Remove it.")

    def backbone_inputs(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return self.collate_inputs([self.input_record(part, False) for row in rows for part in self.inputs_of(row)])

    def logits(self, model: Any, rows: Sequence[Row]) -> Tensor:
        batch = self.backbone_inputs(rows)
        # DeepSpeed casts the weights and has no autocast, and few image models cast their own input.
        kinds = {name: model.dtype if value.is_floating_point() else value.dtype for name, value in batch.items()}
        return model(**{name: to_device(value, model.device).to(kinds[name]) for name, value in batch.items()}).logits

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        inputs, logits = list(map(self.inputs_of, rows)), self.logits(model, rows).float()
        if self.problem:
            pairs = zip(rows, logits.split(list(map(len, inputs))), strict=True)
            return [self.problem.output(row, own.flatten(), as_old) for row, own in pairs]
        if as_old:
            logits[:, self.classes.old_count :] = -torch.inf
        labels = to_device(np.array([row.labels[:1].sum() for row in rows], np.int64), logits.device)  # 0 if none yet.
        return Output.of(logits.log_softmax(-1), labels).split([1] * len(rows))

    def show(self, row: Row) -> str:
        if self.needs_labels and not len(row.labels):
            label = "the old model's prediction"
        else:
            label = self.problem.show_label(row) if self.problem else self.classes.names[row.labels[0]]
        return f"{' or '.join(map(self.show_input, self.inputs_of(row)))} «{label}»"

    def adapt(self, model: Any) -> None:
        super().adapt(model)
        if self.problem:
            pretrained(model).config.problem_type = self.problem.problem_type

    def head_settings(self) -> dict[str, Any]:
        return {"problem_type": self.problem.problem_type} if self.problem else {}

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        key = super().cache_key(sample_losses)
        return [key, self.problem.problem_type] if self.problem else key

    def continue_from(self, earlier: ModelHooks) -> None:
        super().continue_from(earlier)
        assert isinstance(earlier, Classification)
        self._choose_problem(earlier.head_settings().get("problem_type"))

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        super().compare_with(new, old_name)
        if self._stated_type is None:
            self._choose_problem(new.config.problem_type)
