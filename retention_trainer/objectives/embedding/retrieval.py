"""Searching a task's held-out passages with its queries, and ranking its scored pairs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from ..rows import Row
from ..values import Compared
from .layout import Layout

#: Cosines are multiplied by this to become logits, as in `MultipleNegativesRankingLoss` and `CoSENTLoss`.
SCALE = 20.0
RANKED = 10
#: How many queries search at once.
_BLOCK = 256


def ndcg(predictions: list[list[int]], references: list[list[int]]) -> float:
    """Return the mean nDCG. A prediction ranks passages by their numbers, and a reference lists the right ones."""
    # The verdict calls this for each row, and a call of scikit-learn's `ndcg_score` takes a millisecond.
    gains, total = (1 / np.log2(np.arange(RANKED) + 2)).tolist(), 0.0
    for ranked, right in zip(predictions, references, strict=True):
        found = sum(gain for gain, number in zip(gains, ranked, strict=False) if number in right)
        total += found / sum(gains[: len(right)])
    return total / len(references)


def spearman(predictions: list[float], references: list[float]) -> float:
    """Return Spearman's correlation, or 0 for a model that finds all pairs equally alike."""
    from scipy.stats import spearmanr

    if len(set(references)) < 2:
        raise ValueError("the pairs all have the same score")
    return float(spearmanr(predictions, references).statistic) if len(set(predictions)) > 1 else 0.0


@dataclass
class Vectors:
    """One model's vectors of each row's texts, and the `similarity_fn_name` that it compares them by."""

    rows: list[Tensor]
    similarity: str

    @classmethod
    def of(cls, rows: Sequence[Row], values: Sequence[np.ndarray], similarity: str) -> "Vectors":
        pairs = zip(rows, values, strict=True)
        return cls([torch.tensor(own).reshape(len(row.labels), -1) for row, own in pairs], similarity)

    def compared(self, queries: Tensor, passages: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's similarities to the passages, and its cosines."""
        from sentence_transformers import SimilarityFunction, util

        cosines = util.cos_sim(queries, passages).nan_to_num(-1)
        if self.similarity == "cosine":
            return cosines, cosines
        return SimilarityFunction.to_similarity_fn(self.similarity)(queries, passages).nan_to_num(-1e30), cosines


class Search:
    """The rows' passages, each once. A row that is one text alone searches the other rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        layouts = list(map(Layout.of, rows))
        texts = [layout.keys for layout in layouts]
        #: For each passage, the row and the part of it that first has it.
        places: dict[int, tuple[int, int]] = {}
        for number, own in enumerate(texts):
            for part in range(len(own) > 1, len(own)):
                places.setdefault(own[part], (number, part))
        numbers, right = {text: number for number, text in enumerate(places)}, defaultdict[int, set[int]](set)
        for (query, *passages), layout in zip(texts, layouts, strict=True):
            right[query].update(numbers[text] for text in passages[: layout.positives])
        self._places = list(places.values())
        self._itself = [numbers[own[0]] if len(own) == 1 else None for own in texts]
        self.right = [sorted(right[own[0]]) for own in texts]

    def rankings(self, queries: Vectors, passages: Vectors) -> Iterator[dict[int, float]]:
        """Yield each row's best passages with their probabilities. Of equals, the earlier passage comes first."""
        index = torch.stack([passages.rows[row][part] for row, part in self._places])
        for start in range(0, len(self._itself), _BLOCK):
            block = torch.stack([own[0] for own in queries.rows[start : start + _BLOCK]])
            similarities, cosines = queries.compared(block, index)
            for row, itself in enumerate(self._itself[start : start + _BLOCK]):
                if itself is not None:
                    similarities[row, itself], cosines[row, itself] = -torch.inf, -2
            lowest = similarities.topk(min(RANKED, len(index))).values[:, -1].tolist()
            shares = (SCALE * cosines).softmax(-1).numpy()
            for own, least, own_shares in zip(similarities.numpy(), lowest, shares, strict=True):
                best = np.flatnonzero(own >= least)
                best = best[np.argsort(-own[best], kind="stable")[:RANKED]]
                yield dict(zip(best.tolist(), own_shares[best].tolist(), strict=True))

    def compare(self, old: Vectors, new: Vectors) -> list[Compared]:
        """Return both models' rankings. A row flips if its first passage was a right one, and no longer is."""
        compared = []
        for right, before, after in zip(self.right, self.rankings(old, old), self.rankings(new, new), strict=True):
            first, new_first = next(iter(before)), next(iter(after))
            one = Compared(right or [first], list(before), list(after))
            # With several right passages, any of them may come first.
            were_right = {first in one.reference: sum(before.get(number, 0) for number in {first, *one.reference})}
            now = {True: sum(after.get(number, 0) for number in one.reference)}
            compared.append(one.by_findings([True], were_right, [new_first in one.reference], now.__getitem__))
        return compared


def compare_pairs(rows: Sequence[Row], old: Vectors, new: Vectors) -> list[Compared]:
    """Return both models' similarities. A row flips if its pair and the other fall out of their right order."""
    compared = []
    for number, layout in enumerate(map(Layout.of, rows)):
        (before, cosines), (after, new_cosines) = (
            [part.diagonal().tolist() for part in model.compared(model.rows[number][::2], model.rows[number][1::2])]
            for model in (old, new)
        )
        was_right, is_right = (layout.order * (own[0] - own[-1]) > 0 for own in (before, after))
        probability, now = (float(expit(SCALE * layout.order * (own[0] - own[-1]))) for own in (cosines, new_cosines))
        one = Compared(layout.scores[0], before[0], after[0])
        compared.append(one.by_findings([True], {was_right: probability}, [is_right], {True: now}.__getitem__))
    return compared
