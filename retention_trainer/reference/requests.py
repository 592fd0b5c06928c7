"""What is asked of the old model, and the passes that answer and score it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..objectives.rows import Output, Row, ScoredRow
from ..objectives.values import ValueOutput
from ..tasks.task import Item, distinct_prompts
from .answers import AnswerStore
from .batches import BUNDLED_ROWS, bundles, chunks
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

    @property
    def work(self) -> int:
        """Its rows to score and to answer, as a progress bar counts them."""
        return len(self.items) * (1 + self.own_answers) + len(self.to_answer)

    def decoding(self, generation_kwargs: dict[str, Any] | None) -> Decoding:
        settings = {} if self.greedy else dict(generation_kwargs or {})
        if self.max_new_tokens:
            settings["max_new_tokens"] = self.max_new_tokens
        return settings or None


@dataclass
class _Piece:
    """Some rows of the request with this `number`."""

    number: int
    request: Request
    indices: list[int]


@dataclass
class RequestRunner:
    """Runs the scorer's model on requests. `store` gives the place that keeps answers which were written that way."""

    scorer: Scorer
    store: Callable[[Decoding], AnswerStore]
    bar: tqdm

    def run(self, requests: list[Request], share_batches: bool) -> Iterator[list[tuple[int, list[ScoredRow]]]]:
        """Yield a bundle of rows at a time: for each request that has some there, its number and those rows."""
        pieces = (
            _Piece(number, request, indices)
            for number, request in enumerate(requests)
            for indices in chunks(list(range(len(request.items))), BUNDLED_ROWS)
        )
        for _, alike in groupby(pieces, lambda piece: (piece.request.as_old, self._decoding(piece))):
            for bundle in bundles(alike, lambda piece: len(piece.indices)):
                scored = iter(self._score(bundle, share_batches))
                yield [(piece.number, list(islice(scored, len(piece.indices)))) for piece in bundle]

    def _decoding(self, piece: _Piece) -> Decoding:
        return piece.request.decoding(self.scorer.objective.args.generation_kwargs)

    def _score(self, bundle: list[_Piece], share_batches: bool) -> list[ScoredRow]:
        places = [(piece.request, index) for piece in bundle for index in piece.indices]
        owners = [0 if share_batches else owner for owner, piece in enumerate(bundle) for _ in piece.indices]
        rows, scorer = [request.items[index].row for request, index in places], self.scorer

        def answer(asked: list[int], decoding: Decoding, apart: bool) -> dict[int, list[int]]:
            prompts, own = [rows[i] for i in asked], [owners[i] for i in asked] if apart else ()
            return dict(zip(asked, scorer.answer(prompts, self.bar, own, decoding, self.store(decoding)), strict=True))

        compared = answer([i for i, (request, index) in enumerate(places) if index in request.to_answer], None, True)
        decoding, writer = self._decoding(bundle[0]), scorer.objective.writer
        unanswered = [position for position, (request, _) in enumerate(places) if request.own_answers and writer]
        # A small batch takes nearly as long as a full one, and only a tie makes a greedy answer depend on its batch.
        is_greedy = writer is not None and writer.is_plain_greedy(scorer.model, decoding)
        for position, ids in answer(unanswered, decoding, apart=not is_greedy).items():
            rows[position] = rows[position].with_answer(ids)

        def measure(position: int, output: Output) -> _Numbers:
            return _numbers(output, places[position][0].distributions)

        measured = scorer.score(rows, measure, self.bar, bundle[0].request.as_old, owners)
        return [_scored(rows[position], numbers, compared.get(position)) for position, numbers in enumerate(measured)]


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
    return ScoredRow(row.input_ids, row.labels, entropy=entropy, old_answer=old_answer, payload=row.payload, **arrays)
