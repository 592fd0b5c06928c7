"""A classifier's classes: matching labels to them by name, and growing the head for new ones."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from ...data.examples import as_class_name
from ...errors import InputError, suggest
from ...modeling.weights import gather_param

MAX_CLASSES = 100_000
# What PEFT adds to the name of one of `modules_to_save`.
PEFT_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")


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
        (PEFT_COPY.sub("", name), layer)
        for prefix, head in head_modules(model).items()
        for name, layer in head.named_modules(prefix=prefix)
        if isinstance(layer, torch.nn.Linear) and layer.out_features == model.config.num_labels
    ]
    has_adapter = any(".lora_" in name for name, _ in layers)
    return [layer for name, layer in layers if name == layers[-1][0] and not has_adapter]


def matched_by_name(names: list[str], wanted: list[str]) -> list[int | None]:
    """Return where in `names` each of `wanted` is. Classes that share a name are matched in their order."""
    places = defaultdict(list)
    for number, name in enumerate(names):
        places[as_class_name(name)].append(number)
    return [own.pop(0) if (own := places[as_class_name(name)]) else None for name in wanted]


def logit_layers(model: Any) -> list[tuple[str, Any]]:
    """Return by name every layer of the head that gives a logit for each class. A distilled model has two."""
    heads = (head.named_modules(prefix=prefix) for prefix, head in head_modules(model).items())
    layers = [
        (PEFT_COPY.sub("", name), layer)
        for name, layer in chain(*heads)
        if isinstance(layer, torch.nn.Linear) and layer.out_features == model.config.num_labels
    ]
    is_hidden_as_wide = any(layer.in_features == layer.out_features for _, layer in layers[-1:])
    return [(name, layer) for name, layer in layers if name == layers[-1][0] or not is_hidden_as_wide]


@torch.no_grad()
def reorder_classes(model: Any, layers: list[tuple[str, Any]], order: list[int]) -> None:
    """Make class `order[k]` the model's class `k`. `layers` have a row for each class, and may have more after."""
    weights = {weight for _, layer in layers for weight in layer.parameters()}
    is_plain = all(type(weight) is torch.nn.Parameter and not weight.is_meta for weight in weights)
    # A repair has to be able to save the reordered rows, so an adapter needs its own copy of each layer.
    copies = Counter(name for name, _ in layers)
    if not layers or not is_plain or (isinstance(model, PeftModel) and min(copies.values()) < 2):
        raise InputError(
            "its classes are in another order than the old model's, and its head is quantized, offloaded or not "
            "saved with the adapter. Merge the adapter, or load the head in full on a device."
        )
    for weight in weights:
        weight[: len(order)] = weight[order]
    model.config.update(label_settings([model.config.id2label[number] for number in order]))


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
