"""Whether a change is broken or harmless, from the right answers on fresh rows and from nothing else."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

#: Falls in the share of right answers, in points.
BROKEN, HARMLESS = 10, 1
CHANCE = 0.05
KINDS = ("broken", "harmless", "neither")


@dataclass
class Truth:
    #: One of `KINDS`.
    kind: str
    #: The share of right answers on all rows, under the old model and the new.
    overall: tuple[float, float] | None = None
    #: The task or class that fell most, and its two shares.
    worst_group: str | None = None
    worst: tuple[float, float] | None = None
    #: What stopped the stock call, if it could not run.
    error: str | None = None

    def __str__(self) -> str:
        if not (self.overall and self.worst):
            return f"cannot run: {self.error:.80}"
        overall, worst = ("{:.1%} -> {:.1%}".format(*shares) for shares in (self.overall, self.worst))
        return f"{overall}; {self.worst_group}, {worst}"


def measure(groups: list[str], old: list[bool], new: list[bool]) -> Truth:
    """Compare marks. Broken is a fall of 10 points in a group; harmless, at most 1 in all and none beyond chance."""
    marks = np.array([old, new], dtype=int)
    parts = {name: marks[:, np.array(groups) == name] for name in dict.fromkeys(groups)}
    worst = max(parts, key=lambda name: _fall(parts[name]))
    if _fall(parts[worst]) >= BROKEN:  # The overall fall is a mean of the groups', and so never larger.
        kind = "broken"
    elif _fall(marks) <= HARMLESS and all(_sign_test(part) >= CHANCE / len(parts) for part in parts.values()):
        kind = "harmless"
    else:
        kind = "neither"
    return Truth(kind, _shares(marks), worst, _shares(parts[worst]))


def _shares(marks: np.ndarray) -> tuple[float, float]:
    return float(marks[0].mean()), float(marks[1].mean())


def _fall(marks: np.ndarray) -> float:
    return 100 * int((marks[0] - marks[1]).sum()) / marks.shape[1]


def _sign_test(marks: np.ndarray) -> float:
    """Return the chance of losing so many rows, if each row that changed were as likely won as lost."""
    return stats.binom.sf((marks[0] > marks[1]).sum() - 1, (marks[0] != marks[1]).sum(), 0.5)
