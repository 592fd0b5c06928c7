"""The methods with no feedback: plain fine-tuning, and replay."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .base import Method, Plan, TaskInfo


@dataclass(kw_only=True)
class Unprotected(Method):
    """Plain fine-tuning. The tasks are only judged."""

    name: ClassVar[str] = "none"
    protects: ClassVar[bool] = False

    @property
    def multipliers(self) -> Tensor:
        return torch.zeros_like(self.start)


@dataclass(kw_only=True)
class Replay(Method):
    """`F + (weight / m) sum_k g_k`: mixing in old data, with no feedback."""

    weight: float

    name: ClassVar[str] = "replay"
    settings: ClassVar[tuple[str, ...]] = ("replay_weight",)

    @classmethod
    def arguments(cls, args: Any, tasks: list[TaskInfo], plans: list[Plan]) -> dict[str, Any]:
        return super().arguments(args, tasks, plans) | {"weight": args.replay_weight}

    @property
    def multipliers(self) -> Tensor:
        return torch.full_like(self.start, self.weight / len(self.start))
