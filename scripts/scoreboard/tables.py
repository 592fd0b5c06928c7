"""The manual's tables, from the scoreboard's data."""

import re
from pathlib import Path
from typing import Any

from retention_trainer.report import finish
from retention_trainer.report.results import Candidate
from scripts import harness
from scripts.scoreboard.runs import OURS, PLAIN, RIVAL

Figures = dict[str, Any]
#: By setting: its `title`, its `runs` by name, and the target's accuracy when all is trained `together`.
Board = dict[str, dict[str, Any]]
NAMES = {PLAIN: "Plain", RIVAL: "Distillation", OURS: "`auto`"}
#: Metrics that are not shares, and metrics that fall as a model gets better.
UNSCALED, FALLING = ("loss",), ("loss", "wer")
#: The README has the board's first settings.
HEADLINE_ROWS = 6


def score(metric: str | None, value: float | None) -> str:
    return "" if value is None else f"{value:.3f}" if metric in UNSCALED else f"{100 * value:.1f}"


def gain(run: Figures) -> float:
    """Return how much better the target's metric has become."""
    return (run["target"] - run["target_before"]) * (-1 if run["target_metric"] in FALLING else 1)


def _flips(run: Figures) -> str:
    return f"{run['flips']:,.0f}" + (f" + {run['whole_flips']}" if run["whole_answers"] else "")


def _saved(run: Figures) -> str:
    saved = (Candidate(**one) for one in run["tried"] if one["is_saved"])
    return next((f"{one.share:.0%}" + ", projected" * one.is_projected + ", biases" * one.biases for one in saved), "")


def every_run(board: Board) -> str:
    rows = []
    for setting in board.values():
        runs = sorted(setting["runs"].items(), key=lambda pair: [*NAMES, pair[0]].index(pair[0]))
        first = runs[0][1]
        judged = f"of {first['rows']:,.0f}" + (f" + {first['whole_answers']}" if first["whole_answers"] else "")
        target = f"{first['target_metric']} {score(first['target_metric'], first['target_before'])}"
        old = f"{first['old_metric'] or ''} {score(first['old_metric'], first['old_before'])}".strip()
        rows.append([f"**{setting['title']}**", target, old, judged, "", "", "", ""])
        for name, run in runs:
            metrics = score(run["target_metric"], run["target"]), score(run["old_metric"], run["old"])
            time = f"{run['steps']:,.0f}", f"{run['seconds'] / 60:.1f}"
            rows.append([NAMES.get(name, name), *metrics, _flips(run), run["verdict"], _saved(run), *time])
        if (together := setting.get("together")) is not None:
            rows.append(["Together", score("accuracy", together), *[""] * 6])
    return harness.table(["Run", "Target", "Old tasks", "Flips", "Verdict", "Saved", "Steps", "Minutes"], rows)


def headline(board: Board) -> str:
    rows = []
    for setting in [one for one in board.values() if one["runs"].keys() >= NAMES.keys()][:HEADLINE_ROWS]:
        runs = setting["runs"]
        best = max(gain(runs[PLAIN]), gain(runs[RIVAL]))
        flips = (f"{runs[name]['flips'] / runs[name]['rows']:.1%}" for name in NAMES)
        learnt = f"{gain(runs[OURS]) / best:.0%}" if best > 0 else ""
        rows.append([setting["title"], *flips, learnt, runs[OURS]["verdict"]])
    headings = [
        "Setting",
        "Flips: plain",
        "Distillation",
        "Ours",
        "Our gain, against the better rival's",
        "Our verdict",
    ]
    return harness.table(headings, rows)


def curves(board: Board) -> str:
    """Return the weights that were tried, for each run of ours that saved under 90% of its change."""
    parts = []
    for setting in board.values():
        tried = [Candidate(**one) for one in setting["runs"].get(OURS, {}).get("tried", ())]
        if any(one.is_saved and one.share < 0.9 for one in tried):
            table = finish.table(tried)
            parts.append(harness.table([f"{setting['title']}: {table.headings[0]}", *table.headings[1:]], table.rows))
    return "\n\n".join(parts)


TABLES = {"headline": headline, "runs": every_run, "curves": curves}


def write(board: Board, page: Path) -> None:
    """Replace what stands between `<!-- scoreboard: NAME -->` and `<!-- end -->`."""

    def filled(found: re.Match[str]) -> str:
        return f"<!-- scoreboard: {found[1]} -->\n\n{TABLES[found[1]](board)}\n\n<!-- end -->"

    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"<!-- scoreboard: (\w+) -->.*?<!-- end -->", filled, text, flags=re.S), encoding="utf-8")
