import json
import shutil

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from retention_trainer import Report
from retention_trainer.cli import main
from retention_trainer.stages.table import Reading, stage_table
from retention_trainer.trainer import RetentionTrainer

from .. import tiny
from .. import tiny_classifiers as toy
from ..evaluation.test_metrics import SCRIPT
from ..objectives.classification.test_classification import reload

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

    def make(*stages, train_rows=40, **keys):
        tiny.write_jsonl(tmp_path / "few.jsonl", tiny.unseen_rows("first", 40))
        for skill in SKILLS:
            tiny.write_jsonl(tmp_path / f"stage_{skill}.jsonl", rows(skill)[250 - train_rows : 250])
            tiny.write_jsonl(tmp_path / f"stage_{skill}_eval.jsonl", rows(skill)[250:290])
        stages = [stage(given) if isinstance(given, str) else given for given in stages]
        defaults = {"train": None, "protect": {"first": "few.jsonl"}, "save_strategy": "no", "compared_answers": 10}
        return str(make_recipe(stages=stages, disable_tqdm=True, **defaults | keys))

    return make


def stage(name, **keys):
    return {"name": name, "train": f"stage_{name}.jsonl", "eval": f"stage_{name}_eval.jsonl"} | keys


@torch.no_grad()
def loss(folder, tokenizer, skill, model_class=AutoModelForCausalLM):
    return tiny.full_loss(model_class.from_pretrained(folder), tokenizer, rows(skill)[250:290]).item()


def tasks(folder):
    return {task.name: task for task in Report.load(folder / "retention.json").tasks}


@pytest.mark.outcome
def test_each_stage_is_kept_at_the_level_it_was_learnt(staged, tmp_path, tokenizer):
    training = {"max_steps": 60, "learning_rate": 5e-3, "per_device_train_batch_size": 16}
    recipe, tables = staged(*SKILLS, train_rows=250, protect={"first": "first.jsonl"}, **training), {}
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


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 4, "target_modules": "all-linear"}], ids=["all weights", "lora"])
def test_a_moved_folder_goes_on_without_its_old_data_or_cache(staged, tmp_path, tokenizer, lora):
    assert main(["train", staged(*SKILLS, output_dir="whole", lora=lora)]) == 0
    assert main(["train", staged("new", "back", lora=lora)]) == 0
    moved = (tmp_path / "run").rename(tmp_path / "months later")
    recipe = staged({"name": "new"}, {"name": "back"}, "sun", output_dir=moved.name, lora=lora)
    for gone in (tmp_path / "cache", moved / "stage-1"):
        shutil.rmtree(gone)
    for name in ("few", "stage_new", "stage_new_eval", "stage_back", "stage_back_eval"):
        (tmp_path / f"{name}.jsonl").unlink()

    assert main(["train", recipe]) == 0
    whole, continued = (Report.load(folder / "retention.json") for folder in (tmp_path / "whole", moved))
    assert (continued.stages, continued.tasks) == (whole.stages, whole.tasks)
    model_class = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    assert loss(moved, tokenizer, "sun", model_class) == pytest.approx(whole.stages.losses[-1][-1], abs=1e-4)


@pytest.mark.slow
def test_a_task_can_be_retired_or_given_a_new_baseline(staged, tmp_path, tokenizer):
    recipe = staged("new", "back", stage("sun", retire="first", rebaseline=["new"]), method="none")
    assert main(["train", recipe]) == 0
    run = tmp_path / "run"
    assert list(tasks(run)) == ["new", "back"]
    assert tasks(run)["new"].before == pytest.approx(loss(run / "stage-2", tokenizer, "new"), abs=1e-4)
    assert tasks(run)["new"].before != pytest.approx(loss(run / "stage-1", tokenizer, "new"), abs=1e-2)
    assert [row[0] is None for row in Report.load(run / "retention.json").stages.losses] == [False, False, True]


def test_a_stage_never_trains_on_its_validation_or_held_out_rows(staged, capsys):
    assert (
        main(["train", staged({"name": "new", "train": "stage_new.jsonl"}, "back", train_rows=250), "--dry_run"]) == 0
    )
    output = capsys.readouterr().out
    assert "Target: 175 rows" in output
    assert "new: 175 replay, 25 validation, 50 held-out rows" in output


