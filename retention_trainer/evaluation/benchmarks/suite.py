"""A run's benchmarks, from the user's settings to their entries in the report."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...config import BenchmarkSettings, benchmark_settings
from ...data.examples import Cells, check_column_map, digest
from ...errors import InputError, located
from ...objectives.base import Objective
from ...reference.scorer import Scorer
from ...reference.scores import Reference
from ...report.results import TaskResult
from ...tasks.inputs import Inputs
from ...tasks.roles import LEAST_ROWS_KEPT
from ..confirming import StockPredictions
from ..metrics import Prediction
from .answers import LabelledRows, WrittenAnswers
from .base import Benchmark
from .choices import COLUMNS, MultipleChoice, has_choices
from .harness import HarnessTask
from .judge import judge_benchmark
from .overlap import trained_on
from .published import Questions, is_yes_or_no
from .runner import Runner, own_random_numbers, read_results, write_results

#: In a stage's folder of what it hands on.
BASELINES_NAME = "benchmarks.json"


@dataclass
class _Baseline:
    """The old model's predictions, and the numbers of the rows that have been trained on since."""

    predictions: list[Any]
    trained: list[int]
    #: Whether it wrote by its own generation settings.
    as_shipped: bool = False


class Benchmarks:
    """A run's benchmarks. The constructor checks them, and needs no weights. Every process makes the same calls."""

    def __init__(self, given: Mapping[str, Any] | None, inputs: Inputs) -> None:
        self.warnings, self.all = inputs.warnings, list[Benchmark]()
        self._baselines: dict[str, _Baseline] = {}
        self._has_earlier_stage = False
        taken = {name for task in inputs.tasks + inputs.learnt for name in (task.name, task.family)}
        for name, settings in benchmark_settings(given).items():
            with located(f'benchmark "{name}"'), own_random_numbers():
                if name in taken:
                    raise InputError("a protected task or a stage has that name too. Rename one.")
                self.all.append(_read(name, settings, inputs.objective))
        questions = [question for benchmark in self.all for question in benchmark.questions]
        self._trained = trained_on(questions, inputs) if questions else set()
        self._keys = {benchmark.name: f"{digest(benchmark.key()):016x}" for benchmark in self.all}
        for benchmark in self.all:
            for message in benchmark.tally.warnings() if benchmark.tally else ():
                self._warn(benchmark, message)
            self._review(benchmark)

    def __len__(self) -> int:
        return len(self.all)

    def _trained_rows(self, benchmark: Benchmark) -> set[int]:
        earlier = self._baselines.get(self._keys[benchmark.name])
        own = {number for number, question in enumerate(benchmark.questions) if question.group in self._trained}
        return own.union(earlier.trained if earlier else ())

    def _review(self, benchmark: Benchmark) -> None:
        questions, trained = benchmark.questions, self._trained_rows(benchmark)
        if trained:
            self._warn(
                benchmark,
                f'{len(trained)} of {len(questions)} rows, such as "{questions[min(trained)].text[:80]}", are also '
                "trained on, and are left out of its score. Remove them from the target and the protected tasks.",
            )
        if len({one.group for number, one in enumerate(questions) if number not in trained}) < LEAST_ROWS_KEPT:
            fix = "Raise its max_rows." if benchmark.is_capped else "Add rows."
            self._warn(benchmark, f"fewer than {LEAST_ROWS_KEPT} distinct rows, so the verdict cannot be kept. {fix}")

    def _warn(self, benchmark: Benchmark, message: str) -> None:
        self.warnings.warn(f'benchmark "{benchmark.name}": {message}')

    def describe(self) -> list[str]:
        """Return a line on each, for the dry run."""
        counts = (len(one.questions) - len(self._trained_rows(one)) for one in self.all)
        return [
            f"Benchmark {one.name}: {n} rows, by {one.metric_name}" for one, n in zip(self.all, counts, strict=True)
        ]

    def run_old(self, reference: Reference, as_shipped: bool | str = False) -> None:
        """Get the old model's predictions, unless they are known. `as_shipped` is as for `judge`."""
        for benchmark in self.all:
            known = self._baselines.get(key := self._keys[benchmark.name])
            if known is None or (as_shipped and benchmark.is_written and not self._has_earlier_stage):
                predictions = _predict(benchmark, Runner(reference.scorer, benchmark.name, reference, as_shipped))
                self._baselines[key] = _Baseline(predictions, [], bool(as_shipped))
                if self._has_earlier_stage:
                    cause = "it is new or has changed since the last stage, so its old model is that stage's."
                    self._warn(benchmark, cause)
            for message in benchmark.warnings(self._baselines[key].predictions):
                self._warn(benchmark, message)

    def judge(
        self,
        scorer: Scorer,
        alpha: float,
        as_shipped: bool | str = False,
        stock: StockPredictions | None = None,
        runner_for: Callable[[Benchmark], Runner] | None = None,
    ) -> list[TaskResult]:
        """Run the new model, after `run_old`.

        `alpha` is the chance of a false "forgot" that each may spend. `as_shipped` has the model write by its own
        generation settings, for when greedy answers will not do. `stock` confirms the predictions of saved models.
        `runner_for` gives what runs the new model, if that is not the scorer's.
        """
        results = []
        for benchmark in self.all:
            baseline = self._baselines[self._keys[benchmark.name]]
            runner = runner_for(benchmark) if runner_for else Runner(scorer, benchmark.name, None, as_shipped)
            old, new = baseline.predictions, _predict(benchmark, runner)
            if stock is not None:
                old = old if self._has_earlier_stage else benchmark.confirmed(old, stock, scorer, is_old=True)
                new = benchmark.confirmed(new, stock, scorer, is_old=False)
            if benchmark.is_written and as_shipped is True and not baseline.as_shipped:
                self._warn(
                    benchmark,
                    "the new model wrote by its own generation settings, which have changed, and the old one did not. "
                    "If the old one samples too, part of any fall is from sampling alone.",
                )
            trained = self._trained_rows(benchmark)
            rows = {
                number: Prediction(question.group, question.expected, old[number], new[number])
                for number, question in enumerate(benchmark.questions)
                if number not in trained
            }
            with own_random_numbers():
                results.append(result := judge_benchmark(benchmark, rows, alpha))
            if result.metric and result.metric.greater_is_better and result.metric.before == 0:
                self._warn(benchmark, "the old model scores 0, so no fall can show. Check its metric and its answers.")
        return results

    def hand_on(self, folder: Path) -> None:
        """Store the old model's predictions for the next stage, which no longer has that model."""
        for benchmark in self.all:
            self._baselines[self._keys[benchmark.name]].trained = sorted(self._trained_rows(benchmark))
        if self._baselines:
            write_results(folder / BASELINES_NAME, {key: asdict(one) for key, one in self._baselines.items()})

    def take_over(self, folder: Path) -> None:
        """Judge against what an earlier stage has handed on."""
        self._has_earlier_stage = True
        if (path := folder / BASELINES_NAME).exists():
            if (stored := read_results(path)) is None:
                raise InputError(f"{path}: it is damaged, or of a later release. Copy it again, or delete it.")
            self._baselines = {key: _Baseline(**one) for key, one in stored.items()}
        for benchmark in self.all:
            self._review(benchmark)


