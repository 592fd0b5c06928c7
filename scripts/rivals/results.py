"""What `frontier.py` keeps of a run, and the tables and the plot that it makes of them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from retention_trainer import Report
from scripts import harness
from scripts.rivals.methods import ABLATIONS, RIVALS, UNTUNED


@dataclass
class Result:
    """Figures on held-out rows. A metric is in percent, and NaN for the old model's own answers, which have none."""

    method: str
    knob: float | None
    target_metric: float
    #: The mean over the protected tasks, under the old model and the new, and the largest fall in one of them.
    old_metric_before: float
    old_metric: float
    worst_fall: float
    #: The percentage of protected rows that flip: for a classifier, from right to wrong.
    flips: float
    target_loss: float
    worst_rise: float
    seconds: float
    worst_kl: float

    @classmethod
    def of(cls, report: Report, method: str, knob: float | None, seconds: float, is_classifier: bool) -> "Result":
        assert report.target.after is not None and report.target.metric is not None
        metrics = [(task.metric.before, task.metric.after) for task in report.tasks if task.metric]
        before, after = 100 * np.array(metrics or [(math.nan, math.nan)]).T
        flips = [task.flips for task in report.tasks if task.flips]
        flipped = sum((own.lost if is_classifier else own.sure) or 0 for own in flips)
        return cls(
            method,
            knob,
            target_metric=100 * report.target.metric.after,
            old_metric_before=before.mean(),
            old_metric=after.mean(),
            worst_fall=(before - after).max(),
            flips=100 * flipped / sum(own.rows for own in flips),
            target_loss=report.target.after,
            worst_rise=max(math.inf if task.change is None else task.change for task in report.tasks),
            seconds=seconds,
            worst_kl=max(math.inf if task.kl is None else task.kl for task in report.tasks),
        )


def best(sweep: list[Result], is_classifier: bool) -> Result:
    """What is forgotten counts as much as what is learnt: in accuracy, or in loss, which is steadier than ROUGE."""
    if is_classifier:
        return max(sweep, key=lambda result: result.target_metric + result.old_metric)
    return min(sweep, key=lambda result: result.target_loss + result.worst_rise)


def interval(values: np.ndarray) -> tuple[float, float]:
    """Return the mean over seeds, and half the width of its 95% interval. One seed gives none."""
    if len(values) == 1:
        return float(values[0]), math.nan
    return float(values.mean()), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def by_method(results: list[Result]) -> dict[tuple[str, float | None], dict[str, np.ndarray]]:
    """Return the figures of each method and knob, with a value for each seed. Time is a ratio to `none`'s."""
    runs = defaultdict(list)
    for result in results:
        runs[result.method, result.knob].append(vars(result))
    figures = {method: {key: np.array([run[key] for run in own]) for key in own[0]} for method, own in runs.items()}
    for own in figures.values():
        own["time"] = own["seconds"] / figures["none", None]["seconds"]
    return figures


def _cell(values: np.ndarray, digits: int, with_interval: bool = False) -> str:
    mean, error = interval(values)
    shown = f" ± {error:.{digits}f}" if with_interval and not math.isnan(error) else ""
    return "" if math.isnan(mean) else f"{mean:.{digits}f}{shown}"


def tables(results: dict[str, list[Result]]) -> str:
    headings = ["Method", "Knob", "Target", "Old tasks", "Flips", "Worst fall", "Target's loss", "Worst KL", "Time"]
    parts = []
    for setting, runs in results.items():
        rows = []
        for (method, knob), own in by_method(runs).items():
            name = f"`{method}`" if method in UNTUNED else "`auto`, " * (method in ABLATIONS) + method
            cells = [_cell(own["target_metric"], 1, True), _cell(own["old_metric"], 1), _cell(own["flips"], 2, True)]
            cells += [_cell(own["worst_fall"], 0), _cell(own["target_loss"], 3), _cell(own["worst_kl"], 3)]
            cells.append(_cell(own["time"], 1) + "x")
            rows.append([name, "" if knob is None else f"{knob:g}", *cells])
        start = [] if math.isnan(before := runs[0].old_metric_before) else [f"The old tasks start at {before:.1f}."]
        parts += [f"### {setting}", *start, harness.table(headings, rows)]
    return "\n\n".join(parts)


def plot(results: dict[str, list[Result]], figure: Any) -> None:
    columns = math.ceil(math.sqrt(len(results)))
    rows = math.ceil(len(results) / columns)
    figure.set_size_inches(4 * columns, 3.3 * rows + 0.6)
    legend: dict[str, Any] = {}
    for number, (setting, runs) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(rows, columns, number, title=setting)
        for (method, _), own in by_method(runs).items():
            if method not in UNTUNED | RIVALS:
                continue
            (x, x_error), (y, y_error) = interval(own["flips"]), interval(own["target_metric"])
            index = [*UNTUNED, *RIVALS].index(method)
            style = {"fmt": "k*", "markersize": 13} if method == "auto" else {"fmt": f"C{index}{'osD^vP'[index % 6]}"}
            legend[method] = axes.errorbar(x, y, y_error, x_error, elinewidth=0.8, **style)
        axes.set_xscale("symlog", linthresh=1)
        axes.set(xticks=[0, 1, 2, 5, 10, 20, 50, 100], xlim=(0, 100))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="Old rows that flip (%)", ylabel="Target's metric (%)")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=2 * columns, frameon=False)
