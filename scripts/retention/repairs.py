"""Fine-tune a model with a stock trainer, then repair it with and without its rows, beside weight interpolation.

`smollm2` learns DATA's `text/targets/nl2bash` with TRL's `SFTTrainer`, and protects the starter set. In `intents`,
MiniLM learns a new domain of DATA's `intents/clinc150` with the stock `Trainer`. Further flags go to every command.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import LoraConfig
from transformers import Trainer, TrainingArguments, set_seed
from transformers.hf_argparser import string_to_bool

from retention_trainer import Report
from retention_trainer.objectives.classification.classes import grow_head
from scripts import harness
from scripts.data import public
from scripts.retention import new_classes
from scripts.retention.nl2bash import LORA, SMOLLM2

STEPS = 300
TARGET_TEST_ROWS = 100
#: The recipe's keys, and a function that returns the stock trainer, ready to train.
Setting = tuple[dict[str, Any], Callable[[], Any]]


def smollm2(data: Path, work: Path, validation: bool, model: str | None, device: dict[str, bool]) -> Setting:
    train, test = public.read_text_task(data / "text" / "targets" / "nl2bash", validation)

    def trainer() -> Any:
        from trl import SFTConfig, SFTTrainer

        roles = {"prompt": "user", "completion": "assistant"}
        rows = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in train]
        settings = {"learning_rate": 1e-3, "per_device_train_batch_size": 8, "max_steps": STEPS}
        args = SFTConfig(work / "tuned", gradient_checkpointing=False, save_strategy="no", **settings, **device)
        adapter = LoraConfig(task_type="CAUSAL_LM", **LORA)
        return SFTTrainer(model or SMOLLM2, args, train_dataset=datasets.Dataset.from_list(rows), peft_config=adapter)

    keys: dict[str, Any] = {"model_name_or_path": model or SMOLLM2, "protect": {"starter": "starter"}}
    keys |= {"eval": harness.write_rows(work / "new_eval.jsonl", test[:TARGET_TEST_ROWS])}
    harness.write_rows(work / "new.jsonl", train)
    return keys, trainer


def intents(data: Path, work: Path, validation: bool, model: str | None, device: dict[str, bool]) -> Setting:
    setting, parts = new_classes.intents(data, validation, model), {}
    for suffix, rows in (("", setting.train), ("_eval", setting.held_out)):
        for age in ("old", "new"):
            parts[age + suffix] = [row for row in rows if setting.is_new(row) == (age == "new")]
            harness.write_rows(work / f"{age}{suffix}.jsonl", parts[age + suffix])
    old = new_classes.train_classifier(setting, parts["old"], work / "old")

    def trainer() -> Any:
        old_count = old.config.num_labels
        grow_head(old, [*old.config.label2id, *sorted({row["label"] for row in parts["new"]})])
        set_seed(0)  # The new classes start at random, as those of a new head do in Transformers.
        torch.nn.init.normal_(old.classifier.weight[old_count:], std=old.config.initializer_range)
        rows = [
            setting.processor(row["text"]).data | {"label": old.config.label2id[row["label"]]} for row in parts["new"]
        ]
        settings = {"learning_rate": 3e-4, "per_device_train_batch_size": 16, "max_steps": STEPS}
        args = TrainingArguments(work / "tuned", save_strategy="no", **settings, **device)
        return Trainer(old, args, train_dataset=rows, processing_class=setting.processor)

    protect = {"old": {"path": "old.jsonl", "eval": "old_eval.jsonl", "split_by": "label"}}
    keys = {"model_name_or_path": "old", "protect": protect, "eval": "new_eval.jsonl"}
    return keys | {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 64}, trainer


def minutes_of(folder: Path, make: Callable[[], object]) -> float:
    """Return the processor's minutes that `make` takes to fill `folder`. A finished one is not made again."""
    if not (path := folder.with_name(f"{folder.name}-minutes.txt")).exists():
        start = time.process_time()
        make()
        path.write_text(str((time.process_time() - start) / 60), encoding="utf-8")
    return float(path.read_text(encoding="utf-8"))


def fine_tune(trainer: Any, work: Path, shares: list[float]) -> None:
    """Train and save the model, and beside it one for each share of its change."""
    weights = {name: one for name, one in trainer.model.named_parameters() if one.requires_grad}
    # A LoRA adapter's change is a product, so only one factor is scaled.
    before = {name: one.detach().clone() for name, one in weights.items() if "lora_A" not in name}
    trainer.train()
    trainer.save_model()
    after = {name: weights[name].detach().clone() for name in before}
    for share in shares:
        for name in before:
            weights[name].detach().copy_(torch.lerp(before[name], after[name], share))
        trainer.save_model(work / f"share-{share}")


def cells(report: Report) -> list[str]:
    (pool,), target = report.pooled, report.target.metric
    assert target is not None and pool.flips is not None
    flips = f"{pool.flips.flipped} of {pool.flips.rows}"
    return [f"{100 * target.before:.1f} to {100 * target.after:.1f}", flips, f"{pool.kl:.3f}", report.verdict]


def main() -> None:
    settings = {"smollm2": smollm2, "intents": intents}
    parser = harness.recipe_parser(__doc__, settings)
    parser.add_argument("--model", help="in place of the pretrained one")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.8, 0.6, 0.4, 0.2], help="to interpolate at")
    parser.add_argument("--bf16", type=string_to_bool, nargs="?", const=True, default=False, help="for every part")
    options, flags = parser.parse_known_args()
    work, tuned = options.work, ["--new", str(options.work / "tuned")]
    device = {"bf16": options.bf16, "use_cpu": not torch.cuda.is_available()}
    keys, trainer = settings[options.setting](options.data, work, options.validation, options.model, device)
    keys |= device | {"reference_cache_dir": "cache", "save_strategy": "no"}
    recipe = harness.write_recipe(work / "recipe.yaml", keys)
    tuning = minutes_of(work / "tuned", lambda: fine_tune(trainer(), work, options.shares))
    checking = minutes_of(work / "check", partial(harness.check, recipe, work / "check.json", [*tuned, *flags]))
    lines: list[list[object]] = [["Fine-tuned", *cells(Report.load(work / "check.json")), STEPS, f"{tuning:.1f}"]]
    for name, rows in (("with", ["--train", str(work / "new.jsonl")]), ("without", [])):
        command = ["repair", recipe, *tuned, "--output_dir", work / name, *rows, *flags]
        minutes = minutes_of(work / name, partial(harness.command, *command))
        report = Report.load(work / name / "retention.json")
        assert report.before_repair is not None
        lines.append([f"Repaired {name} its rows", *cells(report), report.before_repair.steps, f"{minutes:.1f}"])
    for share in options.shares:
        report = harness.check(recipe, work / f"share-{share}.json", ["--new", str(work / f"share-{share}"), *flags])
        lines.append([f"Interpolated, {share} of the change", *cells(report), "", ""])
    print(harness.table(["Model", "Target", "Flips", "KL", "Verdict", "Steps", "Minutes"], lines))
    print(f"\nThe first check took {checking:.1f} minutes.")


if __name__ == "__main__":
    main()
