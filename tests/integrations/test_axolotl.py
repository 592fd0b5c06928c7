"""The plugin in the real axolotl. `make test-axolotl` runs these, in an environment that has it."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, GenerationConfig, Trainer

from retention_trainer import InputError
from retention_trainer.cli import main

from .. import tiny
from ..conftest import QUICK

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("axolotl"), reason="needs axolotl")]
os.environ |= {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1"}

ROOT = Path(__file__).parents[2]
PLUGIN = "retention_trainer.integrations.axolotl.RetentionPlugin"
#: Turns with nothing around them, as the old model learnt them.
TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 32, "lora_target_linear": True}
PACKED = {"sample_packing": True, "attn_implementation": "sdpa", "micro_batch_size": 1}
PACKED |= {"gradient_accumulation_steps": 2}
#: Plain axolotl turns these on, and they need a GPU.
NO_KERNELS = {"lora_mlp_kernel": False, "lora_qkv_kernel": False, "lora_o_kernel": False}
#: A second plugin. axolotl alone would put each of several processes on a GPU.
ON_CPU = """
from axolotl.integrations.base import BasePlugin

class OnCpu(BasePlugin):
    def load_datasets(self, cfg, preprocess=False):
        cfg.device_map = None

    def get_training_args(self, cfg):
        return {"use_cpu": True}
"""


def conversation(row):
    turns = zip(("user", "assistant"), row.values(), strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.fixture
def config(tmp_path, monkeypatch, old_model, seed):
    """An axolotl config with the plugin. Its model and data are in the working folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(old_model, "old")
    tiny.make_tokenizer(TEMPLATE, pad_token="<|end|>").save_pretrained("old")
    tiny.write_jsonl(Path("new.jsonl"), map(conversation, tiny.skill_rows("new")[:256]))
    for skill in tiny.OLD_SKILLS:
        tiny.write_jsonl(Path(f"{skill}.jsonl"), map(conversation, tiny.unseen_rows(skill)[:160]))
        tiny.write_jsonl(Path(f"{skill}_test.jsonl"), map(conversation, tiny.unseen_rows(skill)[160:]))
    return {
        "base_model": "old",
        "datasets": [{"path": "new.jsonl", "type": "chat_template"}],
        "chat_template": "tokenizer_default",
        "dataset_prepared_path": "prepared",
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "sequence_len": 64,
        "pad_to_sequence_len": False,
        "micro_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "learning_rate": 3e-3,
        "max_steps": 6,
        "logging_steps": 10,
        "seed": seed,
        "bf16": False,
        "output_dir": "run",
        "plugins": [PLUGIN],
        "protect": {skill: {"path": f"{skill}.jsonl", "eval": f"{skill}_test.jsonl"} for skill in tiny.OLD_SKILLS},
        "retention": {"reference_cache_dir": "cache"} | {k: v for k, v in QUICK.items() if "per_device" not in k},
    }


def axolotl_train(config, launcher=("--launcher", "python"), code=0):
    """Run the real command, and return what it prints."""
    Path("config.yaml").write_text(yaml.safe_dump(config))
    scripts = Path(sys.executable).parent
    environment = os.environ | {"PYTHONPATH": str(ROOT), "ACCELERATE_USE_CPU": "true"}
    environment["PATH"] = f"{scripts}{os.pathsep}{environment['PATH']}"
    command = [scripts / "axolotl", "train", "config.yaml", *launcher]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == code, result.stdout[-6000:]
    return result.stdout


def read(path):
    return json.loads(Path(path).read_text())


def check(config, folder):
    """Return the report of `retention-trainer check` on a saved model."""
    Path("recipe.yaml").write_text(yaml.safe_dump({"protect": config["protect"]} | config["retention"]))
    main(["check", "recipe.yaml", "--old", "old", "--new", folder, "--report", "check.json", "--stop_check_early=no"])
    report = read("check.json")
    Path("check.json").unlink()
    return report


@torch.no_grad()
def target_loss(folder, tokenizer):
    is_adapter = Path(folder, "adapter_config.json").exists()
    model = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(folder)
    return tiny.full_loss(model, tokenizer, tiny.skill_rows("new")[256:]).item()


