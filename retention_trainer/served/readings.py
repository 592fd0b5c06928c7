"""What the criteria read of a server's answer, from the old model's scores of that same answer.

A greedy answer shows the server's first choice at each of its positions, and the old model's scores show its own. So
a flip is seen anywhere in the answer, even after the two have parted on a near tie.
"""

from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
from scipy.special import rel_entr

from ..evaluation.criteria import CRITERIA
from ..evaluation.criteria.flips import Change, FlippedRows, RowChanges
from ..evaluation.criteria.loss import MeanLoss
from ..objectives.rows import ScoredRow
from ..objectives.values import counts_as_flip
from .transcripts import Transcriber, Transcript, squeezed

#: The least probability of all the tokens that a server does not list. Below it, its figures are rounding.
LEAST_REST = 1e-6
#: How many tokens of an answer may spell one token of the old model's.
_LONGEST_SPELLING = 16


def reading(protected: ScoredRow, row: ScoredRow, found: Transcript, transcriber: Transcriber) -> dict[str, Any]:
    """Return what the criteria's `read_row` would. `protected` is the held-out row, and `row` the server's answer."""
    new = np.array(found.ids)
    old, before = row.first_choices(len(new))
    after, kls = before.copy(), []
    for at, listed in _listed(found, transcriber):
        after[at], kl = _compared(row, at, listed, transcriber)
        kls.append(kl)
    changed = (old != new) & ~(np.isin(old, transcriber.stops) & np.isin(new, transcriber.stops))
    for at in np.flatnonzero(changed).tolist():
        changed[at] = not _may_have_written(int(old[at]), at, found, transcriber)
    counts = counts_as_flip(before, after)
    counts[-1] |= found.is_cut_short
    surest = partial(Change.surest, old=old, new=new, before=before, counts=counts)

    # Labels hold only until the answer leaves the row's own.
    given, positions = protected.answer_ids[: found.room], np.arange(len(new))
    left = len(commonprefix([found.ids, given]))
    was_right = protected.is_right[-len(protected.answer_ids) :][: found.room]
    is_lost = (positions == left) & (old == given[left]) if left < len(given) else np.zeros_like(changed)
    are_right = bool(was_right.all()), left == len(given)
    changes = RowChanges(surest(changed), surest(changed & is_lost), are_right, surest(changed & (positions > left)))
    losses = protected.loss, None, float(np.mean(kls)) if kls else np.nan
    return dict.fromkeys(one.name for one in CRITERIA) | {FlippedRows.name: changes, MeanLoss.name: losses}


def _may_have_written(token: int, at: int, found: Transcript, transcriber: Transcriber) -> bool:
    """Whether the server's text at a position is also what `token` would have left there."""
    rest, piece = found.ids[at : at + _LONGEST_SPELLING], transcriber.piece(token)
    if token in transcriber.stops:
        return False
    text, has_parted = transcriber.text(rest), found.ids[:at] != found.old[:at]
    if not piece:  # A special token, which servers do not show. What follows it tells whether it was there.
        return bool(text) and (has_parted or text.startswith(transcriber.text(found.old[at : at + 3])))
    # Parsing loses the white space between an answer's parts, and trimming that at its end.
    if (found.is_parsed or (not text and found.reply.has_stopped)) and not text.startswith(piece):
        return squeezed(text).startswith(squeezed(piece))
    # Where the answer leaves the old one, its text differs. Further on, only the tokenizer's split may.
    spelling, *others = transcriber.tokenizer.convert_ids_to_tokens([token, *rest])
    return has_parted and "".join(others).startswith(spelling)


def _listed(found: Transcript, transcriber: Transcriber) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each position that the server gives log-probabilities for, and those. Special tokens have no text."""
    hidden = dict.fromkeys(transcriber.tokenizer.convert_ids_to_tokens(transcriber.stops), "")
    theirs = [hidden.get(text, text) for text, _ in found.reply.tokens]
    ours = list(map(transcriber.piece, found.ids))
    for at, start, size in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        for offset, (_, listed) in enumerate(found.reply.tokens[start : start + size]):
            if len(listed) > 1:  # With one alone, they are of the greedy choice and not of the model.
                yield at + offset, {hidden.get(text, text): value for text, value in listed.items()}


def _compared(row: ScoredRow, at: int, listed: dict[str, float], transcriber: Transcriber) -> tuple[float, float]:
    """Return the most that the server gives the old model's first choice at a position, and `KL(old || new)` there.

    The KL is over the tokens that both models list, with all others as one. It is therefore at most the true KL.
    """
    classes, log_probs = (one.reshape(len(row.token_losses), -1)[at] for one in (row.top_classes, row.top_log_probs))
    ranks: dict[str, int] = {}
    for rank, piece in enumerate(map(transcriber.piece, classes.tolist())):
        if piece in listed and "\ufffd" not in piece:  # Parts of characters all look alike.
            ranks.setdefault(piece, rank)
    old, new = (
        np.append(own, max(1 - own.sum(), LEAST_REST))
        for own in (np.exp(log_probs[list(ranks.values())], dtype=float), np.exp([listed[piece] for piece in ranks]))
    )
    return new[0 if 0 in ranks.values() else -1], float(rel_entr(old, new).sum())
