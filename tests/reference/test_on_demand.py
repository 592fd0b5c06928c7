"""With a fresh adapter, the command line has the old model answer and score rows only when training needs them."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from retention_trainer import Report, RetentionTrainer
from retention_trainer.cli import main
from retention_trainer.finishing import shaping
from retention_trainer.modeling.weights import trains_only_fresh_lora
from retention_trainer.reference.cache import ScoredRows

from .. import tiny

LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}
PROTECT = {"first": {"path": "first.jsonl", "answers": "model"}, "last": "last.jsonl"}
SETTINGS = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 12, "max_new_tokens": 2, "compared_answers": 4}


@pytest.fixture
def scored_by_step(monkeypatch, tmp_path):
    """The number of rows in the cache as each step begins."""
    counts, training_step = [], RetentionTrainer.training_step

    def counted(*args, **kwargs):
        counts.append(sum(len(ScoredRows(path)) for path in (tmp_path / "cache").glob("*.arrow")))
        return training_step(*args, **kwargs)

    monkeypatch.setattr(RetentionTrainer, "training_step", counted)
    return counts


def test_rows_that_wait_give_the_run_that_prepare_gives(make_recipe, scored_by_step, tmp_path, monkeypatch):
    monkeypatch.setattr(shaping, "PROTECTED_TOKENS", 256)  # Or the preconditioner would read all of so few rows.
    recipe = str(
        make_recipe(protect=PROTECT, lora=LORA, save_steps=6, finish=False, **SETTINGS | {"learning_rate": 1})
    )
    assert main(["train", recipe]) == 0
    # 16 replay rows and 16 validation rows of each task.
    assert scored_by_step[0] == 2 * (16 + 16) and scored_by_step[-1] > 2 * scored_by_step[0]

    ahead = ["--reference_cache_dir", str(tmp_path / "prepared"), "--output_dir", str(tmp_path / "ahead")]
    assert main(["prepare", recipe, *ahead]) == 0
    prepared = set((tmp_path / "prepared").rglob("*"))
    assert main(["train", recipe, *ahead]) == 0
    assert set((tmp_path / "prepared").rglob("*")) == prepared
    resumed = ["--reference_cache_dir", str(tmp_path / "empty"), "--output_dir", str(tmp_path / "resumed")]
    assert main(["train", recipe, *resumed, "--resume_from_checkpoint", str(tmp_path / "run" / "checkpoint-6")]) == 0

    def outcome(name):
        tasks = Report.load(tmp_path / name / "retention.json").tasks
        assert all(task.kl > 1e-4 for task in tasks)  # The adapter had trained when the old model was read.
        figures = [[task.before, task.after, task.kl] for task in tasks]
        return load_file(tmp_path / name / "adapter_model.safetensors"), figures

    for name in ("run", "resumed"):
        assert_close(outcome(name), outcome("ahead"), atol=1e-5, rtol=1e-3)


def test_all_is_scored_first_if_more_than_the_adapter_trains(make_recipe, scored_by_step):
    lora = LORA | {"modules_to_save": ["norm"]}
    assert main(["train", str(make_recipe(protect=PROTECT, lora=lora, **SETTINGS))]) == 0
    assert len(set(scored_by_step)) == 1


def test_answers_far_from_the_models_own_are_warned_of_before_the_first_step(
    make_recipe, tmp_path, monkeypatch, caplog
):
    tiny.write_jsonl(
        tmp_path / "far.jsonl", [row | {"completion": "owl owl"} for row in tiny.unseen_rows("first", 40)]
    )
    monkeypatch.setattr(RetentionTrainer, "training_step", lambda *_: pytest.fail(caplog.text))
    with pytest.raises(pytest.fail.Exception, match="far: the given answers are far"):
        main(["train", str(make_recipe(protect={"far": "far.jsonl"}, lora=LORA))])


@pytest.mark.parametrize(
    ("settings", "is_fresh"),
    [({}, True), ({"use_dora": True}, False), ({"init_lora_weights": False}, False), ({"bias": "all"}, False)],
)
def test_which_adapters_leave_the_old_model_at_hand(tokenizer, settings, is_fresh):
    model = get_peft_model(tiny.make_model(tokenizer, attention_bias=True), LoraConfig(**LORA, **settings))
    assert trains_only_fresh_lora(model) is is_fresh
    assert not trains_only_fresh_lora(torch.nn.Linear(1, 1))
