"""Finding a benchmark's questions among the rows that are trained on."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...errors import InputError
from ...tasks.inputs import Inputs
from ...tasks.task import Item
from .base import Question

#: A question of this many words and signs is also found inside a longer text. A shorter one could be there by chance.
LONG_QUESTION = 10
_PIECE = re.compile(r"\w+|[^\w\s]")
_HEADING = re.compile(r"\s*(question|q)\s*:", re.IGNORECASE)


def trained_on(questions: Sequence[Question], inputs: Inputs) -> set[int]:
    """Return the groups of the questions that the target or a protected task has among its training rows."""
    groups, by_text, by_start = {question.group for question in questions}, defaultdict(set), defaultdict(set)
    writes, found = inputs.objective.writer is not None, {one for one in groups if inputs.trained.has_any([one])}
    for question in questions:
        if pieces := _pieces(question.text):
            by_text[pieces].add(question.group)
        if writes and len(pieces) >= LONG_QUESTION:
            by_start[pieces[:LONG_QUESTION]].add(pieces)
    for item, texts in _training_rows(inputs):
        found |= groups & {item and item.input_key}
        for text in texts:
            pieces = _pieces(text)
            starts = (i for i in range(len(pieces) if by_start else 0) if pieces[i : i + LONG_QUESTION] in by_start)
            inside = [
                one
                for i in starts
                for one in by_start[pieces[i : i + LONG_QUESTION]]
                if pieces[i : i + len(one)] == one
            ]
            lines = map(_pieces, text.splitlines() if writes and "\n" in text else ())
            found.update(*(by_text.get(one, ()) for one in (pieces, *lines, *inside)))
    return found


def _pieces(text: str) -> tuple[str, ...]:
    """Return the words and signs, whatever the spaces, the letter case, the end punctuation and a "Question:"."""
    text = text[heading.end() :] if (heading := _HEADING.match(text)) else text
    return tuple(_PIECE.findall(unicodedata.normalize("NFKC", text).casefold().rstrip(" \t\r\n.?!:。")))


def _training_rows(inputs: Inputs) -> Iterator[tuple[Item | None, list[str]]]:
    writer = inputs.objective.writer
    yield None, inputs.trained.texts
    for item in (item for task in inputs.tasks for item in task.replay + task.validation):
        yield item, [item.question or "", *([writer.decode(item.row.input_ids.tolist())] if writer else [])]
    try:
        for example, item in inputs.target.trained_examples():
            texts = [item.question or example.text or "", *(turn["content"] for turn in example.prompt[:-1])]
            yield item, [writer.decode(item.row.input_ids.tolist())] if writer and example.tokenised else texts
    except InputError:
        if not inputs.target.is_hosts:  # Another trainer's layout, which `Inputs` has warned of.
            raise
