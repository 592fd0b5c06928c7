"""The default method: each task's row loss, the controller of its multiplier, and how often it is read."""

import math
from dataclasses import dataclass, replace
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
#: The weight of a written answer's worst token, against 1 for the mean over its tokens.
WORST_TOKEN_WEIGHT = 0.1
#: The probes of each task that the controller needs to take a penalty from its start to its floor or its cap.
SETTLING_PROBES = 100
#: After `SETTLING_PROBES`, while no estimate is over its tolerance, only one step in this many probes.
QUIET_INTERVAL = 8
#: Own answers are replayed this many times less often than other rows, while their multipliers sum to 1 at most.
OWN_ANSWER_THINNING = 8
#: The fewest replayed tokens in a step. With fewer, one short answer carries the whole penalty, and its gradient is
#: noisy.
LEAST_ANSWER_TOKENS = 64


def row_loss(kl_weight: float, task: TaskInfo) -> RowLoss:
    """Return how a task's replayed rows weigh their labels against their KL. `kl_weight` is `anchor_weight`."""
    labels = 1 - kl_weight
    needs_every_label = kl_weight == 0 or task.allow < 0  # A negative `allow` demands a gain, which no KL gives.
    if task.is_classifier:
        labels = max(labels * (1 if needs_every_label else CLASS_LABEL_SHARE), LEAST_CLASS_LABEL)
        return RowLoss(label=labels, kl=1 - labels)
    if needs_every_label:
        return RowLoss(label=labels, kl=kl_weight)
    if task.own_answers or task.is_predictor:
        # Labels would make the model surer of its own answers than the old one is, or keener on a rare class.
        return RowLoss(rise=RISE_SHARE * labels, kl=1.0)
    return RowLoss(label=labels, kl=kl_weight, labels_once=True)  # A label that is trained on twice gets memorised.


@dataclass(frozen=True)
class Controller:
    """Turns the estimates `u` into multipliers, and adapts each task's penalty `rho` so that its `u` meets its aim.

        e_k      = clip((u_k - aim_k nu_k) / nu_k, -1, 1)
        lambda_k = rho_k (1 + gain e_k)
        rho_k   *= exp(min(rate sqrt(m / B), max_rate) e_k), whenever task k is probed

    Args:
        loss_aim: Where a change in loss is held, as a share of its tolerance `nu`.
        kl_aim: The same for a KL. Any learning adds to that, so it gets more room.
        gain: Below 1, so that a task that holds is not let go at once.
        rate: How fast a penalty adapts if every task is probed at each step.
        max_rate: The most that one probe changes a penalty's logarithm.
        floor: The least `m rho_k`.
        cap: The most `m rho_k`. Without it, a task that cannot be held would take over the gradient.
        enough_rows: A task with fewer validation rows gets at least the mean multiplier, as they can miss a fault.
    """

    loss_aim: float = 0.2
    kl_aim: float = 0.5
    gain: float = 0.5
    rate: float = 0.05
    max_rate: float = 0.3
    floor: float = 0.02
    cap: float = 6.0
    enough_rows: int = 30

    def error(self, u: Tensor, width: Tensor, is_kl: Tensor) -> Tensor:
        """Return `e`: how far each estimate is from its aim."""
        aim = torch.full_like(width, self.loss_aim).masked_fill(is_kl, self.kl_aim)
        return ((u - aim * width) / width).clamp(-1, 1)

    def multipliers(self, rho: Tensor, error: Tensor, validation_rows: Tensor) -> Tensor:
        """Return `lambda`."""
        own = rho * (1 + self.gain * error)
        return own.maximum(own.mean() * (validation_rows < self.enough_rows))

    def adapt(self, rho: Tensor, error: Tensor, sampled: Tensor, block_size: int) -> Tensor:
        """Return the penalties after a probe of the `sampled` tasks."""
        m = len(rho)
        rate = min(self.rate * math.sqrt(m / block_size), self.max_rate)
        adapted = rho[sampled] * torch.exp(rate * error[sampled])
        return rho.index_copy(0, sampled, adapted.clamp(self.floor / m, self.cap / m))


