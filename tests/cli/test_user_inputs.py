"""Awkward data, followed from the user's files to the report."""

import html
import json
import math
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.cli import main

from .. import tiny
from .. import tiny_classifiers as toy


def write_classes(path, kind, classes, start, count):
    """Write a CSV of texts, or a folder of images."""
    rows = toy.rows(kind, classes, start, count)
    if kind == "bert":
        path = path.with_suffix(".csv")
        path.write_text("text,label\n" + "".join(f"{row['text']},{row['label']}\n" for row in rows))
        return path
    for number, row in enumerate(rows):
        (path / row["label"]).mkdir(parents=True, exist_ok=True)
        row["image"].save(path / row["label"] / f"{number}.png")
    return path


@pytest.mark.parametrize("kind", ["vit", "bert"])
def test_files_with_different_subsets_of_the_classes_are_matched_by_name(old_classifier, make_config, tmp_path, kind):
    # The model's order is red, blue, green, cat. No file's order or sorted order agrees with it.
    target = write_classes(tmp_path / "target", kind, ["owl", "green"], 0, 4)
    path = write_classes(tmp_path / "path", kind, ["cat", "blue", "red"], 100, 4)
    held_out = write_classes(tmp_path / "eval", kind, ["cat", "red"], 200, 4)
    trainer = RetentionTrainer(
        old_classifier(kind),
        make_config(max_steps=2),
        train_dataset=target,
        protected_datasets={"old": ProtectedTask(path, eval=held_out, split_by="label")},
    )
    assert sorted(trainer.train_dataset["labels"]) == [2] * 4 + [4] * 4
    trainer.train()
    tasks = {task.name: task for task in trainer.check().tasks}
    old = toy.model_class(kind).from_pretrained(old_classifier(kind))
    for name in ("cat", "red"):
        loss, _ = toy.loss_and_accuracy(old, toy.make_processor(kind), toy.rows(kind, [name], 200, 4))
        assert (tasks[f"old/{name}"].before, tasks[f"old/{name}"].metric.before) == pytest.approx((loss, 1), abs=1e-5)


@pytest.mark.parametrize("folder", ["target", "path"])
@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_an_unreadable_image_is_named_before_the_weights_load(old_classifier, tmp_path, capsys, folder, kept_bytes):
    shutil.copytree(old_classifier("vit"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in ("target", "path"):
        write_classes(tmp_path / name, "vit", ["red", "cat"], 0, 2)
    broken = tmp_path / folder / "cat" / "3.png"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    recipe = {"model_name_or_path": "model", "train": "target", "protect": {"old": "path"}, "output_dir": "run"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"reference_cache_dir": "cache"}))
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 2
    assert f"{broken}: the image is damaged" in capsys.readouterr().err


def test_classes_of_one_and_two_images_are_trained_on_pooled_and_named(old_classifier, make_config, tmp_path):
    for name, count in (("red", 20), ("green", 1), ("cat", 2)):
        path = write_classes(tmp_path / "path", "vit", [name], 100, count)
    trainer = RetentionTrainer(
        old_classifier("vit"),
        make_config(),
        train_dataset=toy.rows("vit", ["owl"], 0, 8),
        protected_datasets={"old": ProtectedTask(path, split_by="label")},
    )
    trainer.train()
    report = trainer.check()
    assert all(trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["repairs_read"])
    assert [(task.name, task.rows) for task in report.tasks] == [("old/cat", 1), ("old/green", 0), ("old/red", 4)]
    assert [(pool.name, pool.rows, pool.verdict) for pool in report.pooled] == [("old", 5, "unsure")]
    assert any(warning.startswith("old/cat, old/green: fewer than 8 rows") for warning in report.warnings)


def test_a_small_task_stands_equal_to_a_large_one_and_cycles_while_the_target_sets_the_epoch(make_trainer):
    large = ProtectedTask(tiny.skill_rows("last"), max_rows=300)
    arguments = {"train_dataset": tiny.skill_rows("new")[:80]}
    arguments["protected_datasets"] = {"small": tiny.unseen_rows("first", 12), "large": large}
    # At a rate of 0 neither task moves, so only their sizes could tell them apart.
    trainer = make_trainer(trainer=arguments, learning_rate=0, max_steps=-1, num_train_epochs=1, compared_answers=0)
    assert trainer.train().global_step == 10
    report = trainer.check()
    small, large = report.tasks
    assert small.multiplier == pytest.approx(large.multiplier, rel=1e-3)
    drawn = trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["repairs_read"]
    assert min(drawn) > 12 and max(drawn) - min(drawn) <= 10
    assert [(task.rows, task.verdict) for task in report.tasks] == [(2, "unsure"), (60, "kept")]
    assert any(warning.startswith("small: fewer than 59") for warning in report.warnings)


