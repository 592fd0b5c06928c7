"""Flips: held-out rows on which a prediction that the old model was sure of, or had right, has changed.

A greedy answer stays the same just as long as the new model's likeliest token is the old one's at each of its
positions. So this finds a wrong result, a lost call or a lost stop in any template, where a mean over tokens does not.
"""

from dataclasses import dataclass, replace
from os.path import commonprefix

import numpy as np

from ...objectives.capabilities import AS_SHIPPED
from ...objectives.rows import SURE, Output, ScoredRow
from ...report.results import Column, Flips, Results
from ...tasks.task import Task
from ..bounds import ALPHA, group_means, share_lower_bound, share_upper_bound
from ..outputs import ComparedAnswer, HeldOutOutputs
from .base import Criterion, Evidence, Finding

#: A task is not kept until its rows rule out a share of flips this far above its limit. 30 rows with none do.
MARGIN = 0.1


@dataclass
class Change:
    """A position at which the two models' first choices differ. `probability` is the old model's, for its own."""

    position: int
    old: int
    new: int
    probability: float


@dataclass
class RowChanges:
    """What became of one row's predictions."""

    #: The surest prediction that changed, and the surest right one.
    surest: Change | None = None
    surest_right: Change | None = None
    #: Whether each model has every label of the row right. `None` if the row has no labels.
    are_right: tuple[bool, bool] | None = None


@dataclass
class RowFlip:
    """A row's part in the count. Rows of a model's own answers are neither lost nor won."""

    group: int
    change: Change | None
    is_sure: bool
    is_lost: bool | None = None
    is_won: bool | None = None
    #: Whether its written answer shows a flip. `None` if it has none, or generation settings need no such proof.
    in_answer: bool | None = None

    @property
    def has_flipped(self) -> bool:
        return self.is_sure or bool(self.is_lost)


class FlippedRows(Criterion):
    name = "flips"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> RowChanges | None:
        if output.log_probs is None or not len(row.top_classes):
            return None
        (old, probabilities), new = row.first_choices(len(output.log_probs)), output.first_choices().cpu().numpy()

        def surest(changed: np.ndarray) -> Change | None:
            at = int(np.argmax(changed * probabilities))
            return Change(at, int(old[at]), int(new[at]), float(probabilities[at])) if changed[at] else None

        labels = row.labels[row.supervised] if outputs.objective.writer else row.labels
        if len(labels) != len(old):  # Only the user's `row_loss` knows what is right.
            return RowChanges(change := surest((old != new) & (output.losses.mean().item() > row.loss)), change)
        if outputs.objective.classifier:  # Ties are then broken as the metric breaks them.
            new = np.array([output.likeliest(position) for position in range(len(old))])
        lost, won = (old == labels) & (new != labels), (old != labels) & (new == labels)
        # In a long given answer, training of any kind loses a few tokens and wins others.
        is_net_loss = (lost & (probabilities >= SURE)).sum() > won.sum() or not won.any()
        are_right = bool((old == labels).all()), bool((new == labels).all())
        return RowChanges(surest(old != new), surest(lost) if is_net_loss else None, are_right)

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[RowFlip]:
        return [flip for flip in row_flips(task, outputs) if flip is not None]

    def judge(self, measured: list[RowFlip], evidence: Evidence, alpha: float) -> Finding:
        if not measured:
            return Finding()
        findings = [self._judge(measured, evidence, alpha, evidence.more_rows)]
        # Rows with no answer cannot show what generation settings flip, and would dilute it.
        answered = [row for row in measured if row.in_answer is not None]
        if findings[0].verdict == "kept" and any(row.in_answer for row in answered):
            findings.insert(0, self._judge(answered, evidence, alpha, evidence.more_answers))
        return Finding.worst(findings)

    def _judge(self, measured: list[RowFlip], evidence: Evidence, alpha: float, more_rows: str) -> Finding:
        limit = flip_limit(evidence)
        groups = np.array([row.group for row in measured], dtype=np.uint64)
        shares = group_means(np.array([row.is_sure for row in measured]), groups)
        count, rows, has_labels = float(shares.sum()), len(shares), measured[0].is_lost is not None
        flips = Flips(
            rows=len(measured),
            flipped=sum(row.has_flipped for row in measured),
            sure=sum(row.is_sure for row in measured),
            lower=share_lower_bound(count, rows, alpha),
            upper=share_upper_bound(count, rows),
            lost=sum(bool(row.is_lost) for row in measured) if has_labels else None,
            won=sum(bool(row.is_won) for row in measured) if has_labels else None,
        )
        verdict = _settle(count, rows, limit, alpha) if count else "kept"
        if verdict == "kept":
            return Finding(figures={"flips": flips})
        reason = f"{flips.sure:,} of {flips.rows:,} rows flipped where the old model was sure"
        if verdict == "forgot":
            return Finding(verdict, reason, {"flips": flips}, shows_fall=True)
        needed = _rows_needed(count, rows, limit, alpha) * flips.rows // rows
        return Finding(
            "unsure",
            f"{reason}, and about {needed:,} rows would settle it",
            {"flips": flips, "rows_needed": needed},
            [f"{more_rows}."],
            shows_fall=share_lower_bound(count, rows, ALPHA) > limit,
        )

    def columns(self, results: Results) -> list[Column]:
        return [
            Column(
                "flips",
                lambda task: f"{task.flips.flipped}/{task.flips.rows}" if task.flips else None,
                is_about_answers=True,
            ),
            Column(
                "won",
                lambda task: None if not task.flips or task.flips.won is None else str(task.flips.won),
                is_about_answers=True,
            ),
        ]

    def legend(self, results: Results) -> list[str]:
        flips = [task.flips for task in results.tasks if task.flips]
        lines = ["flips: rows where a prediction that the old model was sure of, or had right, has changed."] * bool(
            flips
        )
        return lines + ["won: rows that only the new model gets right."] * any(one.won is not None for one in flips)


