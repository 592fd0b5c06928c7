"""Keeping a model's distributions while it writes, which saves a second pass over its answers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..losses import coarsen, entropy, label_loss, top_classes
from .head import Coarse


class ScoredAnswer(list[int]):
    """An answer's tokens. `scores` has a row for each: its loss, the entropy, and what `Output.top` gives."""

    def __init__(self, ids: list[int], scores: np.ndarray) -> None:
        super().__init__(ids)
        self._scores = scores

    @property
    def scores(self) -> np.ndarray:
        return self._scores[: len(self)]

    def output(self) -> Coarse:
        width = (self.scores.shape[1] - 3) // 2
        losses, entropies, classes, log_probs = torch.from_numpy(self.scores).tensor_split([1, 2, 2 + width], 1)
        return Coarse(losses[:, 0], log_probs, classes.long(), classes[:, 0].long(), entropies[:, 0])


def joined(start: list[int], rest: list[int]) -> list[int]:
    """Return two parts of an answer as one, which has scores only if each part has."""
    if isinstance(start, ScoredAnswer) and isinstance(rest, ScoredAnswer):
        return ScoredAnswer(start + rest, np.concatenate([start.scores, rest.scores]))
    return start + rest if start else rest


class Recorder:
    """A logits processor for greedy decoding of up to `length` tokens. `noise` is one that changes the choice."""

    def __init__(self, length: int, noise: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        self._length, self._noise, self._written = length, noise, 0
        self._scores = torch.zeros(0)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        picking = self._noise(input_ids, logits) if self._noise else logits
        log_probs = logits.float().log_softmax(-1)
        top = top_classes(log_probs)
        by_row = torch.stack([label_loss(log_probs, picking.argmax(-1)), entropy(log_probs)], 1)
        scores = torch.cat([by_row, top, coarsen(log_probs, top)], 1)
        if not self._written:  # One block, since many small ones would keep the freed logits from being reused.
            self._scores = scores.new_zeros(len(scores), self._length, scores.shape[1])
        self._scores[:, self._written] = scores
        self._written += 1
        return picking

    def scored(self, answers: list[list[int]]) -> list[list[int]]:
        return list(map(ScoredAnswer, answers, self._scores.cpu().numpy()))
