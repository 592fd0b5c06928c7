"""Several labels a row, scores and rewards, against the stock model's outputs, scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import pearsonr

pytest.importorskip("sklearn")  # A machine set up for `make test-gpu` may lack it.
from sklearn.metrics import f1_score

from retention_trainer import InputError, ProtectedTask
from retention_trainer.cli import main
from retention_trainer.objectives.classification.multi_label import f1
from retention_trainer.objectives.registry import make_objective
from retention_trainer.run_warnings import RunWarnings
from retention_trainer.tasks.target import Target

from ... import tiny_classifiers, tiny_kinds
from ...tiny_kinds import LABELS, labelled, preferred, scored, texts


@torch.no_grad()
def stock_logits(folder, inputs):
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**hf.AutoTokenizer.from_pretrained(folder)(inputs, padding=True, return_tensors="pt")).logits.numpy()


def f1_of_each(folder, rows):
    names = [*LABELS["old"], *LABELS["new"]]
    right = [[name in row["text"].split() for name in names] for row in rows]
    logits = stock_logits(folder, [row["text"] for row in rows])
    return dict(zip(names, f1_score(right, logits > 0, average=None, zero_division=0), strict=True))


@pytest.mark.outcome
def test_old_labels_are_kept_where_the_new_rows_leave_them_out(make_of_kind, tmp_path):
    held_out = labelled("old", 2000, 100)
    protected = {"old": ProtectedTask(labelled("old", 1000, 100), eval=held_out)}
    for method in ("none", "auto"):
        trainer = make_of_kind(
            "labels", method, {"protected_datasets": protected}, method=method, max_steps=100, learning_rate=1e-2
        )
        trainer.train()
        trainer.save_model()
        report, on_new_rows = trainer.check(), f1_of_each(tmp_path / method, labelled("new", 500, 60))
        if method == "auto":
            assert np.mean(list(on_new_rows.values())) > 0.8 and report.pooled[0].metric.after > 0.95
        else:
            assert max(on_new_rows[name] for name in LABELS["old"]) < 0.1 and report.verdict == "forgot"
        judged = {item.question for item in trainer._inputs.tasks[0].held_out}  # Some repeat a trained row.
        expected = f1_of_each(tmp_path / method, [row for row in held_out if row["text"] in judged])
        assert all(task.metric.after == pytest.approx(expected[task.name[4:]]) for task in report.tasks[1:])


@pytest.mark.parametrize(
    "label",
    [["red", "cat"], "red, cat", "cat|red", "['red', 'cat']", "['red' 'cat']", [1, 0, 1, 0], np.array([1.0, 0, 1, 0])],
)
def test_every_spelling_of_several_labels_gives_the_same_row(make_of_kind, label):
    rows = [
        {"text": "red cat", "labels": label},
        {"text": "blue dog", "labels": ["blue", "dog"]},
        {"text": "owl", "labels": ""},
    ]
    trainer = make_of_kind("labels", trainer={"train_dataset": rows, "eval_dataset": None})
    assert trainer.data_collator(list(trainer.train_dataset))["labels"].tolist() == [
        [1, 0, 1, 0],
        [0, 1, 0, 1],
        [0] * 4,
    ]


def test_a_column_for_each_label_gives_its_class_a_one_or_a_zero(make_of_kind):
    rows = [
        {"id": 0, "text": "red", "positive": True, "dog": 0, "cat": 0.0, "red": "1", "blue": 0},
        {"id": 1, "text": "blue", "positive": False, "dog": 0, "cat": 1.0, "red": "0", "blue": 1},
    ]
    trainer = make_of_kind("labels", trainer={"train_dataset": rows, "eval_dataset": None})
    assert list(trainer.model.config.id2label.values()) == ["red", "blue", "cat", "dog", "positive"]
    assert trainer.data_collator(list(trainer.train_dataset))["labels"].tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("rows", "problem_type", "outputs"),
    [(labelled, "multi_label_classification", 2), (scored, "regression", 1), (preferred, "regression", 1)],
)
def test_a_backbone_gets_the_head_that_the_labels_ask_for(make_recipe, tmp_path, rows, problem_type, outputs):
    tiny_kinds.save(tmp_path / "backbone", tiny_kinds.bert(hf.BertModel), tiny_kinds.tokenizer())
    own = rows("new", 0, 30)
    for number, row in enumerate(own if rows is scored else ()):
        row["label"] += number / 100  # A few fractions, each of them repeated, could be classes.
    stages = [{"name": "one", "train": tiny_kinds.write_rows(tmp_path / "rows.jsonl", own)}]
    recipe = make_recipe(model_name_or_path="backbone", train=None, protect=None, stages=stages, max_steps=1)
    assert main(["train", str(recipe)]) == 0
    config = hf.AutoConfig.from_pretrained(tmp_path / "run")
    assert (config.problem_type, config.num_labels) == (problem_type, outputs)


def test_images_take_several_labels_too(make_of_kind, old_classifier):
    model = hf.AutoModelForImageClassification.from_pretrained(
        old_classifier("vit"), problem_type="multi_label_classification"
    )
    old, new = (
        [row | {"label": [row["label"]]} for row in tiny_classifiers.rows("vit", classes, 100, 10)]
        for classes in (tiny_classifiers.OLD_CLASSES, tiny_classifiers.NEW_CLASSES)
    )
    parts = {"model": model, "train_dataset": new, "eval_dataset": None, "protected_datasets": {"old": old}}
    trainer = make_of_kind("labels", trainer=parts, max_steps=2)
    trainer.train()
    assert len(trainer.check().tasks) == 5 and model.classifier.out_features == 6


def test_a_scores_loss_is_its_squared_error_over_the_variance(make_of_kind, old_of_kind):
    rows = [{"text": text, "label": 100 * n} for n, text in enumerate(sorted(set(texts("old", 1000, 30)))[:24])]
    protected = {"old": ProtectedTask(rows[::2], watch=rows[::2], eval=rows[1::2])}
    (task,) = make_of_kind("scores", trainer={"protected_datasets": protected}).check().tasks
    labels, outputs = (
        [row["label"] for row in rows[1::2]],
        stock_logits(old_of_kind("scores"), [row["text"] for row in rows[1::2]])[:, 0],
    )
    variance = np.var([row["label"] for row in rows + rows[::2]])
    assert task.rows == 12 and task.before == pytest.approx(np.square(outputs - labels).mean() / variance, rel=1e-4)
    assert task.metric.before == pytest.approx(pearsonr(outputs, labels).statistic, abs=1e-4)


def test_a_preferences_loss_is_bradley_and_terrys(make_of_kind, old_of_kind):
    rows = preferred("new", 2000, 6) + preferred("old", 2000, 3)
    protected = {"old": ProtectedTask(preferred("old", 1000, 5), eval=rows)}
    parts = {"protected_datasets": protected, "train_dataset": preferred("new", 0, 2)}
    (task,) = make_of_kind("rewards", trainer=parts).check().tasks
    good, bad = (
        stock_logits(old_of_kind("rewards"), [row["prompt"] + row[side] + "<|end|>" for row in rows])
        for side in ("chosen", "rejected")
    )
    assert task.before == pytest.approx(np.logaddexp(0, bad - good).mean(), rel=1e-4)
    assert task.metric.before == pytest.approx((good > bad).mean()) and 0 < task.metric.before < 1


@pytest.mark.parametrize(
    ("kind", "label", "cause"),
    [
        ("scores", "high", "the model gives 1 score"),
        ("scores", [1, 2], "as many numbers"),
        ("labels", [0.5, 0, 0, 1], "fractions"),
        ("labels", [0, 1, 0], "the model has 4 classes"),
    ],
)
def test_a_label_that_does_not_suit_the_head_is_refused(make_of_kind, kind, label, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        make_of_kind(kind, trainer={"train_dataset": [{"text": "red", "label": label}]})


@pytest.mark.parametrize("rows", [[[0, 1], [1, 0], [1, 1]], np.eye(12, dtype=int).tolist()], ids=["two", "twelve"])
def test_zeros_and_ones_keep_their_places_in_a_new_head(make_config, rows):
    objective = make_objective(
        tiny_kinds.bert(hf.BertModel, architectures=["BertModel"]), make_config(), tiny_kinds.tokenizer()
    )
    target = Target([{"text": "red", "labels": labels} for labels in rows], objective, RunWarnings(False))
    assert [
        record["labels"] for record in target.dataset([{"text": "red", "labels": labels} for labels in rows], "rows")
    ] == rows


def test_a_reward_model_predicts_both_scores_of_each_pair(make_of_kind):
    assert make_of_kind("rewards").predict(preferred("new", 0, 10)).predictions.shape == (10, 2)


def test_micro_f1_is_scikit_learns():
    found, right = np.random.default_rng(0).random((2, 40, 5)) < 0.3
    named = ([[str(label) for label in np.flatnonzero(row)] for row in rows] for rows in (found, right))
    assert f1(*named) == pytest.approx(f1_score(right, found, average="micro"))
