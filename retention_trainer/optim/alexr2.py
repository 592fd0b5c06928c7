"""ALEXR2's two loops as one optimizer, for a training loop that supplies the penalty's gradient."""

from typing import Any

import torch
from torch import Tensor

INNER_STEPS = 5


def proximal_step(x: Tensor, w: Tensor, z: Tensor, *, rate: float, mu: float) -> Tensor:
    """Return `(x - rate z + rate mu w) / (1 + rate mu)`: a gradient step that is drawn back to the centre `w`."""
    return w + (x - w - rate * z) / (1 + rate * mu)


class Alexr2Optimizer(torch.optim.AdamW):
    """ALEXR2's optimizer. After `INNER_STEPS` of `proximal_step`, the centre takes AdamW's step on `w - x`.

    The defaults are those of its authors' code (Chen et al., 2025).
    """

    def __init__(self, params: Any, inner_lr: float, mu: float = 0.01, eps: float = 1e-13, **adam: Any) -> None:
        super().__init__(params, eps=eps, **adam)
        for group in self.param_groups:  # Kept in `param_groups`, these are part of `state_dict`.
            group |= {"inner_lr": inner_lr, "mu": mu, "inner_step": 0, "other": []}

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the inner iterate `x`, which a step needs, and the centre `w`, which is evaluated and saved."""
        for group in self.param_groups:
            if group["inner_step"]:
                for index, parameter in enumerate(group["params"]):
                    other, group["other"][index] = group["other"][index], parameter.detach().clone()
                    parameter.copy_(other)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["inner_step"] == 0:
                group["other"] = [x.detach().clone() for x in group["params"]]
            group["inner_step"] = (group["inner_step"] + 1) % INNER_STEPS
            for x, centre in zip(group["params"], group["other"], strict=True):
                w, z = centre.to(x.device), torch.zeros_like(x) if x.grad is None else x.grad
                x.copy_(proximal_step(x, w, z, rate=group["inner_lr"], mu=group["mu"]))
                if group["inner_step"] == 0:
                    x.grad = w - x
                    x.copy_(w)
        if self.param_groups[0]["inner_step"] == 0:
            super().step()
