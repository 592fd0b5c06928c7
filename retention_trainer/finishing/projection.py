"""Undoing a layer's change where protected rows meet it, and keeping it where the target's rows do.

A linear layer has changed by `D`. Its inputs have the covariance `T` on the target's rows, and `C` on protected ones.
`s D T (s T + (1 - s) C)^-1` is the change that best gives `D`'s outputs on the first, at a weight of `s`, and none on
the second, at `1 - s`. That is RegMean's merge (Jin et al., 2023) of the layer with its old self. Where `T` equals `C`
it is the share `s` of the change, and where `C` is 0 all of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..objectives.rows import Row
from ..reference.scorer import Scorer
from ..training.sketches import Sketch, sketch_inputs

#: The share of its mean variance that `T` gains in every direction, so that the change stays where no row looks.
RIDGE = 0.1


@dataclass
class Covariances:
    """`T` and `C`, stacked: in full `within` an orthonormal `basis`, and as one variance each `outside` it."""

    basis: Tensor
    within: Tensor
    outside: Tensor

    @classmethod
    def of(cls, target: Sketch, protected: Sketch) -> Self:
        spectra = target.spectrum(), protected.spectrum()
        basis = torch.linalg.qr(torch.cat([directions for _, directions in spectra], 1)).Q
        within, outside = [], []
        for sketch, (variances, directions), ridge in zip((target, protected), spectra, (RIDGE, 0), strict=True):
            rest = ((1 + ridge) * float(sketch.energy) - variances.sum()).clamp(min=1e-30) / len(basis)
            along = basis.T @ directions
            within.append((along * variances @ along.T + rest * torch.eye(len(along))) / sketch.count)
            outside.append(rest / sketch.count)
        return cls(basis.float(), torch.stack(within), torch.stack(outside))

    def project(self, change: Tensor, share: float) -> Tensor:
        """Return what is kept of `change`, whose rows are as wide as the inputs."""
        weights = self.outside.new_tensor([share, 1 - share])
        (target, protected), outside = weights[:, None, None] * self.within, weights * self.outside
        rest = float(outside[0] / outside.sum())
        within = torch.linalg.solve(target + protected, target).T - rest * torch.eye(len(target))
        return rest * change + change @ self.basis @ within.float() @ self.basis.T


class Projection:
    """The covariances of some layers' inputs, on the host.

    Args:
        layers: By the module that is given their input.
        target, protected: The rows that `T` and `C` are measured on.
    """

    def __init__(
        self, scorer: Scorer, layers: dict[nn.Module, nn.Module], target: Sequence[Row], protected: Sequence[Row]
    ) -> None:
        of_target, of_protected = (sketch_inputs(scorer, list(layers), rows) for rows in (target, protected))
        pairs = {one: (of_target[one], of_protected[one]) for one in of_target if one in of_protected}
        pairs = {one: pair for one, pair in pairs.items() if all(sketch.count for sketch in pair)}
        made = {pair: Covariances.of(*pair) for pair in dict.fromkeys(pairs.values())}
        #: Those of `layers` that both kinds of row have reached.
        self.layers = {one: layers[one] for one in pairs}
        self._found = {
            layers[one].weight: (made[pair], isinstance(layers[one], Conv1D)) for one, pair in pairs.items()
        }

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._found

    def kept(self, weight: Tensor, change: Tensor, share: float) -> Tensor:
        covariances, is_transposed = self._found[weight]
        return covariances.project(change.T, share).T if is_transposed else covariances.project(change, share)
