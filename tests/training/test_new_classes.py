"""A grown head learns at an ordinary rate."""

import pytest
import torch
from peft import LoraConfig

from retention_trainer import RetentionTrainer

from .. import tiny_classifiers as toy

ORDINARY = {"learning_rate": 5e-5, "max_steps": -1, "num_train_epochs": 3}


def adapter(lora):
    return {"peft_config": LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")} if lora else {}


@pytest.mark.outcome
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize("kind", ["classifier", "tagger"])
def test_new_classes_are_learnt_where_plain_fine_tuning_learns_none(
    kind, lora, make_of_kind, old_classifier, make_config
):
    def report(method):
        if kind == "classifier":
            new, held_out = (toy.rows("vit", toy.NEW_CLASSES, start, 40) for start in (100, 200))
            parts = {"protected_datasets": {"old": toy.rows("vit", toy.OLD_CLASSES, 100, 80)}} | adapter(lora)
            args = make_config(method, method=method, **ORDINARY)
            trainer = RetentionTrainer(old_classifier("vit"), args, None, new, held_out, **parts)
        else:
            trainer = make_of_kind(kind, method, adapter(lora), method=method, **ORDINARY)
        trainer.train()
        return trainer.check()

    plain, ours = report("none"), report("auto")
    assert plain.target.metric.after < 0.1 and ours.target.metric.after > 0.6 and ours.verdict != "forgot"


@pytest.mark.parametrize("kind", ["tagger", "labels", "detector"])
def test_one_step_moves_a_new_class_by_about_one_logit_and_an_old_one_by_at_most_the_rate(kind, make_of_kind):
    trainer, sizes = make_of_kind(kind, max_steps=1, learning_rate=5e-5, max_grad_norm=0, finish=False), []
    head = trainer._objective.head
    layer, count = head.class_layers(trainer.model)[0][1], head.old_class_count
    before = layer.weight.detach().clone()
    layer.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].detach().abs().sum(-1).mean()))
    trainer.train()
    moved = (layer.weight - before).abs().amax(1).detach()  # Adam's first step is the rate times the gradient's sign.
    is_new = (torch.arange(len(moved)) >= count) & (torch.arange(len(moved)) < len(head.class_names))
    assert 0 < moved[~is_new].min() <= moved[~is_new].max() < 5.5e-5  # It is less where the gradient is next to 0.
    assert (moved[is_new] * sizes[-1]).tolist() == pytest.approx([1] * int(is_new.sum()), rel=0.3)


def test_a_rate_of_zero_moves_no_class(make_of_kind):
    before = (trainer := make_of_kind("tagger", max_steps=1, learning_rate=0)).model.classifier.weight.clone()
    trainer.train()
    assert torch.equal(trainer.model.classifier.weight, before)
