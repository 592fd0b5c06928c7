"""A run as an `optim.Problem`, for the report's KKT residuals and regularity constant."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Generator, Tensor

from ..modeling.modes import eval_mode
from ..objectives.kl import row_change
from ..optim import Problem, kkt_residuals, nearly_kkt_residuals, regularity
from ..report.results import Diagnostics
from ..training.step import ProtectedStep

#: Batches read of the target and of each task.
DRAWS = 8
#: For the "nearly" form. The true weak convexity of a network is not known.
MU, STEPS = 100.0, 32
#: The multipliers are averaged over this many of the history's last snapshots, since a hinge's jump.
RECENT = 8


def diagnose(step: ProtectedStep, model: Any, target: Iterable[dict[str, Any]]) -> Diagnostics | None:
    """Return how near the weights are to a solution, or `None` if that is not finite. They are left as they were."""
    problem, weights = _problem(step, model, list(islice(target, DRAWS))), list(model.parameters())
    multipliers = torch.tensor(step.history.multipliers[-RECENT:] or [[0.0] * problem.count]).mean(0)
    reading = {"draws": DRAWS, "block_size": 1}
    margin, diagnostics = min(constraint.task.tolerance for constraint in step.constraints), None
    try:
        with torch.enable_grad(), eval_mode(model, checkpointing=True):
            diagnostics = Diagnostics(
                kkt_residuals(problem, weights, multipliers, **reading),
                nearly_kkt_residuals(problem, weights, multipliers, MU, STEPS, **reading),
                regularity(problem, weights, margin, **reading),
            )
    except FloatingPointError:
        step.warnings.warn("the diagnostics met a loss or a gradient that is not finite, and are left out.")
    return broadcast_object_list([diagnostics])[0]  # Each process has read its own rows of the target.


def _problem(step: ProtectedStep, model: Any, batches: list[dict[str, Any]]) -> Problem:
    objective, autocast = step.scorer.objective, step.scorer.accelerator.autocast

    def target_loss(generator: Generator) -> Tensor:
        with autocast():
            return objective.target_loss(model, dict(batches[_some(len(batches), 1, generator)[0]]))[0].float()

    def task_value(task: int, generator: Generator) -> Tensor:
        scored = step.constraints[task].replay_rows
        rows = [scored[index] for index in _some(len(scored), objective.args.train_batch_size, generator)]
        with autocast():
            outputs = objective.forward(model, rows)
        changes = [row_change(row, output, as_kl=False) for output, row in zip(outputs, rows, strict=True)]
        return torch.stack(changes).mean() - step.constraints[task].task.allow

    def task_values(index: Tensor, generator: Generator) -> Tensor:
        return torch.stack([task_value(task, generator) for task in index.tolist()])

    return Problem(target_loss, task_values, len(step.constraints))


def _some(count: int, size: int, generator: Generator) -> list[int]:
    return torch.randperm(count, generator=generator)[:size].tolist()
