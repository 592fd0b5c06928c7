"""One run of a setting: ours, plain fine-tuning, the rival at our time, or an ablation."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from transformers import TrainerControl, TrainerState

from retention_trainer import Report
from retention_trainer.callbacks import RunCallback
from retention_trainer.cli import commands
from retention_trainer.cli.recipes.load import recipe_of
from retention_trainer.cli.recipes.tree import read_tree
from retention_trainer.repairing.pace import WRITER_DEFAULTS
from retention_trainer.repairing.run import Repair
from scripts import harness
from scripts.rivals.methods import ABLATIONS, Distillation
from scripts.scoreboard.settings import Place, Setting

OURS, PLAIN, RIVAL = "auto", "plain", "distillation"
#: The rival may take this many times our steps, if they fit in our time.
MOST_RIVAL_STEPS = 2
#: The keys of a recipe that a repair chooses for itself.
_NOT_FOR_REPAIR = ("lora", "learning_rate", "max_steps", "num_train_epochs")


class Clock(RunCallback):
    """Takes the processor's time of each training, with all that comes before its first step and after its last.

    Given `budgets`, it has each training's rate fall to 0 in that many seconds, and stops it there.
    """

    def __init__(self, budgets: list[float] | None = None) -> None:
        self.budgets = budgets
        self.seconds: list[float] = []
        self.steps: list[int] = []

    def on_old_model(self, *_: Any) -> None:
        self.start = time.process_time()

    def _left(self) -> float:
        return 1 - (time.process_time() - self.start) / self.budgets[len(self.seconds)] if self.budgets else 1

    def on_step_begin(self, args: Any, state: TrainerState, *_: Any, optimizer: Any, **__: Any) -> None:
        for group in optimizer.param_groups if self.budgets else ():
            group["lr"] = group["initial_lr"] * max(min(self._left(), 1 - state.global_step / state.max_steps), 0)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_training_stop |= self._left() <= 0

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.seconds.append(time.process_time() - self.start)
        self.steps.append(state.global_step)


def folder_of(setting: Setting, place: Place, name: str) -> Path:
    if setting.tuning is not None:
        name = f"repair {name}" if name != PLAIN else "tuned" if setting.tuning else name
    return place.work / name.replace(" ", "-")


def run(setting: Setting, place: Place, name: str, flags: list[str]) -> tuple[Report, dict[str, Any]]:
    """Return the report of a run, and its `seconds` and `steps`. A finished run is read from its folder."""
    folder = folder_of(setting, place, name)
    if setting.tuning is not None and name == PLAIN:  # It is the fine-tune that the others repair.
        flags = [word.format(work=place.work) for word in setting.tuning] + flags
        setting = replace(setting, tuning=None)
    if not (clocked := folder.with_suffix(".json")).exists():
        clock, own, last = Clock(), ["--method", "none"], list[str]()
        if name == RIVAL:
            ours = run(setting, place, OURS, flags)[1]
            clock, own = Clock(ours["seconds"]), ["--method", Distillation.name]
            own += ["--replay_weight", str(setting.rival_weight)]
            # A repair that a projection settles takes one step, and the rival has no projection.
            steps = max(*ours["steps"], WRITER_DEFAULTS["max_steps"] * (setting.tuning is not None))
            last = ["--max_steps", str(MOST_RIVAL_STEPS * steps)]
        elif name == OURS or name in ABLATIONS:
            changes = ABLATIONS[name].args if name in ABLATIONS else {}
            own = [word for key, value in changes.items() for word in (f"--{key}", str(value))]
        if setting.tuning is not None:
            run(setting, place, PLAIN, flags)
        _train(setting, place, [*own, *flags, *last, "--output_dir", str(folder), "--overwrite_output_dir"], clock)
        clocked.write_text(json.dumps({"seconds": clock.seconds, "steps": clock.steps}), encoding="utf-8")
    return Report.load(folder / "retention.json"), json.loads(clocked.read_text(encoding="utf-8"))


def _train(setting: Setting, place: Place, flags: list[str], clock: Clock) -> None:
    path = setting.write_recipe(place)
    if setting.tuning is None:
        if not (recipe := recipe_of(read_tree(path, flags), None, None, False)).stages:
            # The old model's work is done first and is not timed, since only the first run would pay for it.
            commands.prepare(recipe_of(read_tree(path, flags), None, None, False))
        return commands.train(recipe, [clock])
    tuned = str(folder_of(setting, place, PLAIN))
    tree = read_tree(_without(path, _NOT_FOR_REPAIR), flags)
    return commands.repair(Repair(recipe_of(tree, None, tuned, False), None, tuned, set(tree.value)), [clock])


def _without(path: Path, keys: tuple[str, ...]) -> Path:
    recipe = yaml.safe_load(path.read_text(encoding="utf-8"))
    return harness.write_recipe(path.with_stem("repair"), {key: recipe[key] for key in recipe if key not in keys})
