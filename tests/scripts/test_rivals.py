"""The benchmark's rivals and statistics, so that a win over them means something."""

import tempfile

import numpy as np
import pytest
import torch
from peft import LoraConfig

from retention_trainer import ProtectedTask, RetentionConfig
from retention_trainer.optim.methods.auto import Auto
from scripts.rivals.kernel_lda import KernelLDA
from scripts.rivals.methods import (
    ABLATIONS,
    FOR_OWN_ANSWERS,
    AlwaysProbes,
    FixedPenalties,
    NoValidationRows,
    UniformDraws,
    variant,
)
from scripts.rivals.results import interval

from .. import tiny

FOR_LANGUAGE_MODELS = (*FOR_OWN_ANSWERS, "no flips", "held to its mistakes", "no preconditioner", "no finish")


def linear_loss(model, rows, _):
    return model(torch.tensor([row["x"] for row in rows]))[:, 0]


def train(tmp_path, method, knob, target, protected, steps):
    """SGD at rate 1 from `w = 0`, where a row's gradient is its `x`."""
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    rows = [{"x": protected, "id": number} for number in range(5)]
    return fit(tmp_path, variant(method, knob), model, linear_loss, [{"x": target}], {"old": rows}, steps)


def fit(tmp_path, chosen, model, row_loss, target, protected, steps, allow=0):
    plain_sgd = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    folders = {"output_dir": tempfile.mkdtemp(dir=tmp_path), "reference_cache_dir": str(tmp_path / "cache")}
    args = RetentionConfig(max_steps=steps, save_strategy="no", use_cpu=True, **folders | plain_sgd | chosen.args)
    tasks = {
        name: rows if isinstance(rows, ProtectedTask) else ProtectedTask(rows, allow=allow)
        for name, rows in protected.items()
    }
    chosen.trainer(model=model, args=args, row_loss=row_loss, train_dataset=target, protected_datasets=tasks).train()
    return model.weight.flatten().tolist()


@pytest.mark.parametrize(
    ("method", "knob", "protected", "weights"),
    [
        ("none", None, [-2.0, 0.0], [-2, -2]),
        ("interpolation", 0.25, [-2.0, 0.0], [-0.5, -0.5]),
        ("EWC", 0.1, [-2.0, 0.0], [-1.6, -2]),  # F = (4, 0), so the second gradient is (1 - 0.4, 1).
        ("A-GEM", 2, [-2.0, 0.0], [0, -2]),
        ("A-GEM", 2, [2.0, 0.0], [-2, -2]),  # Nothing to remove where the gradients agree.
    ],
)
def test_a_rival_takes_the_steps_worked_out_by_hand(tmp_path, method, knob, protected, weights):
    assert train(tmp_path, method, knob, [1.0, 1.0], protected, steps=2) == pytest.approx(weights)


def class_loss(model, rows, _):
    logits, labels = model(torch.tensor([row["x"] for row in rows])), torch.tensor([row["y"] for row in rows])
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none"), logits


def test_each_ablation_and_each_kind_of_replay_trains_differently(tmp_path):
    """One whose hook was no longer called would be its parent under another name."""
    inputs = torch.randn(4, 6, 2, generator=torch.Generator().manual_seed(0)) / 2 + 1
    target, *tasks = ([{"x": x, "y": y} for x in own] for y, own in enumerate(inputs.tolist()))
    protected = {f"class {number}": rows for number, rows in enumerate(tasks)}
    # "always probes" needs hundreds of steps.
    apart = ("always probes", "no MSVR correction", *FOR_LANGUAGE_MODELS)
    runs = [(name, None) for name in ("auto", *ABLATIONS) if name not in apart]
    runs += [(name, 1) for name in ("replay", "anchored replay", "unsoftened anchored replay")]
    # One task holds with ease, so that the multipliers differ.
    uneven, results = protected | {"class 0": ProtectedTask(tasks[0], allow=100, flip_tolerance=0.9)}, {}
    for run in runs:
        torch.manual_seed(0)
        weights = fit(tmp_path, variant(*run), torch.nn.Linear(2, 4), class_loss, target, uneven, steps=4)
        assert [other for other, own in results.items() if np.allclose(own, weights, atol=1e-4)] == [], run
        results[run] = weights

    # The correction shows only while an estimate is just over its tolerance: further out, the error is clipped.
    def gentle_loss(*arguments):
        losses, logits = class_loss(*arguments)
        return losses / 50, logits

    ends = set()
    for name in ("auto", "no MSVR correction"):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 4)
        ends.add(tuple(fit(tmp_path, variant(name, None), model, gentle_loss, target, protected, 4, allow=-0.055)))
    assert len(ends) == 2


