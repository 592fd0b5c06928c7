"""Teach MiniLM a set of intents in stages, beside training on all of them at once and kernel LDA.

DATA holds `intents/clinc150/{train,val,test}.csv`, whose ten domains are the stages, and
`intents/hwu64/{train,test}.csv`, whose classes are dealt into eight. The settings are those of
`recipes/stages/recipe-intents.yaml`. Further flags go to every run, so leave `--max_steps` to the recipe.
"""

import json
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml

from retention_trainer.optim.methods import register_method
from retention_trainer.optim.methods.auto import Auto
from retention_trainer.optim.methods.base import Method
from scripts import harness
from scripts.data import public
from scripts.harness import Rows
from scripts.rivals.kernel_lda import KernelLDA
from scripts.rivals.settings import embeddings

#: By the stage's name, its training rows and its held-out rows.
Stages = dict[str, tuple[Rows, Rows]]
#: By class, the accuracy when it had just been learnt, and at the end; and its held-out rows.
Accuracies = dict[str, tuple[float, float, int]]
HWU_STAGES = 8
#: HWU64 has no validation rows, so one training row in this many is set aside.
HWU_VALIDATION = 6
KERNEL_WIDTH = 1.0


@register_method
class NoHeadFit(Auto):
    name = "no_head_fit"
    fits_head = False


@register_method
class NoCarryOver(Auto):
    name = "no_carry_over"
    task_states = Method.task_states


STAGED = {"`auto`": "auto", "`none`": "none", "replay": "replay"}
STAGED |= {"`auto`, no head fit": NoHeadFit.name, "`auto`, nothing carried over": NoCarryOver.name}
AT_ONCE = {"all at once": "none", "all at once, with the head fit": "auto"}


def _divided(train: Rows, held_out: Rows, stage_of: Callable[[dict[str, Any]], str]) -> Stages:
    stages: Stages = {name: ([], []) for name in map(stage_of, train)}
    for part, rows in enumerate((train, held_out)):
        for row in rows:
            stages[stage_of(row)][part].append({"text": row["text"], "label": row["label"]})
    return stages


def _joined(stages: Stages) -> tuple[Rows, Rows]:
    train, held_out = ([row for stage in stages.values() for row in stage[part]] for part in (0, 1))
    return train, held_out


def clinc(data: Path, validation: bool) -> Stages:
    train, held_out = (public.read_intents(data, split) for split in ("train", "val" if validation else "test"))
    return _divided(train, held_out, lambda row: row["domain"])


def hwu(data: Path, validation: bool) -> Stages:
    train, held_out = (public.read_csv(data / "intents" / "hwu64" / f"{split}.csv") for split in ("train", "test"))
    random.Random(0).shuffle(labels := sorted({row["label"] for row in train}))
    train.sort(key=lambda row: labels.index(row["label"]))
    if validation:
        held_out = train[::HWU_VALIDATION]
        del train[::HWU_VALIDATION]
    return _divided(train, held_out, lambda row: f"part{labels.index(row['label']) * HWU_STAGES // len(labels) + 1}")


def trained(recipe: dict[str, Any], stages: Stages, folder: Path, flags: list[str]) -> Accuracies:
    """Train the stages, and take each class's accuracy from the last report and the last stage's state."""
    listed = [
        {
            "name": name,
            "train": {"path": harness.write_rows(folder / f"{name}.jsonl", train), "split_by": "label"},
            "eval": harness.write_rows(folder / f"{name}_eval.jsonl", held_out),
        }
        for name, (train, held_out) in stages.items()
    ]
    path = harness.write_recipe(folder / "recipe.yaml", recipe | {"stages": listed})
    report = harness.train(path, folder / "run", flags)
    state = json.loads((folder / "run" / f"stage-{len(stages)}" / "protected" / "tasks.json").read_text("utf-8"))
    learnt = {task.name: task.metric.before for task in report.tasks if task.metric}
    last = state["readings"][listed[-1]["name"]]
    return {one["task"]: (learnt.get(one["task"], one["metric"]), one["metric"], one["metric_rows"]) for one in last}


def kernel_lda(model: str, stages: Stages, folder: Path) -> Accuracies:
    """Fit the head anew after each stage, on the frozen mean embeddings of all the rows so far."""
    train, held_out = _joined(stages)
    names = list(dict.fromkeys(row["label"] for row in train))
    inputs = embeddings([row["text"] for row in train + held_out], model, folder / "embeddings.safetensors")
    labels = torch.tensor([names.index(row["label"]) for row in train + held_out])
    is_train, count = torch.arange(len(labels)) < len(train), 0
    history: dict[int, list[float]] = {}
    for rows, _ in stages.values():
        count += len({row["label"] for row in rows})
        torch.manual_seed(0)
        head = KernelLDA(inputs[seen := is_train & (labels < count)], labels[seen], count, KERNEL_WIDTH)
        right = head(inputs[~is_train]).argmax(1) == labels[~is_train]
        for label in range(count):
            history.setdefault(label, []).append(right[labels[~is_train] == label].float().mean().item())
    sizes = labels[~is_train].bincount().tolist()
    return {names[label]: (own[0], own[-1], sizes[label]) for label, own in history.items()}


def cells(folder: Path, run: Callable[[Path], Accuracies], is_staged: bool) -> list[str]:
    if not (path := folder / "result.json").exists():
        folder.mkdir(exist_ok=True)
        start = time.process_time()
        path.write_text(json.dumps([run(folder), time.process_time() - start]), encoding="utf-8")
    accuracies, seconds = json.loads(path.read_text(encoding="utf-8"))
    learnt, last, rows = zip(*(own for own in accuracies.values() if own[-1]), strict=True)
    falls = [round(100 * (before - after), 6) for before, after in zip(learnt, last, strict=True)]
    forgetting = [f"{max(falls):.0f}", str(sum(fall > 20 for fall in falls))] if is_staged else ["", ""]
    return [f"{100 * fmean(last, rows):.1f}", *forgetting, f"{seconds / 60:.1f}"]


def main() -> None:
    readers, methods = {"clinc": clinc, "hwu": hwu}, [*STAGED, *AT_ONCE, "kernel LDA"]
    parser = harness.recipe_parser(__doc__, readers)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--model", help="in place of the recipe's")
    options, flags = parser.parse_known_args()
    stages = readers[options.setting](options.data, options.validation)
    recipe = yaml.safe_load((harness.RECIPES / "stages" / "recipe-intents.yaml").read_text(encoding="utf-8"))
    recipe["model_name_or_path"] = model = options.model or recipe["model_name_or_path"]
    together = {"all": _joined(stages)}
    rows = []
    for name in options.methods:
        run: Callable[[Path], Accuracies] = partial(kernel_lda, model, stages)
        if name in STAGED:
            run = partial(trained, recipe | {"method": STAGED[name]}, stages, flags=flags)
        elif name in AT_ONCE:
            # Twice the steps, since a protected step also trains on as many old rows as new ones.
            settings = {"method": AT_ONCE[name], "max_steps": 2 * recipe["max_steps"] * len(stages)}
            run = partial(trained, recipe | settings, together, flags=flags)
        split = "validation" if options.validation else "test"
        folder = options.work / "-".join([options.setting, split, *re.findall(r"\w+", name)])
        rows.append([name, *cells(folder, run, name not in AT_ONCE)])
    print(harness.table(["Method", "Accuracy", "Worst fall", "Classes down by over 20", "Minutes"], rows))


if __name__ == "__main__":
    main()
