"""Flips: held-out rows that lost a prediction which the old model was sure of, or whose probability collapsed.

A greedy answer stays the same just as long as the new model's likeliest token is the old one's at each of its
positions. So this finds a wrong result, a lost call or a lost stop in any template, where a mean over tokens does not.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np

from ...objectives.capabilities import AS_SHIPPED
from ...objectives.rows import SURE, Output, ScoredRow, to_device
from ...objectives.values import counts_as_flip
from ...report.results import Column, Flips, Results
from ...tasks.roles import ALPHA, FLIP_MARGIN, flip_limit, rows_to_keep
from ...tasks.task import Task
from ..bounds import group_means, share_lower_bound, share_upper_bound
from ..outputs import ComparedAnswer, HeldOutOutputs
from .base import MOST_ROWS_SUGGESTED, Criterion, Evidence, Finding, unzip, with_margin

#: A token of a model's own answer with less than this probability may be one of several right wordings.
ONE_WORDING = 0.5
#: `strain` leaves one flipped row out if the limit allows at least this many among the rows.
LONE_ROW = 0.5
_READ_THEM = "read the flipped rows. If the new answers are as good, raise flip_tolerance; if not, repair the model."


@dataclass
class Change:
    """A position at which the two models' first choices differ. `probability` is the old model's, for its own."""

    position: int
    old: int
    new: int
    probability: float
    #: Whether the old model was sure of its choice, or the probability of that has collapsed.
    counts: bool

    @classmethod
    def surest(
        cls, changed: np.ndarray, old: np.ndarray, new: np.ndarray, before: np.ndarray, counts: np.ndarray
    ) -> "Change | None":
        """Return the surest of the `changed` positions, if any. One that counts comes before any other."""
        at = int(np.argmax(changed * (before + counts)))
        return cls(at, int(old[at]), int(new[at]), float(before[at]), bool(counts[at])) if changed[at] else None


@dataclass
class RowChanges:
    """What became of one row's predictions."""

    #: The surest prediction that changed, and the surest right one.
    surest: Change | None = None
    surest_right: Change | None = None
    #: Whether each model has every label of the row right. `None` if the row has no labels.
    are_right: tuple[bool, bool] | None = None
    #: The surest change after a server's answer has left the given one, where no label says which model is right.
    surest_unlabelled: Change | None = None


@dataclass
class RowFlip:
    """A row's part in the count. Rows of a model's own answers are neither lost nor won."""

    group: int
    change: Change | None
    #: Whether the row counts against `flip_tolerance`.
    is_sure: bool
    is_lost: bool | None = None
    is_won: bool | None = None
    #: Whether its written answer shows a flip. `None` if it has none, or generation settings need no such proof.
    in_answer: bool | None = None
    #: Whether the flip may be a mere choice of words. It then stands in the way of kept, and does not show forgot.
    may_be_wording: bool = False
    #: Whether the row's predictions are tokens.
    is_text: bool = False

    @property
    def has_flipped(self) -> bool:
        return self.is_sure or bool(self.is_lost)


class FlippedRows(Criterion):
    name = "flips"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> RowChanges | None:
        if output.log_probs is None or not len(row.top_classes):
            return None
        (old, before), new = row.first_choices(len(output.log_probs)), output.first_choices().cpu().numpy()
        if outputs.objective.classifier:  # Ties are then broken as the metric breaks them.
            new = np.array([output.likeliest(position) for position in range(len(old))])
        columns = output.columns(to_device(old[:, None].astype(np.int64), output.log_probs.device))
        counts = counts_as_flip(before, output.log_probs.gather(-1, columns)[:, 0].float().exp().cpu().numpy())

        surest = partial(Change.surest, old=old, new=new, before=before, counts=counts)
        labels = row.labels[row.supervised] if outputs.objective.writer else row.labels
        if len(labels) != len(old):  # Only the user's `row_loss` knows what is right.
            return RowChanges(change := surest((old != new) & (output.losses.mean().item() > row.loss)), change)
        are_right = bool((old == labels).all()), bool((new == labels).all())
        return RowChanges(surest(old != new), surest((old == labels) & (new != labels)), are_right)

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[RowFlip]:
        return [flip for flip in row_flips(task, outputs) if flip is not None]

    def judge(self, measured: list[RowFlip], evidence: Evidence, alpha: float) -> Finding:
        if not measured:
            return Finding()
        finding = judge_flips(measured, evidence, alpha, evidence.more_rows)
        # Rows with no written answer cannot show what generation settings flip, and would dilute it.
        answered = [row for row in measured if row.in_answer is not None]
        if finding.verdict == "forgot" or len(answered) in (0, len(measured)):
            return finding
        of_answers = judge_flips(answered, evidence, alpha, evidence.more_answers)
        upper = max(one.figures["flips"].upper for one in (finding, of_answers))
        return Finding.worst([of_answers, finding], flips=replace(finding.figures["flips"], upper=upper))

    def strain(self, evidence: Evidence) -> float:
        groups, flipped = unzip([(row.group, row.is_sure) for row in evidence.measured[self.name]])
        shares, limit = np.sort(group_means(flipped, groups)), max(flip_limit(evidence.task), 1e-6)
        # One odd row can stay flipped until most of the change is undone, and says little about the other rows.
        return with_margin(shares[:-1] if len(shares) * limit >= LONE_ROW else shares) / limit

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
        lines = ["flips: rows that lost a prediction that was sure or right, or whose probability collapsed."]
        if any(one.won is not None for one in flips):
            lines.append("won: rows that only the new model gets right.")
        return lines if flips else []


