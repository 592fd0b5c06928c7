import pytest
import torch
from transformers import AutoModelForCausalLM

from retention_trainer.modeling.modes import eval_mode


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.jit.script], ids=["plain", "TorchScript"])
def test_dropout_is_off_inside_the_block_and_on_again_after_it(wrap):
    model, ones = torch.nn.Sequential(wrap(torch.nn.Dropout(1.0))), torch.ones(4)
    with eval_mode(model):
        assert model(ones).all()
    assert not model(ones).any()


def test_a_pass_with_gradients_keeps_the_kernels_that_have_them(old_model):
    mode, model = pytest.importorskip("kernels").Mode, AutoModelForCausalLM.from_pretrained(old_model)
    if getattr(model, "kernels_mode", None) is None:
        pytest.skip("this version of Transformers does not choose kernels by the mode")
    with eval_mode(model):
        with torch.no_grad(), eval_mode(model):
            assert model.kernels_mode == mode.INFERENCE
        assert model.kernels_mode == mode.TRAINING and not model.training
    assert model.kernels_mode == mode.INFERENCE
