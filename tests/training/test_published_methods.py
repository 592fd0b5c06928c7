"""The trainer's published methods and its diagnostics, against `optim`'s solvers and gradients of full losses."""

import copy

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from retention_trainer import InputError, Report
from retention_trainer.optim import Problem, make_solver

from .. import tiny
from .test_step import TARGET, gradient, task

ROWS = [tiny.unseen_rows(skill, 1) for skill in tiny.OLD_SKILLS]
PARTS = {"train_dataset": TARGET, "protected_datasets": {str(k): task(rows) for k, rows in enumerate(ROWS)}}


@pytest.mark.parametrize(
    ("method", "penalty"), [("sox", None), ("sox", "smoothed_hinge"), ("sonx", None), ("alexr2", None)]
)
def test_the_trainer_takes_the_solvers_steps(make_trainer, old_model, tokenizer, method, penalty):
    model = AutoModelForCausalLM.from_pretrained(old_model)
    old = [tiny.full_loss(model, tokenizer, rows).item() for rows in ROWS]
    # The margin keeps a hinge from turning on rounding at the first step.
    problem = Problem(
        lambda _: tiny.full_loss(model, tokenizer, TARGET),
        lambda index, _: torch.stack([tiny.full_loss(model, tokenizer, ROWS[k]) - old[k] + 0.001 for k in index]),
        count=3,
    )
    settings = {"rho": 2.0} | ({"penalty": penalty} if penalty else {})
    optimizer, inner = torch.optim.SGD(model.parameters(), lr=0.02), {}
    if method == "alexr2":  # The trainer's Adam reads `w - x`, and this one `mu` times that.
        optimizer, inner = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-15), {"inner_lr": 0.02, "mu": 0.01}
    solver = make_solver(method, problem, optimizer, block_size=2, seed=42, **settings | inner)
    for _ in range(8):
        solver.step()
    solver.finish()

    protected = {str(k): task(rows, allow=-0.001) for k, rows in enumerate(ROWS)}
    settings |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "tasks_per_step": 2}
    settings |= {"step_size": 0.02, "learning_rate": 0.02 if method == "sox" else 1e-3, "max_steps": 8}
    trainer = make_trainer(trainer=PARTS | {"protected_datasets": protected}, method=method, **settings)
    start = tiny.weights(trainer.model)
    trainer.train()
    assert (tiny.weights(trainer.model) - tiny.weights(model)).norm() < 0.02 * (tiny.weights(model) - start).norm()
    assert_close(trainer._protection.step.method.estimates.float(), solver.estimates, atol=1e-4, rtol=0.01)


@pytest.mark.outcome
def test_their_defaults_learn_with_lora_and_keep_what_plain_training_loses(make_trainer):
    gains, worst = {}, {}
    for method in ("none", "sox", "sonx", "alexr2"):
        lora = {"peft_config": LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")}
        trainer = make_trainer(method, lora, method=method, max_steps=80, learning_rate=1e-2, compared_answers=0)
        trainer.train()
        report = trainer.check()
        gains[method], worst[method] = report.target.before - report.target.after, max(t.change for t in report.tasks)
    plain = gains.pop("none")
    assert worst.pop("none") > 1 and max(worst.values()) < 0.15, worst
    assert min(gains.values()) > 0.6 * plain, gains


def test_sonx_decays_weights_as_adamw_would(make_trainer):
    settings = {"method": "sonx", "max_steps": 1, "learning_rate": 0.01, "compared_answers": 0}
    plain, decayed = (make_trainer(str(decay), PARTS, weight_decay=decay, **settings) for decay in (0.0, 0.5))
    old = plain.model.lm_head.weight.detach().clone()
    for trainer in (plain, decayed):
        trainer.train()
    assert_close(plain.model.lm_head.weight - decayed.model.lm_head.weight, 0.005 * old)


def test_alexr2_refuses_another_optimizer(make_trainer):
    with pytest.raises(InputError, match="alexr2 brings its own"):
        make_trainer(trainer={"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}, method="alexr2")


def test_the_reports_diagnostics_are_those_of_the_full_losses(make_trainer, tokenizer, tmp_path):
    trainer = make_trainer(trainer=PARTS, method="sox", rho=1, diagnostics=True, compared_answers=0)
    old = copy.deepcopy(trainer.model)
    trainer.train()
    model, trained = trainer.model, tiny.weights(trainer.model)
    report = trainer.check()
    assert torch.equal(tiny.weights(model), trained) and Report.load(tmp_path / "run" / "retention.json") == report

    multipliers = torch.tensor([task.mean_multiplier for task in report.tasks])
    g = torch.stack([tiny.full_loss(model, tokenizer, rows) - tiny.full_loss(old, tokenizer, rows) for rows in ROWS])
    jacobian = torch.stack([gradient(tiny.full_loss(model, tokenizer, rows), model) for rows in ROWS])
    lagrangian = gradient(tiny.full_loss(model, tokenizer, TARGET), model) + multipliers @ jacobian
    expected = [lagrangian.norm(), g.max(), (multipliers * g).abs().max(), 0]
    assert list(vars(report.diagnostics.kkt).values()) == pytest.approx(torch.tensor(expected).tolist(), rel=1e-3)
    assert report.diagnostics.regularity == pytest.approx(torch.linalg.svdvals(jacobian)[-1].item(), rel=0.02)
    assert 0 < report.diagnostics.nearly_kkt.stationarity < report.diagnostics.kkt.stationarity
    for text in (" ".join(str(report).split()), (tmp_path / "run" / "retention.html").read_text()):
        assert f"stationarity {lagrangian.norm():.3g}" in text
