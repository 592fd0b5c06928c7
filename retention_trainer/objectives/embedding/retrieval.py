"""Searching a task's held-out passages with its queries."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from ..rows import Row
from ..values import Compared

#: Cosines are multiplied by this to become logits, as in `MultipleNegativesRankingLoss`.
SCALE = 20.0
RANKED = 10


def ndcg(predictions: list[list[int]], references: list[list[int]]) -> float:
    """A prediction ranks passages by their numbers, and a reference lists the right ones."""
    from sklearn.metrics import ndcg_score

    width = RANKED + max(map(len, references))
    gains = np.zeros((len(references), width))
    for own, ranked, right in zip(gains, predictions, references, strict=True):
        own[: len(ranked[:RANKED])] = np.isin(ranked[:RANKED], right)
        own[RANKED : RANKED + len(right) - int(own.sum())] = 1  # Those that were missed are ranked after the cut.
    return float(ndcg_score(gains, np.broadcast_to(-np.arange(width), gains.shape), k=RANKED, ignore_ties=True))


def texts_of(row: Row) -> list[np.ndarray]:
    """A row's tokens are those of its query, its positive and its negatives in turn. Its labels are their lengths."""
    return np.split(row.input_ids, row.labels.cumsum()[:-1])


class Search:
    """The rows' passages, each once. A row that is one text alone searches the other rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        texts = [[ids.tobytes() for ids in texts_of(row)] for row in rows]
        #: For each passage, the row and the part of it that first has it.
        places: dict[bytes, tuple[int, int]] = {}
        for number, own in enumerate(texts):
            for part in range(len(own) > 1, len(own)):
                places.setdefault(own[part], (number, part))
        numbers, right = {text: number for number, text in enumerate(places)}, defaultdict[bytes, set[int]](set)
        for query, *passages in texts:
            right[query].update(numbers[text] for text in passages[:1])
        self._places, self._parts = list(places.values()), list(map(len, texts))
        self._itself = [numbers[own[0]] if len(own) == 1 else None for own in texts]
        self.right = [sorted(right[own[0]]) for own in texts]

    def rankings(self, queries: Sequence[np.ndarray], passages: Sequence[np.ndarray]) -> list[dict[int, float]]:
        """Return each row's best passages with their probabilities, given two models' values of the rows."""
        index = np.stack([passages[row].reshape(self._parts[row], -1)[part] for row, part in self._places])
        found = []
        for values, itself in zip(queries, self._itself, strict=True):
            cosines = np.nan_to_num(index @ values[: index.shape[1]], nan=-1)
            cosines[[] if itself is None else itself] = -2
            best, shares = np.argsort(-cosines, kind="stable")[:RANKED].tolist(), softmax(SCALE * cosines)
            found.append({number: float(shares[number]) for number in best})
        return found

    def compare(self, old: Sequence[np.ndarray], new: Sequence[np.ndarray]) -> list[Compared]:
        """A row flips if its first passage was a right one, and no longer is."""
        compared = []
        for right, before, after in zip(self.right, self.rankings(old, old), self.rankings(new, new), strict=True):
            first, new_first = next(iter(before)), next(iter(after))
            one = Compared(right or [first], list(before), list(after))
            were_right = {first in one.reference: before[first]}
            compared.append(one.by_findings([True], were_right, [new_first in one.reference]))
        return compared
