"""What a classifier's labels are: one class a row, several, or scores. Transformers calls that its `problem_type`."""

import re
from abc import abstractmethod
from collections import Counter
from typing import Any, ClassVar

from torch import Tensor

from ...data.columns.flags import Flag
from ...data.columns.labelled import LABEL, read_label
from ...data.columns.lists import parsed
from ...data.examples import Cells, Example
from ...errors import InputError
from ..rows import Row
from ..target_hooks import TOKENS
from ..values import PredictsValues, ValueOutput
from .classes import Classes

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
#: More distinct fractions than this are scores, however often each occurs.
MAX_FRACTION_CLASSES = 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class LabelSurvey:
    """The target's labels.

    Attributes:
        counts, places: By each distinct label, how many rows have it and where the first is. A list is a tuple here.
    """

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.counts: Counter[Any] = Counter()
        self.places: dict[Any, str] = {}
        self.has_preferences = False
        #: The label that shows the `problem_type`.
        self._sign: Any = None

    def add(self, example: Example) -> None:
        if example.is_unlabelled:
            raise InputError(f"{example.place}: {example.flaw}")
        self.has_preferences |= bool(example.parts)
        if isinstance(example.label, str | list) and not example.parts:
            label = tuple(example.label) if isinstance(example.label, list) else example.label
            self.counts[label] += 1
            self.places.setdefault(label, example.place)

    def problem_type(self) -> str | None:
        """Return the `problem_type` that the labels show together. One alone may be a class named "1.5" or "A, B"."""
        if self.has_preferences:
            return REGRESSION
        new = [label for label in self.counts if isinstance(label, tuple) or self._classes.find(label) is None]
        for label in new:
            if isinstance(label, tuple) or self._names_several(label):
                self._sign = label
                return MULTI_LABEL
        fractions = [name for name in new if not name.lstrip("-").isdigit()]
        if len(fractions) > 1 and all(map(_NUMBER.fullmatch, new)):
            self._sign, seen_once = fractions[0], sum(self.counts[name] == 1 for name in fractions)
            if len(fractions) > MAX_FRACTION_CLASSES or 2 * seen_once >= len(fractions):
                return REGRESSION
        return None

    def _names_several(self, label: str) -> bool:
        parts = separated(label)
        are_classes = all(part in self.counts or self._classes.find(part) is not None for part in parts)
        return isinstance(parsed(label), list) or (len(parts) > 1 and are_classes)

    def refusal(self, problem_type: str) -> InputError:
        """Return the error for a model whose head picks one class."""
        if self._sign is None:
            return InputError("the rows are preferences, and the model picks a class. Start from a backbone.")
        label = list(self._sign) if isinstance(self._sign, tuple) else self._sign
        if isinstance(label, list):
            label = [item.name if isinstance(item, Flag) else item for item in label]
        cause = "names several classes" if problem_type == MULTI_LABEL else "looks like a score, as the others do"
        fix = "Give one label" if problem_type == MULTI_LABEL else "If they are classes, put a word in their names"
        return InputError(
            f'{self.places[self._sign]}: the label "{label}" {cause}, and the model picks one class a row. {fix}, or '
            f"train a classifier from a backbone, or from a model whose problem_type is {problem_type}."
        )


def separated(label: str) -> list[str]:
    return [name for part in re.split(r"[,;|]", label) if (name := part.strip())]


class Problem(PredictsValues):
    """How a classifier's logits are read, other than as one class. `objective` is the `Classification`."""

    problem_type: ClassVar[str]
    features: ClassVar[dict[str, Any]] = {"labels": TOKENS}

    def __init__(self, objective: Any) -> None:
        self.objective = objective

    @property
    def classes(self) -> Classes:
        return self.objective.classes

    def read_label(self, cells: Cells, is_encoded: bool) -> str | int | list[Any] | None:
        return read_label(cells, is_encoded=False) if cells.has_column(*LABEL) else None

    @abstractmethod
    def survey(self, labels: LabelSurvey) -> list[str]:
        """Look through the target's labels, and return what the user should know."""

    @abstractmethod
    def encode_label(self, example: Example, old_only: bool) -> list[int]: ...

    @abstractmethod
    def show_label(self, row: Row) -> str: ...

    @abstractmethod
    def output(self, row: Row, logits: Tensor, as_old: bool) -> ValueOutput: ...

    @abstractmethod
    def target_labels(self, rows: list[Row]) -> Tensor: ...

    @abstractmethod
    def target_loss(self, logits: Tensor, labels: Tensor) -> Tensor: ...