@pytest.mark.outcome
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora on a checkpoint with no pooler"])
def test_a_backbone_learns_its_classes_in_stages(old_classifier, tmp_path, lora, seed):
    backbone = (AutoModelForMaskedLM if lora else AutoModel).from_pretrained(old_classifier("bert"))
    backbone.save_pretrained(tmp_path / "backbone")
    (tokenizer := toy.make_processor("bert")).save_pretrained(tmp_path / "backbone")
    parts = {"colours": ["blue", "red"], "pets": ["cat", "dog"], "weather": ["rain", "sun"]}
    stages = []
    for name, classes in parts.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", toy.rows("bert", classes, 0, 60))
        tiny.write_jsonl(tmp_path / f"{name}_eval.jsonl", toy.rows("bert", classes, 100, 20))
        stages.append(
            {"name": name, "train": {"path": f"{name}.jsonl", "split_by": "label"}, "eval": f"{name}_eval.jsonl"}
        )
    settings = {"max_steps": 40, "learning_rate": 4e-3, "reference_cache_dir": "cache", "disable_tqdm": True}
    if lora:
        settings |= {"lora": {"r": 8, "target_modules": "all-linear"}, "learning_rate": 1e-2}
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({"model_name_or_path": "backbone", "stages": stages, "seed": seed} | settings))

    accuracies = {}
    for method in ("none", "auto"):
        assert main(["train", str(recipe), "--method", method, "--output_dir", str(tmp_path / method)]) == 0
        model = reload("bert", tmp_path / "backbone", tmp_path / method)
        held_out = [toy.rows("bert", classes, 100, 20) for classes in parts.values()]
        accuracies[method] = [toy.loss_and_accuracy(model, tokenizer, some)[1] for some in held_out]
        report = Report.load(tmp_path / method / "retention.json")
        assert report.stages.metrics[-1] == pytest.approx(accuracies[method])
        # Every row that an earlier stage has lost is in its judged accuracy, or is counted as taken.
        for name, accuracy, count in zip(parts, accuracies[method], (2, 4), strict=False):
            task, inputs = report.task(name), toy.batch(tokenizer, model.config.label2id, held_out[count // 2 - 1])
            of_its_time = (model(**inputs).logits[:, :count].argmax(-1) == inputs["labels"]).float().mean().item()
            assert task.metric.after == pytest.approx(of_its_time)
            assert task.among_all_classes.taken == round(40 * (of_its_time - accuracy))
            assert of_its_time > 0.9 or report.verdict == "forgot"
    assert min(accuracies["none"]) < 0.6 and sum(accuracies["none"]) / 3 < 0.8 < 0.9 < min(accuracies["auto"])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["new", stage("back", retire="frist")], 'retire names "frist", which no earlier stage protects. Did you'),
        (
            [stage("new", train={"path": "stage_new.jsonl", "watch": "stage_new.jsonl"})],
            "every row is also a validation",
        ),
        (["new", stage("back", max_new_tokens=4)], 'unknown key "max_new_tokens" in a stage'),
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

    def refusal(*stages, **keys):
        assert main(["train", staged(*stages, **keys)]) == 2
        return capsys.readouterr().err

    assert "already holds every stage" in refusal("new")
    assert "its stages are new, and the recipe does not begin with them" in refusal("back", "sun")
    assert 'finished without "last" in its protect' in refusal("new", "back", protect={"last": "last.jsonl"})
    assert 'finished without "first" in its retire' in refusal(stage("new", retire="first"), "back")
    assert "written with max_new_tokens: 8" in refusal("new", "back", max_new_tokens=4)
    assert "generation_kwargs: null" in refusal("new", "back", generation_kwargs={"top_k": 2})
    assert "not trained with this lora" in refusal("new", "back", lora={"r": 4})
    assert "its metric was rougeL" in refusal("new", "back", metric="exact_match")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    assert "its format is 2" in refusal("new", "back")
    index.write_text("{")
    assert "missing or cut short" in refusal("new", "back")
    shutil.rmtree(index.parent)
    assert "has no protected folder" in refusal("new", "back")
    assert main(["train", staged("back"), "--overwrite_output_dir"]) == 0
    assert Report.load(tmp_path / "run" / "retention.json").stages.stages == ["back"]


def test_stages_decode_in_their_own_ways_among_the_users_files(staged, tmp_path):
    mine = [tmp_path / "run" / name / "notes.txt" for name in ("stage-1", "stage-1/protected", "stage-7")]
    for path in mine:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    own = {"first": {"path": "first.jsonl", "answers": "model", "max_rows": 10}}
    keys = {"protect": own, "max_steps": 1, "compared_answers": 2}
    few = {name: {"path": f"stage_{name}.jsonl", "max_rows": 10} for name in SKILLS}
    first = stage("new", train=few["new"], generation_kwargs={"do_sample": True, "top_k": 2})
    assert main(["train", staged(first, stage("back", train=few["back"]), **keys)]) == 0
    assert main(["train", staged(stage("sun", train=few["sun"]), **keys), "--overwrite_output_dir"]) == 0
    assert sorted(tmp_path.rglob("notes.txt")) == sorted(mine)
    assert not (tmp_path / "run" / "stage-2").exists()


def interrupt(monkeypatch, method):
    def stop(*args, **kwargs):
        raise TimeoutError

    monkeypatch.setattr(RetentionTrainer, method, stop)


@pytest.mark.slow
def test_overwriting_loses_nothing_until_a_step_is_taken(staged, tmp_path, monkeypatch):
    assert main(["train", staged("new", "back")]) == 0
    before = sorted((tmp_path / "run").rglob("*"))
    interrupt(monkeypatch, "create_optimizer")
    with pytest.raises(TimeoutError):
        main(["train", staged("sun"), "--overwrite_output_dir"])
    assert sorted((tmp_path / "run").rglob("*")) == before
    monkeypatch.undo()
    assert main(["train", staged("sun"), "--overwrite_output_dir"]) == 0
    assert [path.name for path in tmp_path.glob("run/stage-*")] == ["stage-1"]


@pytest.mark.slow
def test_a_stage_that_was_cut_off_resumes_as_itself_alone(staged, tmp_path, monkeypatch, capsys):
    keys = {"save_strategy": "steps", "save_steps": 2}
    assert main(["train", staged("new", "back", output_dir="whole", **keys)]) == 0
    assert main(["train", staged("new", **keys)]) == 0
    interrupt(monkeypatch, "_report")
    with pytest.raises(TimeoutError):
        main(["train", staged("new", "back", **keys)])
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "run" / "stage-2" / "checkpoint-4")
    assert not (tmp_path / "run" / "model.safetensors").exists()  # The first stage's copy would pass for the result.

    assert main(["train", staged("new", "sun", **keys)]) == 2
    assert "the stage's name or data" in capsys.readouterr().err
    assert main(["train", staged("new", "back", **keys)]) == 0
    assert tasks(tmp_path / "run") == tasks(tmp_path / "whole")


