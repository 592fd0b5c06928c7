"""The fit of a classifier's last layer, before and after a stage's steps."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
import yaml
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch.testing import assert_close

from retention_trainer import Report
from retention_trainer.cli import main
from retention_trainer.training import regression
from retention_trainer.training.regression import Features, Weights, logistic_regression

from .. import tiny
from .. import tiny_classifiers as toy
from ..objectives.classification.test_classification import reload


def problem(has_bias=True):
    """Classes 0, 1 and 3 have rows, and not equally many. Class 2 has none."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0] * 10 + [1] * 40 + [3] * 20)
    values = torch.randn(4, 3, generator=generator)[labels] + torch.randn(70, 3, generator=generator)
    start = Weights(torch.randn(4, 3, generator=generator), torch.randn(4, generator=generator) if has_bias else None)
    return Features(values * torch.tensor([1, 5, 0.3]) + 2, labels), start


@pytest.mark.parametrize(("first_class", "has_bias", "chunk"), [(0, True, 1000), (1, True, 36), (0, False, 1000)])
def test_the_regression_is_scipys(monkeypatch, first_class, has_bias, chunk):
    monkeypatch.setattr(regression, "CHUNK_LOGITS", chunk)
    rows, start = problem(has_bias)
    x, y, free = rows.values.double().numpy(), rows.labels.numpy(), [0, 1, 3][first_class:]
    within = sum(np.cov(x[y == label].T, ddof=0) * (y == label).mean() for label in (0, 1, 3))
    metric = within + 0.02 * x.var(0).mean() * np.eye(3)

    def log_probs(flat):
        change = np.zeros((4, 4))
        change[free] = flat.reshape(-1, 4)
        bias = start.bias.numpy() + change[:, 3] if has_bias else 0
        shift = (change[:, 3] + change[:, :3] @ x.mean(0)) * has_bias  # Of the mean row's logits.
        return log_softmax(x @ (start.weight.numpy() + change[:, :3]).T + bias, 1), change[:, :3], shift

    def objective(flat):
        values, change, shift = log_probs(flat)
        loss = np.mean([-values[y == label, label].mean() for label in (0, 1, 3)])
        return loss + (30 * np.trace(change @ metric @ change.T) + 3 * shift @ shift) / (2 * len(x))

    expected = np.exp(log_probs(minimize(objective, np.zeros(4 * len(free))).x)[0])
    fitted = logistic_regression(rows, start, first_class)
    actual = torch.nn.functional.linear(rows.values, fitted.weight, fitted.bias).softmax(-1)
    assert actual.numpy() == pytest.approx(expected, abs=5e-3)
    for new, old in zip(fitted.tensors(), start.tensors(), strict=True):
        assert (new == old).reshape(4, -1).all(1).tolist() == [bool(first_class), False, True, False]


def test_the_regression_does_not_depend_on_the_features_scale():
    rows, start = problem()
    small = logistic_regression(Features(rows.values / 100, rows.labels), Weights(start.weight * 100, start.bias))
    assert_close(small.weight / 100, logistic_regression(rows, start).weight, atol=1e-2, rtol=0)


def write_recipe(folder, model, stages, **settings):
    """A stage is its classes, or the keys of its `train`."""
    listed = []
    for number, train in enumerate(stages):
        if isinstance(train, list):
            train = {"path": str(tiny.write_jsonl(folder / f"{number}.jsonl", toy.rows("bert", train, 0, 40)))}
        listed.append({"name": f"part{number}", "train": train | {"split_by": "label"}})
    recipe = {"model_name_or_path": str(model), "stages": listed, "output_dir": "run", "reference_cache_dir": "cache"}
    recipe |= {"objective": "text_classification", "max_steps": 2, "learning_rate": 1e-6, "disable_tqdm": True}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | settings))
    return str(folder / "recipe.yaml")