def _predict(benchmark: Benchmark, runner: Runner) -> list[Any]:
    with located(f'benchmark "{benchmark.name}"'), own_random_numbers():
        return benchmark.predict(runner)


def _read(name: str, settings: BenchmarkSettings, objective: Objective) -> Benchmark:
    if objective.writer is None and objective.classifier is None:
        raise InputError("benchmarks are for models that write, or that pick one class. Protect these rows as a task.")
    if settings.harness_task is not None:
        return HarnessTask(name, settings, objective)
    source, columns = Questions(settings.path, "its rows"), settings.columns or {}
    check_column_map({ours: theirs for ours, theirs in columns.items() if not objective.writer or ours not in COLUMNS})
    source.columns = columns
    if objective.writer is None:
        return LabelledRows(name, settings, source, objective)

    def holds(test: Callable[[Cells], bool]) -> Iterator[object]:
        return (row.label for row in source.examples(lambda cells: cells.example(label=test(cells))))

    if not source.is_path and iter(source.rows) is source.rows:
        source.rows = list(source.rows)  # It is read more than once.
    may_be_yes_or_no = settings.metric in (None, "accuracy") and not settings.max_new_tokens
    if next(holds(has_choices)) or (may_be_yes_or_no and all(holds(is_yes_or_no))):
        return MultipleChoice(name, settings, source, objective)
    return WrittenAnswers(name, settings, source, objective)
