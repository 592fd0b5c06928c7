"""The default method: each task's row loss, and the controller of its multiplier."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..sampling import cyclic_block
from .base import FORWARD_COST, Plan, RowLoss, StepRows, TaskInfo, TrackingMethod

#: The share of the labels' weight that a classifier's label keeps. It counts at every draw of its row.
CLASS_LABEL_SHARE = 0.5
#: The least weight of a classifier's label. The KL leaves new classes out, so only the label keeps a row from them.
LEAST_CLASS_LABEL = 0.125
#: For own answers and predictors, the share of the labels' weight that goes to any rise in their loss.
RISE_SHARE = 0.25
#: The probes of each task that the controller needs to take a penalty from its start to its floor or its cap.
SETTLING_PROBES = 100
#: Only one step in this many probes while the draws are probes themselves, or while no task is over its limits. Tasks
#: other than written answers first need their `SETTLING_PROBES`.
QUIET_INTERVAL = 8
#: A written answer of the old model's is drawn this many times less often than another row, at that much more weight.
#: It has many tokens, and near the old model their KL has little noise.
OWN_ANSWER_WEIGHT = 4
#: While every task is of written answers and within its limits, a step replays at most this share of its batch.
QUIET_SHARE = 1 / 8
#: Those tasks are then read only about once in this many steps, and a penalty must not adapt more slowly for it.
QUIET_READING_STEPS = 4
#: The share of the tolerance that is the limit on a written answer's KL. Flips begin there, and a probe sees too few.
OWN_ANSWER_KL = 0.1
#: The least limit on a share of rows that training steers by. It could not tell a smaller one from 0.
LEAST_SHARE = 0.002


def row_loss(kl_weight: float, task: TaskInfo) -> RowLoss:
    """Return how a task's replayed rows weigh their labels against their KL. `kl_weight` is `anchor_weight`."""
    labels, spares = 1 - kl_weight, not task.own_answers
    needs_every_label = kl_weight == 0 or task.allow < 0  # A negative `allow` demands a gain, which no KL gives.
    if task.is_classifier:
        labels = max(labels * (1 if needs_every_label else CLASS_LABEL_SHARE), LEAST_CLASS_LABEL)
        return RowLoss(label=labels, kl=1 - labels, spares_mistakes=spares)
    if needs_every_label:
        return RowLoss(label=labels, kl=kl_weight, spares_mistakes=spares)
    if task.own_answers or task.is_predictor:
        # Labels would make the model surer of its own answers than the old one is, or keener on a rare class.
        return RowLoss(rise=RISE_SHARE * labels, kl=1.0)
    return RowLoss(label=labels, kl=kl_weight, labels_once=True, spares_mistakes=spares)


@dataclass(frozen=True)
class Controller:
    """Turns each task's strain `s` into its multiplier, and adapts its penalty `rho` so that `s` meets the `aim`.

        e_k      = clip(s_k - aim, -1, 1)
        lambda_k = rho_k (1 + gain e_k)
        rho_k   *= exp(min(rate sqrt(m / B), max_rate) e_k), whenever task k is probed

    Args:
        aim: The share of its limits at which a task is held.
        gain: Below 1, so that a task that holds is not let go at once.
        rate: How fast a penalty adapts if every task is probed at each step.
        max_rate: The most that one probe changes a penalty's logarithm.
        floor: The least `m rho_k`.
        cap: The most `m rho_k`. Without it, a task that cannot be held would take over the gradient.
    """

    aim: float = 0.3
    gain: float = 0.5
    rate: float = 0.05
    max_rate: float = 0.3
    floor: float = 0.02
    cap: float = 6.0

    def error(self, strain: Tensor) -> Tensor:
        return (strain - self.aim).clamp(-1, 1)

    def multipliers(self, rho: Tensor, strain: Tensor) -> Tensor:
        return rho * (1 + self.gain * self.error(strain))

    def adapt(self, rho: Tensor, strain: Tensor, sampled: Tensor, block_size: int, steps: int = 1) -> Tensor:
        """Return the penalties after a probe of the `sampled` tasks, which stands for that many `steps`."""
        m = len(rho)
        rate = min(steps * self.rate * math.sqrt(m / block_size), self.max_rate)
        adapted = rho[sampled] * torch.exp(rate * self.error(strain[sampled]))
        return rho.index_copy(0, sampled, adapted.clamp(self.floor / m, self.cap / m))


