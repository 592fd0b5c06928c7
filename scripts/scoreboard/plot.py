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
    """Give each run a point: what it forgot, and what it learnt."""
    figure.set_size_inches(8, 4.2)
    axes, settings = figure.subplots(), [one["runs"] for one in board.values() if one["runs"].keys() >= STYLES.keys()]
    for name, (label, colour, marker) in STYLES.items():
        forgot = [100 * runs[name]["flips"] / runs[name]["rows"] for runs in settings]
        learnt = [100 * gain(runs[name]) / (max(gain(runs[one]) for one in STYLES) or 1) for runs in settings]
        axes.scatter(forgot, learnt, s=60, c=colour, marker=marker, label=label, alpha=0.8)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_xticks(ticks := [0, 1, 3, 10, 30, 100], [f"{tick}%" for tick in ticks])
    axes.yaxis.set_major_formatter("{x:.0f}%")
    axes.set(xlim=(-0.1, 120), xlabel="Forgot: held-out old rows that lost a prediction")
    axes.set_ylabel("Learnt: gain, against the best of the three")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
