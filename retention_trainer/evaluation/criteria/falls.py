"""The rule for any score that both models get on the same rows: a fall beyond chance is never called kept."""

import math
from dataclasses import dataclass

import numpy as np

from ...tasks.roles import ALPHA, LEAST_ROWS_FORGOT
from ..bounds import Sample, group_means, share_lower_bound, share_upper_bound
from .base import Finding

#: A fall that is shown to exceed this is "forgot". A smaller one that is beyond chance is "unsure".
SMALL_FALL = 0.01
#: A fall that exceeds this is "unsure" even if chance could explain it.
LARGE_FALL = 0.05


@dataclass
class Fall:
    """How much worse the new model scores: `old - new` for each independent row."""

    values: np.ndarray
    #: Whether each score is right or wrong, so that exact bounds apply.
    is_binary: bool

    @classmethod
    def of(cls, falls: np.ndarray, groups: np.ndarray | None = None) -> "Fall":
        """Collect the falls of some rows. Those in one group count as one."""
        return cls(falls if groups is None else group_means(falls, groups), bool(np.isin(falls, (-1, 0, 1)).all()))

    @property
    def mean(self) -> float:
        return float(self.values.mean()) if len(self.values) else 0.0

    def lower(self, alpha: float = ALPHA) -> float | None:
        """Return the lower bound. On right or wrong rows, it is above 0 just when McNemar's test finds a fall."""
        if not self.is_binary:
            return Sample.of(self.values).lower(alpha) if len(self.values) >= LEAST_ROWS_FORGOT else None
        lost, won = self._lost_and_won
        return (lost + won) * (2 * share_lower_bound(lost, lost + won, alpha) - 1) / max(len(self.values), 1)

    def upper(self, rows: int | None = None) -> float | None:
        """Return the upper bound. `rows` counts the rows, if each value stands for a block of them."""
        if len(self.values) < LEAST_ROWS_FORGOT:
            return None
        # Rows that all agree have no spread, and yet they cannot rule out a change in a few others.
        return max(Sample.of(self.values).upper(), self.mean + share_upper_bound(0, rows or len(self.values)))

    def rows_needed(self) -> int:
        """Return about how many rows like these would show the fall, which has to be above `SMALL_FALL`."""
        times = 2
        while times < 1024 and (Fall(np.tile(self.values, times), self.is_binary).lower() or 0) <= SMALL_FALL:
            times = math.ceil(1.5 * times)
        return times * len(self.values)

    @property
    def _lost_and_won(self) -> tuple[float, float]:
        return float(self.values.clip(min=0).sum()), float(-self.values.clip(max=0).sum())


def judge_fall(
    fall: Fall, alpha: float, what: str, more_rows: str, accept: str, doubt_alpha: float = ALPHA
) -> Finding:
    """Judge a fall against `SMALL_FALL` and `LARGE_FALL`.

    Args:
        what: The fall in words, as in "its accuracy fell from 0.90 to 0.85".
        more_rows: How to get more rows judged, with the setting that caps them.
        accept: How to accept a small fall.
        doubt_alpha: The level at which a fall that may be under `SMALL_FALL` is beyond chance.
    """
    if (fall.lower(alpha) or 0) > SMALL_FALL:
        return Finding("forgot", what, shows_fall=True)
    if (fall.lower(doubt_alpha) or 0) > 0 or (fall.lower() or 0) > SMALL_FALL:
        advice = f"the fall is real, and may be small. To measure it, {more_rows}. To accept it, {accept}."
        return Finding("unsure", f"{what}, which is beyond chance", advice=[advice], shows_fall=True)
    if fall.mean > LARGE_FALL:
        rows = fall.rows_needed()
        reason = f"{what}, which may be chance: about {rows:,} rows would settle it"
        return Finding("unsure", reason, {"rows_needed": rows}, [f"{more_rows}."])
    return Finding()
