"""Logistic regression on fixed features, starting from a layer's weights and pulled towards them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

#: The weight of half the squared change in the layer, against 1 for a row's loss.
RIDGE = 30.0
#: The weight of half the squared change in the mean row's logits. At 0, the classes that have rows could rise over the
#: others without end.
SHIFT_RIDGE = 3.0
#: This share of the features' variance is added in every direction, so that one with next to none is not blown up.
SHRINKAGE = 0.02
ITERATIONS = 50
#: The most logits that are held at once.
CHUNK_LOGITS = 2**24


@dataclass
class Weights:
    weight: Tensor
    bias: Tensor | None

    def tensors(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


@dataclass
class Features:
    """What a layer reads for some rows, shape (rows, features), and their classes."""

    values: Tensor
    labels: Tensor

    def __getitem__(self, rows: slice) -> "Features":
        return Features(self.values[rows], self.labels[rows])

    def losses(self, layer: Weights) -> Iterator[Tensor]:
        """Yield parts that sum to the mean cross-entropy, in which each class counts as much as any other."""
        counts, size = self.labels.bincount(), max(CHUNK_LOGITS // len(layer.weight), 1)
        for values, labels in zip(self.values.split(size), self.labels.split(size), strict=True):
            logits = nn.functional.linear(values, layer.weight, layer.bias)
            losses = nn.functional.cross_entropy(logits, labels, reduction="none")
            yield (losses / counts[labels]).sum() / counts.count_nonzero()

    def mean_loss(self, layer: Weights) -> float:
        return float(sum(self.losses(layer)))


def whitening(rows: Features) -> Tensor:
    """Return the matrix `P` for which `P x` has a variance of about 1 within a class, in every direction."""
    counts = rows.labels.bincount()
    sums = rows.values.new_zeros(len(counts), rows.values.shape[1]).index_add(0, rows.labels, rows.values)
    spread = rows.values - sums[rows.labels] / counts[rows.labels, None]
    variances, directions = torch.linalg.eigh((spread.T @ spread / len(spread)).cpu().double())
    floor = SHRINKAGE * float(rows.values.var(0, correction=0).mean()) or 1.0
    return (directions / (variances + floor).sqrt()).T.float().to(rows.values.device)


def logistic_regression(rows: Features, start: Weights, first_class: int = 0) -> Weights:
    """Return the layer that fits `rows`. Classes before `first_class`, and those with no rows, keep their weights.

    The change is measured on centred, whitened features, so the result does not depend on their scale.
    """
    is_free = rows.labels.bincount(minlength=len(start.weight)) > 0
    is_free[:first_class] = False
    whiten, centre = whitening(rows), rows.values.mean(0)
    change = torch.zeros_like(start.weight, requires_grad=True)
    shift = start.weight.new_zeros(len(start.weight), requires_grad=True)

    def layer() -> Weights:
        step = (is_free[:, None] * change) @ whiten
        bias = None if start.bias is None else start.bias + is_free * shift - step @ centre
        return Weights(start.weight + step, bias)

    def backward() -> Tensor:
        optimizer.zero_grad()
        total = (RIDGE * change.square().sum() + SHIFT_RIDGE * shift.square().sum()) / (2 * len(rows.labels))
        total.backward()
        for part in rows.losses(layer()):
            part.backward(retain_graph=True)  # The parts share `layer()`.
            total = total.detach() + part.detach()
        return total

    optimizer = torch.optim.LBFGS([change, shift], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
    optimizer.step(backward)
    with torch.no_grad():
        return layer()