@pytest.mark.outcome
@pytest.mark.parametrize("settings", [LORA | PACKED, {"val_set_size": 0.1}], ids=["lora_packed", "all_weights"])
def test_it_keeps_what_plain_axolotl_forgets(config, tokenizer, settings, capsys):
    config |= settings | {"max_steps": 200}
    plain = {key: value for key, value in config.items() if key not in ("plugins", "protect", "retention")}
    axolotl_train(plain | NO_KERNELS | {"output_dir": "plain"})
    printed = axolotl_train(config)

    reports = {folder: check(config, folder) for folder in ("plain", "run")}
    losses = {folder: target_loss(folder, tokenizer) for folder in ("old", "plain", "run")}
    with capsys.disabled():
        print(f"\nold: target's loss {losses['old']:.3f}")
        for folder, report in reports.items():
            rise = max(task["change"] for task in report["tasks"])
            print(f"{folder}: target's loss {losses[folder]:.3f}, worst rise {rise:.3f}, {report['verdict']}")
    assert (reports["plain"]["verdict"], reports["run"]["verdict"]) == ("forgot", "kept")
    assert max(losses["plain"], losses["run"]) < losses["old"] / 10

    own = read("run/retention.json")
    assert own["verdict"] == "kept" and printed.count("Verdict: ") == 1
    for ours, theirs in zip(own["tasks"], reports["run"]["tasks"], strict=True):
        assert ours["after"] == pytest.approx(theirs["after"], abs=1e-5)
    assert "axolotl" in (card := Path("run/README.md").read_text()) and "kept" in card
    assert not list(Path("run").rglob("yours-*"))
    assert not GenerationConfig.from_pretrained("run").do_sample


def test_it_resumes_and_replaces_no_result_unasked(config):
    config |= LORA | PACKED | {"val_set_size": 0.1, "eval_steps": 3, "save_steps": 2, "save_total_limit": 2}
    config |= {"gradient_checkpointing": True, "benchmarks": {"exam": "first_test.jsonl"}}
    # One of the held-out rows is also trained on.
    with Path("new.jsonl").open("a") as file:
        file.write(8 * (json.dumps(conversation(tiny.unseen_rows("last")[-1])) + "\n"))
    axolotl_train(config)
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    rows = {task["name"]: task["rows"] for task in read("run/retention.json")["tasks"]}
    assert rows["last"] == rows["middle"] - 1 and rows["exam"] == 102
    unbroken = Path("run/adapter_model.safetensors").read_bytes()

    assert "already holds a result" in axolotl_train(config | {"lora_r": 2}, code=1)
    assert read("run/adapter_config.json")["r"] == 8

    for path in ("run/adapter_model.safetensors", "run/retention.json"):
        Path(path).unlink()
    shutil.rmtree("run/checkpoint-6")
    printed = axolotl_train(config | {"auto_resume_from_checkpoints": True})
    assert "checkpoint-4" in printed and Path("run/retention.json").exists()
    assert Path("run/adapter_model.safetensors").read_bytes() == unbroken


def test_two_processes_give_one_verdict_on_a_model_with_a_new_token_and_template(config):
    config |= LORA | {"special_tokens": {"pad_token": "<pad>"}, "lora_modules_to_save": ["embed_tokens", "lm_head"]}
    config |= {"chat_template": "jinja", "chat_template_jinja": "{# Another. #}" + TEMPLATE}
    Path("on_cpu.py").write_text(ON_CPU)
    config["plugins"].append("on_cpu.OnCpu")
    launcher = ["--launcher", "torchrun", "--", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    assert axolotl_train(config, launcher).count("Verdict: ") == 1
    for ours, theirs in zip(read("run/retention.json")["tasks"], check(config, "run")["tasks"], strict=True):
        assert ours["after"] == pytest.approx(theirs["after"], abs=1e-5)


@pytest.mark.parametrize("place", [0, 1])
def test_another_plugins_trainer_is_refused_before_the_model_loads(config, monkeypatch, place):
    from axolotl.integrations.base import PluginManager
    from axolotl.utils.config import prepare_plugins
    from axolotl.utils.dict import DictDefault

    monkeypatch.setattr(PluginManager, "_instance", None)
    config["plugins"].insert(place, "axolotl.integrations.kd.KDPlugin")
    prepare_plugins(cfg := DictDefault(config | {"kd_trainer": True}))
    with pytest.raises(InputError, match="KDPlugin brings a trainer of its own"):
        PluginManager.get_instance().pre_model_load(cfg)
    with pytest.raises(InputError, match="Trainer has taken the trainer's place"):
        PluginManager.get_instance().plugins[PLUGIN].post_trainer_create(cfg, object.__new__(Trainer))


def test_axolotl_stops_at_a_config_that_is_refused(config):
    assert "rl needs a trainer that the plugin does not protect" in axolotl_train(config | {"rl": "dpo"}, code=1)
    assert not Path("run").exists()