def test_each_ablation_for_written_answers_trains_differently(make_trainer):
    given = [row | {"completion": "red"} for row in tiny.unseen_rows("last", 10)]  # Mostly not the old model's.
    protected = {"own": ProtectedTask(tiny.unseen_rows("first", 10), answers="model")}
    protected["given"] = given
    protected["loose"] = ProtectedTask(tiny.unseen_rows("first")[20:40], tolerance=100)  # Only flips strain this one.
    results = {}
    for name in ("auto", *FOR_LANGUAGE_MODELS):
        parts = {"protected_datasets": protected, "peft_config": LoraConfig(r=4, target_modules="all-linear")}
        trainer = make_trainer(name, parts, learning_rate=6e-2, max_steps=8, **variant(name, None).args)
        trainer.train()
        assert results.setdefault(tuple(tiny.weights(trainer.model).tolist()), name) == name


def test_always_probes_goes_on_when_auto_has_settled():
    auto, always = (kind(start=torch.zeros(2), width=torch.ones(2)) for kind in (Auto, AlwaysProbes))
    assert (auto.probes_at(step=1001, probes_made=1000), always.probes_at(step=1001, probes_made=1000)) == (
        False,
        True,
    )


def test_without_validation_rows_a_probe_reads_only_rows_that_were_trained_on():
    rule = NoValidationRows(start=torch.zeros(2), width=torch.ones(2))
    assert {rule.probe_row(0, draw, rows=10, rows_replayed=3) for draw in range(50)} == {0, 1, 2}


def test_uniform_draws_keep_the_multipliers_weights():
    rule = UniformDraws(start=torch.zeros(2), width=torch.ones(2))
    rule.rho = torch.tensor([0.2, 2.0])
    tasks, weights = rule.draws(step=0, batch_size=8)
    assert tasks.bincount().tolist() == [4, 4]
    assert tasks.bincount(weights).tolist() == pytest.approx([0.17, 1.7])


def test_fixed_penalties_track_and_do_not_adapt():
    rule = FixedPenalties(start=torch.zeros(2), width=torch.ones(2))
    rule.update(torch.tensor([0]), torch.ones(1), torch.ones(1))
    assert (rule.estimates.tolist(), rule.rho.tolist()) == (pytest.approx([0.3, 0]), [0.5, 0.5])


def test_kernel_lda_separates_what_no_line_can():
    torch.manual_seed(0)
    inputs = torch.randn(400, 2)
    labels = (inputs.prod(1) > 0).long()
    head = KernelLDA(inputs[:300], labels[:300], classes=2, width=1)
    assert (head(inputs[300:]).argmax(1) == labels[300:]).float().mean() > 0.9
    # Its features' mean product is the kernel: unit vectors at a right angle are sqrt(2) apart.
    one, other = head.features(torch.eye(2))
    assert [(one * one).mean(), (one * other).mean()] == pytest.approx([1, np.exp(-1)], abs=0.05)


def test_three_seeds_get_students_interval():
    assert interval(np.array([1.0, 2.0, 3.0])) == pytest.approx((2, 4.303 / np.sqrt(3)), abs=1e-3)
