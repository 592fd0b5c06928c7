"""An encoded row, and what a model makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from .losses import coarsen, entropy, label_loss, top_classes

IGNORED = -100
#: The first byte of a payload of tensors.
_TENSORS = b"T"
#: What begins the payload of a text that the old model samples. Its seed follows.
_SEED = b"\0seed"
#: A batch size setting applies to rows of up to this many tokens. Batches of longer rows are smaller.
ORDINARY_ROW = 1024
#: The old model is sure of a prediction that it gives this probability. Harmless changes flip less certain ones.
SURE = 0.7
#: The same weights can give losses this far apart, in batches of another shape or while they write.
ROUNDING = 1e-5
#: The remark on a row that is too long.
CUT = "the end is cut off at max_length, and is not learnt. Raise max_length to keep it"


@dataclass
class Row:
    """What the model reads, and what it should give.

    For a model that writes, `labels[i]` is `input_ids[i]` where that token is supervised, and `IGNORED` elsewhere.
    For a classifier, `labels` holds the class alone. Other kinds give it their own meaning, and never use `IGNORED`.
    `payload` is any input that is not tokens, such as an
    image's file or, from `with_tensors`, any named tensors.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    payload: bytes = field(default=b"", kw_only=True)

    def __len__(self) -> int:
        """The row's share of a batch: its tokens, or 1 if it has none."""
        return len(self.input_ids) or 1

    @classmethod
    def of(cls, input_ids: Sequence[int] = (), labels: Sequence[int] = (), payload: bytes = b"") -> "Row":
        return cls(np.array(input_ids, dtype=np.int32), np.array(labels, dtype=np.int32), payload=payload)

    @classmethod
    def from_mask(cls, input_ids: Sequence[int], supervised: Sequence[bool] | np.ndarray) -> "Row":
        ids = np.array(input_ids, dtype=np.int32)
        return cls(ids, np.where(supervised, ids, IGNORED).astype(np.int32))

    @classmethod
    def to_sample(cls, start_id: int, seed: int) -> "Row":
        """Return a start token for the old model to go on from. The seed tells it from the others, in every cache."""
        return cls.of([start_id], [IGNORED], _SEED + seed.to_bytes(8))

    @property
    def seed(self) -> int | None:
        """The seed of a row from `to_sample`, or `None` for any other row."""
        return int.from_bytes(self.payload[len(_SEED) :]) if self.payload.startswith(_SEED) else None

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Row":
        """Return the row with inputs that are not tokens, such as pixels or audio features, as its payload."""
        payload = _TENSORS + safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()})
        return Row(self.input_ids, self.labels, payload=payload)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_in(self.payload)

    @property
    def supervised(self) -> np.ndarray:
        """Positions that carry a loss. The first token never does: nothing predicts it."""
        return np.flatnonzero(self.labels[1:] != IGNORED) + 1

    @property
    def targets(self) -> np.ndarray:
        """The right class at each position that has a loss, for a model that writes or that picks one class."""
        return self.labels[self.supervised] if len(self.labels) > 1 else self.labels.copy()

    @property
    def answer_start(self) -> int:
        """Where the last answer begins, or the length of a prompt that has none. A plain text is all answer."""
        is_supervised = (self.labels[1:] != IGNORED).tobytes()
        last = is_supervised.rfind(1)
        return len(self) if last < 0 else is_supervised.rfind(0, 0, last) + 2

    @property
    def has_prompt(self) -> bool:
        return len(self.labels) > 1 and self.answer_start > 1

    @property
    def prompt_ids(self) -> list[int]:
        return self.input_ids[: self.answer_start].tolist()

    @property
    def answer_ids(self) -> list[int]:
        return self.input_ids[self.supervised[self.supervised >= self.answer_start]].tolist()

    @property
    def kl_classes(self) -> np.ndarray | None:
        """The old model's likeliest classes at each supervised position, or `None` if they are not stored."""
        return None

    def with_answer(self, answer: list[int]) -> "Row":
        prompt = self.prompt_ids
        return Row.of(prompt + answer, [IGNORED] * len(prompt) + answer, self.payload)


