"""What the old model did: its answers, losses and distributions, computed once so that it need not stay in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from huggingface_hub import constants
from tqdm.auto import tqdm

from ..config import RetentionConfig
from ..data.examples import digest
from ..errors import InputError
from ..modeling.differences import generation_settings
from ..modeling.distributed import is_sharded
from ..modeling.weights import fingerprint
from ..objectives.rows import Output, Row, ScoredRow
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task, distinct_prompts, rows_digest
from . import cache
from .answers import AnswerStore, is_cut
from .batches import chunks
from .cache import ScoredRows
from .review import review_held_out
from .scorer import Scorer

#: The most rows of one request that are held in memory at once.
CHUNK_ROWS = 512
#: How many of a task's answers that `max_new_tokens` cuts are followed to their end.
WHOLE_ANSWERS = 16
#: If the finished answers are short, more than `WHOLE_ANSWERS` are followed, up to about this many tokens a task.
WHOLE_TOKENS = 4096
#: A row's entropy, and its arrays in `ScoredRow` as bytes. `Scorer.score` says why they are not arrays yet.
_Numbers = tuple[float, dict[str, bytes]]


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


@dataclass
class _Piece:
    """Some rows of a request. Those in `to_answer` get an answer to compare."""

    number: int
    request: Request
    indices: list[int]
    to_answer: set[int]


@dataclass
class HeldOut:
    target: Sequence[ScoredRow]
    tasks: list[Sequence[ScoredRow]]
    precision: str
    #: For each task, a few of its cut answers as the old model writes them to their end, scored.
    whole_answers: list[list[Item]] = field(default_factory=list)
    #: The old model's `generation_settings`, if it writes.
    generation: dict[str, Any] | None = None
    #: Whether the old model wrote the compared answers by those settings, and not greedily.
    as_shipped: bool = False


def cache_folder(args: RetentionConfig) -> Path:
    return Path(args.reference_cache_dir or Path(constants.HF_ASSETS_CACHE) / "retention-trainer").expanduser()


class Reference:
    """The old model's scores.

    Args:
        scorer: Holds the model, which needs the old weights only for what the cache lacks.
        inputs: The run's data.
        old_model: The old model's fingerprint.
        scratch: Where to write what the cache lacks, if the cache is to be left as it is.
    """

    def __init__(self, scorer: Scorer, inputs: Inputs, old_model: str, scratch: Path | None = None) -> None:
        self.scorer, self.inputs, self.args = scorer, inputs, scorer.objective.args
        self.folder = cache_folder(self.args)
        self.write_folder = scratch or self.folder
        self.old_model = old_model

    def held_out(self) -> HeldOut:
        """Return the scores that the verdict needs."""
        tasks, warnings = self.inputs.tasks, self.inputs.warnings
        requests = [self.held_out_request(task) for task in tasks]
        requests.append(Request(self.inputs.target.items, False, True, self.inputs.target.answer_count, as_old=False))
        *scores, target = self.scores(requests, "Old model, held-out rows")
        review_held_out(tasks, scores, self.scorer, warnings)
        generation = self.scorer.objective.writer and generation_settings(self.scorer.model.generation_config)
        return HeldOut(target, scores, self.scorer.precision, self.whole_answers(tasks, scores), generation or None)

    def whole_answers(self, tasks: list[Task], held_out: Sequence[Sequence[ScoredRow]]) -> list[list[Item]]:
        """Have the old model finish a few of each task's held-out answers that `max_new_tokens` cut short."""
        waiting = []
        for task, rows in zip(tasks, held_out, strict=True):
            pairs = zip(task.eval, rows, strict=True) if task.own_answers else ()
            cut = [item for item, row in pairs if self.can_go_on(item, row, self.args.whole_answer_tokens)]
            waiting.append([cut[index] for index in distinct_prompts(cut, self.args.compared_answers)])
        first = self._finished([items[:WHOLE_ANSWERS] for items in waiting])
        more = self._finished(
            [items[WHOLE_ANSWERS : _affordable(done)] for items, done in zip(waiting, first, strict=True)]
        )
        return [task.whole_answers or one + other for task, one, other in zip(tasks, first, more, strict=True)]

    def can_go_on(self, item: Item, row: ScoredRow, most: int) -> bool:
        """Whether the old model's answer in `row` was cut, and a limit of `most` tokens would let it write more."""
        writer, model = self.scorer.objective.writer, self.scorer.model
        if writer is None or item.is_scored or writer.answer_room(row, most or 1) <= len(row.answer_ids):
            return False
        settings = generation_settings(model.generation_config)
        return is_cut(row.answer_ids, writer.answer_room(row), writer.stop_ids(model), settings)

    def _finished(self, prompts: list[list[Item]]) -> list[list[Item]]:
        most = self.args.whole_answer_tokens
        requests = [Request(items, True, True, max_new_tokens=most, greedy=True) for items in prompts]
        return [
            [replace(item, row=row) for item, row in zip(items, rows, strict=True)]
            for items, rows in zip(prompts, self.scores(requests, "Old model, whole answers"), strict=True)
        ]

    def held_out_request(self, task: Task) -> Request:
        # Sampled answers would differ from the new model's by chance.
        are_greedy = task.own_answers and not self.args.generation_kwargs
        return Request(task.eval, task.own_answers, True, 0 if are_greedy else self.args.compared_answers)

    def scores(self, requests: list[Request], description: str) -> list[Sequence[ScoredRow]]:
        """Return each request's scores, from the cache if every process finds them there."""
        view = self.scorer.objective.cache_key(self._sample_losses)
        names = [self._file_name(request, view) for request in requests]
        found = [
            ScoredRows.find(self.folder / name) if (stored := request.stored) is None else stored
            for request, name in zip(requests, names, strict=True)
        ]
        missing = sorted(set(gather_object([index for index, rows in enumerate(found) if rows is None])))
        if missing and fingerprint(self.scorer.model) != self.old_model:
            raise InputError(
                "these settings need more scores of the old model, and its weights have changed. "
                "Make a new trainer from the old model."
            )
        wanted = [requests[index] for index in missing]
        work = sum(len(one.items) * (1 + one.own_answers) + len(self._to_answer(one)) for one in wanted)
        with self.scorer.progress(description, work) as bar:
            # A process that writes nothing still does its share, as `groupby` skips ahead.
            for index, scored in groupby(self._score({i: requests[i] for i in missing}, view, bar), itemgetter(0)):
                if self.scorer.accelerator.is_local_main_process:
                    self.write_folder.mkdir(parents=True, exist_ok=True)
                    cache.write(self.write_folder / names[index], (rows for _, rows in scored))
        self.scorer.accelerator.wait_for_everyone()
        return [
            rows if rows is not None else ScoredRows(self.write_folder / name)
            for rows, name in zip(found, names, strict=True)
        ]

    def _sample_losses(self) -> list[float]:
        rows = [item.row for item in self.inputs.target.items[:4] + [task.repair[0] for task in self.inputs.tasks[:4]]]
        return self.scorer.score(rows, lambda _, output: output.losses.mean().item(), self.scorer.progress("", 0))

    def _file_name(self, request: Request, view: object) -> str:
        answered = len(request.items) if request.own_answers else sorted(self._to_answer(request))
        accelerator = self.scorer.accelerator
        key = [
            self.old_model,
            view,
            request.as_old,
            accelerator.mixed_precision,
            accelerator.device.type,
            rows_digest(request.items),
            request.own_answers,
            request.distributions,
            [answered, *self._generation] if answered else None,
        ]
        if is_sharded(accelerator):  # Each engine has its own way of mixing precisions.
            key.append(accelerator.distributed_type.value)
        if request.own_answers and self.args.generation_kwargs:
            key.append([self.args.generation_kwargs, sorted(self._to_answer(request))])
        if request.max_new_tokens:
            key.append(request.max_new_tokens)
            if self.args.generation_kwargs and not request.greedy:
                key.append("by generation_kwargs")
        return f"v{cache.FORMAT_VERSION}-{digest(key):016x}.arrow"

    @property
    def _generation(self) -> list[object]:
        if (writer := self.scorer.objective.writer) is None:
            return []
        return [self.args.max_new_tokens, self.scorer.objective.max_length, writer.stop_ids(self.scorer.model)]

    def _store(self, view: object, decoding: dict | None) -> AnswerStore:
        """Return the store of generated answers. Its key omits the engine, so a sharded run reuses `prepare`'s."""
        device = [self.scorer.accelerator.mixed_precision, self.scorer.accelerator.device.type]
        return AnswerStore(self.folder, self.write_folder, [self.old_model, view, device, self._generation, decoding])

    def _decoding(self, request: Request) -> dict[str, Any] | None:
        settings = {} if request.greedy else dict(self.args.generation_kwargs or {})
        if request.max_new_tokens:
            settings["max_new_tokens"] = request.max_new_tokens
        return settings or None

    def _to_answer(self, request: Request) -> set[int]:
        return set(distinct_prompts(request.items, request.answered))

    def _score(self, requests: dict[int, Request], view: object, bar: tqdm) -> Iterator[tuple[int, list[ScoredRow]]]:
        """Yield each request's number with its rows, a chunk at a time."""
        pieces = (
            _Piece(number, request, indices, to_answer)
            for number, request in requests.items()
            for to_answer in [self._to_answer(request)]
            for indices in list(chunks(list(range(len(request.items))), CHUNK_ROWS)) or [[]]
        )
        for _, alike in groupby(pieces, lambda piece: (piece.request.as_old, self._decoding(piece.request))):
            for bundle in self.scorer.bundles(alike, lambda piece: len(piece.indices)):
                scored = iter(self._score_bundle(bundle, view, bar))
                yield from ((piece.number, list(islice(scored, len(piece.indices)))) for piece in bundle)

    def _score_bundle(self, bundle: list[_Piece], view: object, bar: tqdm) -> list[ScoredRow]:
        places = [(owner, index) for owner, piece in enumerate(bundle) for index in piece.indices]
        owners, requests = [owner for owner, _ in places], [bundle[owner].request for owner, _ in places]
        rows = [bundle[owner].request.items[index].row for owner, index in places]

        def answer(asked: list[int], decoding: dict | None) -> dict[int, list[int]]:
            prompts, own = [rows[i] for i in asked], [owners[i] for i in asked]
            return dict(
                zip(asked, self.scorer.answer(prompts, bar, own, decoding, self._store(view, decoding)), strict=True)
            )

        answers = answer([i for i, (owner, index) in enumerate(places) if index in bundle[owner].to_answer], None)
        unanswered = [position for position, request in enumerate(requests) if request.own_answers]
        for position, ids in answer(unanswered, self._decoding(bundle[0].request)).items():
            rows[position] = rows[position].with_answer(ids)

        def measure(position: int, output: Output) -> _Numbers:
            return _numbers(output, requests[position].distributions)

        measured = self.scorer.score(rows, measure, bar, bundle[0].request.as_old, owners)
        return [_scored(rows[position], numbers, answers.get(position)) for position, numbers in enumerate(measured)]


def _affordable(answered: list[Item]) -> int:
    """Return how many answers of this length fit in `WHOLE_TOKENS`, or 0 if too few to be worth another batch."""
    count = WHOLE_TOKENS * len(answered) // max(sum(len(item.row.answer_ids) for item in answered), 1)
    return count if count >= 2 * WHOLE_ANSWERS else 0


def _numbers(output: Output, distributions: bool) -> _Numbers:
    tensors = {"token_losses": output.losses.float()}
    if distributions and output.log_probs is not None:
        classes, log_probs = output.top()
        tensors |= {"top_classes": classes.int(), "top_log_probs": log_probs.float()}
    return output.entropy(), {name: values.cpu().numpy().tobytes() for name, values in tensors.items()}


def _scored(row: Row, numbers: _Numbers, answer: list[int] | None) -> ScoredRow:
    entropy, fields = numbers
    arrays = {
        name: np.frombuffer(data, np.int32 if name == "top_classes" else np.float32) for name, data in fields.items()
    }
    old_answer = None if answer is None else np.array(answer, dtype=np.int32)
    return ScoredRow(row.input_ids, row.labels, entropy=entropy, old_answer=old_answer, payload=row.payload, **arrays)
