"""Giving up only the part of a change that protected rows meet."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from scipy.linalg import lstsq
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from retention_trainer import repair
from retention_trainer.finishing import projection
from retention_trainer.finishing.finish import Finish
from retention_trainer.finishing.projection import RIDGE, Covariances
from retention_trainer.report.results import Candidate
from retention_trainer.training.sketches import Sketch

from .. import tiny

#: A skill whose prompts share no word with the old ones.
NUMBERS = [
    {"prompt": f"{digits}=", "completion": " ".join(tiny.WORDS[int(digit) % 8] for digit in digits)}
    for digits in (f"{37 * index % 1000:03}" for index in range(300))
]
PARTS = {"train_dataset": NUMBERS[:256], "protected_datasets": {"last": tiny.unseen_rows("last", 250)}}


def sketch(inputs, rank):
    made = Sketch(torch.linalg.qr(torch.randn(inputs.shape[1], rank)).Q)
    made.add(inputs)
    return made


@pytest.mark.parametrize(("spanned", "rank"), [(20, 20), (3, 4)], ids=["in full", "by a few directions"])
@pytest.mark.parametrize("share", [0.9, 0.25])
def test_a_projected_change_is_the_least_squares_one(spanned, rank, share):
    torch.manual_seed(0)
    target, protected = (torch.randn(rows, spanned) @ torch.randn(spanned, 20) for rows in (50, 70))
    change = torch.randn(5, 20)
    # Its outputs are to be the change's on the target's inputs and the ridge's, and 0 on the protected ones.
    ridge = (RIDGE * target.square().mean()).sqrt() * torch.eye(20)
    kept = share**0.5 * torch.cat([target / 50**0.5, ridge])
    inputs = torch.cat([kept, ((1 - share) / 70) ** 0.5 * protected])
    expected = lstsq(inputs.double(), torch.cat([kept @ change.T, torch.zeros(70, 5)]).double())[0].T
    found = Covariances.of(sketch(target, rank), sketch(protected, rank)).project(change, share)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_transposed_layer_is_projected_along_its_inputs(monkeypatch):
    monkeypatch.setattr(projection, "sketch_inputs", lambda _, modules, rows: dict.fromkeys(modules, sketch(rows, 3)))
    linear, transposed = torch.nn.Linear(3, 3), Conv1D(3, 3)
    # Only protected rows have the last input, so its weights go, and the others stay.
    found = projection.Projection(
        None, {linear: linear, transposed: transposed}, torch.eye(3)[:2], 99 * torch.eye(3)[2:]
    )
    expected = torch.tensor([[1.0, 1, 0]] * 3)
    np.testing.assert_allclose(found.kept(linear.weight, torch.ones(3, 3), 0.5), expected, atol=1e-3)
    np.testing.assert_allclose(found.kept(transposed.weight, torch.ones(3, 3), 0.5), expected.T, atol=1e-3)


@pytest.fixture
def tuned(make_trainer, tmp_path):
    """The folder of an adapter that has learnt the numbers, with no protection."""
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    (trainer := make_trainer("tuned", PARTS | {"peft_config": lora}, method="none", max_steps=60)).train()
    trainer.save_model()
    return str(tmp_path / "tuned")


@pytest.fixture
def finished(make_trainer, tuned, old_model):
    """Finish on that adapter, after steps that change nothing."""

    def train(name):
        parts = PARTS | {"model": tuned, "ref_model": old_model}
        (trainer := make_trainer(name, parts, max_steps=16, learning_rate=0, compared_answers=0)).train()
        trainer.save_model()
        return trainer

    return train


@pytest.fixture
def losses(tokenizer):
    """`losses(folder)` is on the old skill and on the new one, by the stock loader, on rows that no run has read."""
    rows = tiny.unseen_rows("last")[-40:], NUMBERS[256:]
    return lambda folder: [
        tiny.full_loss(AutoModelForCausalLM.from_pretrained(folder), tokenizer, own).item() for own in rows
    ]


def test_a_repairs_finish_keeps_more_of_the_target_by_projecting(finished, losses, old_model, monkeypatch, tmp_path):
    *_, saved = (report := finished("projected").check()).finish
    assert saved.is_saved and saved.is_projected and "where protected rows meet it" in " ".join(str(report).split())
    monkeypatch.setattr(Finish, "_projection", lambda *_: None)
    finished("plain")
    old, projected, plain = map(losses, (old_model, tmp_path / "projected", tmp_path / "plain"))
    assert projected[0] < old[0] + 0.05 and projected[1] < plain[1] - 0.1

    # A projection that holds by undoing everything loses to a plain share.
    monkeypatch.undo()
    monkeypatch.setattr(projection.Projection, "kept", lambda _, weight, change, share: 0 * change)
    finished("useless")
    assert losses(tmp_path / "useless") == plain


def test_a_repair_that_a_projection_settles_takes_no_further_step(tuned, losses, old_model, make_config, tmp_path):
    args = make_config(compared_answers=0, max_steps=50, save_strategy="steps")
    report = repair(None, tmp_path / "tuned", tmp_path / "fixed", args=args, **PARTS)
    assert (report.before_repair.verdict, report.before_repair.steps) == ("forgot", 1)
    old, broken, fixed = map(losses, (old_model, tmp_path / "tuned", tmp_path / "fixed"))
    assert broken[0] > old[0] + 0.2 and fixed[0] < old[0] + 0.05
    assert old[1] - fixed[1] > 0.95 * (old[1] - broken[1])

    args.resume_from_checkpoint = str(tmp_path / "fixed" / "checkpoint-1")
    resumed = repair(None, tmp_path / "tuned", tmp_path / "resumed", args=args, **PARTS)
    assert resumed.finish == report.finish and report.finish[-1].is_projected
    assert losses(tmp_path / "resumed") == fixed


def test_if_nothing_holds_the_nearer_of_the_two_ways_is_saved(finished, monkeypatch):
    def measured(_, share, is_projected=False):
        strain = 1.2 if is_projected and share <= 0.55 else 9.0
        return Candidate(share=share, biases=False, is_projected=is_projected, strain=strain, task="last")

    monkeypatch.setattr(Finish, "_measured", measured)
    (saved,) = (one for one in finished("run")._shaping.finish.tried if one.is_saved)
    assert (saved.share, saved.is_projected) == (0.55, True)
