"""Ending a run whose tasks cannot be held."""

import torch

from ..optim.methods.base import Method, TrackingMethod


class Patience:
    """Counts the steps in a row on which each task's estimate has been over its tolerance. `None` never runs out."""

    def __init__(self, steps: int | None) -> None:
        self.steps, self._steps_over = steps, torch.zeros((), dtype=torch.long)

    def update(self, method: Method) -> list[int]:
        """Count a step, and return the tasks that have run out."""
        if self.steps is None or not isinstance(method, TrackingMethod):
            return []
        self._steps_over = (self._steps_over + 1) * (method.estimates > method.width)
        return (self._steps_over >= self.steps).nonzero().flatten().tolist()
