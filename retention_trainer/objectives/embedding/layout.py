"""How a row holds its texts: their tokens in turn, and their lengths as its labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash

from ..rows import Row


@dataclass
class Layout:
    """A query, its positives and its negatives; a text alone; or scored pairs, one after the other."""

    texts: Sequence[np.ndarray]
    positives: int = 1
    #: A score for each pair. The first pair is the row's own, and a second is the one that it is ranked against.
    scores: list[float] = field(default_factory=list)
    #: For each text, how many of its first tokens the pooling leaves out. Empty if it leaves out none.
    prompt_lengths: list[int] = field(default_factory=list)
    #: The `keys` of the texts as the old model encodes them, in a row that the new model encodes in another way.
    old_keys: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, row: Row) -> "Layout":
        texts = np.split(row.input_ids, row.labels.cumsum()[:-1])
        others: dict[str, Any] = {name: value.tolist() for name, value in row.tensors.items()}
        return cls(texts, **others)

    def row(self) -> Row:
        """Return the texts as a `Row`. What is at its default is not stored, so a plain pair has no payload."""
        row, plain = Row.of(np.concatenate(self.texts).tolist(), list(map(len, self.texts))), Layout(self.texts)
        others = {name: value for name, value in vars(self).items() if value != getattr(plain, name)}
        return row.with_tensors({name: torch.tensor(value) for name, value in others.items()}) if others else row

    @property
    def keys(self) -> list[int]:
        """A key for each text, equal where the old model's tokens are. A new model may cut different texts alike."""
        return self.old_keys or [xxhash.xxh3_64_intdigest(ids.astype(np.int32).tobytes()) >> 1 for ids in self.texts]

    @property
    def prompted(self) -> list[tuple[np.ndarray, int]]:
        return list(zip(self.texts, self.prompt_lengths or [0] * len(self.texts), strict=True))

    @property
    def order(self) -> int:
        """1 if the row's own pair is the more alike, -1 if the other is, and 0 if there is no other."""
        return int(np.sign(self.scores[0] - self.scores[-1]))
