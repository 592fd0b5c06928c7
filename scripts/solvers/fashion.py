"""Improve the weakest class of a Fashion-MNIST classifier, with each of the other nine as a constraint.

DATA holds the four `*-ubyte.gz` files, as Debian's `dataset-fashion-mnist` installs them. Of each class's training
images, `OLD_ROWS` teach the old model, `VALIDATION_ROWS` choose the class and the knobs, and the rest are the target's
or protected. The figures are on the test images.
"""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import binom
from torch import nn

from retention_trainer import ProtectedTask, Report, RetentionConfig, RetentionTrainer
from scripts import harness
from scripts.harness import Rows
from scripts.rivals.settings import Classifier, old_classifier
from scripts.solvers import TUNING_SEED

NAMES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
OLD_ROWS, VALIDATION_ROWS = 1000, 1000
PROTECTED_ROWS = (100, 1000, 4000)
SEEDS = range(5)
#: A class is hurt if a sign test of its rows lost against its rows won gives less than this.
ALPHA = 0.05
SHARED: dict[str, Any] = {"max_steps": 400, "learning_rate": 1e-3, "objective": "text_classification"}
SHARED |= {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 256, "save_strategy": "no"}
PUBLISHED: dict[str, Any] = {"tasks_per_step": 4, "rows_per_probe": 8, "gamma": 0.8}


#: Each method's settings, its knob and the values tried.
METHODS: dict[str, tuple[dict[str, Any], str, tuple[float, ...]]] = {
    "plain fine-tuning": ({"method": "none"}, "", ()),
    "squared hinge (`sox`)": (PUBLISHED | {"method": "sox"}, "rho", (30, 100, 300, 1000)),
    "smoothed hinge (`sonex`)": (PUBLISHED | {"method": "sonex"}, "rho", (10, 30, 100, 300)),
    "weighted replay": ({"method": "replay"}, "replay_weight", (3, 10, 30, 100)),
}


@dataclass
class Experiment:
    model: Callable[[], Classifier]
    #: By class, the rows that the old model has not seen.
    unseen: dict[str, Rows]
    held_out: dict[str, Rows]
    weakest: str


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def network(classes: int) -> tuple[nn.Module, nn.Module]:
    layers = [nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers), nn.Sequential(nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, classes))


def lay_out(data: Path, work: Path) -> Experiment:
    images = np.concatenate([read_idx(data / f"{part}-images-idx3-ubyte.gz", 16) for part in ("train", "t10k")])
    train_labels, test_labels = (read_idx(data / f"{part}-labels-idx1-ubyte.gz", 8) for part in ("train", "t10k"))
    rows = [{"text": str(n), "label": NAMES[label]} for n, label in enumerate([*train_labels, *test_labels])]
    by_class = {name: [row for row in rows[: len(train_labels)] if row["label"] == name] for name in NAMES}
    seen = [row for own in by_class.values() for row in own[:OLD_ROWS]]
    validation = {name: own[OLD_ROWS : OLD_ROWS + VALIDATION_ROWS] for name, own in by_class.items()}
    inputs = torch.tensor(images).reshape(-1, 1, 28, 28) / 255
    model = (old_model := partial(old_classifier, network, inputs, seen, work / "old.safetensors"))()

    @torch.no_grad()
    def right_answers(name: str) -> int:
        logits = model(torch.tensor([[int(row["text"])] for row in validation[name]])).logits
        return int((logits.argmax(-1) == model.config.label2id[name]).sum())

    unseen = {name: own[OLD_ROWS + VALIDATION_ROWS :] for name, own in by_class.items()}
    held_out = {"validation": [row for own in validation.values() for row in own], "test": rows[len(train_labels) :]}
    return Experiment(old_model, unseen, held_out, min(NAMES, key=right_answers))


