"""Rows of several texts: a query with what it should find, or a preferred answer with a worse one."""

import re
from typing import Any

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, Message, as_text
from .lists import parsed

QUERIES = ("anchor", "query", "question", "sentence1", "sentence_0")
_POSITIVES = ("positive", "passage", "document", "answer", "sentence2", "sentence_1")


def query_and_passages(cells: Cells) -> Example:
    """`parts` has the query, its positive and any negatives; or one text alone."""
    if not cells.has_column(*_POSITIVES):
        text = _filled(cells.first(*QUERIES, "text", "sentence"), "anchor")
        return cells.unlabelled("positive", [*QUERIES, "text", "sentence"], text=text, parts=[text])
    if cells.has_column("score", "label") and not cells.has_column("positive"):
        raise InputError(
            'the pair has a "score" or a "label", and every pair is taken to match. Keep those that do, and name '
            'their columns "anchor" and "positive".'
        )
    query, positive = _filled(cells.first(*QUERIES), "anchor"), _filled(cells.first(*_POSITIVES), "positive")
    given = [value for name, value in cells.values.items() if re.fullmatch(r"negative(s|_?\d+)?", name)]
    negatives = [
        as_text(one, "negative") for value in given for one in (value if isinstance(value, list) else [value])
    ]
    negatives = [text for text in negatives if text.strip()]
    return cells.example(text=query, text_pair=positive, label=negatives, parts=[query, positive, *negatives])


def preference(cells: Cells) -> Example:
    """`parts` has the chosen and the rejected side, each after the prompt: two texts, or two conversations."""
    prompt = parsed(cells.values.get("prompt", ""))
    sides: list[Any] = [parsed(cells.first(name)) for name in ("chosen", "rejected")]
    if any(map(_is_conversation, [prompt, *sides])):
        sides = [_turns(prompt, "user", "prompt") + _turns(side, "assistant", "chosen") for side in sides]
        texts = ["\n".join(as_text(turn["content"], "content") for turn in side) for side in sides]
    else:
        start = as_text(cells.values.get("prompt"), "prompt")
        sides = texts = [start + _filled(cells.first(name), name) for name in ("chosen", "rejected")]
    return cells.example(text=texts[0], text_pair=texts[1], label="chosen", parts=sides)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in value
    )


def _turns(value: Any, role: str, column: str) -> list[Message]:
    return value if _is_conversation(value) else [{"role": role, "content": as_text(value, column)}] * bool(value)


def _filled(value: Any, column: str) -> str:
    if not (text := as_text(value, column)).strip():
        raise UnusableRow(f'"{column}" is empty. Fill it in, or remove the row.')
    return text
