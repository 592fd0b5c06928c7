"""The layouts in which well-known benchmarks are published.

Where one has no plain question, its prompt is that of lm-evaluation-harness.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.examples import Cells, as_class_name, as_text
from ...data.files.lines import Record
from ...data.nested import is_list_of, parsed
from ...data.sources import Source
from ...errors import InputError, located

_PASSAGES = ("context", "passage", "article", "paragraph", "story", "support")
_BOOLEANS = {"false": 0, "true": 1}


@dataclass
class Published:
    """A question with its choices."""

    question: str
    choices: list[str]
    #: The right choice's index.
    answer: int
    #: For each choice, what the model reads and what it is scored on. By default, the question and the choice.
    pairs: list[tuple[str, str]] | None = None


class Questions(Source):
    """A source with one row for each question, also where a passage's questions share a row."""

    def records(self, *args: Any, **kwargs: Any) -> Iterator[tuple[Path, str, Record]]:
        for folder, place, record in super().records(*args, **kwargs):
            with located(place):
                rows = _questions(record)
            for number, row in enumerate(rows, 1):
                yield folder, place if len(rows) == 1 else f"{place}, question {number}", row


def _questions(record: Record) -> list[Record]:
    if isinstance(question := record.get("question"), dict) and "stem" in question:  # ARC, as AI2 publishes it.
        inner = {"question": question["stem"], "choices": question.get("choices"), "context": question.get("para")}
        return [record | {name: value for name, value in inner.items() if value is not None}]
    for name in ("paragraphs", "qas", "problems"):  # SQuAD's two levels, and RACE as the harness stores it.
        if name in record and "question" not in record and is_list_of(parts := parsed(record[name], name), dict):
            shared = {key: value for key, value in record.items() if key != name}
            return [row for part in parts for row in _questions(shared | part)]
    lists = [record.get(name) for name in ("questions", "options", "answers")]
    if is_list_of(lists, list):  # RACE, as its authors publish it.
        if len(set(map(len, lists))) > 1:  # type: ignore[arg-type]
            raise InputError('"questions", "options" and "answers" differ in length. Give one of each for a question.')
        shared = {name: value for name, value in record.items() if name not in ("questions", "answers")}
        return [shared | {"question": q, "options": o, "answer": a} for q, o, a in zip(*lists, strict=True)]
    return [record]


def passage_of(cells: Cells) -> str:
    """Return the text that the question is about, which may be empty."""
    texts = []
    for name in _PASSAGES:
        value = cells.values.get(name)
        texts += [as_text(one, name).strip() for one in (value if isinstance(value, list) else [value])]
    return "\n".join(filter(None, texts))


def prompt_of(passage: str, question: str) -> str:
    return f"{passage}\nQuestion: {question}\nAnswer:".removeprefix("\n")


def is_yes_or_no(cells: Cells) -> bool:
    return "question" in cells.values and _truth(cells) is not None


def _truth(cells: Cells) -> int | None:
    """Return 1 for yes and 0 for no. With no passage "yes" is a written answer, and a number always is."""
    name = "answer" if "answer" in cells.values else "label"
    words = _BOOLEANS | ({"no": 0, "yes": 1} if passage_of(cells) else {})
    return (words | ({"0": 0, "1": 1} if name == "label" else {})).get(
        as_class_name(str(cells.values.get(name))).lower()
    )


def yes_or_no(cells: Cells) -> Published:
    """Read a row of BoolQ, and add the question mark that its questions lack."""
    question = _text(cells, "question").strip()
    return Published(question if question.endswith(("?", ".")) else f"{question}?", ["no", "yes"], _truth(cells) or 0)


def _text(cells: Cells, name: str) -> str:
    if not (text := as_text(cells.first(name), name)).strip():
        raise InputError(f'"{name}" is empty. Fill it in, or remove the row.')
    return text


def _texts(cells: Cells, *names: str) -> list[str]:
    return [_text(cells, name) for name in names]


def _index(cells: Cells, count: int, first: int = 0) -> int:
    """Return the answer's index, where the benchmark numbers its `count` choices from `first`."""
    given = cells.values.get("answer", cells.values.get("label", ""))
    answer = as_class_name(str(int(given) if isinstance(given, int) else given))
    if answer not in (numbers := [str(first + index) for index in range(count)]):
        raise InputError(
            f'the answer is "{answer}", and this layout numbers its choices from {first} to {numbers[-1]}. A test '
            'split often has no answers: use the validation split. If they are in another file, add them as "label".'
        )
    return numbers.index(answer)


def _hellaswag(cells: Cells) -> Published:
    def cleaned(text: str) -> str:  # Of WikiHow's markup.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    cells.values.asked.update(("ctx", "ind", "split", "split_type"))
    first, second, activity = (as_text(cells.values.get(name), name) for name in ("ctx_a", "ctx_b", "activity_label"))
    start = f"{first} {second.capitalize()}" if first else _text(cells, "ctx")
    start = cleaned(f"{activity}: {start}" if activity else start)
    if not is_list_of(endings := parsed(cells.first("endings"), "endings"), str) or len(endings) < 2:
        raise InputError('"endings" is not a list of two or more texts. Write it as ["first", "second"].')
    endings = list(map(cleaned, endings))
    return Published(start, endings, _index(cells, len(endings)), [(start, f" {one}") for one in endings])


def _winogrande(cells: Cells) -> Published:
    """Read a row of WinoGrande: each option fills the gap, and the rest of the sentence is scored."""
    sentence, *options = _texts(cells, "sentence", "option1", "option2")
    start, gap, rest = sentence.partition("_")
    if not gap:
        raise InputError('"sentence" has no gap for the options. Mark it with _.')
    pairs = [(start + one, f" {rest.strip()}") if rest.strip() else (start, one) for one in options]
    return Published(sentence, options, _index(cells, 2, first=1), pairs)


def _copa(cells: Cells) -> Published:
    premise, asked, *choices = _texts(cells, "premise", "question", "choice1", "choice2")
    start = premise.strip().removesuffix(".") + (" because" if asked == "cause" else " therefore")
    return Published(start, choices, _index(cells, 2), [(start, f" {one[0].lower()}{one[1:]}") for one in choices])


def _piqa(cells: Cells) -> Published:
    goal = _text(cells, "goal" if "goal" in cells.values else "question")
    return Published(goal, _texts(cells, "sol1", "sol2"), _index(cells, 2))


def _social_iqa(cells: Cells) -> Published:
    question, *choices = _texts(cells, "question", "answera", "answerb", "answerc")
    return Published(question, choices, _index(cells, 3, first=1))


def _sciq(cells: Cells) -> Published:
    question, *choices = _texts(cells, "question", "distractor1", "distractor2", "distractor3", "correct_answer")
    return Published(question, choices, 3)


_READERS = {
    ("endings",): _hellaswag,
    ("sentence", "option1", "option2"): _winogrande,
    ("premise", "choice1", "choice2"): _copa,
    ("sol1", "sol2"): _piqa,
    ("answera", "answerb"): _social_iqa,
    ("distractor1", "correct_answer"): _sciq,
}


def published(cells: Cells) -> Published | None:
    """Read a row that has one benchmark's own columns."""
    return next((read(cells) for names, read in _READERS.items() if all(map(cells.has_column, names))), None)
