"""Keeping a share of the change that training has made to the weights."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from accelerate.utils import broadcast, fsdp2_canonicalize_names
from torch import Tensor

from ..modeling.weights import gather_param, set_param
from ..reference.scorer import Scorer

Pairs = list[tuple[Tensor, Tensor]]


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

    def restore(self, towards: "Snapshot", share: float, spared: dict[Tensor, slice]) -> None:
        """Set the weights to these values, moved by a `share` of the way `towards` others but for `spared` rows."""
        for number, (weight, own) in enumerate(self.values.items()):
            if own is not None and (other := towards.values.get(weight)) is not None:
                rows, moved = spared.get(weight, slice(0)), own.to(other.dtype).lerp(other, share)
                moved[rows] = own[rows]
                own = moved
            shape = getattr(weight, "ds_shape", weight.shape)
            values = torch.empty(shape, dtype=weight.dtype) if own is None else own.to(weight.dtype)
            set_param(weight, broadcast(values.to(weight.device), number % self.processes))
