"""What holding the tasks cost the target, where the last step's weights did not hold."""

from .results import Candidate
from .tables import Table, clipped, number

LEGEND = (
    "limits used: the most of any limit that a task used on its validation rows, with a margin for their noise. "
    "Tolerances that many times as wide would have let those weights be saved. A metric with no metric_tolerance "
    "may not fall beyond chance, so set one to accept a fall. The target is read on training rows."
)


def lines(tried: list[Candidate]) -> list[str]:
    """Return the summary's lines on the weights that were saved."""
    if not tried:
        return []
    last, saved = tried[0], next(one for one in tried if one.is_saved)
    found = f"The last step's weights did not hold {clipped(last.task)} on its validation rows"
    found += "." if last.strain is None else f": they used {_times(last)} of a limit."
    if saved is last:
        return [f"{found} Nothing that was tried came nearer, so they were saved."]
    found += f" Saved instead: {_name(saved)}{'' if saved.holds else ', which came nearest'}."
    name, before, after = "accuracy", last.target_metric, saved.target_metric
    if before is None:
        name, before, after = "loss", last.target_loss, saved.target_loss
    cost = f"That takes the target's {name} from {number(before)} to {number(after)}."
    return [found] if before is None else [found, cost]


def table(tried: list[Candidate]) -> Table:
    has_metric = any(one.target_metric is not None for one in tried)
    rows = [
        [_name(one) + " (saved)" * one.is_saved, clipped(one.task), _times(one), number(one.target_loss)]
        + [number(one.target_metric)] * has_metric
        for one in tried
    ]
    return Table(["weights tried", "worst task", "limits used", "target's loss"] + ["accuracy"] * has_metric, rows, 2)


def _name(candidate: Candidate) -> str:
    how = " where protected rows meet it" * candidate.is_projected + ", with fitted biases" * candidate.biases
    return f"{candidate.share:.0%} of the change{how}"


def _times(candidate: Candidate) -> str:
    return "-" if candidate.strain is None else f"{candidate.strain:.2f}x"
