"""In stages, a class is judged among the classes of its time, and what later ones take is reported apart."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
import yaml
from scipy.special import log_softmax

from retention_trainer import Report
from retention_trainer.cli import main
from retention_trainer.evaluation.evaluate import Evaluator
from retention_trainer.report import summary
from retention_trainer.stages.stage_state import StageState

from .. import tiny
from .. import tiny_classifiers as toy

FIRST, GUARDED = toy.OLD_CLASSES[:2], toy.OLD_CLASSES[2:]
HELD_OUT = toy.rows("bert", FIRST, 100, 40)


def logits(folder, rows=HELD_OUT):
    """Return the stock model's logits, and the rows' labels."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = toy.batch(toy.make_processor("bert"), model.config.label2id, rows)
    with torch.no_grad():
        return model(**batch).logits.double().numpy(), batch["labels"].numpy()


def loss(values, labels):
    return -log_softmax(values, 1)[np.arange(len(labels)), labels].mean()


def set_class(folder, number, like, lead):
    """Make one class's logit that of the class `like`, and `lead` more."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    weight, bias = model.classifier.weight.data, model.classifier.bias.data
    weight[number], bias[number] = weight[like], bias[like] + lead
    model.save_pretrained(folder)


def train(folder, names, **settings):
    """Train the first stages, at a rate that leaves the weights as they are. Each later stage brings one class."""
    stages = [{"name": "first", "train": "first.jsonl", "eval": "first_eval.jsonl"}]
    stages += [{"name": name, "train": f"{name}.jsonl"} for name in names]
    recipe = {"model_name_or_path": "old", "stages": stages, "output_dir": "run", "reference_cache_dir": "cache"}
    recipe |= {"method": "none", "max_steps": 1, "learning_rate": 0, "disable_tqdm": True, "save_strategy": "no"}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"protect": {"guarded": "guarded.jsonl"}} | settings))
    assert main(["train", str(folder / "recipe.yaml")]) == 0
    return Report.load(folder / "run" / "retention.json")


@pytest.fixture(scope="module", params=[4, 70], ids="{} classes".format)
def two_stages(request, old_classifier, tmp_path_factory):
    """The second stage's class has taken every row of the first class, and of one class under `protect`."""
    folder, count = tmp_path_factory.mktemp("stages"), request.param
    model = hf.AutoModelForSequenceClassification.from_pretrained(old_classifier("bert"))
    head, model.classifier = model.classifier, torch.nn.Linear(32, count)
    model.classifier.weight.data.zero_()[:4] = head.weight.data
    model.classifier.bias.data.copy_(torch.linspace(-12, -8, count))[:4] = head.bias.data
    names = toy.OLD_CLASSES + [f"rare {number}" for number in range(4, count)]
    model.config.update({"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}})
    model.save_pretrained(folder / "old")
    toy.make_processor("bert").save_pretrained(folder / "old")
    parts = {"first": toy.rows("bert", FIRST, 0, 20), "first_eval": HELD_OUT}
    parts |= {"guarded": toy.rows("bert", GUARDED, 0, 60)}
    parts |= {name: toy.rows("bert", [name], 0, 20) for name in toy.NEW_CLASSES}
    for name, rows in parts.items():
        tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    train(folder, toy.NEW_CLASSES[:1])
    set_class(folder / "run" / "stage-2", count, like=0, lead=3)
    return folder, count


@pytest.fixture
def project(two_stages, tmp_path):
    folder, count = two_stages
    return shutil.copytree(folder, tmp_path / "project"), count


def check(folder):
    (folder / "checked.json").unlink(missing_ok=True)
    assert main(["check", str(folder / "recipe.yaml"), "--report", str(folder / "checked.json")]) in (0, 3, 4)
    return Report.load(folder / "checked.json")


@pytest.mark.parametrize("is_count_stored", [True, False], ids=["stored now", "stored by an earlier release"])
def test_rows_that_a_later_class_wins_are_reported_and_not_judged(project, is_count_stored, monkeypatch):
    folder, count = project
    if not is_count_stored:
        index = json.loads((path := folder / "run/stage-2/protected/tasks.json").read_text())
        assert [task.pop("class_count") for task in index["tasks"]] == [count, count, count + 1]
        path.write_text(json.dumps(index))
    on_validation, report_on = [], Evaluator.report

    def also_on_validation(self, scorer, *args, **kwargs):
        (task,) = [replace(one, held_out=one.validation) for one in self.inputs.tasks if one.name == "first"]
        on_validation.extend([task, *self.results(scorer, [task], [[item.row for item in task.held_out]])])
        return report_on(self, scorer, *args, **kwargs)

    monkeypatch.setattr(Evaluator, "report", also_on_validation)
    report = train(folder, toy.NEW_CLASSES)
    values, labels = logits(folder / "run")
    then, now = values[:, :count].argmax(1) == labels, values.argmax(1) == labels
    assert then.all() and now.sum() == 40

    task = report.task("first")
    assert (task.verdict, task.flips.flipped, task.metric.after) == ("kept", 0, 1)
    assert not task.details["classes"]["fallen"] and task.among_all_classes.taken == 40
    assert task.after == pytest.approx(loss(values[:, :count], labels), abs=1e-4) and abs(task.kl) < 1e-4
    column = report.stages.tasks.index("first")
    assert [row[column] for row in report.stages.metrics] == [1, 1, 0.5]  # The class was set after stage 2.
    assert report.stages.losses[-1][column] == pytest.approx(loss(values, labels), abs=1e-4)
    assert "only among the classes of their time, and later classes take 40 of their" in summary.headline(report)
    assert "first (40 of 80 rows)" in summary.points(report)["Lost"][-1] and "40/80" in str(report)

    validation, result = on_validation[:2]
    of_first_class = sum(item.row.labels[0] == 0 for item in validation.held_out)
    assert result.flips.flipped == 0 and result.among_all_classes.taken == of_first_class > 0
    tasks = StageState.load(folder / "run" / "stage-3").tasks
    assert [{row.class_count for row in one.scored_rows} for one in tasks] == [{count + n} for n in (0, 0, 1, 2)]


def test_check_finds_a_loss_among_the_classes_of_their_time_and_any_loss_under_protect(project):
    folder, count = project
    set_class(folder / "run" / "stage-2", count, like=2, lead=3)
    report = check(folder)
    guarded = report.task("guarded")
    assert guarded.verdict == "forgot" and guarded.flips.flipped and guarded.among_all_classes is None
    assert report.task("first").verdict == "kept"

    # The later class wins the first class's rows, which would be wrong without it too.
    set_class(folder / "run" / "stage-2", count, like=0, lead=3)
    set_class(folder / "run" / "stage-2", count - 1, like=0, lead=2)
    task = check(folder).task("first")
    assert (task.verdict, task.flips.flipped, task.among_all_classes.taken) == ("forgot", 40, 0)


@pytest.mark.parametrize("is_harmed", [False, True])
def test_the_stock_call_is_read_among_the_classes_of_their_time(project, monkeypatch, is_harmed):
    folder, count = project
    set_class(folder / "run" / "stage-2", count, like=0, lead=30)
    postprocess = hf.TextClassificationPipeline.postprocess

    def otherwise(self, outputs, **settings):
        # Harmed, it still gives every row to the later class, and differs only in what that hides.
        outputs["logits"][:, 3 if is_harmed else count] += 20 if is_harmed else 5
        outputs["logits"][:, count] += 20 * is_harmed
        return postprocess(self, outputs, **settings)

    monkeypatch.setattr(hf.TextClassificationPipeline, "postprocess", otherwise)
    task = check(folder).task("first")
    expected = ("forgot", 80, 0) if is_harmed else ("kept", 0, 80)
    assert (task.verdict, task.flips.flipped, task.among_all_classes.taken) == expected
