"""What the report says of the target: what was learnt, and what was not."""

from statistics import fmean

from .results import ClassResult, TargetResult
from .tables import Table, count, listed, moved, number, target_rows

#: A class is not learnt if it scores at most the first figure, or has gained nothing and scores at most the second.
UNLEARNT_SCORE, POOR_SCORE = 0.1, 0.5
#: The fewest rows that can show that a class was not learnt.
LEAST_CLASS_ROWS = 3
#: A gain of no more than this is next to nothing: in a metric from 0 to 1, or as a share of the loss.
SMALL_GAIN = 0.03
#: A score from 0 to 1 that leaves little to learn.
HIGH_SCORE = 0.9


def unlearnt_classes(target: TargetResult) -> list[ClassResult]:
    return [one for one in target.classes if _is_unlearnt(one) and one.rows >= LEAST_CLASS_ROWS]


def _is_unlearnt(one: ClassResult) -> bool:
    return one.after <= UNLEARNT_SCORE or one.after <= min(one.before + SMALL_GAIN, POOR_SCORE)


def learnt_little(target: TargetResult) -> bool:
    """Whether the target as a whole is about where it was, although there was something to learn."""
    classes = target.classes
    if classes and (all(map(_is_unlearnt, classes)) or fmean(one.after for one in classes) <= UNLEARNT_SCORE):
        return True
    if metric := target.metric:
        gain = metric.after - metric.before if metric.greater_is_better else metric.before - metric.after
        is_high = metric.greater_is_better and HIGH_SCORE <= metric.after <= 1
        if is_high or gain > SMALL_GAIN * max(abs(metric.before), 1):
            return False
    if target.before is None or target.after is None:
        return metric is not None
    return target.before - target.after <= SMALL_GAIN * abs(target.before)


def shortfall(target: TargetResult) -> str | None:
    """Return the sentence that opens the report of a run that learnt next to nothing, overall or in some class."""
    if learnt_little(target):
        return "The new model learnt next to nothing of its target."
    if unlearnt := [one.name for one in unlearnt_classes(target)]:
        share = f"{len(unlearnt):,} of its target's {len(target.classes):,} classes"
        return f"The new model learnt next to nothing in {share}: {listed(unlearnt)}."
    return None


def lines(target: TargetResult) -> list[str]:
    """Return the summary's lines under Learnt."""
    if metric := target.metric:
        name, before, after, rows = metric.name, metric.before, metric.after, metric.rows
    elif target.before is not None and target.after is not None:
        name, before, after, rows = "loss", target.before, target.after, target.rows
    else:
        return ["The target's loss is not finite."] if target.rows else []
    line = f"target's {name} {moved(before, after)}, on {target_rows(target, rows)}."
    is_gain = number(before) != number(after) and (after > before) == bool(metric and metric.greater_is_better)
    line = f"The {line}" if is_gain else f"No gain: the {line}"
    found = [line if target.held_out else f"{line} They are not held out: give eval rows for a fair figure."]
    if len(target.classes) > 1 and number((worst := target.classes[0]).after) != number(target.classes[-1].after):
        score = f"{worst.metric} {number(worst.after)} on {count(worst.rows, 'row')}"
        found.append(f"Its weakest class is {worst.name}, with {score}.")
    return found


def class_table(target: TargetResult, most: int | None = None) -> Table:
    """Return the `most` weakest classes."""
    rows = [[one.name, number(one.before), number(one.after), str(one.rows)] for one in target.classes[:most]]
    return Table(["target's class", "old", "new", "rows"], rows, 1)


def class_legend(target: TargetResult, most: int | None = None) -> list[str]:
    if not target.classes:
        return []
    kind = "held-out" if target.held_out else "training"
    found = [f"old, new: each model's {target.classes[0].metric} on {kind} rows of the target, weakest class first."]
    if most is not None and (rest := target.classes[most:]):
        found.append(f"Left out: {len(rest):,} more, at {number(rest[0].after)} or above.")
    return found
