"""What every method shares: its batches, the user's optimizer, and its saved state."""

from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from ...errors import InputError, require_format
from ..point import Point
from ..problem import Problem
from ..sampling import seeded

FORMAT_VERSION = 1
#: Multipliers jump from step to step, so they are averaged over about the last eighth of the run.
AVERAGED_PART = 8


@dataclass(eq=False)
class Solver(ABC):
    """Moves an optimizer's parameters towards a problem's solution. `make_solver` returns one.

    Each method hands its direction to the optimizer as the gradient. `SGD` gives the plain step of the equations.

    Args:
        problem: The objective and the constraints.
        optimizer: Holds the parameters. It has to step from a dense gradient, as SGD and Adam do.
        seed: Seeds every batch and block. The global generator is not used.

    Attributes:
        multipliers: The estimate of `lambda`, shape (m,).
        steps: The number of steps taken.

    Example:
        >>> solver = make_solver("sonex", problem, torch.optim.Adam([w], lr=0.01))
        >>> for _ in range(1000):
        ...     solver.step()
        >>> solver.finish()
    """

    problem: Problem
    optimizer: Optimizer
    _: KW_ONLY
    seed: int = 0

    name: ClassVar[str]
    takes_equalities: ClassVar[bool] = False
    #: The attributes that change, besides `steps` and `multipliers`.
    tracked: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer) or isinstance(self.optimizer, LBFGS | SparseAdam):
            kind = type(self.optimizer).__name__
            raise InputError(f"optimizer is a {kind}. Use one that steps from a dense gradient, such as SGD or Adam.")
        if self.problem.equalities and not self.takes_equalities:
            raise InputError(f"{self.name} takes no equalities. Use augmented_lagrangian or quadratic_penalty.")
        self.point = Point(parameter for group in self.optimizer.param_groups for parameter in group["params"])
        self.steps = 0
        with torch.no_grad():
            self.problem.loss(self._batch("start"))
        blocks = self.problem.everything.split(int(getattr(self, "block_size", self.problem.count)))
        batch = self._batch("start")
        self.first_means = torch.cat([self.problem.average_means(index, [batch]) for index in blocks])
        self.multipliers = torch.zeros_like(self.problem.values(self.problem.everything, self.first_means))

    @torch.enable_grad()
    def step(self) -> None:
        """Take one iteration: in a double loop, an inner one."""
        self._iterate()
        self.steps += 1

    def finish(self) -> None:
        """Move the parameters to the method's answer, where that is not its last iterate."""
        return

    def state_dict(self) -> dict[str, Any]:
        """Return all but the parameters and the optimizer's own state. `torch.load` reads it with `weights_only`."""
        state = {name: deepcopy(getattr(self, name)) for name in ("steps", "multipliers", *self.tracked)}
        return {"format_version": FORMAT_VERSION, "solver": self._description} | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_format(state.get("format_version"), FORMAT_VERSION, "the solver's state")
        if state["solver"] != self._description:
            raise InputError(f"the state is that of {state['solver']}, and this is {self._description}.")
        for name in ("steps", "multipliers", *self.tracked):
            value = deepcopy(state[name])
            setattr(self, name, value.to(self.multipliers.device) if isinstance(value, Tensor) else value)

    @property
    def _description(self) -> str:
        return f"{self.name} with {self.problem.count} constraints on {sum(self.point.sizes)} numbers"

    @abstractmethod
    def _iterate(self) -> None: ...

    def _batch(self, *stream: int | str) -> Generator:
        """Return the batch of a `stream`, which is the same throughout a step."""
        return seeded(self.seed, self.steps, *stream)

    def _read(self, batches: int, stream: str = "values") -> Tensor:
        """Return every constraint's means, over so many batches."""
        return self.problem.average_means(self.problem.everything, (self._batch(stream, n) for n in range(batches)))

    def _values(self, batches: int, stream: str = "values") -> Tensor:
        return self.problem.values(self.problem.everything, self._read(batches, stream))

    def _descend(self, direction: Tensor, scale: float = 1.0) -> None:
        """Take the optimizer's step, at `scale` times its learning rate."""
        self.point.set_gradient(direction)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * scale
        self.optimizer.step()
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _averaging(self, share_read: float = 1.0) -> float:
        """Return the weight of a multiplier's newest value, where a step reads that share of the constraints."""
        return AVERAGED_PART / (AVERAGED_PART + self.steps * share_read)

    @property
    def _rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Use one of: {', '.join(choices)}.")
