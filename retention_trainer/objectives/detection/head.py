"""Growing a detector's head, which may be several layers."""

import re
from typing import Any

import torch
from peft import PeftModel

from ...errors import InputError
from ..classification.classes import PEFT_COPY, label_settings

_HAS_A_ROW_FOR_EACH_CLASS = re.compile(r"(class_labels_classifier(\.layers\.2)?|class_embed(\.\d+)?|enc_score_head)$")


def class_layers(model: Any) -> list[tuple[str, Any]]:
    """Return by name the layers that have a row for each class, with PEFT's copies of them."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    layers = ((PEFT_COPY.sub("", name), layer) for name, layer in model.named_modules())
    return [
        (name, layer)
        for name, layer in layers
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding) and _HAS_A_ROW_FOR_EACH_CLASS.search(name)
    ]


def grow_detector(model: Any, names: list[str]) -> None:
    """Add classes to the head, each as the mean of the old ones. They go before any last row for "no object"."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    old_count = model.config.num_labels
    if len(names) == old_count:
        return
    if not (layers := class_layers(model)):
        raise InputError("the model's head is not a plain linear layer, and cannot grow. Merge its adapter first.")
    grown: dict[torch.Tensor, torch.nn.Parameter] = {}  # Layers that share a weight go on sharing it.
    for _, layer in layers:
        for name, old in list(layer.named_parameters()):
            own, rest = old.detach()[:old_count], old.detach()[old_count:]
            new = own.mean(0, keepdim=True).expand(len(names) - old_count, *own.shape[1:])
            setattr(
                layer, name, grown.setdefault(old, torch.nn.Parameter(torch.cat([own, new, rest]), old.requires_grad))
            )
        if isinstance(layer, torch.nn.Linear):
            layer.out_features = len(layer.weight)
        else:
            layer.num_embeddings, layer.padding_idx = len(layer.weight), len(names)
    model.config.update(label_settings(names))
