"""A low-rank text head for each class of a CLIP-style model: class `k` projects its texts with `W + A_k B_k`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...data.examples import digest
from ..rows import to_device

_ATTRIBUTE = "class_heads"


class ClassHeads(torch.nn.Module):
    """`A` has shape (classes, embedding, rank), and `B` (classes, rank, the text encoder's width)."""

    def __init__(self, names: Sequence[str], A: Tensor, B: Tensor) -> None:
        super().__init__()
        self.names = list(names)
        self.A, self.B = torch.nn.Parameter(A), torch.nn.Parameter(B)

    @classmethod
    def empty(cls, projection: Any, rank: int) -> "ClassHeads":
        return cls([], torch.empty(0, projection.out_features, rank), torch.empty(0, rank, projection.in_features))

    @staticmethod
    def of(clip: Any) -> "ClassHeads | None":
        return getattr(clip, _ATTRIBUTE, None)

    def covering(self, names: Sequence[str], seed: int) -> "ClassHeads":
        """Return these heads, and one that changes nothing yet for each of `names` that has none."""
        new = sorted(set(names) - set(self.names))
        generator = torch.Generator().manual_seed(digest([seed, new]))
        A = torch.randn(len(new), *self.A.shape[1:], generator=generator) / self.A.shape[1] ** 0.5
        B = torch.zeros(len(new), *self.B.shape[1:])
        return ClassHeads(self.names + new, torch.cat([self.A.data.cpu(), A]), torch.cat([self.B.data.cpu(), B]))

    def attach(self, clip: Any) -> None:
        """Make the heads part of the model for the optimizer and DDP, and not for `save_pretrained`."""
        clip.add_module(_ATTRIBUTE, self.to(clip.text_projection.weight.device))
        clip._keys_to_ignore_on_save = {*(clip._keys_to_ignore_on_save or ()), f"{_ATTRIBUTE}.A", f"{_ATTRIBUTE}.B"}

    def applied(self, clip: Any, classes: Sequence[str | None]) -> AbstractContextManager[Any]:
        """Inside the block, the model's `i`th text goes through the head of `classes[i]`, if it has one.

        It is a hook because DDP has to see every trained weight used inside the model's own forward pass.
        """
        numbers = {name: number for number, name in enumerate(self.names)}
        heads = to_device(torch.tensor([-1 if name is None else numbers[name] for name in classes]), self.A.device)

        def add(_: torch.nn.Module, inputs: tuple[Tensor], projected: Tensor) -> Tensor:
            change = self.A[heads] @ (self.B[heads] @ inputs[0].to(self.B.dtype)[:, :, None])
            return projected + (change.squeeze(-1) * (heads >= 0)[:, None]).to(projected.dtype)

        return clip.text_projection.register_forward_hook(add)
