"""Run every setting of the manual with the defaults, beside plain fine-tuning and distillation at equal time.

`docs/results.md` has the layout of DATA. The figures go to WORK's `scoreboard.json`. Further flags go to every run.
"""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scripts import harness
from scripts.rivals.methods import ABLATIONS
from scripts.scoreboard import plot, tables, weak_class
from scripts.scoreboard.figures import figures, text_loss
from scripts.scoreboard.runs import OURS, PLAIN, RIVAL, folder_of, run
from scripts.scoreboard.settings import SETTINGS, Place

WEAK_CLASS, TOGETHER = "weak-class", "together"
NAMES = [*SETTINGS, WEAK_CLASS]
DOCS = Path(__file__).parents[2] / "docs"


def measure(name: str, options: Namespace, flags: list[str]) -> dict[str, Any]:
    """Return a setting's part of the board. What `options.work` has of it already is not run again."""
    torch.set_num_threads(1)
    names = [one for one in options.runs if one != TOGETHER]
    (work := options.work / (name if name == WEAK_CLASS else SETTINGS[name].folder)).mkdir(exist_ok=True)
    if name == WEAK_CLASS:
        runs = {one: weak_class.over_seeds(options.fashion, work, options.validation, one) for one in names}
        return {"title": weak_class.TITLE, "runs": runs}
    setting, place, runs = SETTINGS[name], Place(options.data, work, options.validation, options.model), {}
    for one in names:
        report, clocked = run(setting, place, one, flags)
        runs[one] = figures(report, **clocked)
        if (unseen := work / "data" / "unseen.jsonl").exists():  # Real text, where the verdict reads samples.
            models = report.provenance and report.provenance.old.name, folder_of(setting, place, one)
            before, after = (text_loss(str(model), unseen) for model in models)
            runs[one] |= {"old_metric": "loss", "old_before": before, "old": after}
    together = setting.together(place) if setting.together and TOGETHER in options.runs else None
    return {"title": setting.title, "runs": runs, "together": together}


def updated(path: Path, parts: tables.Board) -> tables.Board:
    """Replace these settings in the board that is stored at `path`, and return all of it."""
    board = (json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}) | parts
    board = {name: board[name] for name in NAMES if name in board}
    path.write_text(json.dumps(board, indent=1) + "\n", encoding="utf-8")
    return board


def main() -> None:
    parser, usual = harness.parser(__doc__, "data", "work"), [PLAIN, OURS, RIVAL, TOGETHER]
    parser.add_argument("--settings", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--runs", nargs="+", choices=[*usual, *ABLATIONS], default=usual)
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its *-ubyte.gz")
    parser.add_argument("--validation", action="store_true", help="never read test rows; use a new WORK")
    parser.add_argument("--model", help="in place of a setting's pretrained model; use a new WORK")
    parser.add_argument(
        "--publish", action="store_true", help="replace these settings' figures and tables in the manual"
    )
    options, flags = parser.parse_known_args()
    path = options.work / "scoreboard.json"
    board = updated(path, {})
    for name in options.settings:
        board = updated(path, {name: measure(name, options, flags)})
    print(tables.every_run(board))
    if options.publish:
        published = updated(DOCS / path.name, board)
        for page in (DOCS / "results.md", DOCS.parent / "README.md"):
            tables.write(published, page)
        harness.save_plot(DOCS / "scoreboard.png", partial(plot.draw, published))


if __name__ == "__main__":
    main()
