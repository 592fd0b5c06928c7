"""The covariance of a layer's inputs, in a small part of the memory that all of it would take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..objectives.rows import Row
from ..optim.sampling import seeded
from ..reference.scorer import Scorer
from .layer_inputs import watch_inputs

#: The most directions that are kept for one input. A 7B model's then take under 1 GB.
RANK = 256


class Sketch:
    """A covariance, known by its product with `RANK` random directions (Nyström's method; Tropp et al., 2017).

    It is a sum over the `count` inputs, and so is `energy`, its trace.
    """

    def __init__(self, basis: Tensor) -> None:
        self.basis, self.product, self.energy, self.count = basis, torch.zeros_like(basis), basis.new_zeros(()), 0

    def add(self, inputs: Tensor) -> None:
        self.product.addmm_(inputs.T, inputs @ self.basis)
        self.energy += inputs.square().sum()
        self.count += len(inputs)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Return the leading eigenvalues, and their eigenvectors as columns, on the host."""
        basis, product = self.basis.cpu().double(), self.product.cpu().double()
        values, vectors = torch.linalg.eigh(basis.T @ product)
        root = product @ (vectors * values.rsqrt().where(values > 1e-6 * values[-1].abs(), 0))  # The rest is rounding.
        variances, vectors = torch.linalg.eigh(root.T @ root)
        is_real = variances > 1e-12 * variances[-1].abs()
        return variances.where(is_real, 0), root @ (vectors * variances.rsqrt().where(is_real, 0))


def sketch_inputs(scorer: Scorer, modules: list[nn.Module], rows: Sequence[Row]) -> dict[nn.Module, Sketch]:
    """Return a sketch for each module that `rows` reach. Those that read the same input share one."""
    sketches: dict[nn.Module, Sketch] = {}
    bases: dict[tuple[int, torch.device], Tensor] = {}
    last: list[Any] = [None, None]

    def see(module: nn.Module, inputs: Tensor) -> None:
        if inputs is last[0] and sketches.setdefault(module, last[1]) is last[1]:
            return  # Such as the keys' layer, after the queries'.
        if module not in sketches:
            if (key := (width := inputs.shape[1], inputs.device)) not in bases:
                drawn = torch.randn(width, min(width, RANK), generator=seeded("sketch"))
                bases[key] = torch.linalg.qr(drawn).Q.to(inputs.device)
            sketches[module] = Sketch(bases[key])
        sketches[module].add(inputs)
        last[:] = inputs, sketches[module]

    watch_inputs(scorer, modules, rows, see)
    return sketches
