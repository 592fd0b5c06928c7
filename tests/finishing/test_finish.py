"""What a run saves when its last weights do not hold."""

from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

from retention_trainer import ProtectedTask, Report, RetentionTrainer
from retention_trainer.evaluation.criteria.flips import FlippedRows
from retention_trainer.finishing.finish import _best
from retention_trainer.report.results import Candidate
from retention_trainer.tasks.task import Task

from .. import tiny
from .. import tiny_classifiers as toy


class Swap(TrainerCallback):
    """Ends the last step on the weights of a model that has learnt the target and lost the old skills."""

    def __init__(self, folder):
        self.weights = AutoModelForCausalLM.from_pretrained(folder).state_dict()

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == state.max_steps:
            model.load_state_dict(self.weights)


@pytest.fixture
def swapped(make_trainer, tuned_model):
    def train(name="run", rows=tiny.unseen_rows("last", 250), **settings):  # noqa: B008
        parts = {"callbacks": [Swap(tuned_model(False))], "protected_datasets": {"last": rows}}
        (trainer := make_trainer(name, parts, max_steps=1, compared_answers=0, **settings)).train()
        return trainer

    return train


def test_the_largest_share_that_holds_is_saved_and_reported(swapped, old_model, tuned_model, tokenizer, tmp_path):
    old, tuned = (tiny.weights(AutoModelForCausalLM.from_pretrained(one)) for one in (old_model, tuned_model(False)))
    (trainer := swapped()).save_model()
    *failed, saved = (report := trainer.check()).finish
    assert failed[0].share == 1 and all(one.strain > 1 and not one.is_saved for one in failed)
    assert saved.is_saved and saved.strain <= 1 and saved.target_loss > failed[0].target_loss
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert_close(tiny.weights(model), old + saved.share * (tuned - old))
    assert report.verdict != "forgot"
    assert Report.load(tmp_path / "run" / "retention.json").finish == report.finish
    for text in (str(report), *((tmp_path / "run" / name).read_text() for name in ("retention.html", "README.md"))):
        assert f"Saved instead: {saved.share:.0%} of the change" in " ".join(text.replace("\\", "").split())
        assert f"{failed[0].strain:.2f}x" in text

    unfinished = swapped("unfinished", finish=False)
    assert torch.equal(tiny.weights(unfinished.model), tuned)
    assert (unfinished.check().verdict, unfinished.check().finish) == ("forgot", [])


def test_a_looser_tolerance_buys_a_larger_share(swapped):
    loose = ProtectedTask(tiny.unseen_rows("last", 250), tolerance=2, flip_tolerance=0.9)
    strict, wide = (one._shaping.finish.tried[-1].share for one in (swapped(), swapped("loose", loose)))
    assert strict < wide


def test_held_out_rows_have_no_say(swapped):
    rows = tiny.unseen_rows("last", 200)
    # The tuned model has learnt the first of these, so by them it would hold.
    evals = tiny.unseen_rows("new")[40:60], tiny.unseen_rows("last")[-20:]
    first, second = (swapped(str(number), ProtectedTask(rows, eval=own)) for number, own in enumerate(evals))
    assert first._shaping.finish.tried == second._shaping.finish.tried != []


def test_weights_that_hold_are_left_as_they_are(make_trainer):
    (finished := make_trainer(learning_rate=1e-5)).train()
    (unfinished := make_trainer("unfinished", learning_rate=1e-5, finish=False)).train()
    assert torch.equal(tiny.weights(finished.model), tiny.weights(unfinished.model))
    assert finished.check().finish == []


def test_a_share_of_a_new_adapter_scales_its_product(make_trainer):
    def products(name, **settings):
        parts = {"peft_config": LoraConfig(r=4, lora_alpha=64, target_modules=["down_proj"])}
        (trainer := make_trainer(name, parts, learning_rate=0.03, **settings)).train()
        layers = (layer.mlp.down_proj for layer in trainer.model.base_model.model.model.layers)
        return torch.stack([layer.get_delta_weight("default") for layer in layers]), trainer._shaping.finish.tried

    (whole, _), (part, tried) = products("whole", finish=False), products("part")
    (share,) = (one.share for one in tried if one.is_saved)
    assert share < 1
    assert_close(part, share * whole)


