"""Keeping a share of the change that training has made to the weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from accelerate.utils import broadcast, fsdp2_canonicalize_names
from torch import Tensor

from ..modeling.weights import gather_param, set_param
from ..objectives.rows import Row
from ..reference.scorer import Scorer
from ..training.layer_inputs import adapter_inputs, trained_layers
from .projection import Projection

Pairs = list[tuple[Tensor, Tensor]]
#: For some weights, the rows that keep all their change.
Spared = dict[Tensor, slice] | None


def beside_old_weights(tuned: Any, old: Any) -> Pairs:
    """Return each weight that will train and has a value in the old model, with that value on the host."""
    before, pairs = dict(old.named_parameters()), []
    # Plain LoRA starts with one factor at 0. PiSSA and its like start elsewhere.
    start = getattr(getattr(tuned, "active_peft_config", None), "init_lora_weights", None)
    zeroed = ("lora_B", "lora_embedding_A") if start in (True, "gaussian", "eva") else ()
    for name, weight in fsdp2_canonicalize_names(dict(tuned.named_parameters())).items():
        if weight.requires_grad and name in before and before[name].shape == weight.shape:
            pairs.append((weight, gather_param(before[name]).cpu()))
        elif weight.requires_grad and any(factor in name for factor in zeroed):
            pairs.append((weight, torch.zeros(weight.shape, dtype=weight.dtype)))
    return pairs


class Snapshot:
    """The values of a model's trained weights, on the host. The processes share them out, to keep one copy in all."""

    def __init__(self, values: dict[Tensor, Tensor | None], processes: int) -> None:
        self.values, self.processes = values, processes

    @classmethod
    def of(cls, pairs: Iterable[tuple[Tensor, Tensor]], accelerator: Any) -> Self:
        """Copy the values of each weight."""
        processes, own = accelerator.num_processes, accelerator.process_index
        values = {
            weight: values.to("cpu", copy=True) if number % processes == own else None
            for number, (weight, values) in enumerate(pairs)
        }
        return cls(values, processes)

    def retaken(self, scorer: Scorer) -> Self:
        """Return a snapshot of all the trained weights as they are now. A process gets those that it has here."""
        weights = dict.fromkeys([*self.values, *(one for one in scorer.model.parameters() if one.requires_grad)])
        return self.of(((one, gather_param(one)) for one in weights), scorer.accelerator)

    def restore(self, changed: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Set each weight to `changed(weight, its values here)`."""
        for number, (weight, own) in enumerate(self.values.items()):
            shape = getattr(weight, "ds_shape", weight.shape)
            values = torch.empty(shape, dtype=weight.dtype) if own is None else changed(weight, own).to(weight.dtype)
            set_param(weight, broadcast(values.contiguous().to(weight.device), number % self.processes))


class Change:
    """The way from `start` to the weights that the scorer's model has now."""

    def __init__(self, scorer: Scorer, start: Snapshot) -> None:
        self.scorer, self.start, self.trained = scorer, start, start.retaken(scorer)

    def projection(self, target: Sequence[Row], protected: Sequence[Row]) -> Projection:
        """Measure the inputs of the linear layers whose change is known, under the weights that the model has now."""
        known, layers = self.start.values, trained_layers(self.scorer.model, self.scorer.objective)
        layers = {module: layer for module, layer in layers.items() if layer.weight in known}
        # Only of an adapter that started at 0 is all that `A` does a change.
        for module, layer in adapter_inputs(self.scorer.model)[0].items():
            if layer.weight not in known and any(weight in known for weight in _other_factor(module, layer)):
                layers[module] = layer
        return Projection(self.scorer, layers, target, protected)

    def keep(self, share: float, spared: Spared = None, projection: Projection | None = None) -> None:
        """Leave a `share` of the change in the model, but all of it in the `spared` rows."""
        # An adapter's change is a product, of which `A` is projected.
        pairs = projection.layers.items() if projection else ()
        whole = {weight: slice(None) for pair in pairs for weight in _other_factor(*pair)}
        whole |= spared or {}

        def changed(weight: Tensor, own: Tensor) -> Tensor:
            old = self.start.values.get(weight)
            if projection and weight in projection and share < 1:
                old = torch.zeros(()) if old is None else old.float()
                return old + projection.kept(weight, own.float() - old, share)
            if old is None:
                return own
            rows, moved = whole.get(weight, slice(0)), own.to(old.dtype).lerp(old, 1 - share)
            moved[rows] = own[rows]
            return moved

        self.trained.restore(changed)


def _other_factor(module: Any, layer: Any) -> list[Tensor]:
    """Return the weight of the `B` that follows `layer`, if that is one of the module's LoRA `A`s."""
    return [module.lora_B[name].weight for name, one in getattr(module, "lora_A", {}).items() if one is layer]
