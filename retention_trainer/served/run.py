"""`ServedRun`: a check whose new model is a server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ..config import RetentionConfig
from ..errors import InputError, located
from ..evaluation.benchmarks.answers import WrittenAnswers
from ..evaluation.benchmarks.base import Benchmark
from ..evaluation.benchmarks.runner import Runner
from ..evaluation.metrics import Prediction
from ..evaluation.outputs import ComparedAnswer, HeldOutOutputs
from ..evaluation.provenance import provenance
from ..evaluation.report import Report
from ..modeling.loading import ModelSource
from ..objectives.rows import Row, ScoredRow
from ..reference.requests import Request
from ..reference.scorer import Scorer
from ..reference.scores import Reference
from ..report.results import ModelRecord
from ..run import Run, RunData
from ..text import listed
from .client import Server
from .faults import context_limit, faults
from .prompts import Prompt, can_be_asked
from .readings import reading
from .transcripts import Transcriber, Transcript, calls_of


class ServedRun(Run):
    """Judges the server at `url` by its answers, which the local old model scores. The constructor sends nothing."""

    _transcriber: Transcriber

    def __init__(self, old: ModelSource, args: RetentionConfig, data: RunData, url: str) -> None:
        self.server = Server(url, args)
        if args.world_size > 1:
            raise InputError(f"{url}: one process asks a server. Run check without a launcher.")
        super().__init__(old, args, data, will_train=False)
        if self.objective.writer is None or self.objective.is_encoder_decoder:
            raise InputError(f"{url}: only a causal language model is judged on a server. Give its folder as --new.")
        for task in self.inputs.tasks:
            if not all(can_be_asked(item.example) for item in task.held_out):
                raise InputError(
                    f'task "{task.name}": a server can only answer prompts of text, and it has other rows. Give '
                    "prompts, as in --protect.old prompts.jsonl, or judge the model's files."
                )
        benchmarks = self.evaluator.benchmarks
        self._left_out = [one.name for one in benchmarks.all if not one.can_be_served]
        benchmarks.all = [one for one in benchmarks.all if one.can_be_served]
        if not self.inputs.tasks and not benchmarks.all:
            raise InputError(f"{url}: a server takes only benchmarks with written answers. Add one, or a task.")
        self._is_connected = False
        self._context_limit: int | None = None
        #: Every answer so far, by its prompt and its room.
        self._transcripts: dict[tuple[bytes, int], Transcript] = {}

    def describe(self) -> str:
        """Return a line for the dry run."""
        skipped = f" It cannot take these benchmarks: {listed(self._left_out)}." if self._left_out else ""
        most = self.args.max_concurrent_requests
        return f"{self.server.url} would be asked every held-out prompt, {most} at once. Nothing was sent.{skipped}"

    def connect(self) -> None:
        """Try the server, and the length of its context, before the old model's long work."""
        if self._is_connected:
            return
        examples = [item.example for task in self.inputs.tasks for item in task.held_out if item.example]
        examples += [one for benchmark in self.evaluator.benchmarks.all for one in _examples(benchmark)]
        prompts = [Prompt.of(example, self.objective) for example in examples]
        with located(self.server.url):
            longest = max(prompts, key=lambda prompt: len(prompt.row), default=None)
            self._context_limit = context_limit(self.server, longest, self.objective)
        self._is_connected = True

    def judge(self, *_: Any, **__: Any) -> Report:
        self.connect()
        evaluator, writer = self.evaluator, self.objective.writer
        assert writer is not None
        with self.reference() as reference:
            old = reference.held_out()
            evaluator.benchmarks.run_old(reference)
            stops = list(dict.fromkeys([*writer.end_ids, *writer.stop_ids(reference.scorer.model)]))
            self._transcriber = Transcriber(self.objective, stops)
            blank = HeldOutOutputs(self.objective, [], [], end_ids=stops, generation=(old.generation or {}, {}))
            outputs, target = evaluator.old_side(blank, old)
            # With no loss to measure, the target needs only the rows of its metric.
            asked = [index for index in target.asked if can_be_asked(target.items[index].example)]
            target = blank.on([target.items[i] for i in asked], [target.rows[i] for i in asked], len(asked))
            self._fill([*outputs, *(one.whole for one in outputs if one.whole), target], reference)
            runner_for = partial(self._runner, reference.scorer)
            benchmarks = evaluator.benchmarks.judge(reference.scorer, evaluator.alpha, runner_for=runner_for)
        transcripts = list(self._transcripts.values())
        served = ModelRecord(f"{self.server.model} at {self.server.url}")
        return replace(
            report := evaluator.verdict(outputs, target, benchmarks),
            loaded=self.notes(),
            faults=faults(transcripts, self._context_limit, self._transcriber),
            unmeasured=self._unmeasured(report, transcripts),
            provenance=provenance(evaluator, self.data, self.old, served),
        )

    def ask(
        self, prompts: list[Prompt], rooms: list[int], old: list[list[int]], scorer: Scorer, about: str
    ) -> list[Transcript]:
        """Return the server's answer to each prompt. `old` has the answers whose tokens it may share."""
        with located(self.server.url), scorer.progress(f"Server, {about}", len(prompts)) as bar:
            replies = self.server.replies(prompts, rooms, bar)
            found = list(map(self._transcriber.transcript, prompts, replies, rooms, old))
        self._transcripts |= {(one.prompt.row.input_ids.tobytes(), one.room): one for one in found}
        return found

    def _fill(self, parts: list[HeldOutOutputs], reference: Reference) -> None:
        """Fill in the server's side. Each row then stands for the server's answer, as the old model scores it."""
        writer = self.objective.writer
        assert writer is not None
        places = [(part, index) for part in parts for index in range(len(part.items))]
        items, rows = [part.items[i] for part, i in places], [part.rows[i] for part, i in places]
        prompts = [Prompt.of(item.example, self.objective) for item in items if item.example]
        limits = (part.decoding.get("max_new_tokens") for part, _ in places)
        rooms = [writer.answer_room(prompt.row, most) for prompt, most in zip(prompts, limits, strict=True)]
        old = [_old_answer(row)[:room] for row, room in zip(rows, rooms, strict=True)]
        found = self.ask(prompts, rooms, old, reference.scorer, "held-out rows")

        written = [one.prompt.row.with_answer(one.ids) for one in found]
        changed = [n for n, row in enumerate(rows) if not np.array_equal(row.labels, written[n].labels)]
        request = Request([replace(items[n], row=written[n]) for n in changed], distributions=True)
        scored = dict(zip(changed, *reference.scores([request], "Old model, the server's answers"), strict=True))
        answered = [replace(scored.get(n, row), old_answer=np.array(old[n], np.int32)) for n, row in enumerate(rows)]
        numbers = iter(range(len(places)))
        for part in parts:
            own = list(islice(numbers, len(part.items)))
            part.rows = [answered[n] for n in own]
            part.readings = [reading(rows[n], answered[n], found[n], self._transcriber) for n in own]
            for index in part.asked:
                _compare(part, index, rows[own[index]], found[own[index]])

    def _runner(self, scorer: Scorer, benchmark: Benchmark) -> Runner:
        prompts = [Prompt.of(example, self.objective) for example in _examples(benchmark)]
        return _ServedRunner(scorer, benchmark.name, run=self, prompts=prompts)

    def _unmeasured(self, report: Report, transcripts: list[Transcript]) -> list[str]:
        lines = ["The loss, and mistakes that only sampling makes: a server scores no given text."]
        if any(task.kl is None for task in report.tasks if not task.is_benchmark):
            lines.append("The KL, and flips where the old model was not sure: those need log-probabilities.")
        if not all(one.reply.prompt_tokens for one in transcripts):
            lines.append("Whether its template and context are right: that needs its counts of tokens, in usage.")
        if self._left_out:
            lines.append(f"Benchmarks that need more than a greedy answer, such as choices: {listed(self._left_out)}.")
        return lines


