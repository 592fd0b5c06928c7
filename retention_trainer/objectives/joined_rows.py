"""Several sequences of scored rows, read as one."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import accumulate
from typing import Self

import numpy as np

from .rows import ScoredRow


class JoinedRows(Sequence[ScoredRow]):
    """The rows of `parts` in turn, each read only when it is asked for. `sizes` saves opening the parts."""

    def __init__(self, parts: Sequence[Sequence[ScoredRow]], sizes: Iterable[int] | None = None) -> None:
        self._parts, self._starts = parts, list(accumulate(sizes or map(len, parts), initial=0))
        self._positions: range | np.ndarray = range(self._starts[-1])

    def select(self, positions: range | np.ndarray) -> Self:
        """Return the rows at these positions among all the parts' rows."""
        chosen = copy(self)
        chosen._positions = positions
        return chosen

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        part = bisect_right(self._starts, position := int(self._positions[index])) - 1
        return self._parts[part][position - self._starts[part]]
