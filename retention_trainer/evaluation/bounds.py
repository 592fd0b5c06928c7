"""Confidence bounds on a mean of skewed differences, and on a share."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from ..tasks.roles import ALPHA

# The samples that miss a long tail also look symmetric, so a sample's own skewness is not enough. Forgetting is
# mostly a few rows that get much worse; 6 is about a log-normal's skewness. Tails of rows that improve are shorter.
LEAST_SKEW_UP = 6.0
LEAST_SKEW_DOWN = 3.0


@dataclass
class Sample:
    """What the bounds need to know of some differences. `size` counts independent ones and is at least 2."""

    mean: float
    deviation: float
    skewness: float
    size: int

    @classmethod
    def of(cls, values: np.ndarray, groups: np.ndarray | None = None) -> "Sample":
        """Summarise `values`. Those in one group count as one observation."""
        residuals = values - values.mean()
        if groups is not None:
            sums = np.bincount(np.unique(groups, return_inverse=True)[1], weights=residuals)
            residuals = sums * len(sums) / len(values)
        spread = residuals.std()
        skewness = np.mean((residuals / spread) ** 3) if spread > 0 else 0.0
        return cls(float(values.mean()), float(residuals.std(ddof=1)), float(skewness), len(residuals))

    def upper(self, alpha: float = ALPHA) -> float:
        return self.mean + self._margin(alpha, max(self.skewness, LEAST_SKEW_UP))

    def lower(self, alpha: float = ALPHA) -> float:
        return self.mean - self._margin(alpha, max(-self.skewness, LEAST_SKEW_DOWN))

    def _margin(self, alpha: float, skewness: float) -> float:
        """Student's margin, with the first Cornish-Fisher term for a tail on that side."""
        t, root = -float(special.stdtrit(self.size - 1, alpha)), math.sqrt(self.size)
        return self.deviation / root * (t + skewness * (2 * t**2 + 1) / (6 * root))


def share_lower_bound(count: float, total: float, alpha: float) -> float:
    """Return the exact (Clopper-Pearson) one-sided lower bound on a share."""
    return float(special.betaincinv(count, total - count + 1, alpha)) if count else 0.0


def share_upper_bound(count: float, total: float) -> float:
    return 1 - share_lower_bound(total - count, total, ALPHA)


def group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.bincount(numbers, weights=values) / np.bincount(numbers)


def grouped_sample(values: np.ndarray, groups: np.ndarray) -> Sample | None:
    """Summarise `values`, unless they are all of one group."""
    return Sample.of(values, groups) if len(np.unique(groups)) > 1 else None


def bounds_on_mean(values: np.ndarray, groups: np.ndarray, alpha: float) -> tuple[float | None, float | None]:
    """Return the lower bound at `alpha` and the upper one at `ALPHA`, if there are two groups or more."""
    sample = grouped_sample(values, groups)
    return (sample.lower(alpha), sample.upper()) if sample else (None, None)


def finite_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) and np.isfinite(values).all() else None
