import json
import shutil

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from retention_trainer import Report
from retention_trainer.cli import main

from . import tiny
from . import tiny_classifiers as toy

SKILLS = {
    "new": tiny.SKILLS["new"],
    "back": lambda a, b, c: f"{c} {c}",
    "sun": lambda a, b, c: f"sun {a} rain",
}


def rows(skill):
    triples = [row["prompt"].split()[1:] for row in tiny.skill_rows("new")]
    return [{"prompt": f"{skill} {' '.join(t)}\n", "completion": SKILLS[skill](*t)} for t in triples]


@pytest.fixture
def staged(make_recipe, tmp_path):
    """Write a recipe of stages, each given by its name or as a dict, and return its path."""

    def make(*stages, **keys):
        for skill in SKILLS:
            tiny.write_jsonl(tmp_path / f"stage_{skill}.jsonl", rows(skill)[:250])
            tiny.write_jsonl(tmp_path / f"stage_{skill}_eval.jsonl", rows(skill)[250:290])
        stages = [stage(given) if isinstance(given, str) else given for given in stages]
        defaults = {"train": None, "protect": {"first": "first.jsonl"}, "save_strategy": "no", "compared_answers": 10}
        return str(make_recipe(stages=stages, disable_tqdm=True, **defaults | keys))

    return make


def stage(name, **keys):
    return {"name": name, "train": f"stage_{name}.jsonl", "eval": f"stage_{name}_eval.jsonl"} | keys


@torch.no_grad()
def loss(folder, tokenizer, skill, model_class=AutoModelForCausalLM):
    return tiny.full_loss(model_class.from_pretrained(folder), tokenizer, rows(skill)[250:290]).item()


def tasks(folder):
    return {task.name: task for task in Report.load(folder / "retention.json").tasks}


def test_each_stage_is_kept_at_the_level_it_was_learnt(staged, tmp_path, tokenizer):
    recipe, tables = staged(*SKILLS, max_steps=60, learning_rate=5e-3, per_device_train_batch_size=16), {}
    for method in ("none", "auto"):
        run = tmp_path / method
        assert main(["train", recipe, "--method", method, "--output_dir", str(run)]) == 0
        tables[method] = table = Report.load(run / "retention.json").stages

        by_hand = [[loss(run / f"stage-{n}", tokenizer, skill) for skill in list(SKILLS)[:n]] for n in (1, 2, 3)]
        assert table.tasks == ["first", *SKILLS]
        for row, expected in zip(table.losses, by_hand, strict=True):
            assert row[1:] == pytest.approx(expected + [None] * (3 - len(expected)), abs=1e-4)
        (new_1,), (new_2, back_2), (new_3, back_3, _) = by_hand
        assert table.backward_transfer["loss"] == pytest.approx((new_1 - new_3 + back_2 - back_3) / 2, abs=1e-4)
        assert table.forgetting["loss"] == pytest.approx((new_3 - min(new_1, new_2) + back_3 - back_2) / 2, abs=1e-4)

        # The last stage's bounds are still those of the models that had just learnt each task.
        last = tasks(run)
        assert (last["new"].before, last["back"].before) == pytest.approx((new_1, back_2), abs=1e-4)
        assert last["first"].before == tasks(run / "stage-1")["first"].before
        assert loss(run, tokenizer, "sun") == by_hand[2][2]

    assert tables["auto"].forgetting["loss"] < 0.05 < 1 < tables["none"].forgetting["loss"]
    assert main(["check", recipe, "--output_dir", str(tmp_path / "none")]) == 3


@pytest.mark.parametrize("lora", [None, {"r": 4, "target_modules": "all-linear"}], ids=["all weights", "lora"])
def test_a_moved_folder_goes_on_without_its_old_data_or_cache(staged, tmp_path, tokenizer, lora):
    assert main(["train", staged(*SKILLS, output_dir="whole", lora=lora)]) == 0
    assert main(["train", staged("new", "back", lora=lora)]) == 0
    moved = (tmp_path / "run").rename(tmp_path / "months later")
    recipe = staged({"name": "new"}, {"name": "back"}, "sun", output_dir=moved.name, lora=lora)
    for gone in (tmp_path / "cache", moved / "stage-1"):
        shutil.rmtree(gone)
    for name in ("first", "stage_new", "stage_new_eval", "stage_back", "stage_back_eval"):
        (tmp_path / f"{name}.jsonl").unlink()

    assert main(["train", recipe]) == 0
    whole, continued = (Report.load(folder / "retention.json") for folder in (tmp_path / "whole", moved))
    assert (continued.stages, continued.tasks) == (whole.stages, whole.tasks)
    model_class = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    assert loss(moved, tokenizer, "sun", model_class) == pytest.approx(whole.stages.losses[-1][-1], abs=1e-4)


