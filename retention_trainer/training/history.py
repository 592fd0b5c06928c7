"""The estimates and multipliers over a run, in a size that does not grow with it."""

from dataclasses import dataclass, field

from torch import Tensor

MOST_SNAPSHOTS = 64


@dataclass
class History:
    """Snapshots at evenly spaced steps. At `MOST_SNAPSHOTS`, every other one is dropped."""

    steps: list[int] = field(default_factory=list)
    estimates: list[list[float]] = field(default_factory=list)
    multipliers: list[list[float]] = field(default_factory=list)

    def record(self, step: int, estimates: Tensor | None, multipliers: Tensor) -> None:
        """Take a snapshot, if one is due at this step."""
        if len(self.steps) > 1 and step < self.steps[-1] + self.steps[1] - self.steps[0]:
            return
        stride = 2 if len(self.steps) == MOST_SNAPSHOTS else 1
        # Build new lists: a state that was saved earlier still refers to the old ones.
        self.steps = [*self.steps[::stride], step]
        self.estimates = [*self.estimates[::stride], [] if estimates is None else _short(estimates)]
        self.multipliers = [*self.multipliers[::stride], _short(multipliers)]

    def of_task(self, task: int) -> tuple[list[float], list[float]]:
        """Return one task's estimates and multipliers over the run."""
        return [row[task] for row in self.estimates if row], [row[task] for row in self.multipliers]


def _short(values: Tensor) -> list[float]:
    return [float(f"{value:.3g}") for value in values.tolist()]