@dataclass
class FlipCount:
    """The flips among some rows, where near-duplicates count as one row."""

    rows: int
    #: The flips that stand in the way of kept, and those of them that can show forgot.
    possible: float
    certain: float

    @classmethod
    def of(cls, flips: list[RowFlip]) -> "FlipCount":
        groups = np.array([row.group for row in flips], dtype=np.uint64)
        flipped = np.array([row.is_sure for row in flips])
        shares = group_means(flipped, groups)
        certain = group_means(flipped & [not row.may_be_wording for row in flips], groups)
        # Counting a flipped row's many repeats as one must not bring the share of flips under the limit.
        return cls(
            len(shares), float(max(shares.sum(), flipped.sum() * len(shares) / len(flips))), float(certain.sum())
        )

    def lower(self, alpha: float = ALPHA) -> float:
        return share_lower_bound(self.certain, self.rows, alpha)

    def upper(self) -> float:
        return share_upper_bound(self.possible, self.rows)

    def verdict(self, limit: float, alpha: float) -> str:
        if self.lower(alpha) > limit:
            return "forgot"
        return "kept" if self.possible / self.rows <= limit and self.upper() <= limit + FLIP_MARGIN else "unsure"

    def rows_needed(self, limit: float, alpha: float) -> int | None:
        """Return how many rows with the same share of flips would settle the verdict, if any number would."""
        size = self.rows
        while size < MOST_ROWS_SUGGESTED:
            times = size / self.rows
            if FlipCount(size, self.possible * times, self.certain * times).verdict(limit, alpha) != "unsure":
                return size
            size += max(size // 100, 1)
        return None


def judge_flips(measured: list[RowFlip], evidence: Evidence, alpha: float, more_rows: str) -> Finding:
    """Judge the share of these rows that flipped. `more_rows` says how to get more."""
    limit, count, has_labels = flip_limit(evidence.task), FlipCount.of(measured), measured[0].is_lost is not None
    flips = Flips(
        rows=len(measured),
        flipped=sum(row.has_flipped for row in measured),
        sure=sum(row.is_sure for row in measured),
        lower=count.lower(alpha),
        upper=count.upper(),
        lost=sum(bool(row.is_lost) for row in measured) if has_labels else None,
        won=sum(bool(row.is_won) for row in measured) if has_labels else None,
    )
    figures: dict[str, Any] = {"flips": flips}
    if (verdict := count.verdict(limit, alpha)) == "kept":
        # The metric would let rows that are won hide these.
        lost = FlipCount.of([replace(row, is_sure=row.has_flipped) for row in measured])
        if lost.lower(alpha) <= limit + FLIP_MARGIN:
            return Finding(figures=figures)
        reason = f"{flips.flipped:,} of {flips.rows:,} rows lost a right answer that the old model was not sure of"
        return Finding("unsure", reason, figures, [_READ_THEM])
    reason = f"{flips.sure:,} of {flips.rows:,} rows flipped where the old model was sure or its answer collapsed"
    if verdict == "forgot":
        return Finding(verdict, reason, figures, shows_fall=True)
    if not flips.sure:
        reason = f"no flip in {count.rows:,} distinct rows leaves room for {count.upper():.1%}"
    shows_fall = share_lower_bound(count.possible, count.rows, ALPHA) > limit
    if (needed := count.rows_needed(limit, alpha)) is None:
        return Finding(verdict, reason, figures, [_READ_THEM], shows_fall)
    figures["rows_needed"] = needed = math.ceil(max(needed, rows_to_keep(evidence.task)) * flips.rows / count.rows)
    return Finding(
        verdict, f"{reason}, and about {needed:,} rows would settle it", figures, [f"{more_rows}."], shows_fall
    )


def row_flips(task: Task, outputs: HeldOutOutputs) -> list[RowFlip | None]:
    """Return what became of each held-out row, or `None` where the model gives no distribution."""

    def flip(group: int, changes: RowChanges) -> RowFlip:
        change = changes.surest if task.are_own_words else changes.surest_right
        found = RowFlip(group, change, change is not None and change.counts, is_text=bool(outputs.objective.writer))
        if task.are_own_words or changes.are_right is None:
            return replace(found, may_be_wording=found.is_text and bool(change and change.probability < ONE_WORDING))
        if not found.is_sure and (other := changes.surest_unlabelled) and other.counts:
            found = replace(found, change=other, is_sure=True, may_be_wording=True)
        old, new = changes.are_right
        return replace(found, is_lost=old and not new, is_won=new and not old)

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
                found = replace(found, is_sure=True, may_be_wording=False) if old and not new else found
                flips[index] = replace(found, in_answer=old and not new)
    return flips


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
