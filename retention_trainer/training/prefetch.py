"""Decoding the next step's protected images while the target's pass runs, as a data loader's workers would."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from ..objectives.base import Objective
from ..objectives.rows import ScoredRow


class Prefetcher:
    """Has `dataloader_num_workers` threads decode the rows that the next step is expected to read.

    The data loader's workers cannot do it: they run several batches ahead, and a step's rows depend on the last step.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, workers = objective, objective.args.dataloader_num_workers
        self._pool = ThreadPoolExecutor(workers) if workers and objective.can_decode_ahead else None
        self._decoded: dict[bytes, Future[bytes]] = {}

    def expect(self, rows: Iterable[ScoredRow]) -> None:
        """Start decoding `rows`, and drop all others. With no workers, `rows` is never iterated."""
        if self._pool is not None:
            self._decoded = {
                payload: self._decoded.get(payload) or self._pool.submit(self.objective.decoded, payload)
                for payload in dict.fromkeys(row.payload for row in rows)
            }

    def ready(self, rows: Iterable[ScoredRow]) -> list[ScoredRow]:
        """Return the rows, decoded if they were expected. `Objective.forward` decodes the others."""
        return [
            replace(row, payload=self._decoded[row.payload].result()) if row.payload in self._decoded else row
            for row in rows
        ]
