"""Estimating the constraints: a probe reads a few rows of a few tasks, without gradients."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..objectives.anchor import divergences, slips
from ..objectives.rows import Output, ScoredRow, to_device
from ..optim.methods.base import TrackingMethod
from ..reference.batches import process_batches
from ..reference.scorer import Scorer
from ..run_warnings import RunWarnings
from .budget import Budget
from .constraints import Constraint, warn_not_finite, worst_token_weight
from .prefetch import Prefetcher


@dataclass
class Probe:
    """A row that a step reads, and its constraint's value on that row one probe earlier, if it was read then."""

    task: int
    row: int
    previous: float | None = None


class Prober:
    """Keeps the method's estimates up to date. Every process holds the same state."""

    def __init__(
        self,
        constraints: list[Constraint],
        scorer: Scorer,
        prefetcher: Prefetcher,
        rows_per_probe: int,
        warnings: RunWarnings,
    ) -> None:
        self.constraints, self.scorer, self.prefetcher = constraints, scorer, prefetcher
        self.rows_per_probe, self.warnings = rows_per_probe, warnings
        self.probes_made = 0
        self.rows_read = [0] * len(constraints)
        self.next_probes: list[Probe] = []

    def state_dict(self) -> dict[str, Any]:
        upcoming = [asdict(probe) for probe in self.next_probes]
        return {"probes_made": self.probes_made, "probes_read": list(self.rows_read), "next_probes": upcoming}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.probes_made, self.rows_read = state["probes_made"], list(state["probes_read"])
        self.next_probes = [Probe(**probe) for probe in state["next_probes"]]

    def is_due(self, method: TrackingMethod, step: int, budget: Budget) -> bool:
        rows_read = 2 * method.block_size * self.rows_per_probe
        interval = 1 if method.repairs_probed_rows else budget.probe_interval(rows_read)
        return step % interval == 0 and method.probes_at(step // interval, self.probes_made)

    def probe(self, method: TrackingMethod, repairs_drawn: list[int], batch_tokens: int) -> list[Probe]:
        """Update the estimates of this step's block of constraints, and return the rows that were read."""
        # MSVR needs each row at the previous weights too. Reading it one probe early saves keeping those weights.
        current = self.next_probes or self._plan(method, self.probes_made, self.rows_read, repairs_drawn)
        corrects = method.corrects(self.probes_made)  # An older checkpoint has 0, not `None`, for an unread row.
        self.probes_made += 1
        self.next_probes = self._plan(method, self.probes_made, self.rows_read, repairs_drawn)
        early = _read_early(method, self.probes_made, self.next_probes)
        values = self._read(current + early, batch_tokens)
        for probe, value in zip(early, values[len(current) :], strict=True):
            probe.previous = value

        readings = defaultdict(list)
        for probe, value in zip(current, values, strict=False):
            previous = probe.previous if corrects and probe.previous is not None else value
            if math.isfinite(value) and math.isfinite(previous):
                readings[probe.task].append((value, previous))
            else:
                warn_not_finite(self.constraints[probe.task], self.warnings)
        if readings:
            now, before = torch.stack([method.start.new_tensor(pairs).mean(0) for pairs in readings.values()]).T
            method.update(torch.tensor(list(readings)), now, before)
        return current

    def row_of(self, probe: Probe) -> ScoredRow:
        rows = self.constraints[probe.task].probe_rows
        return rows[probe.row % len(rows)]  # A run resumed with fewer steps has scored fewer rows.

    def next_rows(self, method: TrackingMethod, repairs_drawn: list[int]) -> list[ScoredRow]:
        """Return the rows that the next probe will read."""
        later = self._plan(method, self.probes_made + 1, list(self.rows_read), repairs_drawn)
        return list(map(self.row_of, self.next_probes + _read_early(method, self.probes_made + 1, later)))

    def _plan(self, method: TrackingMethod, probe: int, rows_read: list[int], repairs_drawn: list[int]) -> list[Probe]:
        """Return the rows of the run's `probe`-th probe, and count them in `rows_read`."""
        probes = []
        for number in method.block(probe).tolist():
            rows = len(self.constraints[number].probe_rows)
            for _ in range(self.rows_per_probe):
                probes.append(Probe(number, method.probe_row(number, rows_read[number], rows, repairs_drawn[number])))
                rows_read[number] += 1
        return probes

    @torch.no_grad()
    def _read(self, probes: list[Probe], batch_tokens: int) -> list[float]:
        """Return the constraint's value on each probe's row. Processes share the rows."""
        scorer, accelerator = self.scorer, self.scorer.accelerator
        changes = torch.zeros(len(probes), device=accelerator.device)
        rows, constraints = list(map(self.row_of, probes)), [self.constraints[probe.task] for probe in probes]

        def read(batch: list[int]) -> Tensor:
            own = [rows[i] for i in batch]
            with accelerator.autocast():
                outputs = scorer.objective.forward(scorer.model, self.prefetcher.ready(own or [min(rows, key=len)]))
            return self._changes([constraints[i] for i in batch], own, outputs) if batch else changes[:0]

        batches = process_batches(rows, batch_tokens, accelerator)
        for batch, own in zip(batches, scorer.spread([partial(read, batch) for batch in batches]), strict=True):
            if batch:
                changes.index_copy_(0, to_device(np.array(batch), changes.device), own.to(changes.device))
        values = accelerator.reduce(changes, "sum").tolist()
        return [value - constraint.task.allow for value, constraint in zip(values, constraints, strict=True)]

    def _changes(self, constraints: list[Constraint], rows: list[ScoredRow], outputs: list[Output]) -> Tensor:
        """Return each row's change in loss or its distance, and what its worst token adds."""
        changes = [
            divergences([row], [output]).mean() if constraint.is_distance else output.losses.mean() - row.loss
            for constraint, row, output in zip(constraints, rows, outputs, strict=True)
        ]
        tasks, objective, values = (one.task for one in constraints), self.scorer.objective, torch.stack(changes)
        weights = np.array(
            [worst_token_weight(*pair, objective) for pair in zip(tasks, rows, strict=True)], np.float32
        )
        return values + to_device(weights, values.device) * slips(rows, outputs) if weights.any() else values


def _read_early(method: TrackingMethod, probe: int, rows: list[Probe]) -> list[Probe]:
    """Return those `rows` of the run's `probe`-th probe that MSVR's correction needs."""
    return [row for row in rows if method.corrects(probe) and method.needs_correction(row.task)]
