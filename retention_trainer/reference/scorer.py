"""Running a model over many rows without gradients, with the batches shared out among the processes."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby, zip_longest
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, gather_object
from tqdm.auto import tqdm

from ..modeling.devices import batch_factor
from ..modeling.distributed import is_sharded, reshard
from ..modeling.modes import eval_mode
from ..modeling.replicas import Pass, replica_devices, spread
from ..modeling.weights import precision
from ..objectives.base import Objective
from ..objectives.capabilities import WritesAnswers
from ..objectives.chat.answer import is_stuck
from ..objectives.generative.recording import joined
from ..objectives.rows import Output, Row
from .answers import AnswerStore
from .batches import batches_by_length, chunks, halving

T = TypeVar("T")
#: Long greedy answers are written in rounds: this many tokens first, and then as many as they have so far.
FIRST_ROUND_TOKENS = 128


class Scorer:
    """Scores and answers rows without gradients. Every process makes the same calls, and gets every result.

    Batches are formed before they are shared out, so the results do not depend on the number of processes. Rows of
    different `owners` never share a batch, so a task's results do not depend on what is read with it.
    """

    def __init__(self, model: Any, objective: Objective, accelerator: Accelerator) -> None:
        self.model, self.objective, self.accelerator = model, objective, accelerator

    @property
    def precision(self) -> str:
        return precision(self.model, self.accelerator.mixed_precision)

    @property
    def scores_as_it_writes(self) -> bool:
        """Whether an answer's scores are taken from its writing. Only in float32 do they round as a pass would.

        On an accelerator, that pass costs little beside the writing.
        """
        return self.accelerator.device.type == "cpu" and self.precision == "float32"

    def spread(self, passes: Sequence[Pass]) -> list[torch.Tensor]:
        """Run this process's passes of a step, on all of its devices if the objective needs only the model there."""
        devices = replica_devices(self.model, self.objective.args) if self.objective.can_be_sharded else []
        return spread(passes, self.model, devices)

    def progress(self, description: str, total: int) -> tqdm:
        hidden = self.objective.args.disable_tqdm or not self.accelerator.is_local_main_process or not total
        return tqdm(desc=description, total=total, unit="row", disable=hidden, leave=False)

    def score(
        self,
        rows: Sequence[Row],
        measure: Callable[[int, Output], T],
        bar: tqdm,
        as_old: bool = False,
        owners: Sequence[int] = (),
    ) -> list[T]:
        """Return `measure(row number, output)` for each row.

        `measure` should return Python's own numbers or bytes. Each tensor or array that is kept leaves small blocks
        among the freed logits, whose memory the allocator then cannot join and reuse: the heap grows with the rows.
        """

        def run(batch: list[int]) -> list[T]:
            outputs = self.objective.forward(self.model, [rows[index] for index in batch], as_old)
            return [measure(index, output) for index, output in zip(batch, outputs, strict=True)]

        batches = batches_by_length(list(map(len, rows)), owners, self.objective.scoring_batch_size)
        results = self.run_batches(run, batches, bar)
        return [results[index] for index in range(len(rows))]

    def answer(
        self,
        rows: Sequence[Row],
        bar: tqdm,
        owners: Sequence[int] = (),
        decoding: dict[str, Any] | None = None,
        store: AnswerStore | None = None,
        starts: Sequence[list[int]] = (),
    ) -> list[list[int]]:
        """Return the model's answer to each row's prompt. Batches that every process finds in `store` are skipped.

        `starts` has what is known of each greedy answer. It is not written again, if the model can go on from it.
        """
        if (writer := self.objective.writer) is None or not rows:
            return []
        if not owners and writer.can_continue(self.model, decoding):
            return self._in_rounds(writer, rows, bar, decoding or {}, store, list(starts or [[] for _ in rows]))
        return self._answers(writer, rows, bar, owners, decoding, store)

    def _in_rounds(
        self,
        writer: WritesAnswers,
        rows: Sequence[Row],
        bar: tqdm,
        decoding: dict[str, Any],
        store: AnswerStore | None,
        answers: list[list[int]],
    ) -> list[list[int]]:
        """Batch the unfinished answers anew after each round. Otherwise one long answer keeps its batch running."""
        most, stops = decoding.get("max_new_tokens") or self.objective.args.max_new_tokens, writer.stop_ids(self.model)
        unfinished, end = list(range(len(rows))), 0
        bar.total -= len(rows)
        while unfinished:
            end = min(2 * end or FIRST_ROUND_TOKENS, most)
            due = [i for i in unfinished if len(answers[i]) < end]
            prompts = [Row.from_mask(ids := rows[i].prompt_ids + answers[i], [False] * len(ids)) for i in due]
            rooms, bar.total = [end - len(answers[i]) for i in due], bar.total + len(due)
            settings = decoding | {"max_new_tokens": max(rooms, default=0)}
            for index, ids in zip(due, self._answers(writer, prompts, bar, (), settings, store, rooms), strict=True):
                answers[index] = joined(answers[index], ids)
            unfinished = [
                i
                for i in unfinished
                if answers[i][-1] not in stops
                and len(answers[i]) < writer.answer_room(rows[i], most)
                and not (len(answers[i]) == end and is_stuck(answers[i]))
            ]
        return answers

    def _answers(
        self,
        writer: WritesAnswers,
        rows: Sequence[Row],
        bar: tqdm,
        owners: Sequence[int],
        decoding: dict[str, Any] | None,
        store: AnswerStore | None,
        rooms: Sequence[int] = (),
    ) -> list[list[int]]:
        """Return the answers. `rooms` has the most tokens that each needs, if that is fewer than `decoding` allows."""
        most = (decoding or {}).get("max_new_tokens")
        kinds = list(zip_longest((writer.batch_room(row, most) for row in rows), owners))
        batches = batches_by_length(
            [row.answer_start for row in rows], kinds, self.objective.args.generation_batch_size
        )
        found = [store and store.find([rows[i] for i in batch]) for batch in batches]
        missing = sorted(set(gather_object([number for number, answers in enumerate(found) if not answers])))
        results: dict[int, list[int]] = {}
        for number in set(range(len(batches))).difference(missing):
            results.update(zip(batches[number], found[number] or (), strict=True))
        bar.total -= len(results)  # Stored answers would skew the estimate of the time left.

        # The store knows answers by their batch, which therefore has to be the same on any device.
        factor, by_first = self._batch_factor(), {batches[number][0]: batches[number] for number in missing}
        alike = (list(own) for _, own in groupby(by_first.values(), lambda batch: kinds[batch[0]]))
        together = [list(chain(*some)) for own in alike for some in chunks(own, factor)]

        def keep(batch: list[int], answers: list[list[int]]) -> None:
            results.update(zip(batch, answers, strict=True))
            for part in filter(None, map(by_first.get, batch)):
                if store and self.accelerator.is_local_main_process:
                    store.write([rows[i] for i in part], [results[i] for i in part])

        def run(batch: list[int]) -> list[list[int]]:
            needed = {"max_new_tokens": max(rooms[i] for i in batch)} if rooms else {}
            answers = writer.generate(self.model, [rows[i] for i in batch], (decoding or {}) | needed)
            for index, ids in zip(batch, answers, strict=True):
                if rooms:
                    del ids[rooms[index] :]
            return answers

        self.run_batches(run, together, bar, keep)
        return [results[index] for index in range(len(rows))]

    def _batch_factor(self) -> int:
        """Return how many batches of answers run as one. Under sharding, one that is too large cannot be halved."""
        if is_sharded(self.accelerator):
            return 1
        return min(gather_object([batch_factor(self.objective.args, self.accelerator.device)]))

    def run_batches(
        self,
        run: Callable[[list[int]], list[T]],
        batches: list[list[int]],
        bar: tqdm,
        keep: Callable[[list[int], list[T]], None] = lambda *_: None,
    ) -> dict[int, T]:
        """Return what `run` gives for each row number of `batches`."""
        results: dict[int, T] = {}
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        # Under sharding a pass is a collective, which one process cannot repeat alone.
        run = run if is_sharded(self.accelerator) else halving(run)
        # Autocast's cache would hold a second copy of every weight that is not frozen.
        with torch.no_grad(), eval_mode(self.model), self.accelerator.autocast(AutocastKwargs(cache_enabled=False)):
            for one_each in chunks(batches, processes):
                mine = [run(one_each[rank])] if rank < len(one_each) else []
                if not mine and is_sharded(self.accelerator):
                    run(one_each[-1][:1])
                for batch, values in zip(one_each, gather_object(mine), strict=True):
                    results.update(zip(batch, values, strict=True))
                    keep(batch, values)
                bar.update(sum(map(len, one_each)))
        reshard(self.model)
        return results