@pytest.mark.parametrize(("then", "now"), [(0, 8), (8, 0)])
def test_a_stage_resumes_alike_however_far_the_verdict_follows_answers(staged, tmp_path, monkeypatch, then, now):
    keys = {"save_strategy": "steps", "save_steps": 2, "max_new_tokens": 2}
    keys["protect"] = {"first": {"path": "few.jsonl", "answers": "model"}}
    interrupt(monkeypatch, "_report")
    with pytest.raises(TimeoutError):
        main(["train", staged("new", max_whole_answer_tokens=then, **keys)])
    monkeypatch.undo()
    unbroken = tiny.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "stage-1"))
    shutil.rmtree(tmp_path / "run" / "stage-1" / "checkpoint-4")
    assert main(["train", staged("new", max_whole_answer_tokens=now, **keys)]) == 0
    assert torch.equal(tiny.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "run")), unbroken)


def test_a_finished_stages_task_follows_the_recipes_settings(staged, tmp_path):
    assert main(["train", staged("new", method="none", max_steps=30)]) == 0
    assert main(["check", staged("new", compared_answers=40), "--report", str(tmp_path / "retention.json")]) == 3
    unchanged = tasks(tmp_path)["new"]  # Judged against itself, on the ten answers that were stored.
    assert (unchanged.answers.compared, unchanged.answers.collapsed) == (10, 0)
    assert unchanged.metric.before == unchanged.metric.after

    assert main(["train", staged("new", "back"), "--tolerance", "0.2", "--protect.first.allow", "0.1"]) == 0
    assert [(task.tolerance, task.allow) for task in tasks(tmp_path / "run").values()] == [(0.2, 0.1), (0.2, 0)]


@pytest.mark.slow
def test_a_project_moves_with_its_base_model_and_its_metric(staged, old_model, tmp_path, tmp_path_factory):
    shutil.copytree(old_model, tmp_path / "base")
    (tmp_path / "words.py").write_text(SCRIPT)
    keys = {"model_name_or_path": "base", "lora": {"r": 4}, "metric": "words.py:words"}
    assert main(["train", staged("new", **keys)]) == 0
    staged("new", "back", **keys)
    moved = tmp_path.rename(tmp_path_factory.mktemp("elsewhere") / "project")
    assert main(["check", str(moved / "recipe.yaml")]) != 2
    assert main(["train", str(moved / "recipe.yaml")]) == 0
    assert tasks(moved / "run")["new"].metric.name == "words"
    assert AutoPeftModelForCausalLM.from_pretrained(moved / "run").name_or_path == str(moved / "base")


@pytest.mark.slow
def test_held_out_rows_that_a_stage_trains_on_count_in_no_stage(staged, tmp_path):
    tiny.write_jsonl(tmp_path / "mixed.jsonl", rows("new")[240:290])
    assert main(["train", staged(stage("new", eval={"path": "mixed.jsonl"}), "back")]) == 0
    first = Report.load(tmp_path / "run" / "stage-1" / "retention.json")
    assert any("10 of 50 held-out rows are also trained on" in warning for warning in first.warnings)
    assert first.target.rows == tasks(tmp_path / "run")["new"].rows == 40


def test_retiring_one_class_is_not_counted_as_a_change():
    easy, hard = Reading("a", "a/easy", 0.1, 10, 1.0, 10), Reading("a", "a/hard", 2.0, 10, 0.5, 10)
    table = stage_table({"a": [easy, hard], "b": [hard, Reading("b", "b", 1.0, 5, None, 0)]})
    assert table.losses == [[2.0, None], [2.0, 1.0]]
    assert table.forgetting == table.backward_transfer == {"loss": 0, "metric": 0}
