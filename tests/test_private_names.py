"""Each private or undocumented name of another library that the package relies on, tested as the package uses it."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, cpu_offload
from accelerate.utils import DeepSpeedEngineWrapper
from datasets import data_files
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.utils import cached_file
from transformers.utils.hub import cached_files

import retention_trainer
from retention_trainer.modeling.loading import ModelSource
from retention_trainer.objectives.registry import make_objective

from . import tiny

#: The first parameters of each function that the package calls or overrides. Any others have to have defaults.
SIGNATURES = {
    Trainer._determine_best_metric: ["self", "metrics", "trial"],
    Trainer._prepare_for_training: ["self", "max_steps", "train_dataloader", "resume_from_checkpoint"],
    Trainer._load_from_checkpoint: ["self", "resume_from_checkpoint", "model"],
    Trainer._load_optimizer_and_scheduler: ["self", "checkpoint"],
    Trainer._save_optimizer_and_scheduler: ["self", "output_dir"],
    Trainer._push_from_checkpoint: ["self", "checkpoint_folder"],
    Trainer._finish_current_push: ["self"],
    Trainer.save_model: ["self", "output_dir", "_internal_call"],
    Trainer._load_scaler: ["self", "checkpoint"],
    Trainer.set_initial_training_values: ["self", "args", "dataloader"],
    DeepSpeedEngineWrapper.backward: ["self", "loss", "sync_gradients"],
    deepspeed_load_checkpoint: ["deepspeed_engine", "checkpoint_path", "load_module_strict"],
    data_files.get_data_patterns: ["base_path"],
    data_files.DataFilesDict.from_patterns: ["patterns", "base_path"],
}
#: The names that have a test below. `test_distributed` reads `ds_id`, `ds_shape` and `_hp_mapping`, which ZeRO adds.
TESTED = {function.__name__ for function in SIGNATURES} | {"_internal_call", "_hp_mapping"}


def covers(*names):
    TESTED.update(names)
    return lambda test: test


@pytest.fixture
def model(tokenizer):
    return tiny.make_model(tokenizer)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_it_takes_the_arguments_that_the_package_gives(function):
    signature, given = inspect.signature(function), SIGNATURES[function]
    assert list(signature.parameters)[: len(given)] == given
    signature.bind(*given)


def test_trainer_calls_what_the_mixin_overrides_and_heeds_it(model, tmp_path):
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best"}
    trainer = tiny.stock_trainer(model, tiny.skill_rows("new")[:8], tmp_path, metric_for_best_model="loss", **settings)
    calls, results = [], {}

    def spy(name):
        def call(*args, **kwargs):
            calls.append(name)
            results[name] = getattr(Trainer, name)(trainer, *args, **kwargs)
            return results[name]

        return call

    names = ["set_initial_training_values", "_prepare_for_training"]
    names += ["_load_optimizer_and_scheduler", "_load_scaler"]
    for name in names:
        setattr(trainer, name, spy(name))
    trainer._determine_best_metric = lambda *_, **__: trainer.state.global_step == 1
    trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    epochs, *_, steps = results["set_initial_training_values"]
    assert (epochs, steps) == (2, 2)

    calls.clear()
    trainer.train(True)
    assert calls == names


@covers("_hf_hook")
def test_an_offloaded_layers_hook_has_its_weights_and_its_device():
    weight = (layer := torch.nn.Linear(2, 2)).weight.detach().clone()
    hook = cpu_offload(torch.nn.Sequential(layer), execution_device="cpu")[0]._hf_hook
    assert layer.weight.is_meta and torch.equal(hook.weights_map["weight"], weight)
    assert (hook.execution_device, hook.place_submodules) == ("cpu", False)


@covers("_n_gpu")
def test_the_count_of_gpus_multiplies_the_batch(make_config):
    (args := make_config(per_device_train_batch_size=3))._n_gpu = 2
    assert (args.n_gpu, args.train_batch_size) == (2, 6)


@covers("_checkpoint_conversion_mapping")
def test_an_adapters_old_keys_are_renamed_as_its_model_asks(model, tokenizer, make_config, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    (adapter := get_peft_model(base, LoraConfig(r=1, init_lora_weights=False))).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({key.replace("layers", "blocks"): weight for key, weight in load_file(file).items()}, file)

    monkeypatch.setattr(type(model), "_checkpoint_conversion_mapping", {"blocks": "layers"}, raising=False)
    by_peft = type(adapter).from_pretrained(model, tmp_path / "adapter")
    source = ModelSource(str(tmp_path / "adapter"))
    ours = make_objective(source, make_config()).load(source)
    assert torch.equal(tiny.weights(by_peft), tiny.weights(adapter))
    assert torch.equal(tiny.weights(ours), tiny.weights(adapter))


@covers("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
def test_the_names_that_torchs_wrappers_add():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp.fully_sharded_data_parallel import FSDP_WRAPPED_MODULE

    wrapped = torch.compile(checkpoint_wrapper(torch.nn.Linear(1, 1, bias=False)), backend="eager")
    assert list(dict(wrapped.named_parameters())) == ["_orig_mod._checkpoint_wrapped_module.weight"]
    assert FSDP_WRAPPED_MODULE == "_fsdp_wrapped_module"


@covers("_weight_conversions")
def test_a_key_mapping_is_undone_on_saving_unless_it_is_forgotten(model, tmp_path):
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({key.replace("lm_head", "top"): weight for key, weight in load_file(file).items()}, file)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, key_mapping={"^top": "lm_head"})
    assert [one.source_patterns for one in loaded._weight_conversions] == [["^top"]]
    loaded._weight_conversions = []
    loaded.save_pretrained(tmp_path / "again")
    assert "lm_head.weight" in load_file(tmp_path / "again" / "model.safetensors")


@covers("_keys_to_ignore_on_save", "_name_or_path", "_no_split_modules")
def test_a_models_attributes(model, tmp_path):
    assert list(model._no_split_modules) == [type(model.model.layers[0]).__name__]
    if Version(transformers.__version__) > Version("5.20.1"):  # The package does without it on the oldest.
        assert model.is_distributed_loading_by_transformers is False
    model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), "lm_head.weight"}
    model.save_pretrained(tmp_path)
    assert model.state_dict().keys() - load_file(tmp_path / "model.safetensors").keys() == {"lm_head.weight"}
    assert AutoConfig.from_pretrained(tmp_path).to_dict()["_name_or_path"] == str(tmp_path)


@covers("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors")
def test_a_file_can_be_asked_for_that_may_not_be_there(tmp_path):
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    assert quiet.keys() <= inspect.signature(cached_files).parameters.keys()  # It would swallow unknown ones.
    assert cached_file(tmp_path, "classes.json", **quiet) is None
    assert cached_file("org/name", "classes.json", cache_dir=tmp_path, local_files_only=True, **quiet) is None


def test_accelerate_keeps_deepspeeds_engine_where_the_package_looks():
    assert DeepSpeedEngineWrapper(engine := object()).engine is engine
    assert "deepspeed_engine_wrapped" in Accelerator.backward.__code__.co_names  # It is set only under DeepSpeed.


def test_a_4_bit_layer_can_be_kept_from_repacking_its_weights():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64, quant_type="nf4").to("cpu").eval()
    assert layer.support_avx512bf16_for_cpu in (False, True)
    layer.support_avx512bf16_for_cpu, packed = False, layer.weight.data.clone()
    layer(torch.ones(1, 64))
    assert torch.equal(layer.weight.data, packed) and layer.weight.quant_type == "nf4"


@covers("FILES_TO_IGNORE", "SPLIT_KEYWORDS", "DataFilesDict")
def test_datasets_says_which_files_of_a_folder_are_which_split(tmp_path):
    assert {"README.md", "dataset_infos.json"} <= set(data_files.FILES_TO_IGNORE)
    assert {"train", "dev", "test"} <= {word for words in data_files.SPLIT_KEYWORDS.values() for word in words}
    for name in ("train.csv", "dev.csv"):
        (tmp_path / name).touch()
    splits = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(str(tmp_path)), str(tmp_path))
    assert {str(name): list(files) for name, files in splits.items()} == {
        "train": [str(tmp_path / "train.csv")],
        "validation": [str(tmp_path / "dev.csv")],
    }


def test_the_package_relies_on_no_other_private_name():
    used, own, borrowed = set(), set(), set()
    for path in Path(retention_trainer.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                    own.add(name)
                case ast.Name(name, ast.Store()):
                    own.add(name)
                case ast.Attribute(attr=name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                    used.add(name)
                case ast.ImportFrom(str(module), names, 0):
                    is_internal = module == "datasets.data_files" or "._" in module
                    borrowed.update(alias.name for alias in names if is_internal or alias.name.startswith("_"))
    overridden = own & vars(Trainer).keys()
    private = {name for name in (used - own) | overridden if re.fullmatch(r"_(?!retention)[a-z]\w{2,}", name)}
    assert {"_load_scaler", "_prepare_for_training", "_hf_hook", "_checkpoint_conversion_mapping"} <= private
    # The ending of some public settings, and of audiofolder's columns; and a column of Prodigy's.
    assert (private | borrowed) - TESTED == {"_token_id", "_file_name", "_task_hash"}