@pytest.mark.parametrize("kind", ["bert", "bert with lora", "decoder"])
def test_new_classes_are_learnt_at_a_rate_too_low_for_the_head(tmp_path, kind):
    hf.set_seed(0)
    tokenizer, sizes = toy.make_processor("bert"), toy.SIZES | {"vocab_size": 400, "initializer_range": 0.1}
    config = hf.LlamaConfig(**sizes) if kind == "decoder" else hf.BertConfig(**sizes)
    hf.AutoModel.from_config(config).save_pretrained(backbone := tmp_path / "backbone")
    tokenizer.save_pretrained(backbone)
    lora = {"r": 2, "target_modules": "all-linear"} if kind.endswith("lora") else None
    recipe, accuracies = write_recipe(tmp_path, backbone, [["red", "blue"], ["cat", "dog"]], lora=lora), {}
    for method in ("none", "auto"):
        assert main(["train", recipe, "--method", method, "--output_dir", str(tmp_path / method)]) == 0
        model, unseen = reload("bert", backbone, tmp_path / method), toy.rows("bert", tiny.WORDS[:2], 100, 20)
        accuracies[method] = toy.loss_and_accuracy(
            model, tokenizer, unseen + toy.rows("bert", ["cat", "dog"], 100, 20)
        )[1]
    assert accuracies["none"] < 0.5 < 0.85 < accuracies["auto"]
    # A checkpoint has had the first fit alone.
    first_fit = reload("bert", backbone, tmp_path / "auto" / "stage-1" / "checkpoint-2")
    assert toy.loss_and_accuracy(first_fit, tokenizer, unseen)[1] > 0.85


def test_a_resumed_stage_ends_as_an_unbroken_one_and_names_the_classes_without_rows(old_classifier, tmp_path):
    old, run = old_classifier("bert"), tmp_path / "run"
    recipe = write_recipe(tmp_path, old, [toy.NEW_CLASSES], learning_rate=1e-2, save_steps=1)
    assert main(["train", recipe]) == 0
    unbroken, warnings = tiny.weights(reload("bert", old, run)), Report.load(run / "retention.json").warnings
    assert any("4 of the model's classes have no rows" in one and "red, blue, green, cat." in one for one in warnings)

    shutil.copytree(run / "stage-1" / "checkpoint-1", tmp_path / "cut" / "stage-1" / "checkpoint-1")
    assert main(["train", recipe, "--output_dir", str(tmp_path / "cut")]) == 0
    assert torch.equal(tiny.weights(reload("bert", old, tmp_path / "cut")), unbroken)


def changes_the_model(folder, old, train, **settings):
    """Whether one stage does, at a rate of 0."""
    assert main(["train", write_recipe(folder, old, [train], learning_rate=0, **settings)]) == 0
    return not torch.equal(*(tiny.weights(reload("bert", old, own)) for own in (Path(old), folder / "run")))


@pytest.mark.parametrize("validation_agrees", [True, False])
def test_a_fit_that_is_worse_for_the_validation_rows_is_not_used(old_classifier, tmp_path, validation_agrees):
    true = toy.rows("bert", ["red", "blue"], 0, 50)
    swapped = [row | {"label": "blue" if row["label"] == "red" else "red"} for row in true]
    roles = {"path": swapped[:80], "watch": (swapped if validation_agrees else true)[80:]}
    train = {role: str(tiny.write_jsonl(tmp_path / f"{role}.jsonl", rows)) for role, rows in roles.items()}
    assert changes_the_model(tmp_path, old_classifier("bert"), train) == validation_agrees


@pytest.mark.parametrize("tolerance", [0.4, 100])
def test_the_last_fit_does_not_give_up_a_protected_task(old_classifier, tmp_path, tolerance):
    # The target takes about half of red's probability, 0.7 nats. The mean over the three protected classes would hold.
    red = toy.rows("bert", ["red"], 0, 80)
    train = {"path": str(tiny.write_jsonl(tmp_path / "new.jsonl", [row | {"label": "blue"} for row in red[:40]]))}
    others = tiny.write_jsonl(tmp_path / "others.jsonl", toy.rows("bert", ["green", "cat"], 0, 20))
    protect = {"red": str(tiny.write_jsonl(tmp_path / "red.jsonl", red[40:])), "others": str(others)}
    settings = {"protect": protect, "tolerance": tolerance}
    assert changes_the_model(tmp_path, old_classifier("bert"), train, **settings) == (tolerance > 1)
