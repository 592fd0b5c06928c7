"""`RetentionTrainer` with the arguments of another trainer."""

from dataclasses import dataclass

import pytest
from transformers import TrainingArguments

pytest.importorskip("trl")  # A machine set up for `make test-gpu` may lack it.
from trl import GRPOConfig, SFTConfig

from retention_trainer import RetentionConfig, RetentionTrainer
from retention_trainer.config import unused_settings

from . import tiny

ON_CPU = {"use_cpu": True, "bf16": False}


def test_an_sft_config_keeps_its_length_and_packing_and_the_rest_is_named(old_model, tmp_path, caplog):
    same = {"max_length": 2000, "packing": True, "model_init_kwargs": {"attn_implementation": "eager"}}
    args = SFTConfig(tmp_path, **ON_CPU, **same, assistant_only_loss=True, loss_type="dft", completion_only_loss=False)
    rows, protected = tiny.skill_rows("new")[:200], {"first": tiny.unseen_rows("first", 10)}
    trainer = RetentionTrainer(old_model, args, train_dataset=rows, protected_datasets=protected)
    assert 1024 < max(len(row["input_ids"]) for row in trainer.train_dataset) <= 2000
    assert trainer.model.config._attn_implementation == "eager"
    assert "settings of SFTConfig: completion_only_loss, loss_type. " in caplog.text


def test_settings_left_at_their_defaults_or_taken_over_are_not_named(tmp_path):
    args = SFTConfig(tmp_path, **ON_CPU, trust_remote_code=True, max_length=None)
    config = RetentionConfig.from_arguments(args)
    assert (config.max_length, config.model_init_kwargs) == (None, {"trust_remote_code": True})
    assert unused_settings(args) == []


def test_a_namesake_that_means_something_else_is_not_taken(tmp_path):
    @dataclass
    class Discounted(TrainingArguments):
        gamma: float = 1.0

    args = Discounted(tmp_path, **ON_CPU, gamma=0.9)
    assert (RetentionConfig.from_arguments(args).gamma, unused_settings(args)) == (0.3, ["gamma"])

    args = GRPOConfig(tmp_path, **ON_CPU, generation_kwargs={"top_k": 3}, generation_batch_size=8)
    config = RetentionConfig.from_arguments(args)
    assert (config.generation_kwargs, config.generation_batch_size) == (None, 32)
    assert {"generation_kwargs", "generation_batch_size"} <= set(unused_settings(args))
