"""A classifier's classes: matching labels to them by name, and growing the head for new ones."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from ...data.examples import Example, as_class_name
from ...data.labelled import ONE_LABEL
from ...errors import InputError, suggest
from ...modeling.weights import gather_param

MAX_CLASSES = 100_000
#: More distinct fractions than this are scores, however often each occurs.
MAX_FRACTION_CLASSES = 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
#: A list as JSON, Python or NumPy prints it: of strings, of numbers, or empty.
_LIST = re.compile(r"""[\[({]\s*['"].*['"],?\s*[\])}]|\[[-\d.,\s]*\]""", re.DOTALL)
# What PEFT adds to the name of one of `modules_to_save`.
_PEFT_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")


class Classes:
    """The old model's classes, followed by the new ones."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.old_count = len(self.names)
        self._numbers = {as_class_name(name): number for number, name in enumerate(self.names)}
        self._folded = {name.casefold(): name for name in self.names}
        self._are_numbered = not self.names or any(re.fullmatch(r"(LABEL_)?\d+", name) for name in self.names)

    def find(self, name: str) -> int | None:
        """Return a class's number. `LABEL_3`, the name that a model gives an unnamed class, also answers to `3`."""
        name = as_class_name(name)
        return self._numbers.get(name, self._numbers.get(f"LABEL_{name}"))

    def check_new(self, name: str) -> None:
        """Refuse a new name that is more likely an old class, written another way."""
        if name.casefold() in self._folded:
            raise InputError(
                f'the label "{name}" differs only in case from "{self._folded[name.casefold()]}". Use one.'
            )
        if name == "-1" or (name.isdigit() and not self._are_numbered):
            raise InputError(
                f"the label is the number {name}, and labels are matched by name ({', '.join(self.names[:3])}, ...). "
                "Give the class's name, or map the column that holds it, as in columns: {label: NAME}."
            )
        if len(self._folded) >= MAX_CLASSES:
            raise InputError(f'more than {MAX_CLASSES:,} classes. Check that "label" is the column of classes.')
        self._folded[name.casefold()] = name

    def screened(self, target: Iterable[Example]) -> Iterator[Example]:
        """Yield the target's rows, then refuse labels that would become classes and are lists or scores.

        "Speed limit, 30" or "1.5" may be a class's name, so a label is judged by the others beside it.
        """
        counts: Counter[str] = Counter()
        places: dict[str, str] = {}
        for example in target:
            if isinstance(name := example.label, str) and self.find(name) is None:
                if _LIST.fullmatch(name):
                    raise InputError(f'{example.place}: the label "{name}" is a list. {ONE_LABEL}')
                counts[name] += 1
                places.setdefault(name, example.place)
            yield example
        for name, place in places.items():
            parts = [part.strip() for part in re.split(r"[,;|]", name)]
            if len(parts) > 1 and all(part in counts or self.find(part) is not None for part in parts):
                raise InputError(f'{place}: the label "{name}" names {len(parts)} classes. {ONE_LABEL}')
        fractions = [name for name in counts if not name.lstrip("-").isdigit()]
        if len(fractions) > 1 and all(map(_NUMBER.fullmatch, counts)):
            seen_once = sum(counts[name] == 1 for name in fractions)
            if len(fractions) > MAX_FRACTION_CLASSES or 2 * seen_once >= len(fractions):
                raise InputError(
                    f"{places[fractions[0]]}: the labels look like scores ({', '.join(fractions[:3])}, ...), and each "
                    "would become a class. For regression, give the loss as row_loss. If they are classes, put a "
                    "word in their names."
                )

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self._numbers[as_class_name(name)] = len(self.names)
            self._folded[name.casefold()] = name
            self.names.append(name)

    def number(self, label: str | int, old_only: bool) -> int:
        known = self.names[: self.old_count] if old_only else self.names
        number = label if isinstance(label, int) else self.find(label)
        if number is not None and 0 <= number < len(known):
            return number
        cause = "the old model has no such class to keep" if old_only else "neither the model nor the target has it"
        fix = suggest(str(label), known) if known else "Start from a trained classifier."
        raise InputError(f'the label is "{label}", and {cause}. {fix}')


def label_settings(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}


def head_modules(model: Any) -> dict[str, torch.nn.Module]:
    """Return the modules that a classifier puts on top of its backbone."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    return {
        name: child
        for name, child in model.named_children()
        # In CLIP's and SigLIP's classifiers, `base_model` does not lead to the backbone.
        if child is not model.base_model and not isinstance(child, PreTrainedModel) and [*child.parameters()]
    }


def output_layers(model: Any) -> list[torch.nn.Linear]:
    """Return the head's last linear layer, with PEFT's copies of it; or nothing, if it has no such plain layer."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    layers = [
        (_PEFT_COPY.sub("", name), layer)
        for prefix, head in head_modules(model).items()
        for name, layer in head.named_modules(prefix=prefix)
        if isinstance(layer, torch.nn.Linear) and layer.out_features == model.config.num_labels
    ]
    has_adapter = any(".lora_" in name for name, _ in layers)
    return [layer for name, layer in layers if name == layers[-1][0] and not has_adapter]


def grow_head(model: Any, names: list[str]) -> None:
    """Give the model the classes `names`, which begin with those it has.

    A new class starts as the mean of the old ones. It then takes little probability from them, and needs no seed.
    """
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    old_count = model.config.num_labels
    if len(names) == old_count:
        return
    if not (layers := output_layers(model)):
        raise InputError("the model's head is not a plain linear layer, and cannot grow. Merge its adapter first.")
    for layer in layers:
        for name, old in list(layer.named_parameters()):
            rows = gather_param(old)
            new = rows.mean(0, keepdim=True).expand(len(names) - old_count, *rows.shape[1:])
            setattr(layer, name, torch.nn.Parameter(torch.cat([rows, new]), old.requires_grad))
        layer.out_features = len(names)
    model.config.update(label_settings(names))
    model.num_labels = len(names)
