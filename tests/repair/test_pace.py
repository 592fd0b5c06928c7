"""A repair's rate and pull, against numbers worked out by hand."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerState

from retention_trainer.finishing.share import beside_old_weights
from retention_trainer.repairing import pace


def layer(value):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    torch.nn.init.constant_(model[0].weight, value)
    return model


def adapted(value):
    model = get_peft_model(layer(1), LoraConfig(r=1, target_modules=["0"], init_lora_weights="gaussian"))
    for name, weight in model.named_parameters():
        if "lora" in name:
            torch.nn.init.constant_(weight, value if "lora_B" in name else 7)
    return model


@pytest.mark.parametrize(
    ("tuned", "old", "change"),
    [(layer(4), layer(1), 3), (adapted(6), layer(1), 6), (adapted(6), adapted(2), (4**2 / 2) ** 0.5)],
    ids=["all weights", "a new adapter", "an adapter that was trained further"],
)
def test_the_rate_is_a_thirtieth_of_the_change(tuned, old, change):
    assert pace.learning_rate(beside_old_weights(tuned, old)) == pytest.approx(change / 30)


@pytest.mark.parametrize(("step", "expected"), [(0, 100), (20, 97), (40, 98.5)])
def test_the_pull_fades(step, expected):
    weight = torch.tensor(100.0)
    callback = pace.Pace(None, chooses_rate=False)
    callback.pulled = [(weight, torch.tensor(0.0))]
    callback.on_optimizer_step(None, TrainerState(global_step=step))
    assert weight.item() == pytest.approx(expected)
