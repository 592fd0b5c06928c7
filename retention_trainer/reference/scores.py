"""What the old model did: its answers, losses and distributions, computed once so that it need not stay in memory."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from ..data.examples import digest
from ..errors import InputError
from ..migrations import cached_by_set
from ..modeling.distributed import is_sharded
from ..modeling.generation import generation_settings
from ..modeling.weights import fingerprint
from ..objectives.chat.answer import is_stuck
from ..objectives.rows import ScoredRow
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task, distinct_prompts
from .answers import AnswerStore, is_cut
from .cache import RowCache, ScoredRows
from .own_labels import label_protected_rows
from .requests import Decoding, Piece, Request, RequestRunner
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
        self._caches: dict[int, RowCache] = {}
        label_protected_rows(inputs, self.scores)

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
            review_answers(tasks, [task.held_out for task in tasks], scores, self.scorer, self.inputs.warnings)
        generation = self.scorer.objective.writer and generation_settings(self.scorer.model.generation_config)
        return HeldOut(target, scores, self.scorer.precision, self.whole_answers(tasks, scores), generation or None)

    def whole_answers(self, tasks: list[Task], held_out: Sequence[Sequence[ScoredRow]]) -> list[list[Item]]:
        """Have the old model finish a few of each task's held-out answers that `max_new_tokens` cut short."""
        waiting = []
        for task, rows in zip(tasks, held_out, strict=True):
            pairs = zip(task.held_out, rows, strict=True) if task.own_answers else ()
            cut = [item for item, row in pairs if self.can_go_on(item, row, self.args.whole_answer_tokens)]
            waiting.append([cut[index] for index in distinct_prompts(cut, self.args.compared_answers)])
        first = self._finished([items[:WHOLE_ANSWERS] for items in waiting])
        counts = [_affordable(done, self.args.whole_answer_tokens) for done in first]
        more = self._finished([items[WHOLE_ANSWERS:count] for items, count in zip(waiting, counts, strict=True)])
        return [task.whole_answers or one + other for task, one, other in zip(tasks, first, more, strict=True)]

    def can_go_on(self, item: Item, row: ScoredRow, most: int) -> bool:
        """Whether the old model's answer in `row` was cut, and a limit of `most` tokens would let it write more."""
        writer, model = self.scorer.objective.writer, self.scorer.model
        # A sampled text has no end that matters more than its start, and one that is stuck has none at all.
        if row.seed is not None or is_stuck(row.answer_ids):
            return False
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
        return Request(task.held_out, task.own_answers, True, 0 if are_greedy else self.args.compared_answers)

    def scores(self, requests: list[Request], description: str) -> list[Sequence[ScoredRow]]:
        """Return each request's scores. The old model runs on the rows that some process finds in no cache."""
        view = self.scorer.objective.cache_key(self._sample_losses)
        cache = self._cache(view)
        found, keys, missing = self._look_up(requests, view)
        if missing and not self.hides_adapter and fingerprint(self.scorer.model) != self.old_model:
            raise InputError(
                "these settings need more scores of the old model, and its weights have changed. "
                "Make a new trainer from the old model."
            )
        with (
            self.scorer.progress(description, sum(piece.work for piece in missing)) as bar,
            self.scorer.model.disable_adapter() if missing and self.hides_adapter else nullcontext(),
        ):
            for bundle in RequestRunner(self.scorer, partial(self._store, view), bar).run(missing):
                if self.scorer.accelerator.is_local_main_process:
                    cache.add(*bundle)
        self.scorer.accelerator.wait_for_everyone()
        cache.refresh()
        found |= dict(zip(keys, cache.rows(list(keys.values())), strict=True))
        return [found[number] for number in range(len(requests))]

    def has(self, requests: list[Request]) -> bool:
        """Whether `scores` would compute nothing."""
        return not self._look_up(requests, self.scorer.objective.cache_key(self._sample_losses))[-1]

    def _look_up(
        self, requests: list[Request], view: object
    ) -> tuple[dict[int, Sequence[ScoredRow]], dict[int, list[int]], list[Piece]]:
        """Return, by request, the scores that are stored whole and the other rows' keys; and the rows to score."""
        found: dict[int, Sequence[ScoredRow]] = {
            number: stored for number, request in enumerate(requests) if (stored := request.stored) is not None
        }
        waiting = {number: request for number, request in enumerate(requests) if number not in found}
        found |= cached_by_set(self, waiting, view, self._generation, ScoredRows.find)
        settings = self._generation, self.args.generation_kwargs
        keys = {number: request.keys(*settings) for number, request in waiting.items() if number not in found}
        cache, missing = self._cache(view), []
        absent = set(gather_object(cache.lacks([key for own in keys.values() for key in own])))
        for number, own in keys.items():
            if indices := [index for index, key in enumerate(own) if key in absent]:
                missing.append(Piece(requests[number], indices, [own[index] for index in indices]))
                absent.difference_update(own)  # Another request may have the same rows.
        return found, keys, missing

    def _cache(self, view: object) -> RowCache:
        accelerator = self.scorer.accelerator
        # Each sharding engine has its own way of mixing precisions.
        engine = accelerator.distributed_type.value if is_sharded(accelerator) else None
        key = digest([self.old_model, view, accelerator.mixed_precision, accelerator.device.type, engine])
        if key not in self._caches:
            name = getattr(self.scorer.model, "name_or_path", "")
            self._caches[key] = RowCache([self.folder, self.write_folder], key, name)
        return self._caches[key]

    def _sample_losses(self) -> list[float]:
        firsts = [item for task in self.inputs.tasks[:4] for item in (task.replay or task.held_out)[:1]]
        rows = [item.row for item in self.inputs.target.items[:4] + firsts]
        return self.scorer.score(rows, lambda _, output: output.losses.mean().item(), self.scorer.progress("", 0))

    @property
    def _generation(self) -> list[object]:
        if (writer := self.scorer.objective.writer) is None:
            return []
        model = self.scorer.model
        # Such as `suppress_tokens`. The run has its own lengths, and `Trainer` rewrites the special tokens.
        own = generation_settings(model.generation_config).items()
        shaping = sorted((name, value) for name, value in own if not re.match("max_|(bos|eos|pad)_token_id", name))
        return [self.args.max_new_tokens, self.scorer.objective.max_length, writer.stop_ids(model), shaping]

    def _store(self, view: object, decoding: Decoding) -> AnswerStore:
        """Return the store of generated answers. Its key omits the engine, so a sharded run reuses `prepare`'s."""
        device = [self.scorer.accelerator.mixed_precision, self.scorer.accelerator.device.type]
        return AnswerStore(self.folder, self.write_folder, [self.old_model, view, device, self._generation, decoding])


def _affordable(answered: list[Item], most: int) -> int:
    """Return how many such answers, of up to `most` tokens, fit in `WHOLE_TOKENS`; or 0 if too few for a batch."""
    lengths = [most if is_stuck(ids := item.row.answer_ids) else len(ids) for item in answered]
    count = WHOLE_TOKENS * len(answered) // max(sum(lengths), 1)
    return count if count >= 2 * WHOLE_ANSWERS else 0
