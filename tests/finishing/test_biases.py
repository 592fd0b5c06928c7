import pytest
import torch
from transformers import TrainerCallback

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.finishing.biases import bias_shifts

from .. import tiny_classifiers as toy


def leads(logits, labels):
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


@pytest.mark.parametrize("gained", [0.0, 1.5])
def test_what_a_class_without_rows_has_gained_in_bias_is_given_to_the_others(gained):
    labels = torch.arange(3).repeat(400)
    old = torch.randn(1200, 4, generator=torch.Generator().manual_seed(0)) + 1.5 * torch.eye(4)[labels]
    shifts = bias_shifts(old + gained * torch.eye(4)[3], labels, leads(old, labels), torch.full((1200,), 9.0))
    assert shifts.tolist() == pytest.approx([gained, gained, gained, 0], abs=0.1)


def test_a_run_that_tips_one_class_over_the_others_ends_with_fitted_biases(old_classifier, make_config):
    class Tip(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.classifier.bias.data[0] += 12

    target, *others = toy.OLD_CLASSES

    def report(name, **settings):
        trainer = RetentionTrainer(
            old_classifier("vit"),
            make_config(name, max_steps=1, learning_rate=1e-6, **settings),
            train_dataset=toy.rows("vit", [target], 100, 16),
            protected_datasets={"old": ProtectedTask(toy.rows("vit", others, 200, 120), split_by="label")},
            callbacks=[Tip()],
        )
        trainer.train()
        return trainer.check()

    assert report("last", finish=False).verdict == "forgot"
    found = report("finished")
    assert found.verdict == "kept" and [(one.biases, one.holds) for one in found.finish[:2]] == [(0, 0), (1, 1)]
