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
    trainer, seen = run("auto", 1, SETTINGS | {"finish": False})
    assert trainer.state.best_model_checkpoint is None
    assert torch.equal(tiny.weights(trainer.model), seen[4])
    assert any("cannot be the best one" in warning for warning in trainer.check().warnings)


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
    arguments["eval_dataset"] = tiny.unseen_rows("new")[20:40]
    trainer = make_trainer(trainer=arguments, learning_rate=0, **SETTINGS | {"max_steps": 2, "finish": False})
    trainer.train()
    assert any("at step 2, so that checkpoint cannot" in warning for warning in trainer.check().warnings)


def test_a_method_that_stores_no_distributions_can_hold_own_answers(make_trainer):
    parts = {"protected_datasets": {"own": ProtectedTask(tiny.unseen_rows("first", 40), answers="model")}}
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    parts["eval_dataset"] = tiny.skill_rows("new")[300:304]
    trainer = make_trainer("run", parts, method="replay", learning_rate=1e-9, load_best_model_at_end=True, **settings)
    trainer.train()
    assert trainer.state.best_model_checkpoint is not None
