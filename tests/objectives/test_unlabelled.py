"""Texts or images alone protect a classifier. The truth is the saved model's own logits on fresh rows."""

import pytest
import torch
import transformers as hf

from retention_trainer import InputError, ProtectedTask, RetentionTrainer, check

from .. import tiny_classifiers as classifiers

OLD, NEW = classifiers.OLD_CLASSES, classifiers.NEW_CLASSES


def unlabelled(rows):
    return [{name: value for name, value in row.items() if name != "label"} for row in rows]


def trained(old, args, target, protected):
    trainer = RetentionTrainer(old, args, train_dataset=target, protected_datasets={"old": protected})
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.mark.outcome
@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_plain_fine_tuning_loses_the_old_classes_and_auto_keeps_them(old_classifier, make_config, kind):
    old, rows, found = old_classifier(kind), unlabelled(classifiers.rows(kind, OLD, 100, 100)), {}
    for method in ("none", "auto"):
        args = make_config(method, method=method, max_steps=40, learning_rate=1e-2)
        trainer = trained(old, args, classifiers.rows(kind, NEW, 0, 40), rows)
        model = classifiers.model_class(kind).from_pretrained(args.output_dir)
        fresh = (classifiers.rows(kind, classes, 300, 20) for classes in (OLD, NEW))
        right = [classifiers.loss_and_accuracy(model, trainer.processing_class, some)[1] for some in fresh]
        found[method] = trainer.check().verdict, *right
    assert found["none"][0] == "forgot" and found["none"][1] < 0.7
    assert found["auto"][0] == "kept" and min(found["auto"][1:]) > 0.95


@pytest.mark.outcome
def test_a_score_is_held_in_units_of_the_old_models_own_spread(old_classifier, make_config, tmp_path):
    classifier = classifiers.model_class("bert").from_pretrained(source := old_classifier("bert"))
    tokenizer, old = hf.AutoTokenizer.from_pretrained(source), tmp_path / "old"
    model = classifiers.model_class("bert").from_pretrained(source, num_labels=1, ignore_mismatched_sizes=True)
    model.config.problem_type = "regression"
    model.classifier.weight.data = classifier.classifier.weight.data[:1] / 5
    for part in (model, tokenizer):
        part.save_pretrained(old)
    rows, found = unlabelled(classifiers.rows("bert", OLD, 100, 100)), {}
    target = [row | {"label": float(row["label"] == NEW[0])} for row in classifiers.rows("bert", NEW, 0, 40)]
    for method in ("none", "auto"):
        trainer = trained(str(old), make_config(method, method=method, max_steps=60, learning_rate=1e-2), target, rows)
        report, held_out = trainer.check(), [item.question for item in trainer._inputs.tasks[0].held_out]

        def scores(one, texts):
            with torch.no_grad():
                return one.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits

        spread = scores(model, [row["text"] for row in rows]).var(correction=0)
        change = (scores(trainer.model, held_out) - scores(model, held_out)).square().mean() / spread
        assert report.tasks[0].change == pytest.approx(change.item(), rel=0.01)
        found[method] = report.verdict
    assert found == {"none": "forgot", "auto": "kept"}


def test_a_folder_of_loose_images_is_checked_by_the_new_models_own_processor(old_classifier, make_config, tmp_path):
    old, new = old_classifier("vit"), tmp_path / "new"
    (images := tmp_path / "images").mkdir()
    for number, row in enumerate(classifiers.rows("vit", OLD, 100, 20)):
        row["image"].save(images / f"{number}.png")
    classifiers.model_class("vit").from_pretrained(old).save_pretrained(new)
    hf.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_std=[-0.5] * 3).save_pretrained(new)
    same, other = (check(old, one, protected_datasets={"old": images}, args=make_config()) for one in (old, new))
    assert (same.verdict, same.tasks[0].rows, other.verdict) == ("kept", 80, "forgot")


def test_rows_to_learn_and_given_answers_still_need_labels(old_classifier, make_config):
    rows = classifiers.rows("bert", OLD, 100, 10)
    for target, task in ((unlabelled(rows), rows), (rows, ProtectedTask(unlabelled(rows), answers="given"))):
        with pytest.raises(InputError, match='no "label"'):
            RetentionTrainer(old_classifier("bert"), make_config(), None, target, protected_datasets={"old": task})
