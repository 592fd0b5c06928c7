"""Benchmarks whose answers the model writes, and a classifier's labelled rows."""

import re
from collections.abc import Callable
from typing import Any

from ...config import BenchmarkSettings
from ...data.conversations import join_prompt
from ...data.examples import Cells, Example, as_text
from ...data.nested import parsed
from ...data.sources import Source
from ...data.tally import Tally
from ...errors import InputError, located
from ...objectives.base import Objective
from ...objectives.rows import Row
from ...reference.scorer import Scorer
from ...report.results import FlippedRow
from ...tasks.protected import chosen_metric
from ...tasks.task import Item
from ..confirming import MOST_ANSWERS, StockPredictions
from ..final_number import final_number
from ..metrics import load_metric
from .base import Benchmark, Question
from .published import passage_of, prompt_of
from .runner import Runner

#: Room for a worked answer to a GSM8K question.
MAX_NEW_TOKENS = 256
_LAYOUTS = {"messages", "conversations", "prompt", "instruction"}
#: A worked answer as GSM8K writes it, or a number alone.
_SUM = re.compile(r"(?s).*####.*|-?[\d,]*\.?\d+")


class _Examples(Benchmark):
    """Rows in any layout that the objective reads."""

    def __init__(
        self, name: str, settings: BenchmarkSettings, source: Source, read: Callable[[Cells], Example]
    ) -> None:
        super().__init__(name, settings)
        self.tally = Tally(source.label)
        self.examples = self.taken(source.examples(read, tally=self.tally))

    def _use_metric(self, given: Any, objective: Objective, example: list[Any] | None = None) -> None:
        example = example or objective.trial_predictions([])
        self.metric = load_metric(chosen_metric(given, objective.args, objective), objective, example)
        self.metric_name, self.greater_is_better = self.metric.name, self.metric.greater_is_better

    def _encoded(self, encode: Callable[[Example], Row | None]) -> list[Row]:
        rows = []
        for example in self.examples:
            with located(example.place):
                if (row := encode(example)) is None:
                    raise InputError("max_length leaves no room for an answer. Raise it, or remove the row.")
            rows.append(row)
        return rows


class WrittenAnswers(_Examples):
    is_written = can_be_served = True

    def __init__(self, name: str, settings: BenchmarkSettings, source: Source, objective: Objective) -> None:
        assert objective.writer is not None
        has_turns = objective.writer.chat and objective.args.apply_chat_template

        asked: dict[str, str] = {}

        def read(cells: Cells) -> Example:
            row = cells.values
            if "question" in cells.columns or ("question" in row and not row.keys() & _LAYOUTS):
                row["prompt"] = row.pop("question", "")
            if "answers" in row and not row.keys() & {"answer", "completion"}:
                row["answer"] = _first_answer(row.pop("answers"))
            if isinstance(row.get("prompt"), str) and row["prompt"].strip() and (passage := passage_of(cells)):
                asked[cells.place], row["prompt"] = row["prompt"], prompt_of(passage, row["prompt"])
            if "prompt" in row and "answer" in row and ("completion" not in row or "answer" in cells.columns):
                row["completion"] = row.pop("answer")
            example = objective.read_columns(cells)
            if not example.prompt or example.is_unanswered or not example.messages[-1]["content"].strip():
                raise InputError(
                    f'the row needs a question and its answer (found {cells.found}). Give "question" and "answer", or '
                    "name their columns, as in columns: {question: problem, answer: solution}."
                )
            if example.from_strings and not has_turns:
                join_prompt(example)
            return example

        super().__init__(name, settings, source, read)
        self.max_new_tokens = settings.max_new_tokens or max(MAX_NEW_TOKENS, objective.args.max_new_tokens)
        self.questions = [
            Question(
                asked.get(one.place) or one.prompt[-1]["content"], one.input_key, one.messages[-1]["content"].strip()
            )
            for one in self.examples
        ]
        are_sums = all(
            _SUM.fullmatch(one.expected) and final_number(one.expected) is not None for one in self.questions
        )
        # A user's function may count on the form of its own answers, so it is tried on those.
        expected = [question.expected for question in self.questions]
        self._use_metric(settings.metric or ("final_number" if are_sums else None), objective, expected)
        for example, question in zip(self.examples, self.questions, strict=True):
            if self.metric_name == "final_number" and final_number(question.expected) is None:
                raise InputError(f"{example.place}: the answer has no number. Add it, or choose another metric.")
        self._encoded(objective.writer.encode_prompt)
        self._old_cut = 0

    def key(self) -> object:
        return [super().key(), self.max_new_tokens]

    def prompts(self, objective: Objective) -> list[Row]:
        assert objective.writer is not None
        return list(filter(None, map(objective.writer.encode_prompt, self.examples[:MOST_ANSWERS])))

    def predict(self, runner: Runner) -> list[str]:
        writer = runner.scorer.objective.writer
        assert writer is not None
        answers = runner.answers(self._encoded(writer.encode_prompt), {"max_new_tokens": self.max_new_tokens})
        if runner.reference is not None:
            stops = writer.stop_ids(runner.scorer.model)
            self._old_cut = sum(ids[-1] not in stops for ids in answers)
        return list(map(writer.decode, answers))

    def warnings(self, old: list[Any]) -> list[str]:
        cut = (
            f"{self._old_cut} of the old model's {len(old)} answers are cut off, and are scored as they stand. Raise "
            f"the benchmark's max_new_tokens ({self.max_new_tokens}), and max_length with it."
        )
        return [cut] if self._old_cut > len(old) / 10 else []


def _first_answer(answers: Any) -> str:
    """Return the first of SQuAD's accepted answers. In its second version, some questions have none."""
    answers = parsed(answers, "answers")
    answers = answers.get("text", answers) if isinstance(answers, dict) else answers
    first = next(iter(answers), "unanswerable") if isinstance(answers, list) else answers
    return as_text(first.get("text") if isinstance(first, dict) else first, "answers")


class LabelledRows(_Examples):
    def __init__(self, name: str, settings: BenchmarkSettings, source: Source, objective: Objective) -> None:
        super().__init__(name, settings, source, objective.read_columns)
        if settings.max_new_tokens:
            raise InputError("max_new_tokens is for models that write, and this one picks classes. Remove it.")
        assert objective.classifier is not None
        self._classifier = objective.classifier
        self._use_metric(settings.metric, objective)
        self._rows = self._encoded(objective.encode)
        items = map(Item.of, self.examples, self._rows)
        self.questions = [
            Question(item.question or example.place, item.input_key)
            for example, item in zip(self.examples, items, strict=True)
        ]

    def predict(self, runner: Runner) -> list[Any]:
        results = runner.classes(self._encoded(runner.scorer.objective.encode))
        for question, (expected, _) in zip(self.questions, results, strict=True):
            question.expected = expected
        return [predicted for _, predicted in results]

    def confirmed(self, predictions: list[Any], stock: StockPredictions, scorer: Scorer, is_old: bool) -> list[Any]:
        return stock.classes(scorer, self.examples, self._rows, predictions, is_old)

    def flipped_row(self, index: int, old: Any, new: Any) -> FlippedRow:
        return super().flipped_row(index, *map(self._classifier.prediction_name, (old, new)))