def train(experiment: Experiment, work: Path, rows: int, split: str, *callbacks: Any, **settings: Any) -> Report:
    rows = 5 if settings.get("method") == "none" else rows  # Plain fine-tuning reads no protected row.
    weakest, held_out = experiment.weakest, experiment.held_out[split]
    others = [row for name, own in experiment.unseen.items() if name != weakest for row in own[:rows]]
    task = ProtectedTask(others, eval=[row for row in held_out if row["label"] != weakest], split_by="label")
    target = experiment.unseen[weakest], [row for row in held_out if row["label"] == weakest]
    with harness.quiet_run() as folder:
        args = RetentionConfig(folder, reference_cache_dir=str(work / "cache"), use_cpu=True, **SHARED | settings)
        model = experiment.model()
        trainer = RetentionTrainer(
            model, args, None, *target, model.tokenizer, protected_datasets={"clothes": task}, callbacks=[*callbacks]
        )
        trainer.train()
        return trainer.check()


def changes(report: Report) -> list[float]:
    """Return the target's first accuracy; the changes in it, the worst class's and the mean; and the classes hurt."""
    metrics = [metric for metric in (report.target.metric, *(task.metric for task in report.tasks)) if metric]
    gain, *others = (100 * (metric.after - metric.before) for metric in metrics)
    counts = [(task.flips.lost or 0, task.flips.won or 0) for task in report.tasks if task.flips]
    hurt = sum(binom.cdf(won, lost + won, 0.5) < ALPHA for lost, won in counts)
    return [100 * metrics[0].before, gain, min(others), float(np.mean(others)), int(hurt)]


def run(experiment: Experiment, work: Path, rows: int, split: str, **settings: Any) -> list[float]:
    """Return the `changes` of a run. A finished one is read from `work`."""
    path = work / ("-".join(map(str, [split, rows, *settings.values()])) + ".json")
    if path.exists():
        return json.loads(path.read_text(encoding="utf-8"))
    figures = changes(train(experiment, work, rows, split, **settings))
    path.write_text(json.dumps(figures), encoding="utf-8")
    print(path.stem, np.round(figures, 1), flush=True)
    return figures


def best(tried: dict[float, list[float]]) -> float:
    """Return the knob that hurts the fewest classes, and of those the one whose target gains most."""
    return min(tried, key=lambda value: (tried[value][-1], -tried[value][1]))


def main() -> None:
    parser = harness.parser(__doc__, "data", "work")
    parser.add_argument("--validation", action="store_true", help="never read the test images")
    options, table = parser.parse_args(), []
    torch.set_num_threads(1)
    experiment = lay_out(options.data, options.work)
    for rows in PROTECTED_ROWS:
        for name, (settings, knob, values) in METHODS.items():
            run_on = partial(run, experiment, options.work, rows)
            tried = {value: run_on("validation", **settings, seed=TUNING_SEED, **{knob: value}) for value in values}
            if tried and (end := best(tried)) in (values[0], values[-1]):
                further = end * 3 if end == values[-1] else end / 3
                tried[further] = run_on("validation", **settings, seed=TUNING_SEED, **{knob: further})
            chosen = {knob: best(tried)} if tried else {}
            split = "validation" if options.validation else "test"
            start, *moves, hurt = np.array([run_on(split, **settings, seed=seed, **chosen) for seed in SEEDS]).T
            cells = [f"{part.mean():+.1f} ± {part.std(ddof=1):.1f}" for part in moves]
            counts = [f"{hurt.mean():.1f}", f"{(hurt == 0).sum()} of {len(hurt)}"]
            table.append([f"{rows:,}", name, f"{chosen[knob]:g}" if chosen else "", *cells, *counts])
    print(f"The weakest class is {experiment.weakest}, at {start[0]:.1f}%.\n")
    headings = ["Rows a class", "Method", "Knob", "Target", "Worst class", "Mean class", "Classes hurt"]
    print(harness.table([*headings, "Runs that hurt none"], table))


if __name__ == "__main__":
    main()
