"""What is refused before any weights load. `test_distributed.py` runs the engines themselves."""

from types import SimpleNamespace

import pytest
import torch
from transformers import ResNetConfig, T5Config

from retention_trainer import InputError, check
from retention_trainer.modeling.loading import ModelSource
from retention_trainer.objectives.registry import make_objective
from retention_trainer.training import engine_support
from retention_trainer.training.engine_support import check_engine

from .. import tiny_classifiers


@pytest.mark.parametrize("engine", ["FSDP", "DEEPSPEED"])
def test_an_engine_that_would_silently_not_run_on_a_cpu_is_refused(make_config, monkeypatch, engine):
    monkeypatch.setenv(f"ACCELERATE_USE_{engine}", "true")
    with pytest.raises(InputError, match="needs GPUs"):
        make_config()


@pytest.mark.parametrize("config", [T5Config(), ResNetConfig(architectures=["ResNetForImageClassification"])])
def test_models_that_fsdp_cannot_shard_are_refused(make_config, tokenizer, tmp_path, config):
    config.save_pretrained(tmp_path)
    args, model = make_config(), ModelSource(str(tmp_path))
    vars(args).update(fsdp=True, fsdp_config={})
    processor = tokenizer if config.is_encoder_decoder else tiny_classifiers.make_processor("resnet")
    with pytest.raises(InputError, match="FSDP cannot shard"):
        check_engine(args, make_objective(model, args, processor), model)


def zero(stage, gathers=False):
    return SimpleNamespace(zero_stage=stage, get_value=lambda _: gathers)


@pytest.mark.parametrize(
    ("settings", "row_loss", "message"),
    [
        ({"fsdp": True, "fsdp_config": {"version": 1}}, None, "version 1 is not supported"),
        ({"fsdp": True}, sum, "the custom objective cannot run under FSDP"),
        ({"deepspeed": "a.json", "deepspeed_plugin": zero(1)}, None, "ZeRO-1 is not supported"),
        ({"deepspeed": "a.json", "deepspeed_plugin": zero(3)}, None, "zero3_save_16bit_model"),
        (
            {"deepspeed": "a.json", "model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}},
            None,
            "a quantized model cannot run under DeepSpeed",
        ),
        ({"model_init_kwargs": {"distributed_config": {}}}, None, "distributed_config is not supported"),
    ],
)
def test_unsupported_combinations_are_refused(make_config, old_model, settings, row_loss, message):
    args = make_config()
    vars(args).update(settings)  # As they would stand on a machine with GPUs.
    model = ModelSource(old_model, args.model_init_kwargs)
    with pytest.raises(InputError, match=message):
        check_engine(args, make_objective(model, args, row_loss=row_loss), model)


def test_a_check_refuses_fsdp_that_only_a_trainer_would_start(make_config, old_model):
    (args := make_config()).fsdp = True
    with pytest.raises(InputError, match="launch with an FSDP config"):
        check(old_model, old_model, args=args)


def test_sharded_training_is_refused_under_an_older_torch(make_config, monkeypatch):
    monkeypatch.setattr(engine_support, "sharding", lambda _: "FSDP")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0"))
    with pytest.raises(InputError, match=r"needs torch 2\.13"):
        engine_support.check_engine(make_config(), None, None)
