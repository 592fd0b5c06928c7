"""The preconditioner, against dense matrices and an explicit reparametrisation."""

import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from torch.testing import assert_close

from retention_trainer import InputError, RetentionMixin
from retention_trainer.training.preconditioner import Preconditioner, Shrinking
from retention_trainer.training.sketches import RANK, Sketch

from .. import tiny

LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}


def inputs(width, count=400):
    """Rows whose variances fall from 100 to 0.01, along random directions."""
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    return torch.randn(count, width, generator=generator) * torch.logspace(1, -1, width) @ rotation


def sketched(rows, rank):
    sketch = Sketch(torch.linalg.qr(torch.randn(rows.shape[1], rank, generator=torch.Generator().manual_seed(1))).Q)
    for part in rows.split(64):
        sketch.add(part)
    return Shrinking.of(sketch)


@pytest.mark.parametrize("noise", [0, 3], ids=["tau is a tenth of the mean", "tau is the median"])
def test_a_sketch_of_full_rank_gives_the_dense_inverse(noise):
    rows = inputs(9) + noise * torch.randn(400, 9, generator=torch.Generator().manual_seed(2))
    covariance = (rows.T @ rows).double().numpy()
    variances = np.linalg.eigvalsh(covariance)
    expected = np.linalg.inv(np.eye(9) + covariance / (np.median(variances) if noise else variances.mean() / 10))
    assert sketched(rows, 9)(torch.eye(9)).numpy() == pytest.approx(expected, abs=2e-3)


def test_a_sketch_of_low_rank_shrinks_the_leading_directions_and_leaves_the_last():
    rows = inputs(64)
    lengths = sketched(rows, 24)(torch.linalg.eigh(rows.T @ rows).eigenvectors.T).norm(dim=1)
    assert lengths[-4:].max() < 0.2 and lengths[:8].min() > 0.95


@pytest.mark.parametrize("rows", [torch.zeros(5, 6), torch.ones(1, 6)], ids=["no input", "one row"])
def test_too_few_inputs_give_finite_numbers_and_leave_the_other_directions(rows):
    other = torch.tensor([[1.0, -1, 0, 0, 0, 0]])
    assert_close(sketched(rows, 4)(other), other, atol=1e-4, rtol=0)


def test_its_steps_are_adams_on_the_reparametrised_weight():
    rows, shrinking = inputs(9), sketched(inputs(9), 9)
    shrinking.scale = 3.0
    torch.manual_seed(0)
    layer, p = torch.nn.Linear(9, 2, bias=False), shrinking(torch.eye(9))
    v, ours = layer.weight.detach().clone().requires_grad_(), Preconditioner({layer: shrinking})
    optimizers = torch.optim.Adam([v], 0.01), torch.optim.Adam(layer.parameters(), 0.01)
    ours.restart([layer])
    with ours.on_gradients():
        for batch in rows.split(50):
            ours.on_step_begin()
            for part in batch.split(25):  # Gradients accumulate.
                (part @ (v @ p).T - part[:, :2]).square().mean().backward()
                (layer(part) - part[:, :2]).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            ours.on_optimizer_step()
    assert_close(layer.weight, v @ p, atol=1e-4, rtol=1e-4)
    layer(rows).sum().backward()
    assert_close(layer.weight.grad[0], rows.sum(0), atol=1e-3, rtol=1e-4, msg="the hooks are gone after the block")


def test_layers_with_one_input_share_their_statistics_and_a_7b_models_take_under_2_gb(make_trainer):
    (trainer := make_trainer(trainer={"peft_config": LoraConfig(**LORA)}, max_steps=1)).train()
    shrinkings = trainer._shaping.preconditioner.shrinkings
    widths = sorted(len(one.directions) for one in set(shrinkings.values()))
    assert len(shrinkings) == 2 * 7 and widths == [48] * 6 + [96] * 2
    # Llama-2-7B, in float32, at the moment when both the sketches and their directions are held.
    assert 2 * 32 * (3 * 4096 + 11008) * RANK * 4 < 2e9


@pytest.mark.outcome
def test_at_an_equal_gain_it_moves_the_old_tasks_less_and_the_adapter_is_an_ordinary_one(make_trainer, tokenizer):
    found = {}
    for setting in ("none", "auto"):
        trainer = make_trainer(setting, {"peft_config": LoraConfig(**LORA)}, **SHORT_RUN, preconditioner=setting)
        trainer.train()
        trainer.save_model()
        found[setting] = trainer.check()
    plain, ours = found.values()
    assert max(task.kl for task in ours.tasks) < 0.7 * max(task.kl for task in plain.tasks)
    assert ours.target.before - ours.target.after > 0.9 * (plain.target.before - plain.target.after)
    loaded, rows = AutoPeftModelForCausalLM.from_pretrained(trainer.args.output_dir), tiny.skill_rows("new")[:8]
    assert_close(tiny.full_loss(loaded, tokenizer, rows), tiny.full_loss(trainer.model, tokenizer, rows))


SHORT_RUN = {"max_steps": 60, "learning_rate": 2e-3, "finish": False, "compared_answers": 0}


def test_a_checkpoint_of_steps_without_it_goes_on_without_it(make_trainer, tmp_path):
    def trained(name, checkpoint=None, **settings):
        settings |= {"save_strategy": "steps", "save_steps": 2, "finish": False}
        (trainer := make_trainer(name, {"peft_config": LoraConfig(**LORA)}, **settings)).train(checkpoint)
        return tiny.weights(trainer.model)

    whole, path = trained("whole", preconditioner="none"), tmp_path / "whole" / "checkpoint-2" / "trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["RetentionTrainer"]["settings"]["preconditioner"]  # As earlier releases have it.
    path.write_text(json.dumps(state))
    assert_close(trained("resumed", str(path.parent)), whole)
    assert not torch.allclose(trained("other"), whole, atol=1e-4)
    with pytest.raises(InputError, match=r"preconditioner \(from auto to none\)"):
        trained("refused", str(tmp_path / "other" / "checkpoint-2"), preconditioner="none")


@pytest.mark.slow
def test_under_the_mixin_it_takes_the_steps_of_retention_trainer(make_trainer, old_model, tmp_path):
    trl = pytest.importorskip("trl")
    rows, protected = tiny.skill_rows("new")[:8], {"old": tiny.unseen_rows("last", 40)}
    shared, own = {"max_steps": 3, "learning_rate": 3e-3, "bf16": False}, {"finish": False, "max_new_tokens": 8}
    parts = {"train_dataset": rows, "protected_datasets": protected, "peft_config": LoraConfig(**LORA)}
    (ours := make_trainer(trainer=parts, **shared | own)).train()
    torch.manual_seed(0)
    host = type("Host", (RetentionMixin, trl.SFTTrainer), {})(
        old_model,
        args=trl.SFTConfig(tmp_path / "host", use_cpu=True, save_strategy="no", disable_tqdm=True, **shared),
        retention_kwargs=own | {"reference_cache_dir": str(tmp_path / "cache")},
        **parts | {"train_dataset": Dataset.from_list(rows), "peft_config": LoraConfig(**LORA)},
    )
    for theirs, weight in zip(host.model.parameters(), make_trainer("start", parts).model.parameters(), strict=True):
        theirs.data.copy_(weight)
    host.train()
    assert len(host._shaping.preconditioner.shrinkings) == 14
    assert_close(tiny.weights(host.model), tiny.weights(ours.model), atol=2e-4, rtol=0)
