"""The setting in which a small CNN improves its weakest class of Fashion-MNIST, and keeps the other nine."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from retention_trainer import Report
from scripts.rivals.methods import ABLATIONS, Distillation
from scripts.scoreboard.figures import figures
from scripts.scoreboard.runs import MOST_RIVAL_STEPS, PLAIN, RIVAL, Clock
from scripts.solvers import fashion

TITLE, ROWS, STEPS, RIVAL_WEIGHT = "A weak class", 4000, 1200, 3.0


def run(data: Path, work: Path, validation: bool, name: str, seed: int) -> dict[str, Any]:
    """Return the figures of one seed. A finished run is read from `work`."""
    if not (path := work / f"{name}-{seed}.json").exists():
        clock, settings = Clock(), ABLATIONS[name].args if name in ABLATIONS else {}
        if name == PLAIN:
            settings = {"method": "none"}
        elif name == RIVAL:
            ours = run(data, work, validation, "auto", seed)
            clock, settings = Clock([ours["seconds"]]), {"method": Distillation.name, "replay_weight": RIVAL_WEIGHT}
            settings["max_steps"] = MOST_RIVAL_STEPS * ours["steps"]
        split = "validation" if validation else "test"
        settings = {"max_steps": STEPS, "seed": seed} | settings
        report = fashion.train(fashion.lay_out(data, work), work, ROWS, split, clock, **settings)
        path.write_text(json.dumps(_figures(report, clock)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def _figures(report: Report, clock: Clock) -> dict[str, Any]:
    _, _, worst, _, hurt = fashion.changes(report)
    return figures(report, clock.seconds, clock.steps) | {"worst_class": worst, "classes_hurt": hurt}


def over_seeds(data: Path, work: Path, validation: bool, name: str) -> dict[str, Any]:
    """Return the seeds' means and their worst verdict, and each one's figures under `seeds`."""
    seeds = [run(data, work, validation, name, seed) for seed in fashion.SEEDS]
    numbers = [key for key, value in seeds[0].items() if isinstance(value, int | float)]
    means = {key: fmean(one[key] for one in seeds) for key in numbers}
    verdict = max((one["verdict"] for one in seeds), key=("kept", "unsure", "forgot").index)
    return seeds[0] | means | {"verdict": verdict, "tried": [], "seeds": seeds}