@dataclass(kw_only=True)
class Auto(TrackingMethod):
    """The default: a penalty for each task that adapts to its strain, and rows drawn in proportion to `lambda`.

    Args:
        limits: Each task's `flip_limit` and `fall_limit`, shape (m, 2); or one pair for all.
        are_written: Whether each task's rows are answers that the old model wrote; or one value for all.

    Attributes:
        shares: The estimates of what those two limit.
    """

    limits: Tensor = torch.ones(2)
    are_written: Tensor = torch.tensor(False)

    name: ClassVar[str] = "auto"
    settings: ClassVar[tuple[str, ...]] = (*TrackingMethod.settings, "anchor_weight", "preconditioner")
    tracked: ClassVar[tuple[str, ...]] = ("estimates", "shares", "rho")
    fits_head: ClassVar[bool] = True
    shapes_weights: ClassVar[bool] = True
    controller: ClassVar[Controller] = Controller()

    @classmethod
    def plan(cls, args: Any, task: TaskInfo) -> Plan:
        # The loss on own answers can fall by mere confidence, so probes read their KL. No KL meets a negative `allow`.
        probes_kl = (task.own_answers or task.needs_kl) and args.anchor_weight > 0 and task.allow >= 0
        is_written = probes_kl and not (task.is_classifier or task.is_predictor)
        loss = row_loss(args.anchor_weight, task)
        return Plan(loss, validates=True, probes_kl=probes_kl, probes_flips=True, draws_probe=is_written)

    @classmethod
    def arguments(cls, args: Any, tasks: list[TaskInfo], plans: list[Plan]) -> dict[str, Any]:
        limits = torch.tensor([[task.flip_limit, task.fall_limit] for task in tasks])
        are_written = torch.tensor([plan.draws_probe for plan in plans])
        return super().arguments(args, tasks, plans) | {"limits": limits, "are_written": are_written}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rho = torch.full_like(self.start, 1 / len(self.start))
        self.limits = self.limits.to(self.start).clamp(min=LEAST_SHARE).expand(len(self.start), 2)
        self.shares = torch.zeros_like(self.limits)

    @property
    def strain(self) -> Tensor:
        """Each task's worst estimate, as a share of its limit. A share of no rows does not count against a gain."""
        of_shares = (self.shares / self.limits).amax(-1)
        limit = self.width * torch.where(self.are_written, OWN_ANSWER_KL, 1)
        return (self.estimates / limit).maximum(of_shares.where(of_shares > 0, -math.inf))

    @property
    def is_quiet(self) -> bool:
        return bool((self.strain <= 1).all())

    @property
    def saves_rows(self) -> bool:
        return bool(self.are_written.all()) and self.is_quiet

    def block(self, probe: int) -> Tensor:
        return cyclic_block(len(self.start), self.block_size, probe, self.seed)

    def probes_at(self, step: int, probes_made: int, draws_probe: bool = False) -> bool:
        is_settled = bool(self.are_written.all()) or probes_made * self.block_size >= SETTLING_PROBES * len(self.start)
        return step % QUIET_INTERVAL == 0 or not (draws_probe or (is_settled and self.is_quiet))

    def corrects(self, probe: int, constraint: int) -> bool:
        """Correct only an estimate that is over its tolerance. One that holds hardly moves, so it is read once."""
        return super().corrects(probe, constraint) and bool(self.estimates[constraint] > self.width[constraint])

    def update_flips(self, sampled: Tensor, readings: Tensor, rows: int) -> None:
        """A share of one in a hundred shows only in a hundred rows, so the average is over about that many."""
        gamma = (rows * self.limits[sampled, :1]).clamp(max=self.gamma)
        self.shares = self.shares.index_copy(0, sampled, self.shares[sampled].lerp(readings, gamma))

    def update(self, sampled: Tensor, g_now: Tensor, g_prev: Tensor) -> None:
        super().update(sampled, g_now, g_prev)
        steps = QUIET_READING_STEPS if self.saves_rows else 1
        self._set_penalties(self.controller.adapt(self.rho, self.strain, sampled, len(sampled), steps))

    @cached_property
    def multipliers(self) -> Tensor:
        return self.controller.multipliers(self.rho, self.strain)

    def replay_share(self, multipliers: Tensor, batch_size: int) -> float:
        share = float((multipliers / torch.where(self.are_written, OWN_ANSWER_WEIGHT, 1)).sum())
        return min(share, QUIET_SHARE) if self.saves_rows else share

    def cost(self, rows: StepRows) -> float:
        """Return the work of a step whose probe is corrected, and whose multipliers equal the present penalties."""
        replayed = rows.replayed * min(1.0, self.replay_share(self.rho, rows.replayed))
        interval = rows.probe_interval * (QUIET_INTERVAL if self.are_written.all() else 1)
        return 2 * FORWARD_COST * rows.probed / interval + replayed

    @property
    def overpowered(self) -> list[int]:
        is_capped = self.rho >= self.controller.cap / len(self.rho)
        return (is_capped & (self.estimates > self.width)).nonzero().flatten().tolist()

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        super().load_state_dict(state)
        self._set_penalties(self.rho)

    def _set_penalties(self, rho: Tensor) -> None:
        """Set `rho`, and drop the cached multipliers."""
        self.rho = rho
        vars(self).pop("multipliers", None)
