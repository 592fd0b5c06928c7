"""From tags to entities and their F1, by seqeval. A tag with no prefix, such as `NOUN`, is an entity of one word."""

import re
from collections.abc import Container

import numpy as np

OUTSIDE = "O"
_PREFIX = re.compile(r"[BIESLU]-(?=.)")
#: BILOU's prefixes, as seqeval spells them.
_SAME_PREFIX = {"L-": "E-", "U-": "S-"}


def type_of(tag: str) -> str:
    return tag[2:] if _PREFIX.match(tag) else tag


def only_types(tags: list[str], types: Container[str]) -> list[str]:
    return [tag if type_of(tag) in types else OUTSIDE for tag in tags]


def _prefixed(tags: list[str]) -> list[str]:
    prefixes = (tag[:2] if _PREFIX.match(tag) else "S-" for tag in tags)
    pairs = zip(prefixes, tags, strict=True)
    return [tag if tag == OUTSIDE else _SAME_PREFIX.get(prefix, prefix) + type_of(tag) for prefix, tag in pairs]


def entities(tags: list[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, and its first and last word."""
    from seqeval.metrics.sequence_labeling import get_entities

    return get_entities(_prefixed(tags))


def f1(predictions: list[list[str]], references: list[list[str]]) -> float:
    from seqeval.metrics import f1_score

    if all(tag == OUTSIDE for tags in references for tag in tags):
        return np.nan
    return float(f1_score(list(map(_prefixed, references)), list(map(_prefixed, predictions)), zero_division=0))
