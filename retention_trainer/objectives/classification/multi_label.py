"""Any number of labels a row. `Row.labels` has 1 or 0 for each class, or `UNKNOWN` if its file does not say."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ...data.columns.flags import Flag
from ...data.columns.labelled import LABEL, is_plain_number, labels_by_column
from ...data.columns.lists import parsed
from ...data.examples import Cells, Example, as_class_name
from ...data.files.lines import Record
from ...errors import InputError, located
from ..losses import binary_divergence
from ..rows import Row, ScoredRow, pad, to_device
from ..values import Compared, ValueOutput, old_values
from .problem import MULTI_LABEL, LabelSurvey, Problem, separated

UNKNOWN = -1


def f1(predictions: list[list[str]], references: list[list[str]]) -> float:
    """Return the micro-averaged F1: that of all labels together."""
    # The verdict calls this for each row, where scikit-learn's checks of its input would take most of the time.
    pairs = [(set(found), set(right)) for found, right in zip(predictions, references, strict=True)]
    shared = sum(len(found & right) for found, right in pairs)
    return 2 * shared / sum(len(found) + len(right) for found, right in pairs) if any(references) else np.nan


def _are_flags(label: Any) -> bool:
    return bool(label) and isinstance(label[0], Flag)


class MultiLabel(Problem):
    problem_type = MULTI_LABEL
    metrics: ClassVar = {"f1": f1}
    class_columns = LABEL

    def __init__(self, objective: Any) -> None:
        super().__init__(objective)
        #: The classes that the target's rows name. It says nothing of the others.
        self._of_target: set[int] | None = None
        #: The lengths at which a list of zeros and ones has been seen to have an entry for each class.
        self._widths = {len(self.classes.names)}

    def read_label(self, cells: Cells, is_encoded: bool) -> str | int | list[Any] | None:
        if flags := labels_by_column(cells, least=1):
            return flags
        is_blank = cells.has_column(*LABEL) and not any(str(cells.values.get(name, "")).strip() for name in LABEL)
        return [] if is_blank else super().read_label(cells, is_encoded)

    def _read(self, label: Any) -> tuple[list[str], list[str]]:
        """Return the classes that a label gives the row, and those that it speaks of."""
        if _are_flags(label):
            return [flag.name for flag in label if flag.applies], [flag.name for flag in label]
        if isinstance(label, str):
            label = [label] if self.classes.find(label) is not None else parsed(label)
        items = separated(label) if isinstance(label, str) else list(label)
        if not self._is_multi_hot(items):
            return (names := [as_class_name(str(item)) for item in items]), names
        if not set(items) <= {0, 1}:
            raise InputError("the labels are fractions. Give 0 or 1 for each class, or the names of those that apply.")
        if len(items) < self.classes.old_count:
            raise InputError(
                f"the row has {len(items)} zeros and ones, and the model has {self.classes.old_count} classes. "
                "Give one for each of those and then for any new ones, or give the names of those that apply."
            )
        names = [*self.classes.names, *map("LABEL_{}".format, range(len(self.classes.names), len(items)))]
        return [name for name, item in zip(names, items, strict=False) if item], names[: len(items)]

    def _is_multi_hot(self, items: list[Any]) -> bool:
        """Whether a list has a 0 or 1 for each class. `[0, 1]` is two classes, unless the model or file says not."""
        if not items or not all(map(is_plain_number, items)):
            return False
        is_a_set = len(set(items)) == len(items) and len(items) not in self._widths
        return any(isinstance(item, float) for item in items) or (set(items) <= {0, 1} and not is_a_set)

    def survey(self, labels: LabelSurvey) -> list[str]:
        lists = (list(label) if isinstance(label, tuple) else parsed(label) for label in labels.places)
        self._widths |= {len(one) for one in lists if isinstance(one, list) and self._is_multi_hot(one)}
        numbered = list(map("LABEL_{}".format, range(len(self.classes.names), max(self._widths))))
        self.classes.add(numbered)
        places: dict[str, str] = {}
        for label, place in labels.places.items():
            with located(place):
                places = dict.fromkeys(self._read(label)[1], place) | places
        messages = self.objective.add_classes(places.items(), least=1)
        self._of_target = {self.classes.number(name, old_only=False) for name in places}
        self.names_old_classes = self._of_target >= set(range(self.classes.old_count))
        return [f"The head grows by {len(numbered)} numbered classes."] * bool(numbered) + messages

    def add_context(self, examples: list[Example], source: list[Example] | None) -> None:
        if source is not None:
            named = {name for one in source if one.label is not None for name in self._read(one.label)[1]}
            for example in examples:
                example.context = {self.classes.find(name) for name in named} - {None}

    def encode_label(self, example: Example, old_only: bool) -> list[int]:
        if example.is_unlabelled:
            return []
        labels = np.full(self.classes.old_count if old_only else len(self.classes.names), UNKNOWN)
        known = self._of_target if example.context is None and not old_only else example.context
        applying, spoken_of = self._read(example.label)
        if _are_flags(example.label):
            known = set(map(self.classes.find, spoken_of)) - {None}
        labels[slice(None) if known is None else [number for number in known if number < len(labels)]] = 0
        labels[[self.classes.number(name, old_only) for name in applying]] = 1
        return labels.tolist()

    def classes_in(self, row: Row) -> Collection[str]:
        return [self.classes.names[number] for number in np.flatnonzero(row.labels == 1)]

    def show_label(self, row: Row) -> str:
        return self.prediction_name(list(self.classes_in(row))) if len(row.labels) else "the old model's labels"

    def prediction_name(self, prediction: Any) -> str:
        return ", ".join(prediction) or "no label"

    def example_predictions(self) -> list[Any]:
        return [[name] for name in self.classes.names]

    def output(self, row: Row, logits: Tensor, as_old: bool) -> ValueOutput:
        """Return a row's loss and KL. Each is a sum over its labels, as a cross-entropy is of the whole row."""
        logits = logits[: self.objective.scored_classes(row, 1, as_old)]
        old = old_values(row, logits)
        labels = to_device(row.labels[: len(logits)].astype(np.float32), logits.device) if len(row.labels) else old > 0
        loss = self.target_loss(logits[None, : len(labels)], labels[None].float())
        return ValueOutput.of_row(loss, logits, binary_divergence(old, logits).sum())

    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        def found(logits: Any, row: Row) -> dict[str, float]:
            numbers = [n for n in np.flatnonzero(logits > 0) if not (row.labels[n : n + 1] == UNKNOWN).any()]
            pairs = ((self.classes.names[number], float(expit(logits[number]))) for number in numbers)
            return {name: probability for name, probability in pairs if class_name in (None, name)}

        compared = []
        for row, own in zip(rows, values, strict=True):
            old, new = found(row.old_values, row), found(own, row)
            right = [name for name in (self.classes_in(row) if len(row.labels) else old) if class_name in (None, name)]
            now = dict(zip(self.classes.names, expit(own).tolist(), strict=False))
            compared.append(Compared(right, list(old), list(new)).by_findings(right, old, new, now.__getitem__))
        return compared

    def unlabelled_rows(self, target: Iterable[Record]) -> Iterable[Row] | None:
        return map(self.objective.row_of, target) if self.classes.old_count else None

    def missed_in(self, row: Row, old: np.ndarray) -> Collection[str]:
        return [self.classes.names[number] for number in np.flatnonzero(old > 0) if row.labels[number] != 1]

    def batch_rows(self, labels: Tensor, old: Any) -> list[tuple[Row, np.ndarray]]:
        pairs = zip((labels > 0.5).int().tolist(), old["logits"].float().cpu().numpy(), strict=True)
        return [(Row.of(labels=own), logits) for own, logits in pairs]

    def batch_labels(self, labels: Tensor, old: Any, spoken_of: Collection[str]) -> Tensor:
        is_open = torch.tensor([name not in spoken_of for name in self.classes.names], device=labels.device)
        return old["logits"].float().to(labels.device).sigmoid().where(is_open & (labels == 0), labels)

    def target_labels(self, rows: list[Row]) -> Tensor:
        """Return the batch's labels. A class that is left out gets the old model's probability or, with no KL, 0."""
        labels = pad([row.labels for row in rows], UNKNOWN, width=len(self.classes.names)).float().numpy()
        if not self.objective.args.uses_kl:
            return torch.from_numpy(labels.clip(min=0))
        labels[(labels == 0) & [name in self.stray_classes for name in self.classes.names]] = UNKNOWN
        for own, row in zip(labels, rows, strict=True):
            if (old := self.old_target_values(row)) is not None:
                np.copyto(own[: len(old)], expit(old), where=own[: len(old)] == UNKNOWN)
        return torch.from_numpy(labels)

    def target_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(logits, labels.clamp(min=0), reduction="none")
        return (losses * (labels != UNKNOWN)).sum(-1).mean()
