import json
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModel, BertConfig, DataCollatorWithPadding, TrainerCallback

from retention_trainer import InputError, ProtectedTask, RetentionTrainer
from retention_trainer.modeling.loading import ModelSource, class_names
from retention_trainer.objectives.classification.classes import Classes
from retention_trainer.objectives.classification.text import TextClassification
from retention_trainer.objectives.kl import divergences
from retention_trainer.objectives.rows import Output, ScoredRow

from ... import tiny
from ... import tiny_classifiers as toy
from ...tiny_classifiers import NEW_CLASSES, OLD_CLASSES, rows
from ...training.test_step import Gradients, gradient

ALL_CLASSES = OLD_CLASSES + sorted(NEW_CLASSES)


def lora(kind):
    return LoraConfig(r=8, lora_alpha=16, target_modules=toy.LORA_MODULES.get(kind, "all-linear"))


@pytest.fixture
def make(old_classifier, make_config):
    def make(kind, name="run", trainer=None, task=None, **settings):
        held_out = rows(kind, OLD_CLASSES, 200, 40)
        protected = ProtectedTask(rows(kind, OLD_CLASSES, 100, 40), eval=held_out, split_by="label", **task or {})
        arguments = {
            "model": old_classifier(kind),
            "train_dataset": rows(kind, NEW_CLASSES, 0, 40),
            "eval_dataset": rows(kind, NEW_CLASSES, 200, 20),
            "protected_datasets": {"old": protected},
        }
        return RetentionTrainer(args=make_config(name, **settings), **arguments | (trainer or {}))

    return make


def reload(kind, old, folder):
    """With stock classes alone, as the manual says."""
    if not (folder / "classes.json").exists():
        return toy.model_class(kind).from_pretrained(folder)
    names = json.loads((folder / "classes.json").read_text())["classes"]
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    base = toy.model_class(kind).from_pretrained(old, ignore_mismatched_sizes=True, **labels)
    return PeftModel.from_pretrained(base, folder)


