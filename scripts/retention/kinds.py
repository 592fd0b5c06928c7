"""Teach a tagger, a detector, a multi-label classifier, an embedding model or Whisper, under each method.

DATA holds `entities/{ewt,music}/{train,test}.conll`, `detection/{blood_cells,coco}/{train,test}.parquet`,
`labels/go_emotions/{train,test}.jsonl`, `retrieval/xquad.jsonl`, `text/targets/nl2bash` and
`speech/digits/{train,test}.parquet`. The script lays out in WORK what the recipe of the same name reads. `speech`
needs espeak-ng. Further flags go to every run.
"""

from pathlib import Path

import datasets
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from retention_trainer import Report
from retention_trainer.report.results import MetricResult
from scripts import harness
from scripts.data import kinds
from scripts.harness import Rows
from scripts.retention.new_classes import MINILM

SETTINGS = {
    one.__name__: one for one in (kinds.entities, kinds.detection, kinds.emotions, kinds.embedding, kinds.speech)
}
OLD_EPOCHS = 3


def train_old_emotions(backbone: str, rows: Rows, folder: Path) -> None:
    names, tokenizer = (
        sorted({name for row in rows for name in row["labels"]}),
        AutoTokenizer.from_pretrained(backbone),
    )
    set_seed(0)
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}
    model = AutoModelForSequenceClassification.from_pretrained(backbone, **labels)
    encoded = [
        tokenizer(row["text"]).data | {"labels": [float(name in row["labels"]) for name in names]} for row in rows
    ]
    model.classifier.bias.data = torch.tensor([row["labels"] for row in encoded]).mean(0).logit()  # Most are rare.
    # At the backbone's rate, the head would learn none but the commonest labels.
    head, backbone_weights = model.classifier.parameters(), model.base_model.parameters()
    optimizer = torch.optim.AdamW([{"params": head, "lr": 1e-2}, {"params": backbone_weights, "lr": 1e-4}], fused=True)
    settings = {"num_train_epochs": OLD_EPOCHS, "per_device_train_batch_size": 16}
    args = TrainingArguments(folder, train_sampling_strategy="group_by_length", save_strategy="no", **settings)
    trainer = Trainer(model, args, train_dataset=encoded, processing_class=tokenizer, optimizers=(optimizer, None))
    trainer.train()
    trainer.save_model()


def change(metric: MetricResult | None) -> str:
    return f"{100 * metric.before:.1f} to {100 * metric.after:.1f}" if metric else ""


def cells(report: Report) -> list[str]:
    whole = report.tasks[0]
    flips = f"{whole.flips.flipped} of {whole.flips.rows}" if whole.flips else ""
    return [change(report.target.metric), change(whole.metric), flips, f"{whole.kl or 0:.3f}", report.verdict]


def with_full_labels(data: Path, recipe: Path, validation: bool, methods: list[str], flags: list[str]) -> str:
    """Return the tagger's other figures: its old types on the music rows, and a run that is given their tags."""
    work, lines = recipe.parent, []
    old = kinds.music(data, validation, kinds.OLD_TYPES)["new_eval"]
    task = ["--protect.old.eval", harness.write_rows(work / "data" / "music_eval.jsonl", old)]
    task += ["--protect.old.path", harness.write_rows(work / "data" / "music.jsonl", old[:1])]
    for method in methods:
        new = ["--new", str(work / method), "--train", "null", "--eval", "null"]
        report = harness.check(recipe, work / f"{method}-music.json", [*flags, *task, *new])
        lines.append(f"PER and LOC on the music rows, with `{method}`: {change(report.tasks[0].metric)}")
    rows = kinds.music(data, validation, kinds.NEW_TYPES | kinds.OLD_TYPES)["new"]
    train = ["--train", harness.write_rows(work / "data" / "full.jsonl", rows), "--method", "none"]
    harness.train(recipe, work / "full", [*flags, *train, "--protect.old.max_rows", "5", "--eval", "null"])
    few = ["--new", str(work / "full"), "--protect.old.max_rows", "5"]
    report = harness.check(recipe, work / "full.json", [*flags, *few])
    return "\n".join([*lines, f"The new types, trained with full labels: {change(report.target.metric)}"])


def main() -> None:
    parser = harness.recipe_parser(__doc__, SETTINGS)
    parser.add_argument("--methods", nargs="+", default=["none", "replay", "auto"])
    parser.add_argument("--backbone", default=MINILM, help="of the old model for emotions")
    options, flags = parser.parse_known_args()
    parts, work = SETTINGS[options.setting](options.data, options.validation), options.work
    recipe = harness.copy_recipe(f"{options.setting}/recipe.yaml", work)
    for name, rows in parts.items():
        if options.setting in ("detection", "speech"):
            datasets.Dataset.from_list(rows).to_parquet(work / "data" / f"{name}.parquet")
        else:
            harness.write_rows(work / "data" / f"{name}.jsonl", rows)
    if options.setting == "emotions" and not (work / "old" / "config.json").exists():
        train_old_emotions(options.backbone, parts["old"], work / "old")
    reports = {name: harness.train(recipe, work / name, ["--method", name, *flags]) for name in options.methods}
    is_tagger = options.setting == "entities"
    more = with_full_labels(options.data, recipe, options.validation, options.methods, flags) if is_tagger else ""
    headings = ["Method", "Target", "Protected", "Flips", "Distance", "Verdict"]
    print(harness.table(headings, ([f"`{name}`", *cells(report)] for name, report in reports.items())), more, sep="\n")


if __name__ == "__main__":
    main()
