import pytest
import torch

from retention_trainer.modeling.modes import eval_mode


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.jit.script], ids=["plain", "TorchScript"])
def test_dropout_is_off_inside_the_block_and_on_again_after_it(wrap):
    model, ones = torch.nn.Sequential(wrap(torch.nn.Dropout(1.0))), torch.ones(4)
    with eval_mode(model):
        assert model(ones).all()
    assert not model(ones).any()