@pytest.mark.outcome
@pytest.mark.parametrize("adapter", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize("kind", toy.CONFIGS)
def test_plain_fine_tuning_forgets_classes_and_auto_does_not(make, old_classifier, tmp_path, kind, adapter):
    processor, held_out, results = toy.make_processor(kind), rows(kind, OLD_CLASSES, 200, 40), {}
    before = toy.loss_and_accuracy(reload(kind, None, tmp_path / old_classifier(kind)), processor, held_out)
    for method in ("none", "auto"):
        arguments = {"peft_config": lora(kind) if adapter else None}
        trainer = make(kind, method, arguments, method=method, max_steps=100, learning_rate=1e-2)
        trainer.train()
        trainer.save_model()
        results[method] = report = trainer.check()

        saved, (pool,) = reload(kind, old_classifier(kind), tmp_path / method), report.pooled
        assert list(saved.config.id2label.values()) == ALL_CLASSES
        assert (pool.before, pool.metric.before) == pytest.approx(before, abs=1e-4)
        after = toy.loss_and_accuracy(saved, processor, held_out)
        assert (pool.after, pool.metric.after) == pytest.approx(after, abs=1e-4)
        assert report.target.metric.after >= 0.95

    assert results["none"].verdict == "forgot"
    assert all(task.verdict != "forgot" for task in results["auto"].tasks)
    assert results["auto"].pooled[0].metric.after >= before[1] - 0.02
    assert results["auto"].pooled[0].change < min(0.1, results["none"].pooled[0].change / 10)
    worst = max(results["none"].tasks, key=lambda task: task.change).worst_rows[0]
    assert (worst.old, worst.new in NEW_CLASSES, bool(worst.image)) == (worst.expected, True, kind != "bert")


@pytest.mark.parametrize("kind", ["resnet", "bert"])
def test_none_gives_the_stock_trainers_weights(make, old_classifier, tmp_path, kind):
    some, settings = rows(kind, OLD_CLASSES[:2], 0, 20), {"max_steps": 4, "learning_rate": 3e-3}
    ours = make(kind, trainer={"train_dataset": some, "eval_dataset": None}, method="none", **settings)
    ours.train()
    model = toy.model_class(kind).from_pretrained(old_classifier(kind))
    toy.stock_trainer(model, toy.make_processor(kind), some, tmp_path / "stock", **settings).train()
    torch.testing.assert_close(ours.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("adapter", [False, True])
def test_batch_norm_statistics_do_not_drift(make, old_classifier, adapter):
    arguments = {"peft_config": lora("resnet") if adapter else None}
    trainer = make("resnet", trainer=arguments, method="none" if adapter else "auto")
    before = [buffer.clone() for buffer in trainer.model.buffers()]
    trainer.train()
    torch.testing.assert_close(list(trainer.model.buffers()), before, rtol=0, atol=0)
    assert before


@pytest.mark.usefixtures("steps_alone")
def test_accumulation_gives_the_same_update(make):
    def weights(size, steps):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
        trainer = make("vit", f"run{size}", optim="sgd", learning_rate=0.1, max_grad_norm=0, **settings)
        trainer.train()
        return tiny.weights(trainer.model)

    torch.testing.assert_close(weights(8, 1), weights(2, 4))


@pytest.mark.parametrize(
    ("target_classes", "anchor_weight", "label"),
    [(NEW_CLASSES[:1], 0.5, 0.25), (NEW_CLASSES, 0.5, 0.25), (OLD_CLASSES, 0.5, 0.25), (NEW_CLASSES, 1, 0.125)],
)
@pytest.mark.usefixtures("steps_alone")
def test_a_replay_row_keeps_its_label_and_the_ranking_of_the_old_classes(
    make, old_classifier, target_classes, anchor_weight, label
):
    class Shake(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.classifier.bias.data += torch.arange(model.config.num_labels)

    target, (row,), recorder = rows("vit", target_classes, 0, 2), rows("vit", OLD_CLASSES[:1], 100, 1), Gradients()
    task = ProtectedTask([row], watch=[row], eval=rows("vit", OLD_CLASSES[:1], 200, 2))
    parts = {"train_dataset": target, "eval_dataset": None, "protected_datasets": {"t": task}}
    parts["callbacks"] = [Shake(), recorder]
    trainer = make(
        "vit",
        trainer=parts,
        learning_rate=0,
        max_grad_norm=0,
        max_steps=1,
        logging_steps=1,
        anchor_weight=anchor_weight,
    )
    trainer.train()  # It draws the one row eight times.

    model, old_model = trainer.model, toy.model_class("vit").from_pretrained(old_classifier("vit"))
    batch = partial(toy.batch, toy.make_processor("vit"), model.config.label2id)
    old, new = (one(**batch([row])) for one in (old_model, model))
    before, after = (
        (logits[0, : len(OLD_CLASSES)] / 2).log_softmax(0) for logits in (old.logits.detach(), new.logits)
    )
    loss = label * new.loss + (1 - label) * 2 * (before.exp() * (before - after)).sum()
    expected = trainer.state.log_history[0]["retention/multiplier/t"] * gradient(loss, model)
    added = recorder.steps[0] - gradient(model(**batch(target)).loss, model)
    assert (added - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("scored", "old", "now"), [(2, 2, 3), (2, 3, 5), (3, 4, 6), (100, 100, 100), (100, 100, 102)])
def test_the_kl_covers_every_class_of_the_model_that_scored_the_row(make_config, scored, old, now):
    """An earlier stage scores its rows with a smaller head than the next stage's old model has."""
    objective = TextClassification(None, BertConfig(num_labels=old), make_config())
    # The least likely class, which is stored only as part of the remainder, takes the row.
    before, logits = torch.linspace(1, 0, scored).log_softmax(0), torch.zeros(now)
    logits[:scored], logits[scored - 1] = before, 30.0
    classes, log_probs = Output(None, before[None]).top()
    row = ScoredRow(
        np.ones(1), np.zeros(1), np.ones(1), 0.0, classes[0].numpy(), log_probs[0].numpy(), class_count=scored
    )
    logits[scored:] = 50.0

    (kl,) = divergences([row], [Output(None, logits[None].log_softmax(1))], 1, objective.classes_of_its_time(row))
    stored, after = min(scored - 1, 64), logits[:scored].log_softmax(0)
    before, after = (torch.cat([own[:stored], own[stored:].logsumexp(0, True)]) for own in (before, after))
    assert kl.item() == pytest.approx((before.exp() * (before - after)).sum().item(), rel=1e-4) and kl > 1


def test_the_head_grows_and_keeps_its_rows(make, old_classifier):
    old = toy.model_class("vit").from_pretrained(old_classifier("vit")).classifier
    trainer = make("vit")
    assert torch.equal(trainer.model.classifier.weight[:4], old.weight)
    assert trainer.model.classifier.weight.shape == (6, 32)
    assert "The head grows by 2 new classes: dog, owl" in trainer.check().warnings


def test_an_adapters_head_grows_again(make, old_classifier, tmp_path):
    first = make("bert", "first", {"peft_config": lora("bert")})
    first.train()
    first.save_model()
    arguments = {"model": str(tmp_path / "first"), "train_dataset": rows("bert", ["sun"], 0, 20), "eval_dataset": None}
    second = make("bert", "second", arguments)
    second.train()
    second.save_model()
    (pool,) = second.check().pooled
    saved = reload("bert", old_classifier("bert"), tmp_path / "second")
    after = toy.loss_and_accuracy(saved, toy.make_processor("bert"), rows("bert", OLD_CLASSES, 200, 40))[0]
    assert (pool.before, pool.after) == pytest.approx((first.check().pooled[0].after, after), abs=1e-5)
    assert list(saved.config.id2label.values()) == [*ALL_CLASSES, "sun"]


def test_labels_are_matched_by_name_never_by_position(make):
    def losses(names):
        some = datasets.Dataset.from_list(rows("bert", OLD_CLASSES[2:], 100, 20))
        some = some.cast_column("label", datasets.ClassLabel(names=names)) if names else some
        report = make("bert", trainer={"protected_datasets": {"old": ProtectedTask(some, split_by="label")}}).check()
        return {task.name: (task.before, task.metric.before) for task in report.tasks}

    assert losses(None) == losses(["cat", "green"]) == losses(["green", "red", "cat"])
    assert {name: accuracy for name, (_, accuracy) in losses(None).items()} == {"old/cat": 1, "old/green": 1}


def test_unnamed_classes_answer_to_their_numbers():
    classes = Classes(["LABEL_0", "LABEL_1"])
    assert [classes.find(name) for name in ("1", "LABEL_0", "2")] == [1, 0, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_dataset": [{"text": "a", "label": 1}]}, "row 1: the label is the number 1.*matched by name"),
        ({"train_dataset": [{"text": "a", "label": "Cat"}]}, 'differs only in case from "cat"'),
        ({"train_dataset": [{"text": "a", "intent": "cat"}]}, r'row 1: no "label" \(found "text", "intent"'),
        ({"eval_dataset": [{"text": "a", "label": "sun"}]}, "neither the model nor the target has it"),
        ({"protected_datasets": {"t": [{"text": "a", "label": "dog"}]}}, "the old model has no such class"),
        ({"protected_datasets": {"t": ProtectedTask(rows("bert", ["cat"], 0, 1), answers="imported")}}, "that write"),
    ],
)
def test_bad_labels(make, arguments, message):
    with pytest.raises(InputError, match=message):
        make("bert", trainer=arguments)


def test_a_backbone_has_no_classes_to_protect(make, old_classifier, tmp_path):
    AutoModel.from_pretrained(old_classifier("bert")).save_pretrained(tmp_path / "backbone")
    arguments = {"model": str(tmp_path / "backbone"), "processing_class": toy.make_processor("bert")}
    with pytest.raises(InputError, match="Start from a trained classifier"):
        make("bert", trainer=arguments)


def test_only_the_targets_training_images_are_augmented(make):
    plain, augmented = make("vit"), make("vit", augment=["crop", "flip", "color"])

    def pixels(trainer, dataset):
        return trainer.data_collator([dataset[0]])["pixel_values"]

    assert not torch.equal(pixels(augmented, augmented.train_dataset), pixels(augmented, augmented.train_dataset))
    assert torch.equal(pixels(augmented, augmented.eval_dataset), pixels(plain, plain.eval_dataset))
    assert augmented.check().tasks == plain.check().tasks


def test_a_random_transform_stays_random_for_the_target_and_is_fixed_for_protected_rows(make):
    def transformed(start):
        some = toy.batch(
            toy.make_processor("vit"), {n: i for i, n in enumerate(OLD_CLASSES)}, rows("vit", OLD_CLASSES, start, 40)
        )
        return datasets.Dataset.from_dict({"number": range(160)}).with_transform(
            lambda part: {
                "pixel_values": some["pixel_values"][part["number"]] + torch.randn(len(part["number"]), 3, 8, 8),
                "labels": some["labels"][part["number"]],
            }
        )

    arguments = {"train_dataset": transformed(0), "eval_dataset": None, "protected_datasets": {"t": transformed(99)}}
    trainer = make("vit", trainer=arguments)
    assert trainer.train_dataset[0]["payload"] != trainer.train_dataset[0]["payload"]
    (task,) = trainer.check().tasks
    assert (task.change, task.rows) == (pytest.approx(0, abs=1e-6), 32)
    trainer.train()


def test_tokenised_rows_and_the_users_collator_train_as_raw_rows_do(make):
    tokenizer, some = toy.make_processor("bert"), rows("bert", OLD_CLASSES[:2], 0, 20)
    encoded = [{**tokenizer(row["text"]), "label": OLD_CLASSES.index(row["label"])} for row in some]
    raw = make("bert", "raw", {"train_dataset": some, "eval_dataset": None})
    raw.train()  # Before the next trainer seeds dropout again.
    arguments = {"train_dataset": encoded, "eval_dataset": None, "data_collator": DataCollatorWithPadding(tokenizer)}
    ours = make("bert", "encoded", arguments)
    ours.train()
    torch.testing.assert_close(tiny.weights(ours.model), tiny.weights(raw.model))


def test_evaluation_and_compute_metrics_are_the_stock_trainers(make):
    def compute_metrics(output):
        return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}

    some = rows("vit", OLD_CLASSES + NEW_CLASSES, 300, 4)
    trainer = make("vit", trainer={"compute_metrics": compute_metrics, "eval_dataset": some})
    metrics = trainer.evaluate()
    expected = toy.loss_and_accuracy(trainer.model, trainer.processing_class, some)
    assert (metrics["eval_loss"], metrics["eval_accuracy"]) == pytest.approx(expected, abs=1e-5)


def test_a_class_with_one_or_two_rows_is_protected_pooled_and_named(make):
    some = rows("bert", OLD_CLASSES[:2], 100, 100) + rows("bert", ["green"], 100, 1) + rows("bert", ["cat"], 100, 2)
    trainer = make("bert", trainer={"protected_datasets": {"old": ProtectedTask(some, split_by="label")}})
    trainer.train()
    report = trainer.check()
    assert [(task.rows, task.pool, task.multiplier > 0) for task in report.tasks[1:3]] == [
        (1, "old", True),
        (0, "old", True),
    ]
    assert any(warning.startswith("old/cat, old/green: fewer than 8 rows") for warning in report.warnings)
    assert [bool(task.advice) for task in report.tasks] == [False, True, True, False]
    assert report.pooled[0].rows == 41


def test_a_config_with_no_architectures_and_no_names_has_no_classes(tmp_path):
    toy.CONFIGS["bert"]().save_pretrained(tmp_path)
    assert class_names(ModelSource(str(tmp_path)).config) == []


def test_a_head_made_in_memory_has_its_classes(make, old_classifier):
    model = toy.model_class("bert").from_pretrained(old_classifier("bert"))
    model.config.architectures = ["BertModel"]  # As it is until the model is saved.
    assert make("bert", trainer={"model": model}).model.config.id2label == dict(enumerate(ALL_CLASSES))


def test_a_metric_that_fails_never_costs_a_run(make):
    def binary(predictions, references):
        return [0.0, 1.0][max(references)]

    with pytest.raises(InputError, match="cannot be computed"):
        make("bert", task={"metric": binary})

    def needs_two_classes(predictions, references):
        return 1 / (len(set(references)) - 1)

    report = make("bert", task={"metric": needs_two_classes}).check()
    assert [task.metric for task in report.tasks] == [None] * 4
    assert report.pooled[0].metric.after == pytest.approx(1 / 3)
    assert any("left out where it failed (ZeroDivisionError" in warning for warning in report.warnings)