@dataclass
class ScoredRow(Row):
    """A row with the old model's losses and predicted distributions on it."""

    #: The loss at each supervised position, and the mean entropy there.
    token_losses: np.ndarray
    entropy: float
    #: At each supervised position, the likeliest classes; their log-probabilities, then that of the rest. Flattened,
    #: and empty for rows that neither the KL nor the verdict reads.
    top_classes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    top_log_probs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    #: What the old model answers, where that is not the row's own answer and the report will compare it.
    old_answer: np.ndarray | None = None
    #: The old model's whole output, for a kind that `PredictsValues`.
    old_values: np.ndarray | None = None
    #: For a row that a stage hands on, how many classes the model had that scored it.
    class_count: int | None = field(default=None, kw_only=True)

    @property
    def has_distribution(self) -> bool:
        return bool(len(self.top_classes)) or self.old_values is not None

    @property
    def loss(self) -> float:
        return float(self.token_losses.mean())

    def likeliest(self, position: int) -> int:
        """Return the old model's first choice at the `position`-th supervised position."""
        return int(np.reshape(self.top_classes, (len(self.token_losses), -1))[position, 0])

    def first_choices(self, positions: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the old model's likeliest class at each of the row's `positions`, and its probability."""
        classes, log_probs = (values.reshape(positions, -1)[:, 0] for values in (self.top_classes, self.top_log_probs))
        return classes, np.exp(log_probs)

    @property
    def is_right(self) -> np.ndarray:
        """Whether the old model's first choice is the label, at each of `targets`."""
        return self.first_choices(len(targets := self.targets))[0] == targets

    @property
    def kl_classes(self) -> np.ndarray | None:
        return self.top_classes.reshape(len(self.token_losses), -1) if len(self.top_classes) else None

    def only(self, chosen: np.ndarray) -> "ScoredRow":
        """Return the row with just the `chosen` of its supervised positions, and no tokens after the last of them."""
        positions = self.supervised[chosen]
        end = len(self) if self.payload else positions[-1] + 1  # The model needs the tokens of every image.
        labels = np.full(end, IGNORED, dtype=np.int32)
        labels[positions] = self.labels[positions]
        stored = (self.top_classes, self.top_log_probs)
        tops = (values.reshape(len(self.token_losses), -1)[chosen].flatten() for values in stored)
        return ScoredRow(
            self.input_ids[:end], labels, self.token_losses[chosen], self.entropy, *tops, payload=self.payload
        )


@dataclass
class Output:
    """A model's output on one row. The row's loss is the mean of `losses`."""

    losses: Tensor
    #: Shape (positions, classes); `None` if the model gives no distribution.
    log_probs: Tensor | None

    @classmethod
    def of(cls, log_probs: Tensor, labels: Tensor) -> "Output":
        return cls(label_loss(log_probs, labels), log_probs)

    def split(self, counts: list[int]) -> list["Output"]:
        """Return each row's part of a batch's output, given how many positions each has."""
        return [
            type(self)(*parts) for parts in zip(*(part.split(counts) for part in vars(self).values()), strict=True)
        ]

    @property
    def positions(self) -> int:
        """How many distributions it has. A `row_loss` may give several, and one loss."""
        return 0 if self.log_probs is None else len(self.log_probs)

    def entropy(self) -> float:
        return 0.0 if self.log_probs is None else entropy(self.log_probs).mean().item()

    def top(self) -> tuple[Tensor, Tensor]:
        """Return each position's likeliest classes; and their log-probabilities, then that of the rest."""
        assert self.log_probs is not None
        classes = top_classes(self.log_probs)
        return classes, coarsen(self.log_probs, classes)

    def likeliest(self, position: int) -> int:
        assert self.log_probs is not None
        return int(self.log_probs[position].topk(1).indices)

    def first_choices(self) -> Tensor:
        """Return the likeliest class at each position."""
        assert self.log_probs is not None
        return self.log_probs.argmax(-1)

    def columns(self, classes: Tensor) -> Tensor:
        """Return where in `log_probs` the row's `kl_classes` are."""
        return classes


def tensors_in(payload: bytes) -> dict[str, Tensor]:
    return safetensors.torch.load(payload[1:]) if payload.startswith(_TENSORS) else {}


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the work that a GPU has queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # A copy from ordinary memory may wait all the same.
    # To the host, or on Apple's GPUs, such a copy could be read before it is done.
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def pad(sequences: Sequence[Any], value: int, side: str = "right", width: int = 0) -> Tensor:
    """Return a batch that is as wide as its longest sequence, or `width` if that is more."""
    batch = np.full((len(sequences), max(width, *map(len, sequences))), value, dtype=np.int64)
    for row, sequence in zip(batch, sequences, strict=True):
        start = len(row) - len(sequence) if side == "left" else 0
        row[start : start + len(sequence)] = sequence
    return torch.from_numpy(batch)
