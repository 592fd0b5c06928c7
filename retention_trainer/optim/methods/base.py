"""The base classes of the methods, and the values that they exchange with the training step.

A method sees numbers only. The step reads the rows and takes the gradients, and the optimizer takes the momentum
step. `args` is always the run's `RetentionConfig`, and `m` is the number of constraints: one for each task.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..sampling import cycled_row, proportional_draws, seeded
from ..trackers import msvr_gamma_prime, msvr_update

#: The cost of a pass without gradients, against 1 for a pass with them.
FORWARD_COST = 1 / 3


@dataclass(frozen=True)
class TaskInfo:
    """What a method knows of a protected task."""

    allow: float
    tolerance: float
    #: The share of its rows that may flip, and the share by which lost rows may outnumber won ones.
    flip_limit: float
    fall_limit: float
    #: Whether its answers are the old model's own.
    own_answers: bool
    #: Whether the model picks classes, or predicts other values, such as boxes or a vector.
    is_classifier: bool
    is_predictor: bool
    #: Whether a rise in this predictor's loss says too little about how far its predictions have moved.
    needs_kl: bool


@dataclass(frozen=True)
class RowLoss:
    """The loss of a replayed row, as the weight of each of its terms."""

    #: The mean loss on the row's labels.
    label: float = 0.0
    #: The part of that loss which is above the old model's.
    rise: float = 0.0
    #: The mean of `KL(old || new)` over the row's positions.
    kl: float = 0.0
    #: Whether the KL leaves out the positions at which the old model misses the label, so that it can improve there.
    spares_mistakes: bool = False
    #: The KL's temperature. `None` takes the one that suits the kind of model.
    temperature: float | None = None
    #: Whether a row gives its KL in place of its labels from its second draw on.
    labels_once: bool = False

    def for_draw(self, is_repeat: bool, has_old_distribution: bool) -> "RowLoss":
        """Return the loss of one draw of a row. Without the old model's distribution, a row has only its labels."""
        if not has_old_distribution:
            return replace(self, label=1.0, rise=0.0, kl=0.0)
        return replace(self, label=0.0, kl=1.0) if is_repeat and self.labels_once else self


@dataclass(frozen=True)
class Plan:
    """How a method protects one task. It is chosen once, before the old model is scored."""

    loss: RowLoss = RowLoss(label=1.0)
    #: Whether probes read the validation rows, which then give no gradients. If not, those are replayed too.
    validates: bool = False
    #: Whether probes read `KL(old || new)` in place of the change in loss.
    probes_kl: bool = False
    #: Whether probes also read which rows have flipped, and which are lost or won.
    probes_flips: bool = False
    #: Whether a replay row's first draw can be a probe too. The model has not trained on it yet.
    draws_probe: bool = False


@dataclass
class StepRows:
    """The most protected rows that one step may read, for an estimate of its cost."""

    probed: int
    replayed: int
    #: The steps from one probe to the next, for a method that may skip some.
    probe_interval: int


