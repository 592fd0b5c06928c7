"""Following some replay and validation rows past `max_new_tokens`, since a model can break where nothing holds it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..objectives.joined_rows import JoinedRows
from ..objectives.rows import ScoredRow
from .requests import Request
from .scores import Reference

#: One row in this many is followed. At the default lengths, that doubles what the old model writes at most.
FOLLOWED_EVERY = 8


def training_scores(reference: Reference, requests: list[Request], most: int) -> list[Sequence[ScoredRow]]:
    """Return the scores of replay and validation rows, with some answers followed to at most `most` tokens."""
    return with_whole_answers(
        reference, requests, reference.scores(requests, "Old model, replay and validation rows"), most
    )


def with_whole_answers(
    reference: Reference, requests: list[Request], scores: list[Sequence[ScoredRow]], most: int
) -> list[Sequence[ScoredRow]]:
    """Return `scores`, with some of the old model's cut answers written again, to at most `most` tokens."""
    chosen = {}
    for number, (request, rows) in enumerate(zip(requests, scores, strict=True)):
        candidates = range(0, len(rows), FOLLOWED_EVERY) if request.own_answers else ()
        if cut := [index for index in candidates if reference.can_go_on(request.items[index], rows[index], most)]:
            chosen[number] = cut
    longer = [
        replace(requests[number], items=[requests[number].items[index] for index in cut], max_new_tokens=most)
        for number, cut in chosen.items()
    ]
    scores = list(scores)
    for (number, cut), whole in zip(chosen.items(), reference.scores(longer, "Old model, whole answers"), strict=True):
        positions = np.arange(count := len(scores[number]))
        positions[cut] = count + np.arange(len(cut))
        scores[number] = JoinedRows([scores[number], whole]).select(positions)
    return scores
