"""What is asked of the old model, and the passes that answer and score it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from ..data.examples import digest
from ..objectives.capabilities import BY_SEED, WITH_SCORES
from ..objectives.generative.recording import ScoredAnswer
from ..objectives.rows import Output, Row, ScoredRow
from ..objectives.values import ValueOutput
from ..tasks.task import Item, are_samples, distinct_prompts
from .answers import AnswerStore
from .batches import BUNDLED_ROWS, apart_and_joined, bundles, chunks
from .scorer import Scorer

#: A row's entropy, and its arrays in `ScoredRow` as bytes. `Scorer.score` says why they are not arrays yet.
_Numbers = tuple[float, dict[str, bytes]]
#: Arguments of `generate`, or `None` for greedy answers of the run's length.
Decoding = dict[str, Any] | None


@dataclass
class Request:
    """Rows to score, and what to store besides their losses."""

    items: list[Item]
    own_answers: bool = False
    distributions: bool = False
    #: How many of the rows the old model also answers greedily, for the report to compare.
    answered: int = 0
    #: Whether a head that has grown is read without its new classes. The target's rows need them.
    as_old: bool = True
    #: If given, the old model's own answers may be this long, whatever the run's settings.
    max_new_tokens: int | None = None
    #: Whether they are greedy, whatever the run's `generation_kwargs`.
    greedy: bool = False

    @property
    def stored(self) -> list[ScoredRow] | None:
        """The rows, if an earlier stage has scored them: they are never scored again."""
        rows = [item.row for item in self.items if isinstance(item.row, ScoredRow)]
        return rows if len(rows) == len(self.items) else None

    @cached_property
    def to_answer(self) -> frozenset[int]:
        """The rows that get an answer to compare."""
        return frozenset(distinct_prompts(self.items, self.answered) if self.answered else ())

    def keys(self, generation: list[object], generation_kwargs: dict[str, Any] | None) -> list[int]:
        """Return each row's key in the cache. `generation` has the settings that shape any answer."""
        own = [*generation, self.decoding(generation_kwargs)] if self.own_answers else None
        seeds = [digest([self.as_old, self.distributions, own, compared]) for compared in (None, generation)]
        keys, copies = [], Counter[int]()
        for index, item in enumerate(self.items):
            row = item.row
            content = len(row).to_bytes(8) + row.input_ids.tobytes() + row.labels.tobytes() + row.payload
            key = xxhash.xxh3_64_intdigest(content, seeds[index in self.to_answer])
            keys.append((key + copies[key]) % 2**64)  # Each copy of a prompt gets a sampled answer of its own.
            copies[key] += 1
        return keys

    def decoding(self, generation_kwargs: dict[str, Any] | None) -> Decoding:
        if are_samples(self.items):
            return {BY_SEED: True}
        settings = {} if self.greedy else dict(generation_kwargs or {})
        if self.max_new_tokens:
            settings["max_new_tokens"] = self.max_new_tokens
        return settings or None


@dataclass
class Piece:
    """Some rows of a request, by their numbers there and their keys in the cache."""

    request: Request
    indices: list[int]
    keys: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def work(self) -> int:
        """Its rows to score and to answer, as a progress bar counts them."""
        return len(self) * (1 + self.request.own_answers) + len(self.request.to_answer.intersection(self.indices))


@dataclass
class RequestRunner:
    """Runs the scorer's model on requests. `store` gives the place that keeps answers which were written that way."""

    scorer: Scorer
    store: Callable[[Decoding], AnswerStore]
    bar: tqdm

    def run(self, pieces: list[Piece]) -> Iterator[tuple[list[int], list[ScoredRow]]]:
        """Yield a bundle of scored rows at a time, after their keys."""
        for share_batches, some in zip((False, True), apart_and_joined(pieces, len), strict=True):
            parts = (
                Piece(piece.request, *part)
                for piece in some
                for part in zip(chunks(piece.indices, BUNDLED_ROWS), chunks(piece.keys, BUNDLED_ROWS), strict=True)
            )
            for _, alike in groupby(parts, lambda piece: (piece.request.as_old, self._decoding(piece))):
                for bundle in bundles(alike, len):
                    yield [key for piece in bundle for key in piece.keys], self._score(bundle, share_batches)

    def _decoding(self, piece: Piece) -> Decoding:
        return piece.request.decoding(self.scorer.objective.args.generation_kwargs)

    def _score(self, bundle: list[Piece], share_batches: bool) -> list[ScoredRow]:
        places = [(piece.request, index) for piece in bundle for index in piece.indices]
        owners = [0 if share_batches else owner for owner, piece in enumerate(bundle) for _ in piece.indices]
        rows, scorer = [request.items[index].row for request, index in places], self.scorer

        def answer(asked: list[int], decoding: Decoding, apart: bool, scores: bool = False) -> dict[int, list[int]]:
            prompts, own = [rows[i] for i in asked], [owners[i] for i in asked] if apart else ()
            answers = scorer.answer(
                prompts, self.bar, own, (decoding or {}) | {WITH_SCORES: scores}, self.store(decoding)
            )
            return dict(zip(asked, answers, strict=True))

        def measure(position: int, output: Output) -> _Numbers:
            return _numbers(output, places[position][0].distributions)

        compared = answer([i for i, (request, index) in enumerate(places) if index in request.to_answer], None, True)
        decoding, writer = self._decoding(bundle[0]), scorer.objective.writer
        unanswered = [position for position, (request, _) in enumerate(places) if request.own_answers and writer]
        # A small batch takes nearly as long as a full one, and only a tie makes a greedy answer depend on its batch.
        is_greedy, measured = writer is not None and writer.is_plain_greedy(scorer.model, decoding), {}
        for position, ids in answer(unanswered, decoding, not is_greedy, scorer.scores_as_it_writes).items():
            rows[position] = rows[position].with_answer(ids)
            if isinstance(ids, ScoredAnswer):
                measured[position] = measure(position, ids.output())
        self.bar.total -= len(measured)
        left = [position for position in range(len(rows)) if position not in measured]
        some = [rows[i] for i in left], lambda number, output: measure(left[number], output)
        found = scorer.score(*some, self.bar, bundle[0].request.as_old, [owners[i] for i in left])
        measured.update(zip(left, found, strict=True))
        return [_scored(row, measured[position], compared.get(position)) for position, row in enumerate(rows)]


def _numbers(output: Output, distributions: bool) -> _Numbers:
    tensors = {"token_losses": output.losses.float()}
    if distributions and output.log_probs is not None:
        classes, log_probs = output.top()
        tensors |= {"top_classes": classes.int(), "top_log_probs": log_probs.float()}
    if isinstance(output, ValueOutput):
        tensors["old_values"] = output.values.float()
    return output.entropy(), {name: values.cpu().numpy().tobytes() for name, values in tensors.items()}


def _scored(row: Row, numbers: _Numbers, answer: list[int] | None) -> ScoredRow:
    entropy, fields = numbers
    arrays = {
        name: np.frombuffer(data, np.int32 if name == "top_classes" else np.float32) for name, data in fields.items()
    }
    old_answer = None if answer is None else np.array(answer, dtype=np.int32)
    return ScoredRow(
        row.input_ids,
        row.labels,
        entropy=entropy,
        old_answer=old_answer,
        payload=row.payload,
        class_count=None,
        **arrays,
    )
