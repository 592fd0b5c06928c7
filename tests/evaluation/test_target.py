"""The target's score for each class, against the stock model's own predictions."""

import pytest
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, pipeline

from retention_trainer import RetentionTrainer
from retention_trainer.report.learning import shortfall

from .. import tiny_classifiers as tiny
from .. import tiny_kinds


def test_each_class_has_the_accuracy_on_its_own_rows(old_classifier, make_config, tmp_path):
    names = [*tiny.NEW_CLASSES, tiny.OLD_CLASSES[0]]
    test, protected = tiny.rows("bert", names, 200, 7), {"old": tiny.rows("bert", tiny.OLD_CLASSES, 100, 10)}
    args = make_config(method="none", max_steps=3)
    trainer = RetentionTrainer(
        old_classifier("bert"), args, None, tiny.rows("bert", names[:2], 0, 8), test, protected_datasets=protected
    )
    trainer.train()
    trainer.save_model()
    found = {one.name: (one.rows, one.before, one.after) for one in trainer.check().target.classes}
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run")
    for name in names:
        _, right = tiny.loss_and_accuracy(model, tiny.make_processor("bert"), [r for r in test if r["label"] == name])
        assert found[name] == (7, name in tiny.OLD_CLASSES, pytest.approx(right))


def test_a_label_has_its_own_f1(make_of_kind, tmp_path):
    own = tiny_kinds.KINDS["labels"].rows
    taught = own("new", 0, 24)
    rows = list({row["text"]: row for row in own("new", 500, 30) if row not in taught}.values())
    trainer = make_of_kind("labels", trainer={"train_dataset": taught, "eval_dataset": rows}, max_steps=3)
    trainer.train()
    trainer.save_model()
    target = trainer.check().target
    scores = pipeline("text-classification", tmp_path / "run", top_k=None)([row["text"] for row in rows])
    assert len(target.classes) == 2 and target.rows == len(rows)
    for one in target.classes:
        right = [one.name in row["labels"] for row in rows]
        found = [any(own["label"] == one.name and own["score"] > 0.5 for own in row) for row in scores]
        assert (one.rows, one.after) == (sum(right), pytest.approx(f1_score(right, found)))


@pytest.mark.parametrize("kind", ["tagger", "detector"])
def test_an_untrained_model_has_not_learnt_its_new_class(make_of_kind, kind):
    target = make_of_kind(kind).check().target
    assert (target.classes[0].metric, target.classes[0].after) == (target.metric.name, 0)
    assert shortfall(target)


def test_a_class_that_the_sample_misses_is_in_the_table(old_classifier, make_config, monkeypatch):
    monkeypatch.setattr("retention_trainer.tasks.target.TARGET_TRAINING_ROWS", 1)
    rows, protected = tiny.rows("bert", tiny.NEW_CLASSES, 0, 8), {"old": tiny.rows("bert", tiny.OLD_CLASSES, 100, 5)}
    trainer = RetentionTrainer(old_classifier("bert"), make_config(), None, rows, protected_datasets=protected)
    assert {one.name: one.rows for one in trainer.check().target.classes} == dict.fromkeys(tiny.NEW_CLASSES, 3)