def row_flips(task: Task, outputs: HeldOutOutputs) -> list[RowFlip | None]:
    """Return what became of each held-out row, or `None` where the model gives no distribution."""

    def flip(group: int, changes: RowChanges) -> RowFlip:
        change = changes.surest if task.are_own_words else changes.surest_right
        is_sure = change is not None and change.probability >= SURE
        if task.are_own_words or changes.are_right is None:
            return RowFlip(group, change, is_sure)
        old, new = changes.are_right
        return RowFlip(group, change, is_sure, old and not new, new and not old)

    if outputs.compared:
        pairs = zip(outputs.items, outputs.compared, strict=True)
        if task.are_own_words:
            return [RowFlip(item.group, None, one.is_sure) for item, one in pairs]
        return [RowFlip(item.group, None, one.is_sure, one.is_lost, one.is_won) for item, one in pairs]
    readings = (reading[FlippedRows.name] for reading in outputs.readings)
    flips = [changes and flip(item.group, changes) for item, changes in zip(outputs.items, readings, strict=True)]
    # Generation settings can change a prediction too. Without sampling, one answer is proof of that.
    if AS_SHIPPED in outputs.decoding and not any(settings.get("do_sample") for settings in outputs.generation):
        for index, answer in zip(outputs.asked, outputs.answers, strict=True):
            old, new = (keeps_sure_tokens(answer, ids, outputs) for ids in answer.ids)
            if found := flips[index]:
                flips[index] = replace(found, is_sure=found.is_sure or (old and not new), in_answer=old and not new)
    return flips


def flip_limit(evidence: Evidence) -> float:
    """A user who accepts a fall of some points in accuracy accepts as many flips."""
    task, is_share = evidence.task, evidence.metric is not None and evidence.metric.is_built_in
    return max(task.flip_tolerance, (task.metric_tolerance or 0) * is_share)


def keeps_sure_tokens(compared: ComparedAnswer, ids: list[int], outputs: HeldOutOutputs) -> bool:
    """Whether the answer `ids` follows the row's own, or first leaves it where the old model was not sure of that."""
    row, answer = compared.row, compared.row.answer_ids
    position = len(commonprefix([answer, ids]))
    if position == min(len(answer), compared.room):
        return len(ids) == position or answer[position - 1] not in outputs.end_ids
    if position == len(ids):
        return False  # The shipped generation settings cut the answer short.
    choices, probabilities = (values[-len(answer) :] for values in row.first_choices(len(row.token_losses)))
    return bool(choices[position] != answer[position] or probabilities[position] < SURE)


def _settle(count: float, rows: int, limit: float, alpha: float) -> str | None:
    if share_lower_bound(count, rows, alpha) > limit:
        return "forgot"
    is_kept = share_lower_bound(count, rows, ALPHA) <= limit and share_upper_bound(count, rows) <= limit + MARGIN
    return "kept" if is_kept else None


def _rows_needed(count: float, rows: int, limit: float, alpha: float) -> int:
    """Return how many rows with the same share of flips would settle the verdict."""
    size = rows
    while size < 1000 * rows and _settle(count * size / rows, size, limit, alpha) is None:
        size += max(size // 10, 1)
    return size
