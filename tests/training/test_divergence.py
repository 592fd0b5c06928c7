import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from retention_trainer import InputError


class Poison(TrainerCallback):
    """Makes one gradient of step 5 NaN, while the loss stays finite."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 4:
            model.lm_head.weight.grad[0, 0] = torch.nan


@pytest.mark.parametrize("method", ["auto", "none"])
def test_a_run_stops_at_the_step_that_breaks_its_weights_and_keeps_a_finite_checkpoint(make_trainer, tmp_path, method):
    settings = {"max_steps": 9, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "method": method}
    with pytest.raises(InputError, match=r"step 5 made some weights NaN .* are in \S+checkpoint-4\. "):
        make_trainer(trainer={"callbacks": [Poison()]}, **settings).train()
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-4"]
    assert all(one.isfinite().all() for one in load_file(tmp_path / "run/checkpoint-4/model.safetensors").values())


def test_weights_whose_norm_overflows_are_still_finite(make_trainer):
    trainer = make_trainer(max_steps=1, method="none")
    trainer.model.register_parameter("large", torch.nn.Parameter(torch.full((4,), 3e38)))
    assert trainer.train().global_step == 1


def test_a_weight_that_was_never_finite_is_not_blamed_on_a_step(make_trainer):
    trainer = make_trainer(trainer={"callbacks": [Poison()]}, max_steps=9, method="none")
    trainer.model.register_parameter("mask", torch.nn.Parameter(torch.tensor([0, -torch.inf])))
    with pytest.raises(InputError, match="step 5 made"):
        trainer.train()