def test_a_resumed_run_and_one_from_model_init_end_on_the_same_weights(
    make_trainer, make_config, old_model, tokenizer, tmp_path
):
    settings = {"learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}
    (whole := make_trainer("whole", **settings)).train()
    assert any(one.is_saved and one.share < 1 for one in whole._shaping.finish.tried)
    (resumed := make_trainer("resumed", **settings)).train(str(tmp_path / "whole" / "checkpoint-2"))
    made = RetentionTrainer(
        model_init=lambda: AutoModelForCausalLM.from_pretrained(old_model),
        args=make_config("made", **settings),
        processing_class=tokenizer,
        train_dataset=tiny.skill_rows("new")[:256],
        protected_datasets={skill: tiny.unseen_rows(skill, 40) for skill in tiny.OLD_SKILLS},
    )
    made.train()
    for other in (resumed, made):
        assert_close(tiny.weights(other.model), tiny.weights(whole.model))


@pytest.mark.parametrize(("kind", "is_whole"), [("labels", True), ("tagger", False)])
def test_a_share_leaves_new_labels_whole_unless_they_take_from_old_ones(make_of_kind, kind, is_whole):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            before.append(model.classifier.bias.detach().clone())
            model.classifier.bias.data[[0, -1]] += torch.tensor([-3.0, 20.0])

    before = []
    (trainer := make_of_kind(kind, trainer={"callbacks": [Spoil()]}, max_steps=1, learning_rate=1e-9)).train()
    (share,) = (one.share for one in trainer._shaping.finish.tried if one.is_saved)
    moved = (trainer.model.classifier.bias - before[0]).tolist()
    assert share < 1 and moved[0] == pytest.approx(-3 * share, abs=0.01)
    assert moved[-1] == pytest.approx(20 if is_whole else 20 * share, abs=1.1)


@pytest.mark.parametrize(("rows", "flipped", "strain"), [(40, 1, 7.44), (100, 1, 0), (100, 2, 3.02), (300, 2, 1.0)])
def test_one_flipped_row_is_overlooked_among_enough(rows, flipped, strain):
    # With p = (flipped - 1) / (rows - 1), or flipped / rows under 50 rows: (p + 2 sqrt(p (1 - p) / n)) / 0.01.
    measured = [SimpleNamespace(group=number, is_sure=number < flipped) for number in range(rows)]
    evidence = SimpleNamespace(task=Task("t", own_answers=True, family="t"), measured={"flips": measured})
    assert FlippedRows().strain(evidence) == pytest.approx(strain, abs=0.01)


def test_a_classifiers_large_task_lends_replay_rows_to_validation(old_classifier, make_config):
    rows = toy.rows("bert", toy.OLD_CLASSES[:1], 100, 50)
    task = ProtectedTask(rows[5:], watch=rows[:5], eval=toy.rows("bert", toy.OLD_CLASSES[:1], 300, 4))
    args, target = make_config(max_steps=10), toy.rows("bert", toy.NEW_CLASSES, 0, 8)
    (trainer := RetentionTrainer(old_classifier("bert"), args, None, target, protected_datasets={"old": task})).train()
    (one,) = trainer._protection.step.constraints
    total = len(one.task.replay) + len(one.task.validation)
    assert len(one.probe_rows) == total // 5 > len(one.task.validation)
    replayed, probed = ({tuple(row.input_ids) for row in own} for own in (one.replay_rows, one.probe_rows))
    assert len(replayed | probed) == total and not replayed & probed


@pytest.mark.parametrize(
    ("strains", "share"),
    [
        ([2.11, 2.108, 2.106], 1),
        ([4, 2.1, 2], 0.5),
        ([1.05, 1, 0.2], 0.5),
        ([None, 3, None], 0.5),
        ([None] * 3, 1),
        ([21.5, 20.9, 20], 0.5),
    ],
)
def test_a_share_is_given_up_only_for_what_it_buys(strains, share):
    pairs = zip((1, 0.5, 0.1), strains, strict=True)
    assert _best([Candidate(share=own, biases=False, strain=strain, task="t") for own, strain in pairs]).share == share
