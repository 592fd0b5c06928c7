"""The protected part of an optimizer step: probe some tasks, draw rows to replay, and add their gradient.

`ProtectedStep.around_batch` is the way in, and the methods below it are in the order in which a step calls them.
What to probe and replay, and at what weight, is decided by the run's `Method`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerState

from ..checkpoint.state import STATE_KEY
from ..migrations import CONSTRAINTS_VERSION, migrate_constraints
from ..modeling.devices import memory_factor
from ..modeling.distributed import accumulate, is_sharded, with_gradients
from ..modeling.modes import eval_mode
from ..objectives.kl import row_change, row_flip
from ..objectives.rows import Output, ScoredRow, to_device
from ..optim.methods.base import TrackingMethod
from ..optim.sampling import cycled_row
from ..reference.batches import process_batches
from ..reference.scores import Reference
from ..run_warnings import SEE_THE_REPORT
from .budget import Budget
from .constraints import Constraint, Draws, task_constraints
from .history import History
from .memory import try_longest_row
from .prefetch import Prefetcher
from .replay import Replayed, replay_loss
from .riding import can_carry, has_room, riding

#: On a device with memory to spare, a pass without gradients may have this many times the target's tokens.
MOST_PROBE_FACTOR = 4
AT_CAP = (
    "the penalty is at its cap and the loss is still over its tolerance, so the target pulls harder than training "
    f"may pull back. {SEE_THE_REPORT}"
)
_GAVE_UP = (
    "over the tolerance for {steps} steps in a row, so forgetting_patience stops the run at step {step}. The target "
    f"pulls harder than the protected rows pull back. {SEE_THE_REPORT}"
)


@dataclass
class Probe:
    """A row that a probe reads, and its constraint's value on that row one probe earlier, if it was read then."""

    task: int
    row: int
    previous: float | None = None


