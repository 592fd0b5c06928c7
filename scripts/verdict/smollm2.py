"""Judge SmolLM2 after it has learnt nl2bash under each method, and print how its tasks and benchmarks fared.

Four topics of the starter set are protected, and DATA's `choices/<name>.jsonl` are the benchmarks. DATA also holds
`text/targets/nl2bash`. Further flags go to every run, such as `--model_name_or_path`.
"""

from itertools import combinations
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from retention_trainer import Report, RetentionTrainer
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.report.results import TaskResult
from retention_trainer.workflow import trainer_arguments
from scripts import harness
from scripts.data.public import LORA, SMOLLM2
from scripts.harness import Clock

TOPICS = "starter:chat,instructions,reasoning,code"
#: The rows taken of each benchmark. All 4,714 would take each model 20 minutes of one core.
BENCHMARK_ROWS = {"arc_easy": 1200, "openbook_qa": 500, "piqa": 500}
TARGET_TEST_ROWS = 100
#: Only `auto` trains on answers that are followed past the cut, and the table does not show them.
_RIVAL = "--max_whole_answer_tokens 0 --method"
#: Each replay takes as many steps as fit in `auto`'s time, or a few more.
METHODS = {
    "auto": "",
    "replay-0.3": f"{_RIVAL} replay --replay_weight 0.3 --max_steps 130",
    "replay-1": f"{_RIVAL} replay --replay_weight 1 --max_steps 80",
    "none": f"{_RIVAL} none",
}


def recipe(data: Path, work: Path) -> dict[str, Any]:
    target = data / "text" / "targets" / "nl2bash"
    test_rows = harness.read_rows(target / "test.jsonl")[:TARGET_TEST_ROWS]
    return {
        "model_name_or_path": SMOLLM2,
        "train": str(target / "train.jsonl"),
        "eval": harness.write_rows(work / "target_test.jsonl", test_rows),
        "protect": {"starter": TOPICS},
        "benchmarks": {
            name: {"path": str(data / "choices" / f"{name}.jsonl"), "max_rows": rows}
            for name, rows in BENCHMARK_ROWS.items()
        },
        "lora": LORA,
        "max_steps": 60,
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-3,
        "reference_cache_dir": str(work / "cache"),
        # These change what is reported and how fast, not how the model trains.
        "compared_answers": TARGET_TEST_ROWS,
        "generation_batch_size": 64,
    }


def train(path: Path, folder: Path, flags: list[str]) -> tuple[Report, float]:
    """Return a run's report and the processor's minutes in its training loop. A finished run is read back."""
    if not (minutes := folder.with_name(f"{folder.name}-minutes.txt")).exists():
        trainer = RetentionTrainer(**trainer_arguments(load_recipe(path, [*flags, "--output_dir", str(folder)])))
        trainer.add_callback(clock := Clock())
        trainer.train()
        trainer.check()
        minutes.write_text(str(clock.seconds / 60), encoding="utf-8")
    return Report.load(folder / "retention.json"), float(minutes.read_text(encoding="utf-8"))


def benchmarks(report: Report) -> list[TaskResult]:
    return [task for task in report.tasks if task.is_benchmark]


def rows_lost(report: Report) -> int:
    return sum(task.flips.flipped for task in benchmarks(report) if task.flips)


def cells(report: Report) -> list[str]:
    target, (pool,) = report.target.metric, report.pooled
    assert target is not None and pool.flips is not None
    row = [f"{target.before:.3f} to {target.after:.3f}", f"{pool.change:+.3f}", f"{pool.kl:.3f}"]
    row += [f"{pool.flips.flipped} of {pool.flips.rows}", pool.verdict]
    for task in benchmarks(report):
        assert task.metric is not None and task.flips is not None
        accuracy = f"{task.metric.before:.1%} to {task.metric.after:.1%}"
        row.append(f"{accuracy} (-{task.flips.lost} +{task.flips.won}), {task.verdict}")
    return row


def comparison(reports: dict[str, Report]) -> str:
    first = next(iter(reports.values()))
    assert first.target.metric is not None
    headings = ["Method", f"Target's {first.target.metric.name}", "Change in loss", "KL", "Flips", "Starter"]
    headings += [task.name for task in benchmarks(first)]
    lines = [harness.table(headings, ([f"`{name}`", *cells(report)] for name, report in reports.items())), ""]
    for (one, lost), (other, others_lost) in combinations(((name, rows_lost(r)) for name, r in reports.items()), 2):
        # A row that both lose is counted for both, which can only make the test more cautious.
        chance = binomtest(lost, lost + others_lost).pvalue if lost + others_lost else 1.0
        lines.append(f"Benchmark rows lost: {lost} by `{one}`, {others_lost} by `{other}` (p = {chance:.2g}).")
    return "\n".join(lines)


def main() -> None:
    options, flags = harness.parser(__doc__, "data", "work").parse_known_args()
    path = harness.write_recipe(options.work / "recipe.yaml", recipe(options.data, options.work))
    runs = {name: train(path, options.work / name, [*own.split(), *flags]) for name, own in METHODS.items()}
    print(comparison({name: report for name, (report, _) in runs.items()}))
    print("Minutes of training:", ", ".join(f"{minutes:.1f} by `{name}`" for name, (_, minutes) in runs.items()))


if __name__ == "__main__":
    main()