def test_a_task_can_be_retired_or_given_a_new_baseline(staged, tmp_path, tokenizer):
    recipe = staged("new", "back", stage("sun", retire="first", rebaseline=["new"]), method="none")
    assert main(["train", recipe]) == 0
    run = tmp_path / "run"
    assert list(tasks(run)) == ["new", "back"]
    assert tasks(run)["new"].before == pytest.approx(loss(run / "stage-2", tokenizer, "new"), abs=1e-4)
    assert tasks(run)["new"].before != pytest.approx(loss(run / "stage-1", tokenizer, "new"), abs=1e-2)
    assert [row[0] is None for row in Report.load(run / "retention.json").stages.losses] == [False, False, True]


def test_a_stage_never_trains_on_its_watch_or_held_out_rows(staged, capsys):
    assert main(["train", staged({"name": "new", "train": "stage_new.jsonl"}, "back"), "--dry_run"]) == 0
    output = capsys.readouterr().out
    assert "Target: 150 rows" in output
    assert "new: 150 repair, 50 watch, 50 held-out rows" in output


def test_a_backbone_learns_its_classes_in_stages(old_classifier, tmp_path):
    AutoModel.from_pretrained(old_classifier("bert")).save_pretrained(tmp_path / "backbone")
    (tokenizer := toy.make_processor("bert")).save_pretrained(tmp_path / "backbone")
    parts = {"colours": ["blue", "red"], "pets": ["cat", "dog"], "weather": ["rain", "sun"]}
    stages = []
    for name, classes in parts.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", toy.rows("bert", classes, 0, 60))
        tiny.write_jsonl(tmp_path / f"{name}_eval.jsonl", toy.rows("bert", classes, 100, 20))
        stages.append(
            {"name": name, "train": {"path": f"{name}.jsonl", "split_by": "label"}, "eval": f"{name}_eval.jsonl"}
        )
    settings = {"max_steps": 60, "learning_rate": 4e-3, "reference_cache_dir": "cache", "disable_tqdm": True}
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({"model_name_or_path": "backbone", "stages": stages} | settings))

    accuracies = {}
    for method in ("none", "auto"):
        assert main(["train", str(recipe), "--method", method, "--output_dir", str(tmp_path / method)]) == 0
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path / method)
        held_out = [toy.rows("bert", classes, 100, 20) for classes in parts.values()]
        accuracies[method] = [toy.loss_and_accuracy(model, tokenizer, some)[1] for some in held_out]
        assert Report.load(tmp_path / method / "retention.json").stages.metrics[-1] == pytest.approx(
            accuracies[method]
        )
    assert min(accuracies["none"]) < 0.6 < 0.9 < min(accuracies["auto"])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["new", stage("back", retire="frist")], 'retire names "frist", which no earlier stage protects. Did you'),
        (["new", "new"], 'the name "new" is already that of a task or a stage'),
        (["new", {"name": "back"}], 'stage "back": it has not been trained in output_dir, and has no train'),
        (["new", stage("back", train="gone.jsonl")], "gone.jsonl: no such file"),
        (["new", stage("back", output_dir="other")], 'unknown key "output_dir" in a stage'),
        ([{"train": "stage_new.jsonl"}], "the stage has no name"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_trains(staged, tmp_path, capsys, stages, message):
    assert main(["train", staged(*stages)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("run/stage-*"))


def test_finished_stages_are_not_lost(staged, tmp_path, capsys):
    assert main(["train", staged("new")]) == 0
    index = tmp_path / "run" / "stage-1" / "protected" / "tasks.json"

    def refusal(*stages):
        assert main(["train", staged(*stages)]) == 2
        return capsys.readouterr().err

    assert "already holds every stage" in refusal("new")
    assert "its stages are new, and the recipe does not begin with them" in refusal("back", "sun")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    assert "its format is 2" in refusal("new", "back")
    index.write_text("{")
    assert "missing or cut short" in refusal("new", "back")
    assert main(["train", staged("back"), "--overwrite_output_dir"]) == 0
    assert Report.load(tmp_path / "run" / "retention.json").stages.stages == ["back"]
