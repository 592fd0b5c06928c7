"""A head in closed form on frozen features, after Momeni et al. (2025)."""

import math

import torch
from torch import Tensor, nn

FOURIER_FEATURES = 3000
#: Added to the diagonal of the covariance.
RIDGE = 0.01


class KernelLDA(nn.Module):
    """Linear discriminant analysis on random Fourier features, of unit variance, of the normalised inputs.

    They approximate the kernel `exp(-|x - y|^2 / (2 width^2))`.
    """

    def __init__(self, inputs: Tensor, labels: Tensor, classes: int, width: float) -> None:
        super().__init__()
        self.frequencies = torch.randn(inputs[0].numel(), FOURIER_FEATURES) / width
        self.phases = 2 * math.pi * torch.rand(FOURIER_FEATURES)
        features = self.features(inputs)
        means = torch.stack([features[labels == label].mean(0) for label in range(classes)])
        centred = features - means[labels]
        covariance = centred.T @ centred / len(features) + RIDGE * torch.eye(FOURIER_FEATURES)
        self.weight = nn.Parameter(torch.linalg.solve(covariance, means.T), requires_grad=False)
        self.bias = -(means * self.weight.T).sum(1) / 2

    def features(self, inputs: Tensor) -> Tensor:
        return math.sqrt(2) * torch.cos(nn.functional.normalize(inputs.flatten(1)) @ self.frequencies + self.phases)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.features(inputs) @ self.weight + self.bias
