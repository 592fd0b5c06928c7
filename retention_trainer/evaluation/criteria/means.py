"""The rule for a mean over rows that has to stay within a limit, such as the change in loss."""

from abc import abstractmethod
from bisect import bisect_left
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ...tasks.roles import LEAST_ROWS_FORGOT, LEAST_ROWS_KEPT
from ..bounds import Sample, finite_mean, group_means, grouped_sample
from .base import MOST_ROWS_SUGGESTED, Criterion, Evidence, Finding, with_margin

_TOO_NEAR = "raise tolerance to accept the change."


class BoundedMean(Criterion):
    """A criterion that is kept if the upper bound on a mean is within a limit.

    Among many tasks, some bound is too wide by chance. So a task is also kept if the bound holds over all the run's
    rows together, and the task's own mean is within its limit.
    """

    #: The mean, as a reason names it.
    what: ClassVar[str]

    @abstractmethod
    def values(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        """Return the group and the value of each row."""

    @abstractmethod
    def limit(self, evidence: Evidence) -> float: ...

    def strain(self, evidence: Evidence) -> float:
        groups, values = self.values(evidence)
        excess = with_margin(group_means(values, groups)) - self.limit(evidence)
        return 1 + excess / evidence.task.tolerance if len(values) else 0.0

    def holds_together(self, tasks: list[Evidence]) -> bool:
        parts = []
        for task in tasks:
            groups, values = self.values(task)
            # One task's gain must not make room for another's loss.
            gain = min(finite_mean(values) or 0, 0)
            parts.append((groups, values - gain - self.limit(task)))
        groups, excess = map(np.concatenate, zip(*parts, strict=True))
        sample = grouped_sample(excess, groups) if np.isfinite(excess).all() else None
        return sample is not None and sample.upper() <= 0

    def judge_mean(self, evidence: Evidence, alpha: float) -> Finding:
        (groups, values), limit = self.values(evidence), self.limit(evidence)

        def settle(sample: Sample) -> str | None:
            most = sample.mean if self.name in evidence.held_together else sample.upper()
            if sample.size >= LEAST_ROWS_KEPT and most <= limit:
                return "kept"
            return "forgot" if sample.size >= LEAST_ROWS_FORGOT and sample.lower(alpha) > limit else None

        needed, is_over = LEAST_ROWS_KEPT, False
        if sample := grouped_sample(values, groups):
            # A pool is not kept with such a member, so asking more proof of "forgot" cannot help it.
            is_over = sample.size >= LEAST_ROWS_FORGOT and sample.lower(evidence.doubt_alpha) > limit
            if verdict := settle(sample):
                return Finding(verdict, None if verdict == "kept" else f"{self.what} is above {limit:g}")
            sizes = range(sample.size, MOST_ROWS_SUGGESTED)
            first = bisect_left(sizes, True, key=lambda size: settle(replace(sample, size=size)) is not None)
            if first == len(sizes):
                reason = f"{self.what} is too near the limit for more rows to settle it"
                return Finding("unsure", reason, advice=[_TOO_NEAR], shows_fall=is_over)
            needed = -(-sizes[first] * len(values) // sample.size)
        reason = f"about {needed:,} held-out rows would settle {self.what}"
        return Finding("unsure", reason, {"rows_needed": needed}, [f"{evidence.more_rows}."], is_over)