@dataclass(kw_only=True)
class _ServedRunner(Runner):
    """Has the server write a benchmark's answers. Without `prompts`, it continues each row's text."""

    run: ServedRun
    prompts: list[Prompt]

    def answers(self, rows: Sequence[Row], decoding: dict[str, Any]) -> list[list[int]]:
        writer, decode = self.scorer.objective.writer, self.scorer.objective.tokenizer.decode
        assert writer is not None
        prompts = self.prompts or [
            Prompt(f"prompt {number}", row, {"prompt": decode(row.prompt_ids, skip_special_tokens=True)})
            for number, row in enumerate(rows, 1)
        ]
        rooms = [writer.answer_room(row, decoding["max_new_tokens"]) for row in rows]
        return [one.ids for one in self.run.ask(prompts, rooms, [[]] * len(rows), self.scorer, repr(self.name))]


def _examples(benchmark: Benchmark) -> list[Any]:
    return benchmark.examples if isinstance(benchmark, WrittenAnswers) else []


def _old_answer(row: ScoredRow) -> list[int]:
    return row.answer_ids if row.old_answer is None else row.old_answer.tolist()


def _compare(part: HeldOutOutputs, index: int, row: ScoredRow, found: Transcript) -> None:
    """Add both models' answers to a row, for the metric and the checks."""
    item, writer = part.items[index], part.objective.writer
    assert writer is not None
    expected, old, new = map(writer.decode, (row.answer_ids[: found.room], found.old, found.ids))
    before, after = (
        writer.as_written(found.prompt.row, ids, part.end_ids, item.question, item.tools)
        for ids in (found.old, found.ids)
    )
    after.has_stopped = found.has_stopped
    if "tools" in found.prompt.body and found.reply.has_stopped:  # A client gets only the calls that the server found.
        after.parsed_calls = calls_of(found.reply)
    part.predictions[index] = Prediction(item.group, item.given_answer or expected, old, new)
    answers = (before, after), row, found.room, (found.old, found.ids)
    part.answers.append(ComparedAnswer(before.question, expected, old, new, *answers))
