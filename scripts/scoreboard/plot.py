"""The README's picture, from the scoreboard's data."""

from typing import Any

from scripts.scoreboard.runs import OURS, PLAIN, RIVAL
from scripts.scoreboard.tables import Board, gain

STYLES = {
    PLAIN: ("Plain fine-tuning", "#999999", "s"),
    RIVAL: ("Distillation, at equal time", "#e69f00", "^"),
    OURS: ("retention-trainer", "#0072b2", "o"),
}


def draw(board: Board, figure: Any) -> None:
    """Give each run a point: what it forgot, and what it learnt. A line joins the runs of one setting."""
    figure.set_size_inches(8, 4.2)
    axes, settings = figure.subplots(), [one["runs"] for one in board.values() if one["runs"].keys() >= STYLES.keys()]
    points: dict[str, list[tuple[float, float]]] = {name: [] for name in STYLES}
    for runs in settings:
        best = max(gain(runs[name]) for name in STYLES) or 1
        own = [(100 * runs[name]["flips"] / runs[name]["rows"], 100 * gain(runs[name]) / best) for name in STYLES]
        axes.plot(*zip(*own, strict=True), color="#e4e4e4", linewidth=1, zorder=0)
        for name, point in zip(STYLES, own, strict=True):
            points[name].append(point)
    for name, (label, colour, marker) in STYLES.items():
        axes.scatter([x for x, _ in points[name]], [y for _, y in points[name]], c=colour, marker=marker, label=label)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_xticks(ticks := [0, 1, 3, 10, 30, 100], [f"{tick}%" for tick in ticks])
    axes.yaxis.set_major_formatter("{x:.0f}%")
    axes.set(xlim=(-0.1, 120), xlabel="Forgot: held-out old rows that lost a prediction")
    axes.set_ylabel("Learnt: gain, against the best of the three")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
