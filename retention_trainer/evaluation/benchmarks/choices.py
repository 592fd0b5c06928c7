"""Multiple choice: the model's answer is the choice that it finds likeliest after the question."""

import re
from dataclasses import dataclass, field
from itertools import islice
from string import ascii_lowercase
from typing import Any

import numpy as np

from ...config import BenchmarkSettings
from ...data.examples import Cells, Example, as_class_name, as_text, digest, is_missing
from ...data.nested import is_list_of, parsed
from ...data.sources import Source
from ...data.tally import Tally
from ...errors import InputError, located
from ...objectives.base import Objective
from ...report.results import FlippedRow
from .base import Benchmark, Question
from .likelihoods import Pair, encode_pair
from .published import is_yes_or_no, passage_of, prompt_of, published, yes_or_no
from .runner import Runner

#: Our name for each column, then the others that it is found under.
COLUMNS = {
    "question": ("question", "question_stem", "prompt"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answerkey", "label"),
}


@dataclass
class ChoiceRow(Example):
    choices: list[str] = field(default_factory=list)
    #: The choice that the answer names, under each way to read it that names one.
    readings: dict[str, int] = field(default_factory=dict)
    #: Whether the answer was stored as a number, where a table has only texts.
    is_number: bool = False
    passage: str = ""
    #: For each choice, what the model reads and what it is scored on, as in `Published`.
    pairs: list[tuple[str, str]] | None = None

    @property
    def group(self) -> int:
        return digest([self.text, self.choices, self.passage] if self.passage else [self.text, self.choices])


class MultipleChoice(Benchmark):
    def __init__(self, name: str, settings: BenchmarkSettings, source: Source, objective: Objective) -> None:
        super().__init__(name, settings)
        if settings.metric not in (None, "accuracy") or settings.max_new_tokens:
            raise InputError("its rows have choices, so it is scored by accuracy. Remove metric and max_new_tokens.")
        self.tally = Tally(source.label)
        rows = [row for row in source.examples(_read_row, tally=self.tally) if isinstance(row, ChoiceRow)]
        answers = dict(zip(map(id, rows), _answers(rows, settings.answer_is), strict=True))
        self.rows = self.taken(rows)
        self.questions = [Question(str(row.text), row.group, answers[id(row)]) for row in self.rows]
        self._pairs(objective)

    def _pairs(self, objective: Objective) -> list[Pair]:
        pairs = []
        for row in self.rows:
            texts = row.pairs or [(prompt_of(row.passage, str(row.text)), f" {one}") for one in row.choices]
            with located(row.place):
                pairs += [encode_pair(objective, context, continuation) for context, continuation in texts]
        return pairs

    def predict(self, runner: Runner) -> list[int | None]:
        values = (value for value, _ in runner.likelihoods(self._pairs(runner.scorer.objective)))
        by_row = (np.array(list(islice(values, len(row.choices)))) for row in self.rows)
        # The first of equals wins. A model that gives NaN has picked nothing.
        return [None if np.isnan(own).any() else int(own.argmax()) for own in by_row]

    def flipped_row(self, index: int, old: Any, new: Any) -> FlippedRow:
        names = dict(enumerate(self.rows[index].choices))
        return super().flipped_row(index, names.get(old, "nothing"), names.get(new, "nothing"))


def has_choices(cells: Cells) -> bool:
    return _lists_choices(cells) or published(cells) is not None


def _lists_choices(cells: Cells) -> bool:
    names = {str(name).strip().lower() for name in (*cells.record, *cells.columns)}
    return bool(names.intersection(COLUMNS["choices"])) or names >= {"a", "b"}


def _cell(cells: Cells, column: str) -> Any:
    for name in COLUMNS[column]:
        if name in cells.values and str(cells.values[name]).strip():
            return cells.values[name]
    raise InputError(
        f'"{column}" is missing or empty (found {cells.found}). Fill it in, remove the row, or name its column, as in '
        f"columns: {{{column}: NAME}}."
    )


def _read_row(cells: Cells) -> ChoiceRow:
    cells.refuse(("image", "images"), "Protect rows with images as a task.")
    if _lists_choices(cells) or not (own := published(cells) or (is_yes_or_no(cells) and yes_or_no(cells))):
        row = _with_listed_choices(cells)
    else:
        readings = {"index": own.answer}
        row = ChoiceRow(cells.place, text=own.question, label=own.answer, choices=own.choices, readings=readings)
        row.pairs = own.pairs
    row.passage = passage_of(cells)
    if row.passage and row.pairs:
        row.pairs = [(f"{row.passage}\n{context}", continuation) for context, continuation in row.pairs]
    return row


def _with_listed_choices(cells: Cells) -> ChoiceRow:
    question = as_text(_cell(cells, "question"), "question")
    (choices, labels), given = _choices(cells), _cell(cells, "answer")
    answer = as_class_name(as_text(given, "answer"))
    names = {
        "index": list(map(str, range(len(choices)))),
        "letter": labels or list(ascii_lowercase[: len(choices)]),
        "text": list(map(as_class_name, choices)),
    }
    sought = {"letter": re.sub(r"^\(?(\w)[.)]$", r"\1", answer).lower()}
    readings = {way: own.index(key) for way, own in names.items() if (key := sought.get(way, answer)) in own}
    if labels and "letter" in readings:  # Some of ARC's labels are "1" to "4".
        readings = {"letter": readings["letter"]}
    if not readings:
        raise InputError(
            f'the answer "{answer}" names none of the {len(choices)} choices. Give an index from 0 to '
            f"{len(choices) - 1}, a letter, or the choice's text."
        )
    is_number = not isinstance(given, str)
    return ChoiceRow(cells.place, text=question, label=answer, choices=choices, readings=readings, is_number=is_number)


def _choices(cells: Cells) -> tuple[list[str], list[str]]:
    """Return the choices, and their own labels if they have any."""
    labels: Any = []
    if not cells.values.keys() & COLUMNS["choices"] and "a" in cells.values:  # A column for each.
        choices: Any = [cells.values.get(letter) for letter in ascii_lowercase]
        while choices and (is_missing(choices[-1]) or choices[-1] == ""):
            choices.pop()
    else:
        choices = parsed(_cell(cells, "choices"), "choices")
        choices = choices.tolist() if hasattr(choices, "tolist") else choices
    if is_list_of(choices, dict):
        choices = {key: [one.get(key) for one in choices if key in one or key == "text"] for key in ("text", "label")}
    if isinstance(choices, dict):
        keyed = "text" not in choices
        choices, labels = (list(choices.values()), list(choices)) if keyed else (choices["text"], choices.get("label"))
    if not isinstance(choices, list | tuple) or len(choices) < 2:
        raise InputError('"choices" is not a list of two or more texts. Write it as ["first", "second"].')
    if labels and (not isinstance(labels, list) or len(labels) != len(choices)):
        raise InputError('"choices" does not have one label for each text. Correct them, or remove "label".')
    texts = [as_text(choice, "choices") for choice in choices]
    for number, text in enumerate(texts, 1):
        if not text.strip():
            raise InputError(f"choice {number} is empty. Fill it in, or remove it.")
    return texts, [as_class_name(as_text(label, "label")).lower() for label in labels or ()]


def _answers(rows: list[ChoiceRow], way: str | None) -> list[int]:
    """Return each row's right choice. "2" may be an index or a text, and the other rows usually tell which."""
    fit_all = [way] if way else [one for one in rows[0].readings if all(one in row.readings for row in rows)]
    answers = []
    for row in rows:
        ways = [one for one in fit_all or row.readings if one in row.readings]
        if not ways:
            raise InputError(f'{row.place}: the answer "{row.label}" is no choice\'s {way}. Correct it, or answer_is.')
        if len({row.readings[one] for one in ways}) > 1 and not row.is_number:
            raise InputError(
                f'{row.place}: the answer "{row.label}" may be a choice\'s {" or its ".join(ways)}. Say which, as in '
                f"answer_is: {ways[0]}."
            )
        answers.append(row.readings[ways[0]])
    return answers