def test_losses_do_not_depend_on_the_batch_size_or_the_padding_side(make_trainer, old_model, tmp_path):
    rows = [
        row | {"prompt": "red " * number + row["prompt"]} for number, row in enumerate(tiny.unseen_rows("last", 9))
    ]
    truth = tiny.full_loss(AutoModelForCausalLM.from_pretrained(old_model), tiny.make_tokenizer(), rows).item()
    for size, side in ((1, "right"), (4, "left"), (64, "right")):
        arguments = {"processing_class": tiny.make_tokenizer(pad_token="<|end|>", padding_side=side)}
        arguments["protected_datasets"] = {"t": ProtectedTask(tiny.unseen_rows("first", 2), eval=rows)}
        arguments["train_dataset"] = tiny.skill_rows("new")[:2]
        settings = {"per_device_eval_batch_size": size, "reference_cache_dir": str(tmp_path / str(size))}
        (task,) = make_trainer(trainer=arguments, compared_answers=0, **settings).check().tasks
        assert (task.before, task.after) == pytest.approx((truth, truth), abs=1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("method", ["auto", "sonex", "replay"])
def test_a_loss_that_stops_being_finite_is_named_and_never_kept(make_trainer, tokenizer, tmp_path, method, value):
    broken = [row | {"prompt": "~" + row["prompt"]} for row in tiny.unseen_rows("last", 20)]
    protected = {"sound": tiny.unseen_rows("first", 20), "broken": broken}
    arguments = {"protected_datasets": protected, "train_dataset": tiny.skill_rows("new")[:8]}
    trainer = make_trainer(trainer=arguments, method=method, compared_answers=0)

    def spoil(_, ids, output):  # The old model is sound, as where training overflows.
        marked = (ids[0] == tokenizer.encode("~")[0]) & (trainer.state.global_step > 0)
        return output.masked_fill(marked[..., None], value)

    trainer.model.get_input_embeddings().register_forward_hook(spoil)
    trainer.model.__class__ = type("Spoilt", (type(trainer.model),), {})  # A hook is not saved, and neither is this.
    trainer.train()
    report = trainer.check()
    assert "judged in memory" in report.loaded[0] and "Spoilt" in report.loaded[0]
    assert tiny.weights(trainer.model).isfinite().all()
    json.dumps(trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["method"], allow_nan=False)
    json.dumps(json.loads((tmp_path / "run" / "retention.json").read_text()), allow_nan=False)
    assert (report.verdict, report.tasks[1].verdict) == ("forgot", "forgot")
    assert "not finite" in report.tasks[1].reason
    assert math.isfinite(report.tasks[0].change)


def test_one_held_out_row_with_no_finite_loss_keeps_its_pool_from_being_kept(make_trainer, tokenizer):
    rows = [row | {"half": number % 2} for number, row in enumerate(tiny.unseen_rows("last", 50))]
    rows[-1]["prompt"] += "~"
    protected = {"t": ProtectedTask(rows[:4], eval=rows[4:], split_by="half", judge="pooled")}
    trainer = make_trainer(trainer={"protected_datasets": protected}, compared_answers=0)
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: output.masked_fill((ids[0] == tokenizer.encode("~")[0])[..., None], math.nan)
    )
    report = trainer.check()
    assert report.verdict == "unsure"
    assert ["not finite" in task.reason for task in report.tasks] == [False, True]


def test_names_and_rows_are_text_in_every_report_and_never_part_of_a_path(make_recipe, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    names = ["<script>x</script>", "a|b", "/mark", "../../mark", "=SUM(A1)", "[red]b[/]"]
    rows = [
        row | {"prompt": name + row["prompt"], "kind": name} for name in names for row in tiny.unseen_rows("last", 3)
    ]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    protect = {"../mark": {"path": "rows.jsonl", "split_by": "kind"}}
    recipe = make_recipe(protect=protect, output_dir="a/b/c/run", reference_cache_dir="a/b/c/cache", logging_steps=1)
    assert main(["train", str(recipe)]) == 0

    run, tasks = tmp_path / "a/b/c/run", sorted(f"../mark/{name}" for name in names)
    assert [task["name"] for task in json.loads((run / "retention.json").read_text())["tasks"]] == tasks
    page, terminal = (run / "retention.html").read_text(encoding="utf-8"), capsys.readouterr().out
    card = MarkdownIt().enable("table").render((run / "README.md").read_text(encoding="utf-8"))
    for name in tasks:
        assert name in terminal
        assert html.escape(name) in page
        assert f"<td>{html.escape(name)}</td>" in card.replace(' style="text-align:left"', "")
    assert "<script>x" not in page + card
    written = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")]
    assert not [path for path in written if any(part in path for part in ("mark", "script", "SUM", "|"))]
