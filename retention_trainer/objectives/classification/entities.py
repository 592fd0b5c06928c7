"""From tags to entities, to another scheme's tags and to an F1.

seqeval reads IOB1, BIO, IOE, BIOES and IO by one rule, so a file's own scheme need not be known. A tag with no prefix,
such as `NOUN`, is an entity of one word.
"""

import re
from collections.abc import Collection, Container

import numpy as np

OUTSIDE = "O"
_PREFIX = re.compile(r"[BIESLUM]-(?=.)")
#: Other spellings of `B-PER`: `B_PER`, `PER-B` and `PER_B`.
_RESPELT = re.compile(r"^(?:([BIES])_(.+)|(?!.-)(.+)[-_]([BI]))$")
#: BILOU's and BMES's prefixes, as seqeval spells them.
_SAME_PREFIX = {"L-": "E-", "U-": "S-", "M-": "I-"}
#: A scheme is the prefixes of an entity's only word, and of its first, middle and last ones.
BIO, IO, IOE, BIOES, BILOU, BMES = "BBII", "IIII", "EIIE", "SBIE", "UBIL", "SBME"
#: As IO, but `B-` begins an entity that directly follows one of its type.
IOB1 = "IOB1"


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


def scheme_of(names: Collection[str]) -> str:
    """Return the scheme of a model with these classes. One with both `B-` and `I-` for each type counts as BIO."""
    prefixed = [name for name in names if _PREFIX.match(name)]
    prefixes = {name[0] for name in prefixed}
    if prefixes & {"U", "L"}:
        return BILOU
    if prefixes & {"S", "E"}:
        return BMES if "M" in prefixes else BIOES if prefixes & {"B", "S"} else IOE
    begun, inside = ({type_of(name) for name in prefixed if name[0] == prefix} for prefix in "BI")
    return BIO if not begun < inside else IOB1 if begun else IO


def in_scheme(tags: list[str], scheme: str, names: Collection[str]) -> list[str]:
    """Return the same entities as a model with the classes `names` tags them."""
    if any(map(_RESPELT.fullmatch, tags)) and not any(map(_RESPELT.fullmatch, names)):
        tags = [tag if _PREFIX.match(tag) else _RESPELT.sub(r"\1\4-\2\3", tag) for tag in tags]
    # Where the model has prefixes for a type and the file has none, a run of that type is one entity.
    tags = [f"I-{tag}" if tag not in names and any(f"{one}-{tag}" in names for one in "BISU") else tag for tag in tags]
    converted, before = list(tags), None
    for kind, first, last in entities([tag if _PREFIX.match(tag) else OUTSIDE for tag in tags]):
        only, start, middle, end = list(scheme if scheme != IOB1 else BIO if before == (kind, first - 1) else IO)
        prefixes = only if first == last else start + middle * (last - first - 1) + end
        converted[first : last + 1] = [
            kind if kind in names and kind != OUTSIDE else f"{one}-{kind}" for one in prefixes
        ]
        before = kind, last
    return converted


def f1(predictions: list[list[str]], references: list[list[str]]) -> float:
    from seqeval.metrics import f1_score

    if all(tag == OUTSIDE for tags in references for tag in tags):
        return np.nan
    return float(f1_score(list(map(_prefixed, references)), list(map(_prefixed, predictions)), zero_division=0))
