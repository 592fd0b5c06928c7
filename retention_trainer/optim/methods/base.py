"""What a method declares, and the update rule that it follows.

A method sees numbers only. The caller reads the rows, adds the target's gradient and lets the optimizer take the
momentum step. `args`, wherever it appears, is the run's `RetentionConfig`, and `m` is the number of constraints.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..sampling import cycled_row, proportional_draws, seeded
from ..trackers import msvr_gamma_prime, msvr_update


@dataclass
class TaskLimits:
    """What a method knows of the constraints. Each tensor has shape (m,)."""

    allow: Tensor
    tolerance: Tensor
    distinct_watch_rows: Tensor
    #: Which constraints are on a distance from the old model, and not on a change in loss.
    is_distance: Tensor
    #: Which of those are on a model's own answers, in a run that starts from that model.
    is_anchored_writing: Tensor


@dataclass
class StepRows:
    """The protected rows that one step may read, for an estimate of its cost."""

    probed: int
    repaired: int
    #: Steps from one probe to the next, for a method that may skip some.
    probe_interval: int


#: The cost of a pass without gradients, against 1 for a pass with them.
FORWARD_COST = 1 / 3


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
    #: Those of them that a task takes from one stage to the next.
    carried_over: ClassVar[tuple[str, ...]] = ()
    #: Whether a stage fits a classifier's last layer on the kept rows, before and after its steps.
    fits_head: ClassVar[bool] = False
    #: Whether it adds anything to the target's gradient.
    protects: ClassVar[bool] = True
    #: Whether the target's loss may be computed a few logits at a time. That saves memory, and rounds differently.
    chunks_target_loss: ClassVar[bool] = True
    #: What `RetentionConfig.penalty` defaults to, which also sets the default of `rho`.
    default_penalty: ClassVar[str] = "smoothed_hinge"

    #: Whether probes read watch rows, which never give gradients. If not, those rows are trained on too.
    uses_watch_rows: ClassVar[bool] = False
    #: Whether a step takes its gradients on the rows that it probed, and so has to probe every time.
    repairs_probed_rows: ClassVar[bool] = False
    #: Whether a repair row's loss includes the anchor, `KL(old || new)`, besides its labels.
    uses_anchor: ClassVar[bool] = False
    #: The anchor's temperature, if it is not to be the one that suits the kind of model.
    anchor_temperature: ClassVar[float | None] = None
    #: In the old model's own answers, the part of the labels' weight that goes to any rise in their loss.
    rise_share: ClassVar[float] = 0.25
    #: The weight of a written answer's worst token, against 1 for the mean over its tokens.
    worst_token_weight: ClassVar[float] = 0.0
    #: Whether probes of the old model's own answers read `KL(old || new)`. Their loss can fall by mere confidence.
    probes_distance: ClassVar[bool] = False
    #: Whether some of the old model's answers that `max_new_tokens` cuts are protected to their end.
    protects_whole_answers: ClassVar[bool] = False

    #: The optimizer that it brings in place of `Trainer`'s, and whether one that the user passes may stand in for it.
    optimizer_class: ClassVar[type[torch.optim.Optimizer] | None] = None
    accepts_other_optimizer: ClassVar[bool] = True
    #: Whether it runs under FSDP and DeepSpeed.
    can_be_sharded: ClassVar[bool] = True

    @classmethod
    def arguments(cls, args: Any, tasks: TaskLimits) -> dict[str, Any]:
        """Return the arguments of the constructor for a run."""
        return {"start": -tasks.allow, "seed": args.seed}

    @classmethod
    def optimizer_kwargs(cls, args: Any) -> dict[str, Any]:
        """Return the arguments of `optimizer_class`."""
        return {}

    @classmethod
    @abstractmethod
    def cost(cls, args: Any, rows: StepRows) -> float:
        """Return the most work that it adds to a step, counted in rows that go forward and backward."""

    @property
    @abstractmethod
    def multipliers(self) -> Tensor:
        """`lambda`: each constraint's weight in the loss, shape (m,)."""

    @property
    def overpowered(self) -> Tensor:
        """The constraints that are violated although the method pulls on them as hard as it can."""
        return torch.zeros(0, dtype=torch.long)

    def draws(self, step: int, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the constraint and the weight of each gradient that this step adds."""
        generator = seeded(self.seed, "draws", step)
        return proportional_draws(self.multipliers, batch_size, generator, self.repair_share(batch_size))

    def repair_share(self, batch_size: int) -> float:
        """Return how many rows a step repairs, as a share of `batch_size`. More than 1 counts as 1."""
        return float(self.multipliers.sum())

    def state_dict(self) -> dict[str, list[float]]:
        return {name: getattr(self, name).tolist() for name in self.tracked}

    def task_states(self) -> list[dict[str, float]]:
        """Return what each constraint carries over to the next stage."""
        state = self.state_dict()
        return [{name: state[name][number] for name in self.carried_over} for number in range(len(self.start))]

    def load_task_states(self, states: list[dict[str, float]]) -> None:
        """Start from what an earlier stage's `task_states` gave. A constraint that is new has an empty dict."""
        state = self.state_dict()
        for name in self.carried_over:
            state[name] = [own.get(name, first) for own, first in zip(states, state[name], strict=True)]
        self.load_state_dict(state)

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        for name in self.tracked:
            setattr(self, name, self.start.new_tensor(state[name]))


@dataclass(kw_only=True)
class TrackingMethod(Method):
    """Base of the rules that probe a block of constraints at each step and track them by MSVR.

    Args:
        width: The smoothed hinge's `nu` for each constraint, shape (m,).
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

    @classmethod
    def arguments(cls, args: Any, tasks: TaskLimits) -> dict[str, Any]:
        tracker = {"block_size": args.tasks_per_step, "gamma": args.gamma, "gamma_prime": args.gamma_prime}
        return super().arguments(args, tasks) | tracker | {"width": tasks.tolerance}

    def __post_init__(self) -> None:
        self.estimates = self.start.clone()
        self.block_size = min(self.block_size, len(self.start))
        if self.gamma_prime is None:
            self.gamma_prime = msvr_gamma_prime(len(self.start), self.block_size, self.gamma)

    @abstractmethod
    def block(self, probe: int) -> Tensor:
        """Return the distinct constraints that the run's `probe`-th probe reads."""

    def probe_row(self, constraint: int, draw: int, rows: int, repairs_drawn: int) -> int:
        """Return which of a constraint's `rows` its `draw`-th probe reads."""
        return cycled_row(draw, rows, self.seed, "probe", constraint)

    def probes_at(self, step: int, probes_made: int) -> bool:
        """Whether optimizer step `step` probes a block of constraints."""
        return True

    def corrects(self, probe: int) -> bool:
        """Whether the run's `probe`-th probe needs its rows at the previous weights too."""
        return self.gamma_prime != 0

    def needs_correction(self, constraint: int) -> bool:
        """Whether this constraint's estimate is worth that second reading."""
        return True

    def update(self, sampled: Tensor, g_now: Tensor, g_prev: Tensor) -> None:
        """Take in a block's values at the current and the previous weights, on the same rows."""
        self.estimates = msvr_update(
            self.estimates, sampled, g_now, g_prev, gamma=self.gamma, gamma_prime=self.gamma_prime
        )