class ProtectedStep:
    """Adds the gradient of the constraints' penalty to each optimizer step. Every process holds the same state.

    Args:
        reference: Its model must still have the old weights, unless the cache has every score.
        draws: The size of the run.
        progress: A saved state to go on from.

    Attributes:
        gives_up: Whether some task has been over its tolerance for `forgetting_patience` steps.
    """

    def __init__(self, reference: Reference, draws: Draws, progress: dict[str, Any] | None = None) -> None:
        inputs, self.args, self.draws, self.scorer = reference.inputs, draws.args, draws, reference.scorer
        self.warnings, self.prefetcher = inputs.warnings, Prefetcher(inputs.objective)
        self.constraints = task_constraints(reference, draws)
        self.method = draws.method(inputs, [constraint.plan for constraint in self.constraints])
        #: Whether first draws are probes. That saves a pass only if it holds for every task.
        self.draws_probe = all(constraint.plan.draws_probe for constraint in self.constraints)

        lengths = torch.tensor([constraint.row_length for constraint in self.constraints]).double()
        self.budget = Budget(lengths, draws.batch_size * inputs.target.mean_row_length)
        # Under FSDP or DeepSpeed all processes have to form the same protected batches, so they share one token limit.
        self.shared_batch_tokens = None
        if is_sharded(self.scorer.accelerator):
            self.shared_batch_tokens = self.args.train_batch_size * inputs.target.longest_row_length()
        self.probe_factor = min(MOST_PROBE_FACTOR, *gather_object([memory_factor(self.scorer.accelerator.device)]))

        self.probes_made, self.history = 0, History()
        self.rows_probed, self.rows_replayed = [0] * len(lengths), [0] * len(lengths)
        self.next_probes: list[Probe] = []
        self.gives_up, self._can_carry = False, False
        #: The model that has been tried, for its memory and for carrying riders.
        self._tried: Any = None
        #: This step's rows, and those of them that have yet to ride, by micro-batch.
        self._replayed: list[Replayed] = []
        self._riders: list[list[Replayed]] = []
        #: The last step that was taken, and the state that it left in `TrainerState`.
        self._last_step: int | None = None
        self._first_state = self._saved = self.state_dict()
        self.load_state_dict(progress)

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint stores. Every draw is a function of the seed and of these counters."""
        return {
            "version": CONSTRAINTS_VERSION,
            "method": self.method.state_dict(),
            "probes_made": self.probes_made,
            "probes_read": list(self.rows_probed),
            "repairs_read": list(self.rows_replayed),
            "next_probes": [asdict(probe) for probe in self.next_probes],
            "history": dict(vars(self.history)),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Go on from a saved state, or from the start."""
        state = migrate_constraints(state or self._first_state)
        self.method.load_state_dict(state["method"])
        self.probes_made, self.history = state["probes_made"], History(**state["history"])
        self.rows_probed, self.rows_replayed = list(state["probes_read"]), list(state["repairs_read"])
        self.next_probes = [Probe(**probe) for probe in state["next_probes"]]
        self._steps_over = torch.zeros((), dtype=torch.long)

    @contextmanager
    def around_batch(
        self, model: Any, trainer_state: TrainerState, batches: Sequence[Any], batch_tokens: int, optimizer: Any
    ) -> Iterator[None]:
        """Add the penalty's gradient to that of the block, which is one micro-batch's forward and backward pass.

        Args:
            model: The model inside any DDP wrapper.
            trainer_state: The step's state is kept in here, since `Trainer` saves and loads it with each checkpoint.
            batches: This optimizer step's micro-batches. Only the first block's are read.
            batch_tokens: The most tokens in one protected pass with gradients.
            optimizer: Only to count its memory, before the first step.
        """
        saved = trainer_state.stateful_callbacks.setdefault(STATE_KEY, {})
        if saved.get("constraints") is not self._saved:  # `Trainer` has begun afresh, or loaded a checkpoint.
            self.load_state_dict(saved.get("constraints"))
            self._last_step = None
        if self._last_step != trainer_state.global_step:
            self.scorer.model, batch_tokens = model, self.shared_batch_tokens or batch_tokens
            self._try_model(batch_tokens, optimizer)
            self.begin(trainer_state.global_step, batch_tokens, batches)
            self._last_step = trainer_state.global_step
        riders = self._riders.pop(0) if self._riders else []
        rows = self.prefetcher.ready(one.row for one in riders)
        with riding(self.scorer, rows, partial(self._riders_loss, riders)) if riders else nullcontext():
            yield
        if not self._riders:
            self._read_first_draws()
        self._saved = saved["constraints"] = self.state_dict()

    def _try_model(self, batch_tokens: int, optimizer: Any) -> None:
        if self._tried is not (model := self.scorer.model):
            self._tried = model
            try_longest_row(
                self.constraints, self.scorer, lambda row: self._add_gradient([Replayed(row)]), batch_tokens, optimizer
            )
            self._can_carry = can_carry(self.scorer, self.constraints[0].replay_rows[0])

    def begin(self, step: int, batch_tokens: int, batches: Sequence[Any] = ()) -> None:
        """Probe and draw for optimizer step `step`, and replay the rows unless they can ride in its `batches`.

        `.grad` has to be empty. The passes bypass the DDP wrapper. Each process leaves its share in `.grad`, and the
        target's backward pass, which follows, averages it with the rest. So a process with nothing to replay cannot
        hold the others up.
        """
        probes = []
        if tracker := self._tracker_due(step):
            with eval_mode(self.scorer.model):
                probes = self._probe(tracker, batch_tokens * self.probe_factor)
        self._replayed = self._draw(step, probes if tracker and tracker.replays_probed_rows else [])
        dealt = self._deal(self._replayed, batches)
        # Processes may differ in whether their rows ride, and all have to share their readings after the same batch.
        self._riders = dealt or [[] for _ in batches]
        if self._replayed and not dealt:
            with eval_mode(self.scorer.model, checkpointing=True):
                self._replay(self._replayed, batch_tokens)
        self.prefetcher.expect(self._expected_rows(step + 1))
        self._record(step)

    # 1. Probe: read a few rows of a few tasks, without gradients, and update the method's estimates.

    def _tracker_due(self, step: int) -> TrackingMethod | None:
        """Return the method if it probes at this step, or else `None`."""
        if not isinstance(method := self.method, TrackingMethod):
            return None
        rows = 2 * method.block_size * self.draws.rows_per_probe
        interval = 1 if method.replays_probed_rows else self.budget.probe_interval(rows)
        pairs = zip(self.constraints, self.rows_replayed, strict=True)
        draws_probe = self.draws_probe and all(drawn < len(one.replay_rows) for one, drawn in pairs)
        is_due = step % interval == 0 and method.probes_at(step // interval, self.probes_made, draws_probe)
        return method if is_due else None

    def _probe(self, method: TrackingMethod, batch_tokens: int) -> list[Probe]:
        """Update the estimates of this step's block of constraints, and return the rows that were read."""
        current = self.next_probes or self._plan_probe(method, self.probes_made, self.rows_probed)
        self.probes_made += 1
        # MSVR needs each row at the previous weights too. Reading it one probe early saves keeping those weights.
        self.next_probes = self._plan_probe(method, self.probes_made, self.rows_probed)
        early = [probe for probe in self.next_probes if method.corrects(self.probes_made, probe.task)]
        values = self._read(current + early, batch_tokens)
        for probe, (value, *_) in zip(early, values[len(current) :], strict=True):
            probe.previous = value

        self._update(method, current, values)
        return current

    def _update(self, method: TrackingMethod, probes: list[Probe], values: list[list[float]]) -> None:
        readings = defaultdict(list)
        for probe, (value, *shares) in zip(probes, values, strict=False):
            previous = value if probe.previous is None else probe.previous
            if math.isfinite(value) and math.isfinite(previous):
                readings[probe.task].append((value, previous, *shares))
            else:
                self._warn_not_finite(self.constraints[probe.task])
        if readings:
            sampled = torch.tensor(list(readings))
            means = torch.stack([method.start.new_tensor(rows).mean(0) for rows in readings.values()])
            method.update_flips(sampled, means[:, 2:], min(map(len, readings.values())))
            method.update(sampled, means[:, 0], means[:, 1])

    def _plan_probe(self, method: TrackingMethod, number: int, rows_probed: list[int]) -> list[Probe]:
        """Return the rows of the run's `number`-th probe, and count them in `rows_probed`."""
        probes = []
        for task in method.block(number).tolist():
            rows = len(self.constraints[task].probe_rows)
            for _ in range(self.draws.rows_per_probe):
                probes.append(Probe(task, method.probe_row(task, rows_probed[task], rows, self.rows_replayed[task])))
                rows_probed[task] += 1
        return probes

    def _probed_row(self, probe: Probe) -> ScoredRow:
        rows = self.constraints[probe.task].probe_rows
        return rows[probe.row % len(rows)]  # A run resumed with fewer steps has scored fewer rows.

    @torch.no_grad()
    def _read(self, probes: list[Probe], batch_tokens: int) -> list[list[float]]:
        """Return the constraint's value on each probe's row, and then its `row_flip`. The processes share the rows."""
        accelerator = self.scorer.accelerator
        rows, constraints = list(map(self._probed_row, probes)), [self.constraints[probe.task] for probe in probes]
        changes = torch.zeros(len(probes), 3, device=accelerator.device)

        def read(batch: list[int]) -> Tensor:
            own, owners = [rows[i] for i in batch], [constraints[i] for i in batch]
            outputs = self._forward(self.scorer.model, own or [min(rows, key=len)])
            if not batch:  # Under sharding, a process with no rows still joins in the others' pass.
                return changes[:0]
            return torch.stack(list(map(self._reading, owners, own, outputs)))

        batches = process_batches(rows, batch_tokens, accelerator)
        for batch, own in zip(batches, self.scorer.spread([partial(read, batch) for batch in batches]), strict=True):
            if batch:
                changes.index_copy_(0, to_device(np.array(batch), changes.device), own.to(changes.device))
        return self._shared(changes, constraints)

    def _shared(self, changes: Tensor, constraints: list[Constraint]) -> list[list[float]]:
        """Return every row's reading less its `allow`, given those of this process's rows, and 0 for the others."""
        values = self.scorer.accelerator.reduce(changes, "sum").tolist()
        return [[value - one.task.allow, *flip] for (value, *flip), one in zip(values, constraints, strict=True)]

    def _reading(self, constraint: Constraint, row: ScoredRow, output: Output) -> Tensor:
        change, plan = row_change(row, output, constraint.plan.probes_kl).float(), constraint.plan
        own_words, predictor = constraint.task.are_own_words, self.scorer.objective.predictor
        flip = row_flip(row, output, own_words, predictor) if plan.probes_flips else change.new_zeros(2)
        return torch.cat([change[None], flip])

    def _forward(self, model: Any, rows: list[ScoredRow]) -> list[Output]:
        with self.scorer.accelerator.autocast():
            return self.scorer.objective.forward(model, self.prefetcher.ready(rows))

    # 2. Draw: the method picks tasks and weights by its multipliers, and each task gives its next rows.

    def _draw(self, step: int, probes: list[Probe]) -> list[Replayed]:
        """Return the rows to replay at this step: those of `probes` if there are any, and otherwise replay rows."""
        replayed = []
        for task, weight in self._drawn_tasks(step):
            constraint = self.constraints[task]
            if probes:
                rows, is_repeat = [self._probed_row(probe) for probe in probes if probe.task == task], False
            else:
                draw = self.rows_replayed[task]
                self.rows_replayed[task] += 1
                rows, is_repeat = [self._replay_row(task, draw)], draw >= len(constraint.replay_rows)
                if not math.isfinite(rows[0].loss):
                    self._warn_not_finite(constraint)
                    continue
            for row in rows:
                loss = constraint.plan.loss.for_draw(is_repeat, row.has_distribution)
                is_probe = self.draws_probe and not is_repeat
                replayed.append(Replayed(row, loss, weight / len(rows), task if is_probe else None))
        return replayed

    def _drawn_tasks(self, step: int) -> Iterator[tuple[int, float]]:
        most_rows = self.budget.replay_rows(self.method.multipliers, self.draws.batch_size)
        tasks, weights = self.method.draws(step, most_rows)
        return zip(tasks.tolist(), weights.tolist(), strict=True)

    def _replay_row(self, task: int, draw: int) -> ScoredRow:
        rows = self.constraints[task].replay_rows
        return rows[cycled_row(draw, len(rows), self.args.seed, "repair", task)]  # Stored runs rely on this seed.

    # 3. Replay: a forward and a backward pass over the drawn rows, in the target's batches or in their own.

    def _deal(self, replayed: list[Replayed], batches: Sequence[Any]) -> list[list[Replayed]]:
        """Return this process's riders for each micro-batch, or nothing unless all of them have room."""
        if not (replayed and batches and self._can_carry):
            return []
        accelerator = self.scorer.accelerator
        own = replayed[accelerator.process_index :: accelerator.num_processes]
        dealt = [own[number :: len(batches)] for number in range(len(batches))]
        if is_sharded(accelerator):  # Every process has to run the head as often as the first.
            most, filler = (
                math.ceil(len(replayed) / accelerator.num_processes),
                min(replayed, key=lambda one: len(one.row)),
            )
            dealt = [riders or [Replayed(filler.row)] * (number < most) for number, riders in enumerate(dealt)]
        rows = ([one.row for one in riders] for riders in dealt)
        fits = all(has_room(*pair, accelerator.device) for pair in zip(batches, rows, strict=True))
        return dealt if (all(gather_object([fits])) if is_sharded(accelerator) else fits) else []

    def _riders_loss(self, riders: list[Replayed], outputs: list[Output]) -> Tensor:
        if not (loss := self._loss(riders, outputs)).isfinite():
            self._skip_batch(can_leave_out=False)
        return loss

    def _replay(self, replayed: list[Replayed], batch_tokens: int) -> None:
        """Add the gradient of `replayed`, less any batch whose loss is not finite."""
        accelerator, rows = self.scorer.accelerator, [one.row for one in replayed]
        batches = [
            [replayed[index] for index in batch] or [Replayed(min(rows, key=len))]
            for batch in process_batches(rows, batch_tokens, accelerator)
        ]
        # The losses are read together, at the end, since each reading waits for the device.
        losses = self.scorer.spread([partial(self._add_gradient, batch) for batch in batches])
        if all(are_finite := torch.stack(losses).isfinite().tolist() if losses else []):
            return
        self._skip_batch(can_leave_out := not is_sharded(accelerator))
        if can_leave_out:
            self.scorer.model.zero_grad()
            for batch in compress(batches, are_finite):
                self._add_gradient(batch)

    def _skip_batch(self, can_leave_out: bool) -> None:
        """A pass that is sharded, or the target's own, cannot be left out. Only fp16's scaler then skips the step."""
        if not can_leave_out and self.scorer.accelerator.mixed_precision != "fp16":
            raise FloatingPointError("a replay batch had a loss that is not finite. Lower the learning rate.")
        self.warnings.warn("a replay batch had a loss that is not finite, and was skipped. Lower the learning rate.")

    def _add_gradient(self, batch: list[Replayed]) -> Tensor:
        """Add one batch's gradient to `.grad`, and return its loss."""
        accelerator, rows = self.scorer.accelerator, [one.row for one in batch]
        loss = self._loss(batch, self._forward(with_gradients(accelerator, self.scorer.model), rows))
        accumulate(accelerator, loss)
        return loss.detach()

    def _loss(self, batch: list[Replayed], outputs: list[Output]) -> Tensor:
        with torch.no_grad():
            for one, output in zip(batch, outputs, strict=True):
                if one.probes is not None:
                    one.reading = self._reading(self.constraints[one.probes], one.row, output)
        return replay_loss(self.scorer.objective, batch, outputs)

    # 4. Afterwards: take the first draws' readings, look ahead to the next step's rows, and keep the books.

    def _read_first_draws(self) -> None:
        """Update the estimates from the rows that the model had not trained on. The next step's draws follow them."""
        read, self._replayed = [(one.probes, one.reading) for one in self._replayed if one.probes is not None], []
        if read and isinstance(self.method, TrackingMethod):
            nothing = torch.zeros(3, device=self.scorer.accelerator.device)
            changes = torch.stack([nothing if reading is None else reading.to(nothing) for _, reading in read])
            values = self._shared(changes, [self.constraints[task] for task, _ in read])
            self._update(self.method, [Probe(task, 0) for task, _ in read], values)

    def _expected_rows(self, step: int) -> Iterator[ScoredRow]:
        """Yield this process's rows at `step`, should its probe leave the draws as the multipliers now give them."""
        accelerator = self.scorer.accelerator
        share = slice(accelerator.process_index, None, accelerator.num_processes)
        if tracker := self._tracker_due(step):
            later = self._plan_probe(tracker, self.probes_made + 1, list(self.rows_probed))
            early = [probe for probe in later if tracker.corrects(self.probes_made + 1, probe.task)]
            yield from [self._probed_row(probe) for probe in self.next_probes + early][share]
        if not (tracker and tracker.replays_probed_rows):
            drawn, rows = list(self.rows_replayed), []
            for task, _ in self._drawn_tasks(step):
                rows.append(self._replay_row(task, drawn[task]))
                drawn[task] += 1
            yield from rows[share]

    def _record(self, step: int) -> None:
        """Add the step to the history, and warn of tasks that cannot be held."""
        method, patience = self.method, self.args.forgetting_patience
        self.history.record(step, method.estimates if isinstance(method, TrackingMethod) else None, method.multipliers)
        self.warnings.advise([self.constraints[task].task.name for task in method.overpowered], AT_CAP)
        if patience is not None and isinstance(method, TrackingMethod):
            self._steps_over = (self._steps_over + 1) * (method.estimates > method.width)
            lost = [one.task.name for one in compress(self.constraints, (self._steps_over >= patience).tolist())]
            self.gives_up = bool(lost)
            self.warnings.advise(lost, _GAVE_UP.format(steps=patience, step=step + 1))

    def _warn_not_finite(self, constraint: Constraint) -> None:
        self.warnings.warn(
            f'task "{constraint.task.name}": some rows have a loss that is not finite, and training skips them. '
            "Check those rows, the precision and the learning rate."
        )
