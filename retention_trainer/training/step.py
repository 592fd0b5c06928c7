"""The protected part of an optimizer step: probe some constraints, then add the gradient of their penalty."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..checkpoint.state import without_control_tokens
from ..modeling.devices import memory_factor
from ..modeling.distributed import is_sharded
from ..modeling.modes import eval_mode
from ..objectives.rows import ScoredRow
from ..optim.methods.base import TrackingMethod
from ..reference.scores import Reference
from .budget import Budget
from .constraints import AnswerRules, Draws, build_method, task_constraints
from .estimate import Probe, Prober
from .history import History
from .memory import try_longest_row
from .prefetch import Prefetcher
from .replay import Repair, Replayer
from .stopping import Patience

#: On a device with memory to spare, a pass without gradients may have this many times the target's tokens.
MOST_PROBE_FACTOR = 4
AT_CAP = (
    "the penalty is at its cap and the loss is still over its tolerance, so the target pulls harder than training "
    "may pull back. Lower the learning rate, add rows, or accept some loss with allow."
)
_GAVE_UP = (
    "over the tolerance for {steps} steps in a row, so forgetting_patience stops the run at step {step}. The target "
    "pulls harder than the protected rows pull back: lower the learning rate, add rows, or raise allow."
)


class ProtectedStep:
    """Joins the constraints, the method that weighs them, and the passes that probe and repair them.

    Args:
        reference: Its model must still have the old weights, unless the cache has every score.
        draws: The size of the run.
        progress: A saved state to go on from.
    """

    def __init__(self, reference: Reference, draws: Draws, progress: dict[str, Any] | None = None) -> None:
        inputs, args, self.scorer = reference.inputs, draws.args, reference.scorer
        self.batch_size, self.warnings = draws.batch_size, inputs.warnings
        self.rules = AnswerRules.of(args, progress)
        self.constraints = task_constraints(reference, draws, self.rules)
        self.method = build_method(self.constraints, draws, inputs.objective)
        self.prefetcher = Prefetcher(inputs.objective)
        self.prober = Prober(self.constraints, self.scorer, self.prefetcher, draws.rows_per_probe, self.warnings)
        self.replayer = Replayer(self.constraints, self.scorer, self.prefetcher, self.warnings)
        self.history, self.patience = History(), Patience(args.forgetting_patience)
        #: Whether some task has been over its tolerance for `forgetting_patience` steps.
        self.gives_up = False

        lengths = torch.tensor([constraint.row_length for constraint in self.constraints]).double()
        self.budget = Budget(lengths, draws.batch_size * inputs.target.mean_row_length)
        # Under FSDP or DeepSpeed all processes have to form the same protected batches, so they share one token limit.
        self.shared_batch_tokens = None
        if is_sharded(self.scorer.accelerator):
            self.shared_batch_tokens = args.train_batch_size * inputs.target.longest_row_length()
        self.probe_factor = min(MOST_PROBE_FACTOR, *gather_object([memory_factor(self.scorer.accelerator.device)]))
        self._has_checked_memory = False
        self._first_state = self.state_dict()
        self.load_state_dict(progress)

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": self.method.state_dict(),
            **self.prober.state_dict(),
            "repairs_read": list(self.replayer.rows_drawn),
            "history": dict(vars(self.history)),
            "answer_rules": asdict(self.rules),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Go on from a saved state, or from the start."""
        state = without_control_tokens(state or self._first_state)
        self.method.load_state_dict(state["method"])
        self.prober.load_state_dict(state)
        self.replayer.rows_drawn = list(state["repairs_read"])
        self.history, self.patience = History(**state["history"]), Patience(self.patience.steps)

    def check_memory(self, batch_tokens: int, optimizer: Any) -> None:
        """Refuse, before the first step, a run whose longest protected row does not fit."""
        if not self._has_checked_memory:
            self._has_checked_memory = True
            longest_answer = max(self.replayer.args.max_new_tokens, self.rules.whole_answer_tokens)
            try_longest_row(self.replayer, self.shared_batch_tokens or batch_tokens, optimizer, longest_answer)

    def backward(self, step: int, batch_tokens: int) -> None:
        """Add the penalty's gradient for optimizer step `step`, in batches of at most `batch_tokens` tokens.

        The passes bypass the DDP wrapper. Each process leaves its share in `.grad`, and the target's backward pass,
        which follows, averages it with the rest. So a process with nothing to repair cannot hold the others up.
        """
        method, batch_tokens = self.method, self.shared_batch_tokens or batch_tokens
        if isinstance(method, TrackingMethod) and self.prober.is_due(method, step, self.budget):
            with eval_mode(self.scorer.model, checkpointing=True):
                probed = self.prober.probe(method, self.replayer.rows_drawn, batch_tokens * self.probe_factor)
                self.replayer.backward(list(self._repairs(step, probed)), batch_tokens)
        elif repairs := list(self._repairs(step, [])):  # With none, even the switch of mode is saved.
            with eval_mode(self.scorer.model, checkpointing=True):
                self.replayer.backward(repairs, batch_tokens)
        self.prefetcher.expect(self._expected_rows(step + 1))
        self.history.record(step, method.estimates if isinstance(method, TrackingMethod) else None, method.multipliers)
        self.warnings.advise([self.constraints[number].task.name for number in method.overpowered.tolist()], AT_CAP)
        lost = [self.constraints[number].task.name for number in self.patience.update(method)]
        self.gives_up = bool(lost)
        self.warnings.advise(lost, _GAVE_UP.format(steps=self.patience.steps, step=step + 1))

    def _expected_rows(self, step: int) -> Iterator[ScoredRow]:
        """Yield this process's rows at `step`, should its probe leave the draws as the multipliers now give them."""
        method, accelerator = self.method, self.scorer.accelerator
        share = slice(accelerator.process_index, None, accelerator.num_processes)
        if isinstance(method, TrackingMethod) and self.prober.is_due(method, step, self.budget):
            yield from self.prober.next_rows(method, self.replayer.rows_drawn)[share]
        if not method.repairs_probed_rows:
            yield from self.replayer.next_rows(self._draws(step)[0].tolist())[share]

    def _draws(self, step: int) -> tuple[Tensor, Tensor]:
        return self.method.draws(step, self.budget.repair_rows(self.method.multipliers, self.batch_size))

    def _repairs(self, step: int, probed: list[Probe]) -> Iterator[Repair]:
        numbers, weights = self._draws(step)
        for number, weight in zip(numbers.tolist(), weights.tolist(), strict=True):
            if probed and self.method.repairs_probed_rows:
                rows = [self.prober.row_of(probe) for probe in probed if probe.task == number]
                yield from (Repair(row, weight / len(rows)) for row in rows)
            else:
                yield from self.replayer.draw(number, weight)