@dataclass(kw_only=True)
class Auto(TrackingMethod):
    """The default: a penalty for each task that adapts to its estimate, and rows drawn in proportion to `lambda`.

    Args:
        is_kl: Which constraints are on a KL, and not on a change in loss. Like the next two, shape (m,) or a scalar.
        validation_rows: How many distinct validation rows each task has.
        is_thinned: Which tasks are replayed less often: a model's own answers, when training starts from that model.
            Near it the KL's gradient is small, and so is its noise.
        least_rows: The fewest rows in a step that thinning leaves.
    """

    is_kl: Tensor = torch.tensor(False)
    validation_rows: Tensor = torch.tensor(math.inf)
    is_thinned: Tensor = torch.tensor(False)
    least_rows: float = 1

    name: ClassVar[str] = "auto"
    settings: ClassVar[tuple[str, ...]] = (*TrackingMethod.settings, "anchor_weight")
    tracked: ClassVar[tuple[str, ...]] = ("estimates", "rho")
    fits_head: ClassVar[bool] = True
    controller: ClassVar[Controller] = Controller()

    @classmethod
    def plan(cls, args: Any, task: TaskInfo) -> Plan:
        loss = replace(row_loss(args.anchor_weight, task), worst_token=WORST_TOKEN_WEIGHT if task.is_writer else 0.0)
        # The loss on own answers can fall by mere confidence, so probes read their KL. No KL meets a negative `allow`.
        probes_kl = (task.own_answers or task.needs_kl) and args.anchor_weight > 0 and task.allow >= 0
        return Plan(loss, validates=True, probes_kl=probes_kl)

    @classmethod
    def whole_answer_tokens(cls, args: Any) -> int:
        return args.whole_answer_tokens

    @classmethod
    def arguments(cls, args: Any, tasks: list[TaskInfo], plans: list[Plan]) -> dict[str, Any]:
        is_kl = torch.tensor([plan.probes_kl for plan in plans])
        return super().arguments(args, tasks, plans) | {
            "is_kl": is_kl,
            "validation_rows": torch.tensor([task.validation_rows for task in tasks]),
            "is_thinned": is_kl & torch.tensor([task.is_writer and task.starts_from_old_model for task in tasks]),
            "least_rows": max(LEAST_ANSWER_TOKENS / args.max_new_tokens, 1),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rho = torch.full_like(self.start, 1 / len(self.start))

    def block(self, probe: int) -> Tensor:
        return cyclic_block(len(self.start), self.block_size, probe, self.seed)

    def probes_at(self, step: int, probes_made: int) -> bool:
        is_settled = probes_made * self.block_size >= SETTLING_PROBES * len(self.start)
        return not is_settled or step % QUIET_INTERVAL == 0 or bool((self.estimates > self.width).any())

    def corrects(self, probe: int, constraint: int) -> bool:
        """Correct only an estimate that is over its tolerance. One that holds hardly moves, so it is read once."""
        return super().corrects(probe, constraint) and bool(self.estimates[constraint] > self.width[constraint])

    def update(self, sampled: Tensor, g_now: Tensor, g_prev: Tensor) -> None:
        super().update(sampled, g_now, g_prev)
        self._set_penalties(self.controller.adapt(self.rho, self._error(), sampled, self.block_size))

    @cached_property
    def multipliers(self) -> Tensor:
        return self.controller.multipliers(self.rho, self._error(), self.validation_rows)

    @property
    def overpowered(self) -> list[int]:
        is_capped = self.rho >= self.controller.cap / len(self.rho)
        return (is_capped & (self.estimates > self.width)).nonzero().flatten().tolist()

    def replay_share(self, multipliers: Tensor, batch_size: int) -> float:
        """Return the share of `batch_size` to replay.

        For thinned tasks it grows with the square of their multipliers, to keep the gradient's noise level.
        """
        whole, thin = float(multipliers.sum()), float(multipliers[self.is_thinned].sum())
        share = whole - thin + thin * min(max(thin, 1) / OWN_ANSWER_THINNING, 1)
        return max(share, min(whole, self.least_rows / batch_size))

    def cost(self, rows: StepRows) -> float:
        """Return the work of a step whose probe is corrected, and whose multipliers equal the present penalties."""
        replayed = rows.replayed * min(1.0, self.replay_share(self.rho, rows.replayed))
        return 2 * FORWARD_COST * rows.probed / rows.probe_interval + replayed

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        super().load_state_dict(state)
        self._set_penalties(self.rho)

    def task_states(self) -> list[dict[str, float]]:
        """Return each task's estimate and penalty, so that the next stage need not find them again."""
        return [dict(zip(self.tracked, own, strict=True)) for own in zip(*self.state_dict().values(), strict=True)]

    def load_task_states(self, states: list[dict[str, float]]) -> None:
        for name in self.tracked:
            values = [own.get(name, first) for own, first in zip(states, getattr(self, name).tolist(), strict=True)]
            setattr(self, name, self.start.new_tensor(values))
        self._set_penalties(self.rho.clamp(max=self.controller.cap / len(self.rho)))  # More tasks lower the cap.

    def _error(self) -> Tensor:
        return self.controller.error(self.estimates, self.width, self.is_kl)

    def _set_penalties(self, rho: Tensor) -> None:
        """Set `rho`, and drop the cached multipliers."""
        self.rho = rho
        vars(self).pop("multipliers", None)
