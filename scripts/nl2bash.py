"""Teach a model nl2bash with and without protection, through `accelerate launch`, and print the comparison.

DATA holds `text/targets/nl2bash` and `text/skills/<name>`, each with a `train.jsonl` and a `test.jsonl` of `prompt`
and `completion`. Training never sees the test rows: the `check` command judges the saved models on them.
Finished runs in WORK are reused. Further flags go to every run.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from small_llama import train_small_llama

from retention_trainer import Report

SMOLLM2_SKILLS = ["natural_questions", "piqa", "commongen", "arc_easy"]
SMALL_LLAMA_SKILLS = [
    *("arc_easy", "commongen", "disfl_qa", "language_id", "logic2text", "numersense"),
    *("piqa", "pos_tagging", "qasc", "scan", "scitail", "text_to_sql"),
]
#: The small Llama learns this many rows of each skill, and is protected on the others.
PRETRAINING_ROWS = 1000


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def smollm2_recipe(text: Path, work: Path) -> dict[str, Any]:
    return {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "protect": {
            skill: {"path": str(text / "skills" / skill / "train.jsonl"), "answers": "model", "max_rows": 200}
            for skill in SMOLLM2_SKILLS
        },
        "lora": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
        "max_steps": 100,
        "per_device_train_batch_size": 8,
        "bf16": True,
        # These change what is reported and how fast, not how the model trains.
        "compared_answers": 200,
        "generation_batch_size": 100,
    }


def small_llama_recipe(text: Path, work: Path) -> dict[str, Any]:
    seen, protect = [], {}
    for skill in SMALL_LLAMA_SKILLS:
        rows, path = read(text / "skills" / skill / "train.jsonl"), work / f"{skill}.jsonl"
        seen += rows[:PRETRAINING_ROWS]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows[PRETRAINING_ROWS:]), encoding="utf-8")
        protect[skill] = {"path": str(path)}
    if not (work / "old" / "config.json").exists():
        train_small_llama(seen, read(text / "targets" / "nl2bash" / "train.jsonl"), work / "old")
    model = str(work / "old")
    return {"model_name_or_path": model, "protect": protect, "max_steps": 300, "per_device_train_batch_size": 16}


def comparison(plain: Report, auto: Report) -> str:
    lines = [
        "| Task | Rows | Old loss | `none`: change | collapsed | verdict "
        "| `auto`: change (upper bound) | collapsed | verdict |",
        "|---" * 9 + "|",
    ]
    for unprotected, protected in zip(plain.tasks, auto.tasks, strict=True):
        cells = [protected.name, str(protected.rows), f"{protected.before:.3f}"]
        for task, bound in ((unprotected, ""), (protected, f" ({protected.upper:+.3f})")):
            collapsed = f"{task.answers.collapsed}/{task.answers.compared}" if task.answers else "-"
            cells += [f"{task.change:+.3f}{bound}", collapsed, task.verdict]
        lines.append(f"| {' | '.join(cells)} |")
    before, plain_after, auto_after = plain.target.before, plain.target.after, auto.target.after
    assert before is not None and plain_after is not None and auto_after is not None
    collapses = [sum(task.answers.collapsed for task in run.tasks if task.answers) for run in (plain, auto)]
    return "\n".join(lines) + (
        f"\n\nTarget loss: {before:.3f} before, {plain_after:.3f} with `none`, {auto_after:.3f} with `auto`: "
        f"{(before - auto_after) / (before - plain_after):.1%} of the gain. "
        f"Collapsed answers: {collapses[0]} with `none`, {collapses[1]} with `auto`."
    )


def main() -> None:
    recipes = {"smollm2": smollm2_recipe, "small-llama": small_llama_recipe}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("setting", choices=recipes)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--validation", action="store_true", help="judge on training rows set aside, not test rows")
    options, flags = parser.parse_known_args()
    text, work = options.data.resolve() / "text", options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)

    recipe = recipes[options.setting](text, work)
    recipe |= {"train": str(text / "targets" / "nl2bash" / "train.jsonl"), "learning_rate": 1e-3, "logging_steps": 20}
    (work / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
    test_rows = ["--eval", str(text / "targets" / "nl2bash" / "test.jsonl")]
    for skill in recipe["protect"]:
        test_rows += [f"--protect.{skill}.eval", str(text / "skills" / skill / "test.jsonl")]

    reports = []
    for method in ("none", "auto"):
        run = [str(work / "recipe.yaml"), "--method", method, "--output_dir", str(work / method), *flags]
        report = work / method / "retention.json"
        if not report.exists():
            launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
            launch += ["--num_cpu_threads_per_process", str(torch.get_num_threads())]  # Its default is one.
            subprocess.run([*launch, "-m", "retention_trainer", "train", *run], check=True)
        if not options.validation and not (report := work / f"{method}-test.json").exists():
            # Its exit code is the verdict. If it fails, there is no report to load.
            check = [sys.executable, "-m", "retention_trainer", "check"]
            subprocess.run([*check, *run, *test_rows, "--report", str(report)], check=False)
        reports.append(Report.load(report))
    print(comparison(*reports))


if __name__ == "__main__":
    main()
