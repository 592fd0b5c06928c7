"""Scoring replay and validation rows only when training comes to them, where the old model stays at hand."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..objectives.rows import ScoredRow
from .requests import Request

#: How many rows of each request are scored before the first step. Each later round doubles what there is.
FIRST_ROWS = 16
Score = Callable[[list[Request]], list[Sequence[ScoredRow]]]


@dataclass
class _Rounds:
    """Scores a stretch of every request's rows at once, since batches of one task's few rows would be slow."""

    requests: list[Request]
    score: Score
    #: Where each round starts, then where the last one ends; and each round's scores, by request.
    edges: list[int] = field(default_factory=lambda: [0])
    scores: list[list[Sequence[ScoredRow]]] = field(default_factory=list)

    def score_next(self) -> None:
        start, end = self.edges[-1], max(2 * self.edges[-1], FIRST_ROWS)
        self.scores.append(self.score([replace(one, items=one.items[start:end]) for one in self.requests]))
        self.edges.append(end)

    def row(self, request: int, index: int) -> ScoredRow:
        while index >= self.edges[-1]:
            self.score_next()
        number = bisect_right(self.edges, index) - 1
        return self.scores[number][request][index - self.edges[number]]


@dataclass
class RowsOnDemand(Sequence[ScoredRow]):
    """One request's scores. Reading a row may run the old model, so every process has to read the same ones."""

    rounds: _Rounds
    request: int

    @classmethod
    def of(cls, requests: list[Request], score: Score) -> list[Sequence[ScoredRow]]:
        rounds = _Rounds(requests, score)
        rounds.score_next()
        return [cls(rounds, number) for number in range(len(requests))]

    def __len__(self) -> int:
        return len(self.rounds.requests[self.request].items)

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        return self.rounds.row(self.request, range(len(self))[index])


def at_hand(rows: Sequence[ScoredRow]) -> Sequence[ScoredRow]:
    """Return those of the rows that are scored by now."""
    if not isinstance(rows, RowsOnDemand):
        return rows
    return [rows[index] for index in range(min(len(rows), rows.rounds.edges[-1]))]
