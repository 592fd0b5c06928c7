"""What the old model did: its answers, losses and distributions, computed once so that it need not stay in memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from ..data.examples import digest
from ..errors import InputError
from ..modeling.differences import generation_settings
from ..modeling.distributed import is_sharded
from ..modeling.weights import fingerprint
from ..objectives.rows import ScoredRow
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task, distinct_prompts, rows_digest
from . import cache
from .answers import AnswerStore, is_cut
from .batches import apart_and_joined
from .cache import ScoredRows, Span
from .requests import Decoding, Request, RequestRunner
from .review import review_answers
from .scorer import Scorer
from .steadiness import require_steady_loss

#: How many of a task's answers that `max_new_tokens` cuts are followed to their end.
WHOLE_ANSWERS = 16
#: If the finished answers are short, more than `WHOLE_ANSWERS` are followed, up to about this many tokens a task.
WHOLE_TOKENS = 4096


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


@dataclass
class _File:
    """A file of the cache, and the `numbers` of the requests whose rows it holds, in order."""

    name: str
    numbers: list[int]

    def split(self, rows: ScoredRows, requests: list[Request]) -> dict[int, Sequence[ScoredRow]]:
        ends = accumulate((len(requests[number].items) for number in self.numbers), initial=0)
        return {number: Span(rows, range(*span)) for number, span in zip(self.numbers, pairwise(ends), strict=True)}


class Reference:
    """The old model's scores.

    Args:
        scorer: Holds the model, which needs the old weights only for what the cache lacks.
        inputs: The run's data.
        old_model: The old model's fingerprint.
        scratch: Where to write what the cache lacks, if the cache is to be left as it is.
        hides_adapter: Whether the old model is the scorer's with its adapter switched off.
    """

    def __init__(
        self, scorer: Scorer, inputs: Inputs, old_model: str, scratch: Path | None = None, hides_adapter: bool = False
    ) -> None:
        self.scorer, self.inputs, self.args = scorer, inputs, scorer.objective.args
        self.folder = self.args.cache_folder
        self.write_folder = scratch or self.folder
        self.old_model, self.hides_adapter = old_model, hides_adapter

    def held_out(self, reviews: bool = True) -> HeldOut:
        """Return the scores that the verdict needs. With `reviews`, warn of what they show about the tasks."""
        tasks = self.inputs.tasks
        if self.scorer.objective.has_users_loss:
            require_steady_loss(self.scorer, tasks + self.inputs.learnt)
        requests = [self.held_out_request(task) for task in tasks]
        scores = self.scores(requests, "Old model, held-out rows")
        of_target = Request(self.inputs.target.items, False, True, self.inputs.target.answer_count, as_old=False)
        (target,) = self.scores([of_target], "Old model, the target's rows")
        if reviews:
            review_answers(tasks, [task.eval for task in tasks], scores, self.scorer, self.inputs.warnings)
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
        found, missing = self._look_up(requests, view)
        if missing and not self.hides_adapter and fingerprint(self.scorer.model) != self.old_model:
            raise InputError(
                "these settings need more scores of the old model, and its weights have changed. "
                "Make a new trainer from the old model."
            )
        work = sum(requests[number].work for file in missing for number in file.numbers)
        with (
            self.scorer.progress(description, work) as bar,
            self.scorer.model.disable_adapter() if missing and self.hides_adapter else nullcontext(),
        ):
            self._write(missing, requests, RequestRunner(self.scorer, partial(self._store, view), bar))
        self.scorer.accelerator.wait_for_everyone()
        for file in missing:
            found |= file.split(ScoredRows(self.write_folder / file.name), requests)
        return [found[number] for number in range(len(requests))]

    def has(self, requests: list[Request]) -> bool:
        """Whether `scores` would compute nothing."""
        return not self._look_up(requests, self.scorer.objective.cache_key(self._sample_losses))[1]

    def _look_up(self, requests: list[Request], view: object) -> tuple[dict[int, Sequence[ScoredRow]], list[_File]]:
        """Return the scores that there are, by their request's number, and the files that would hold the others."""
        found: dict[int, Sequence[ScoredRow]] = {}
        for number, request in enumerate(requests):
            if (stored := request.stored) is not None:
                found[number] = stored

        def lacking(files: list[_File]) -> list[_File]:
            opened = [self._open(file.name) for file in files]
            absent = set(gather_object([index for index, rows in enumerate(opened) if rows is None]))
            for index, (file, rows) in enumerate(zip(files, opened, strict=True)):
                found.update(file.split(rows, requests) if rows is not None and index not in absent else {})
            return [files[index] for index in sorted(absent)]

        generation, wanted = self._generation, (number for number in range(len(requests)) if number not in found)
        missing = lacking([_File(self._file_name(requests[number], view, generation), [number]) for number in wanted])
        apart, joined = apart_and_joined(missing, lambda file: len(requests[file.numbers[0]].items))
        shared = _File(_name([file.name for file in joined]), [file.numbers[0] for file in joined])
        return found, apart + lacking([shared] if joined else [])

    def _open(self, name: str) -> ScoredRows | None:
        rows = ScoredRows.find(self.folder / name)
        return ScoredRows.find(self.write_folder / name) if rows is None and self.write_folder != self.folder else rows

    def _write(self, files: list[_File], requests: list[Request], runner: RequestRunner) -> None:
        for is_shared, alike in groupby(files, lambda file: len(file.numbers) > 1):
            names, numbers = zip(*((file.name, number) for file in alike for number in file.numbers), strict=True)
            scored = runner.run([requests[number] for number in numbers], share_batches=is_shared)
            # A process that writes nothing still does its share, as `groupby` skips ahead.
            for name, parts in groupby(_by_file(scored, names), itemgetter(0)):
                if self.scorer.accelerator.is_local_main_process:
                    self.write_folder.mkdir(parents=True, exist_ok=True)
                    cache.write(self.write_folder / name, (rows for _, rows in parts))

    def _sample_losses(self) -> list[float]:
        rows = [item.row for item in self.inputs.target.items[:4] + [task.repair[0] for task in self.inputs.tasks[:4]]]
        return self.scorer.score(rows, lambda _, output: output.losses.mean().item(), self.scorer.progress("", 0))

    def _file_name(self, request: Request, view: object, generation: list[object]) -> str:
        answered = len(request.items) if request.own_answers else sorted(request.to_answer)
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
            [answered, *generation] if answered else None,
        ]
        if is_sharded(accelerator):  # Each engine has its own way of mixing precisions.
            key.append(accelerator.distributed_type.value)
        if request.own_answers and self.args.generation_kwargs:
            key.append([self.args.generation_kwargs, sorted(request.to_answer)])
        if request.max_new_tokens:
            key.append(request.max_new_tokens)
            if self.args.generation_kwargs and not request.greedy:
                key.append("by generation_kwargs")
        return _name(key)

    @property
    def _generation(self) -> list[object]:
        if (writer := self.scorer.objective.writer) is None:
            return []
        return [self.args.max_new_tokens, self.scorer.objective.max_length, writer.stop_ids(self.scorer.model)]

    def _store(self, view: object, decoding: Decoding) -> AnswerStore:
        """Return the store of generated answers. Its key omits the engine, so a sharded run reuses `prepare`'s."""
        device = [self.scorer.accelerator.mixed_precision, self.scorer.accelerator.device.type]
        return AnswerStore(self.folder, self.write_folder, [self.old_model, view, device, self._generation, decoding])


def _affordable(answered: list[Item]) -> int:
    """Return how many answers of this length fit in `WHOLE_TOKENS`, or 0 if too few to be worth another batch."""
    count = WHOLE_TOKENS * len(answered) // max(sum(len(item.row.answer_ids) for item in answered), 1)
    return count if count >= 2 * WHOLE_ANSWERS else 0


def _name(key: object) -> str:
    return f"v{cache.FORMAT_VERSION}-{digest(key):016x}.arrow"


def _by_file(
    scored: Iterable[list[tuple[int, list[ScoredRow]]]], names: Sequence[str]
) -> Iterator[tuple[str, list[ScoredRow]]]:
    """Yield each bundle's rows for each file. `names` has the file of each request."""
    for bundle in scored:
        for name, parts in groupby(bundle, lambda part: names[part[0]]):
            yield name, [row for _, rows in parts for row in rows]