@dataclass(kw_only=True)
class Method(ABC):
    """A way to protect tasks. To add one, subclass this and list it in `METHODS`.

    Args:
        start: Each constraint's value at the first weights, shape (m,).
        seed: Seeds every draw.
    """

    start: Tensor
    seed: int = 0

    #: Its value of `RetentionConfig.method`.
    name: ClassVar[str]
    #: The fields of `RetentionConfig` that it reads. A run cannot resume if one of them has changed.
    settings: ClassVar[tuple[str, ...]] = ()
    #: The attributes that change during training, and that a checkpoint stores.
    tracked: ClassVar[tuple[str, ...]] = ()
    #: Whether it adds anything to the target's gradient.
    protects: ClassVar[bool] = True
    #: Whether a grown head's new classes get help: a rate of their own and, in a classifier, a fit of the layer.
    fits_head: ClassVar[bool] = False
    #: Whether it follows `RetentionConfig.preconditioner` and `finish`.
    shapes_weights: ClassVar[bool] = False
    #: What `RetentionConfig.penalty` defaults to, which also sets the default of `rho`.
    default_penalty: ClassVar[str] = "smoothed_hinge"
    #: The optimizer that it brings in place of `Trainer`'s. FSDP and DeepSpeed cannot run such a method.
    optimizer_class: ClassVar[type[torch.optim.Optimizer] | None] = None

    @classmethod
    def plan(cls, args: Any, task: TaskInfo) -> Plan:
        """Return how to protect `task`. By default, all its rows are replayed on their labels."""
        return Plan()

    @classmethod
    def arguments(cls, args: Any, tasks: list[TaskInfo], plans: list[Plan]) -> dict[str, Any]:
        """Return the arguments of the constructor for a run."""
        return {"start": -torch.tensor([task.allow for task in tasks], dtype=torch.float64), "seed": args.seed}

    @classmethod
    def optimizer_kwargs(cls, args: Any) -> dict[str, Any]:
        """Return the arguments of `optimizer_class`."""
        return {}

    @property
    @abstractmethod
    def multipliers(self) -> Tensor:
        """`lambda`: each constraint's weight in the loss, shape (m,)."""

    @property
    def overpowered(self) -> list[int]:
        """The constraints that are violated although their multipliers can rise no further."""
        return []

    def draws(self, step: int, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the constraint and the weight of each row that this step replays: `batch_size` rows at most."""
        multipliers = self.multipliers
        rows = batch_size * min(1.0, self.replay_share(multipliers, batch_size))
        return proportional_draws(multipliers, rows, seeded(self.seed, "draws", step))

    def replay_share(self, multipliers: Tensor, batch_size: int) -> float:
        """Return how many rows a step replays, as a share of `batch_size`. More than 1 counts as 1."""
        return float(multipliers.sum())

    def cost(self, rows: StepRows) -> float:
        """Return the work that it adds to a step, counted in rows that go forward and backward."""
        return rows.replayed * min(1.0, self.replay_share(self.multipliers, rows.replayed))

    def state_dict(self) -> dict[str, list[float]]:
        return {name: getattr(self, name).tolist() for name in self.tracked}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        for name in self.tracked:
            setattr(self, name, self.start.new_tensor(state[name]))


@dataclass(kw_only=True)
class TrackingMethod(Method):
    """Base of the methods that probe a block of constraints at each step, and track their values by MSVR.

    Args:
        width: Each constraint's tolerance, which is the smoothed hinge's `nu`, shape (m,).
        block_size: `B`, the number of constraints probed at each step.
        gamma: MSVR's weight on the new value.
        gamma_prime: MSVR's weight on the correction; `None` for the formula.
    """

    width: Tensor
    block_size: int = 4
    gamma: float = 0.3
    gamma_prime: float | None = 0.1

    settings: ClassVar[tuple[str, ...]] = ("tasks_per_step", "gamma", "gamma_prime")
    tracked: ClassVar[tuple[str, ...]] = ("estimates",)
    #: Whether a step replays the very rows that it probed, and so has to probe every time.
    replays_probed_rows: ClassVar[bool] = False

    @classmethod
    def arguments(cls, args: Any, tasks: list[TaskInfo], plans: list[Plan]) -> dict[str, Any]:
        tracker = {"block_size": args.tasks_per_step, "gamma": args.gamma, "gamma_prime": args.gamma_prime}
        width = torch.tensor([task.tolerance for task in tasks], dtype=torch.float64)
        return super().arguments(args, tasks, plans) | tracker | {"width": width}

    def __post_init__(self) -> None:
        self.estimates = self.start.clone()
        self.block_size = min(self.block_size, len(self.start))
        if self.gamma_prime is None:
            self.gamma_prime = msvr_gamma_prime(len(self.start), self.block_size, self.gamma)

    @abstractmethod
    def block(self, probe: int) -> Tensor:
        """Return the distinct constraints that the run's `probe`-th probe reads."""

    def probe_row(self, constraint: int, draw: int, rows: int, rows_replayed: int) -> int:
        """Return which of a constraint's `rows` its `draw`-th probe reads."""
        return cycled_row(draw, rows, self.seed, "probe", constraint)

    def probes_at(self, step: int, probes_made: int, draws_probe: bool = False) -> bool:
        """Return whether optimizer step `step` probes a block. `draws_probe` tells if each draw would be a probe."""
        return True

    def corrects(self, probe: int, constraint: int) -> bool:
        """Return whether the run's `probe`-th probe reads a constraint's rows at the previous weights too."""
        return self.gamma_prime != 0

    def update(self, sampled: Tensor, g_now: Tensor, g_prev: Tensor) -> None:
        """Update the estimates from a block's values at the current and the previous weights, on the same rows."""
        self.estimates = msvr_update(
            self.estimates, sampled, g_now, g_prev, gamma=self.gamma, gamma_prime=self.gamma_prime
        )

    def update_flips(self, sampled: Tensor, readings: Tensor, rows: int) -> None:
        """Take what a probe has read under `Plan.probes_flips`, before `update`.

        `readings` has each task's share of flips and its share of rows lost less won, over that many `rows`.
        """
