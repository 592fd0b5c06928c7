"""The methods from the literature, as their authors give them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..alexr2 import INNER_STEPS, Alexr2Optimizer
from ..penalties import SLOPES
from ..sampling import uniform_block
from .base import FORWARD_COST, Plan, StepRows, TaskInfo, TrackingMethod


@dataclass(kw_only=True)
class Sonex(TrackingMethod):
    """SONEX (Chen et al., 2025), as in its authors' code: it uses the updated `u`, and the batch that it probed.

    `z = grad F + (rho / B) sum_{k in S} clip(u_k / nu, 0, 1) grad g_k`, for a uniform block `S`.
    """

    rho: float
    #: One of `SLOPES`, or `None` for `default_penalty`.
    penalty: str | None = None

    name: ClassVar[str] = "sonex"
    settings: ClassVar[tuple[str, ...]] = (*TrackingMethod.settings, "rho", "penalty")
    replays_probed_rows: ClassVar[bool] = True

    @classmethod
    def arguments(cls, args: Any, tasks: list[TaskInfo], plans: list[Plan]) -> dict[str, Any]:
        return super().arguments(args, tasks, plans) | {"rho": args.rho, "penalty": args.penalty}

    def cost(self, rows: StepRows) -> float:
        return (2 * FORWARD_COST + 1) * rows.probed  # MSVR reads each row at two sets of weights.

    @property
    def multipliers(self) -> Tensor:
        return self.rho / len(self.start) * SLOPES[self.penalty or self.default_penalty](self.estimates, self.width)

    def block(self, probe: int) -> Tensor:
        return uniform_block(len(self.start), self.block_size, probe, self.seed)

    def draws(self, step: int, batch_size: int) -> tuple[Tensor, Tensor]:
        sampled = self.block(probe=step)  # Every step probes.
        weights = self.multipliers[sampled] * len(self.start) / self.block_size
        return sampled[weights > 0], weights[weights > 0]


@dataclass(kw_only=True)
class Sox(Sonex):
    """SOX (Wang and Yang, 2022): a moving average `u`, and `z = grad F + (rho / B) sum_{k in S} [u_k]+ grad g_k`."""

    name: ClassVar[str] = "sox"
    default_penalty: ClassVar[str] = "squared_hinge"

    def cost(self, rows: StepRows) -> float:
        return (FORWARD_COST + 1) * rows.probed

    def corrects(self, probe: int, constraint: int) -> bool:
        return False


class PlainStep(torch.optim.SGD):
    """SGD whose weights decay as fast as they would under AdamW at `adam_lr`, a far lower rate than its own."""

    def __init__(self, params: Any, lr: float, adam_lr: float) -> None:
        super().__init__(params, lr)
        for group in self.param_groups:
            group["weight_decay"] *= adam_lr / lr


@dataclass(kw_only=True)
class Sonx(Sonex):
    """SONX (Hu et al., 2023): `z = grad F + (rho / B) sum_{k in S: u_k > 0} grad g_k`, for a plain step."""

    name: ClassVar[str] = "sonx"
    default_penalty: ClassVar[str] = "hinge"
    optimizer_class: ClassVar = PlainStep

    @classmethod
    def optimizer_kwargs(cls, args: Any) -> dict[str, Any]:
        return {"lr": args.step_size, "adam_lr": args.learning_rate}


@dataclass(kw_only=True)
class Alexr2(Sonex):
    """ALEXR2 (Chen et al., 2025): `Sonex`'s `z`, for `Alexr2Optimizer`. Each inner loop starts with no correction."""

    name: ClassVar[str] = "alexr2"
    optimizer_class: ClassVar = Alexr2Optimizer

    @classmethod
    def optimizer_kwargs(cls, args: Any) -> dict[str, Any]:
        return {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "inner_lr": args.step_size}

    def corrects(self, probe: int, constraint: int) -> bool:
        return probe % INNER_STEPS != 0 and super().corrects(probe, constraint)
