"""The default method."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..multipliers import DISTANCE_AIM, LOSS_AIM, PENALTY_CAP, adapt_penalties, constraint_error, floored_multipliers
from ..sampling import cyclic_block
from .base import FORWARD_COST, StepRows, TaskLimits, TrackingMethod

#: This many probes of a constraint that is far from its bound take its penalty from the start to the floor or the cap.
SETTLING_PROBES = 100
#: After `SETTLING_PROBES`, while no estimate is over its tolerance, `Auto` probes at one step in this many.
QUIET_INTERVAL = 8
#: While their multipliers sum to 1 at most, one of a model's own answers is drawn in place of this many.
OWN_ANSWER_THINNING = 8
#: But a step keeps room for this many of their tokens. Fewer would hold too little, and all the weight.
LEAST_ANSWER_TOKENS = 64


@dataclass(kw_only=True)
class Auto(TrackingMethod):
    """The default: a penalty for each task that adapts to its estimate, and rows drawn in proportion to `lambda`.

    Args:
        thinly_watched: Which constraints have too few watch rows to show that they hold, shape (m,). Those rows miss
            what goes wrong, so such a constraint's multiplier is never below the mean.
        thinly_drawn: Which constraints need few repair rows. Near the old model the anchor's gradient is small, and
            so is its noise, and each token of an answer has an anchor of its own.
        least_rows: The fewest rows a step that this leaves.
        aim: Where each estimate is held, as a share of its width.
    """

    thinly_watched: Tensor | None = None
    aim: Tensor | float = LOSS_AIM
    thinly_drawn: Tensor | None = None
    least_rows: float = 1

    name: ClassVar[str] = "auto"
    settings: ClassVar[tuple[str, ...]] = (*TrackingMethod.settings, "anchor_weight")
    tracked: ClassVar[tuple[str, ...]] = ("estimates", "rho")
    carried_over: ClassVar[tuple[str, ...]] = tracked
    fits_head: ClassVar[bool] = True
    uses_watch_rows: ClassVar[bool] = True
    uses_anchor: ClassVar[bool] = True
    worst_token_weight: ClassVar[float] = 0.1
    probes_distance: ClassVar[bool] = True
    protects_whole_answers: ClassVar[bool] = True
    #: A constraint with fewer distinct watch rows than this is `thinly_watched`.
    enough_watch_rows: ClassVar[int] = 30
    #: The most that `m * rho_k` may be.
    penalty_cap: ClassVar[float] = PENALTY_CAP

    @classmethod
    def arguments(cls, args: Any, tasks: TaskLimits) -> dict[str, Any]:
        thinly_watched = tasks.distinct_watch_rows < cls.enough_watch_rows
        aim = torch.full_like(tasks.tolerance, LOSS_AIM).masked_fill(tasks.is_distance, DISTANCE_AIM)
        own = {"thinly_watched": thinly_watched, "thinly_drawn": tasks.is_anchored_writing, "aim": aim}
        return super().arguments(args, tasks) | own | {"least_rows": max(LEAST_ANSWER_TOKENS / args.max_new_tokens, 1)}

    @classmethod
    def cost(cls, args: Any, rows: StepRows) -> float:
        return 2 * FORWARD_COST * rows.probed / rows.probe_interval + rows.repaired

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rho = torch.full_like(self.start, 1 / len(self.start))

    @property
    def multipliers(self) -> Tensor:
        own = floored_multipliers(self.rho, constraint_error(self.estimates, self.width, self.aim))
        return own if self.thinly_watched is None else own.maximum(own.mean() * self.thinly_watched)

    @property
    def overpowered(self) -> Tensor:
        """The constraints that are violated by more than their width, with a penalty that can rise no further."""
        return ((self.rho >= self.penalty_cap / len(self.rho)) & (self.estimates > self.width)).nonzero().flatten()

    def repair_share(self, batch_size: int) -> float:
        """The noise of the thinly drawn rows grows with the square of their weight, and so does their number."""
        whole = super().repair_share(batch_size)
        thin = 0.0 if self.thinly_drawn is None else float(self.multipliers[self.thinly_drawn].sum())
        share = whole - thin + thin * min(max(thin, 1) / OWN_ANSWER_THINNING, 1)
        return max(share, min(whole, self.least_rows / batch_size))

    def load_task_states(self, states: list[dict[str, float]]) -> None:
        super().load_task_states(states)
        self.rho = self.rho.clamp(max=self.penalty_cap / len(self.rho))  # The cap falls as tasks are added.

    def block(self, probe: int) -> Tensor:
        return cyclic_block(len(self.start), self.block_size, probe, self.seed)

    def probes_at(self, step: int, probes_made: int) -> bool:
        is_settled = probes_made * self.block_size >= SETTLING_PROBES * len(self.start)
        return not is_settled or step % QUIET_INTERVAL == 0 or bool((self.estimates > self.width).any())

    def needs_correction(self, constraint: int) -> bool:
        return bool(self.estimates[constraint] > self.width[constraint])  # One that holds is hardly moving.

    def update(self, sampled: Tensor, g_now: Tensor, g_prev: Tensor) -> None:
        super().update(sampled, g_now, g_prev)
        error = constraint_error(self.estimates, self.width, self.aim)
        self.rho = adapt_penalties(self.rho, sampled, error, block_size=self.block_size, cap=self.penalty_cap)
