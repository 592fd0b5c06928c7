"""Rows of several texts: a query with what it should find, or a preferred answer with a worse one."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...errors import InputError, UnusableRow
from ..examples import Cells, Example, Message, as_text, normalised
from ..nested import as_number, is_list_of
from .lists import parsed

_QUERIES = (
    *("anchor", "query", "question", "sentence1", "sentence_0"),
    *("premise", "question1", "text1", "text_a", "sentence_a", "sent0"),
)
#: Columns whose list may hold both matching passages and others.
_CANDIDATES = ("passages", "documents", "docs")
_POSITIVES = (
    *("positive", "pos", "positives", "positive_passages", "positive_ctxs", "positive_1"),
    *("positive_passage", "positive_document", "positive_doc", "pos_doc", "positive_text"),
    *("passage", "document", "answer", "sentence2", "sentence_1"),
    *("hypothesis", "question2", "text2", "text_b", "sentence_b", "sent1", *_CANDIDATES),
)
_MORE_POSITIVES = re.compile(r"pos(itive)?_?\d+")
_NEGATIVES = re.compile(r"(hard_)?neg(ative)?(s|_?\d+|_(passage|ctx|doc|document|text|answer|sentence)s?)?")
_SCORES = re.compile(
    r"(?!pos|neg|hard_neg|annotator)(.+[_ -])?"
    r"(scores?|labels?|sim(ilar|ilarity)?|rel(evant|evance|atedness)?|rating|grade|judge?ment|duplicate|match)"
    r"|is_(paraphrase|selected|positive)|target|gold|quality"
)
_DISTANCES = ("distance", "dissimilarity", "is_different")
_NLI = {0: "entailment", 1: "neutral", 2: "contradiction"}
_WORDS = {
    **dict.fromkeys(("true", "yes", "positive", "entailment", "entails", "duplicate", "equivalent"), 1.0),
    **dict.fromkeys(("paraphrase", "similar", "relevant", "match"), 1.0),
    "neutral": 0.5,
    **dict.fromkeys(("false", "no", "negative", "contradiction", "dissimilar", "irrelevant"), 0.0),
}
#: A row's negatives all go through the model at once, and DPR's rows have a hundred or more.
MOST_NEGATIVES = 32


@dataclass
class Texts(Example):
    """A row for an embedding model. `parts` has the query, its positives and any negatives; or one text alone."""

    positives: int = 1
    #: How alike a pair's texts are, on any scale, and the column that says so. Without one, they match.
    score: float | None = None
    score_column: str = ""
    #: The row's own prompt for its query, in place of the model's.
    query_prompt: str | None = None
    #: Whether a text alone is one to be found, and not a query.
    is_document: bool = False


def query_and_passages(cells: Cells) -> Texts:
    prompt = as_text(cells.values.get("prompt"), "prompt") or None
    if not cells.has_column(*_POSITIVES):
        names = [*_QUERIES, "text", "sentence"]
        text = _filled(cells.first(*names), "anchor")
        alone = cells.unlabelled("positive", [*names, "prompt"], text=text, parts=[text])
        return Texts(**vars(alone), query_prompt=prompt, is_document=not cells.has_column(*_QUERIES, "prompt"))
    cells.refuse(_DISTANCES, 'Give how alike the texts are as "score", which is higher for a better match.')
    query, positives = _filled(cells.first(*_QUERIES), "anchor"), _passages(cells.first(*_POSITIVES), "positive")
    positives += _in_columns(cells, filter(_MORE_POSITIVES.fullmatch, cells.values), but=positives)
    names = sorted(filter(_NEGATIVES.fullmatch, cells.values), key=lambda name: not name.startswith("hard"))
    negatives = _in_columns(cells, names)
    if not positives:
        raise UnusableRow('"positive" is empty. Fill it in, or remove the row.')
    row = Texts(**vars(cells.example(text=query, label=negatives)), query_prompt=prompt)
    positives, negatives = _by_scores(cells, row, positives, negatives)
    positives, negatives = list(dict.fromkeys(positives)), [text for text in negatives if text not in positives]
    if len(negatives) > MOST_NEGATIVES:
        row.remarks.add(f"only the first {MOST_NEGATIVES} negatives are used. Put the hardest first.")
    row.text_pair, row.positives = positives[0], len(positives)
    row.parts = [query, *positives, *negatives[:MOST_NEGATIVES]]
    return row


def _in_columns(cells: Cells, names: Iterable[str], but: Iterable[str] = ()) -> list[str]:
    return [text for name in names for text in _passages(cells.values[name], name) if text not in but]


def _passages(value: Any, column: str) -> list[str]:
    """Return a cell's texts. A passage with a title follows it after a space, as in Tevatron and BEIR."""
    listed, texts = parsed(value), []
    for one in listed if is_list_of(listed, str | dict | None) or isinstance(value, list) else [value]:
        if isinstance(one, dict) and "text" not in one:
            raise InputError(f'a passage in "{column}" has no "text" (found {", ".join(map(str, one))}). Add it.')
        parts = [one.get("title"), one["text"]] if isinstance(one, dict) else [one]
        texts.append(" ".join(filter(None, (as_text(part, column) for part in parts))))
    return [text for text in texts if text.strip()]


