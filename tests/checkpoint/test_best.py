import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from retention_trainer import ProtectedTask

from .. import tiny

SETTINGS = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 4}
SETTINGS |= {"load_best_model_at_end": True, "save_total_limit": 1}


class Overfit(TrainerCallback):
    """From a given step on, swap in weights that are far better on the target and have lost the old skills."""

    def __init__(self, weights, step):
        self.weights, self.step, self.seen = weights, step, {}

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step >= self.step:
            model.load_state_dict(self.weights)
        self.seen[state.global_step] = tiny.weights(model)


@pytest.fixture
def run(make_trainer, trained_once, old_model):
    def fine_tune(folder):
        model = AutoModelForCausalLM.from_pretrained(old_model)
        tiny.stock_trainer(model, tiny.skill_rows("new")[:256], folder, max_steps=30, learning_rate=3e-3).train()
        model.save_pretrained(folder)

    plain = AutoModelForCausalLM.from_pretrained(trained_once("overfit", fine_tune))

    def run(method, step, settings=SETTINGS, **arguments):
        callback = Overfit(plain.state_dict(), step)
        arguments |= {"callbacks": [callback], "eval_dataset": tiny.unseen_rows("new")[20:40]}
        trainer = make_trainer(method, arguments, method=method, learning_rate=1e-4, compared_answers=0, **settings)
        trainer.train()
        return trainer, callback.seen

    return run


def test_the_best_checkpoint_is_the_best_that_holds_and_is_never_rotated_away(run, tmp_path):
    assert run("none", 3)[0].state.best_global_step == 3
    trainer, seen = run("auto", 3)
    assert [path.name for path in (tmp_path / "auto").glob("checkpoint-*")] == ["checkpoint-2"]
    assert torch.equal(tiny.weights(trainer.model), seen[2])


def test_when_no_checkpoint_holds_the_last_model_stays_and_the_run_says_so(run):
    trainer, seen = run("auto", 1)
    assert trainer.state.best_model_checkpoint is None
    assert torch.equal(tiny.weights(trainer.model), seen[4])
    assert any("cannot be the best one" in warning for warning in trainer.check().warnings)


@pytest.mark.parametrize(("step", "told"), [(3, True), (1, False), (9, False)], ids=["late", "always", "never"])
def test_the_user_is_told_of_an_earlier_checkpoint_only_if_it_holds_and_the_last_does_not(run, step, told):
    trainer, _ = run("auto", step, {"save_strategy": "steps", "save_steps": 1})
    warnings = [warning for warning in trainer.check().warnings if "holds every task" in warning]
    assert ["checkpoint-2 holds" in warning for warning in warnings] == [True] * told


def test_held_out_rows_have_no_say_in_which_checkpoint_holds(run):
    # Plain training has learnt these rows, so by them the overfitted weights would hold.
    tasks = {"t": ProtectedTask(tiny.unseen_rows("last", 40), eval=tiny.unseen_rows("new")[40:60])}
    trainer, _ = run("auto", 3, protected_datasets=tasks)
    assert trainer.state.best_global_step == 2


def test_weights_that_are_only_surer_of_their_own_answers_do_not_hold(make_trainer, old_model):
    surer = AutoModelForCausalLM.from_pretrained(old_model)
    surer.lm_head.weight.data *= 20
    tasks = {"t": ProtectedTask(tiny.unseen_rows("last", 40), answers="model")}
    arguments = {"callbacks": [Overfit(surer.state_dict(), 2)], "protected_datasets": tasks}
    trainer = make_trainer(trainer=arguments, learning_rate=0, save_strategy="steps", save_steps=1, max_steps=2)
    trainer.train()
    report = trainer.check()
    assert report.tasks[0].change < 0 and any("checkpoint-1 holds" in warning for warning in report.warnings)
