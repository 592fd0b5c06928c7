"""Teach a model nl2bash with and without protection, and print the comparison.

DATA holds `text/targets/nl2bash` and `text/skills/<name>`, each with a `train.jsonl` and a `test.jsonl` of `prompt`
and `completion`. The test rows serve only to judge the trained models. Further flags go to every run, such as
`--model_name_or_path`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retention_trainer import Report
from retention_trainer.report.results import MetricResult
from scripts import harness
from scripts.data import public, small_llama

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
SMOLLM2_SKILLS = ["natural_questions", "piqa", "commongen", "arc_easy"]
FLAN_T5_SKILLS = ["arc_easy", "commongen", "quartz", "translate_de_en"]


def metric_cell(metric: MetricResult | None) -> str:
    return f"{metric.before:.2f} to {metric.after:.2f}" if metric else ""


def cells(report: Report) -> Iterator[list[str]]:
    """Yield one run's cells for the target, and then for each task."""
    target = report.target
    assert target.before is not None and target.after is not None
    yield [metric_cell(target.metric), f"{target.after - target.before:+.3f}", "", ""]
    for task in report.tasks:
        flips = f"{task.flips.sure} of {task.flips.rows}" if task.flips else ""
        yield [metric_cell(task.metric), f"{task.change:+.3f}", flips, task.verdict]


def comparison(plain: Report, auto: Report) -> str:
    columns = ["change", "sure flips", "verdict"]
    headings = ["Task", "`none`: ROUGE-L", *columns, "`auto`: ROUGE-L", *columns]
    names = ["nl2bash, the target", *(task.name for task in auto.tasks)]
    rows = zip(names, cells(plain), cells(auto), strict=True)
    return harness.table(headings, ([name, *unprotected, *protected] for name, unprotected, protected in rows))


def run_flan_t5(text: Path, work: Path, validation: bool, flags: list[str]) -> dict[str, Report]:
    """Lay out what the repository's sequence-to-sequence recipe reads, and run it."""
    target = public.read_text_task(text / "targets" / "nl2bash", validation)
    skills = {skill: public.read_text_task(text / "skills" / skill, validation) for skill in FLAN_T5_SKILLS}
    for part, suffix in enumerate(("", "_eval")):
        harness.write_rows(work / "data" / f"nl2bash{suffix}.jsonl", target[part])
        rows = (row | {"skill": skill} for skill, parts in skills.items() for row in parts[part])
        harness.write_rows(work / "data" / f"skills{suffix}.jsonl", rows)
    return harness.with_and_without_protection(harness.copy_recipe("seq2seq/recipe.yaml", work), flags)


def run_small_llama(text: Path, work: Path, validation: bool, flags: list[str]) -> dict[str, Report]:
    protect = {
        skill: {"path": harness.write_rows(work / f"{skill}.jsonl", small_llama.seen_and_unseen(text, skill)[1])}
        for skill in small_llama.SKILLS
    }
    recipe: dict[str, Any] = {"model_name_or_path": str(small_llama.old_model(text, work / "old")), "protect": protect}
    recipe |= {"metric": "rougeL", "max_steps": 300, "per_device_train_batch_size": 16}
    recipe |= {"train": str(text / "targets" / "nl2bash" / "train.jsonl"), "learning_rate": 1e-3, "logging_steps": 20}
    path = harness.write_recipe(work / "recipe.yaml", recipe)
    reports = harness.with_and_without_protection(path, flags)
    if validation:
        return reports
    flags = [*flags, "--eval", str(text / "targets" / "nl2bash" / "test.jsonl")]
    for skill in protect:
        flags += [f"--protect.{skill}.eval", str(text / "skills" / skill / "test.jsonl")]
    return {
        name: harness.check(path, work / f"{name}-test.json", ["--output_dir", str(work / name), *flags])
        for name in reports
    }


def main() -> None:
    settings = {"small-llama": run_small_llama, "flan-t5": run_flan_t5}
    options, flags = harness.recipe_parser(__doc__, settings).parse_known_args()
    reports = settings[options.setting](options.data / "text", options.work, options.validation, flags)
    print(comparison(reports["none"], reports["auto"]))


if __name__ == "__main__":
    main()