def _by_scores(cells: Cells, row: Texts, positives: list[str], negatives: list[str]) -> tuple[list[str], list[str]]:
    """Return the positives and the negatives as the row's scores have them. A lone pair keeps its score."""
    column = _score_column(cells)
    if column is None and not cells.has_column(*(name for name in _POSITIVES if name not in _CANDIDATES)):
        raise InputError('nothing says which passages match. Add "labels", or map the column as "positive".')
    scores = _scores(cells, column) if column else []
    if column and len(positives) == len(scores) == 1 and not negatives:
        if not isinstance(parsed(cells.values[column]), list) or scores[0] <= 0:
            row.score, row.score_column = scores[0], column
    elif column and len(positives) == len(scores) and not negatives:
        # Whole numbers are grades of relevance. Any others are a teacher's, and say only which passage is best.
        least = 1 if all(score.is_integer() for score in scores) else max(scores)
        if max(scores) < least:
            raise UnusableRow(f'"{column}" marks no passage as a match. Add one, or remove the row.')
        pairs = list(zip(positives, scores, strict=True))
        return [text for text, score in pairs if score >= least], [text for text, score in pairs if score < least]
    elif column and len(scores) != len(positives) + len(negatives):
        if min(scores, default=1) <= 0 or len(scores) not in (1, len(negatives)):  # Margins are allowed.
            raise InputError(f'"{column}" does not say which passage it scores. Give one for each, or remove it.')
        scores = []
    elif not column and {"pos_scores", "neg_scores"} <= cells.values.keys():
        scores = _scores(cells, "pos_scores") + _scores(cells, "neg_scores")
        if scores and len(scores) != len(positives) + len(negatives):
            raise InputError('"pos_scores" and "neg_scores" do not have one number for each passage. Correct them.')
    if not scores or not negatives:
        return positives, negatives
    best = max(scores[: len(positives)])
    worse = [text for text, score in zip(negatives, scores[len(positives) :], strict=True) if score < best]
    if len(worse) < len(negatives):
        row.remarks.add("a negative is scored as high as the best positive, so it is not taught as one.")
    return positives, worse


def _score_column(cells: Cells) -> str | None:
    names = [name for name in map(normalised, [*cells.columns, *map(str, cells.record)]) if _SCORES.fullmatch(name)]
    mapped = {normalised(theirs) for ours, theirs in cells.columns.items() if normalised(theirs) != ours}
    # A column that rows are split or grouped by may hold topics.
    topics = {normalised(name) for name, value in cells.kept.items() if _number(value) is None}
    names = [name for name in dict.fromkeys(names) if name not in mapped | topics]
    for ours in ("score", "label"):
        if ours in names:
            return ours
    if len(names) > 1:
        raise InputError(
            f'"{names[0]}" and "{names[1]}" may each say how alike the texts are. Choose one, as in '
            f"columns: {{score: {names[0]}}}."
        )
    return names[0] if names else None


def _scores(cells: Cells, column: str) -> list[float]:
    given, scores = parsed(cells.first(column)), []
    for value in given if isinstance(given, list) else [given]:
        text = as_text(value, column).strip()
        score = _number(text)
        if "label" in column and cells.has_column("hypothesis") and re.fullmatch(r"-?\d(\.0)?", text):
            # SNLI and MNLI number their labels in this order, and give -1 for none.
            text = _NLI.get(int(float(text)), "-")
            score = _number(text)
        if text.lower() in ("", "-", "nan", "na", "n/a"):
            raise UnusableRow(f'"{column}" gives the pair no score. Fill it in, or remove the row.')
        if score is None:
            raise InputError(
                f'"{column}" is "{text}", which does not say how alike the texts are. Give a number that is higher '
                f"for a better match, or leave it out with columns: {{{column}: null}}."
            )
        scores.append(score)
    return scores


def _number(text: str) -> float | None:
    word = re.sub(r"^no[tn]?[_ -]", "", text.lower())
    if word in _WORDS:
        return _WORDS[word] if word == text.lower() else 1 - _WORDS[word]
    return number if math.isfinite(number := as_number(text.replace(",", "."))) else None


def are_all_matches(rows: Iterable[Example]) -> bool:
    """Whether every row has the score 1. Refuses scores that, taken together, put the pairs in no clear order."""
    seen = {row.score: row for row in rows if isinstance(row, Texts)}
    if (scored := next((row for score, row in seen.items() if score is not None), None)) is None:
        return False
    column = scored.score_column
    if None in seen:
        raise InputError(f'{seen[None].place}: no single "{column}", which other rows have. Give every row one.')
    if seen.keys() == {0, 1, 2} and "label" in column:
        raise InputError(
            f'{scored.place}: "{column}" is 0, 1 or 2, and the best match may be 0, as in NLI, or 2. For NLI, name '
            f'the texts "premise" and "hypothesis". For grades, add columns: {{score: {column}}}.'
        )
    if len(seen) == 1 and scored.score != 1:
        raise InputError(
            f'{scored.place}: "{column}" is the same in every row, so no pair is more alike than another. Add pairs '
            "with other scores, or remove the column if all match."
        )
    return len(seen) == 1


def preference(cells: Cells) -> Example:
    """Read a preference pair into `parts`: the chosen and the rejected text or conversation, after the prompt."""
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
    return is_list_of(value, dict) and all({"role", "content"} <= turn.keys() for turn in value)


def _turns(value: Any, role: str, column: str) -> list[Message]:
    return value if _is_conversation(value) else [{"role": role, "content": as_text(value, column)}] * bool(value)


def _filled(value: Any, column: str) -> str:
    if not (text := as_text(value, column)).strip():
        raise UnusableRow(f'"{column}" is empty. Fill it in, or remove the row.')
    return text
