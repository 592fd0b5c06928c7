"""Revisions and subfolders, against a hub cache that holds two revisions of one model."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from retention_trainer import ProtectedTask, RetentionMixin, check
from retention_trainer.cli import main
from retention_trainer.evaluation.report import Report
from retention_trainer.modeling.loading import ModelSource
from retention_trainer.modeling.names import ModelName, locate_model

from .. import tiny

ROWS = tiny.unseen_rows("last", 8)
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


@pytest.fixture
def hub(tmp_path, monkeypatch, tokenizer):
    """`org/base` has other weights on `main`, on `v1`, and in the subfolder `small` of `v1`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "hub" / "models--org--base"
    (repo / "refs").mkdir(parents=True)
    for ref, commit in {"main": "a" * 40, "v1": "b" * 40}.items():
        (repo / "refs" / ref).write_text(commit)
    for folder, spread in {"a" * 40: 0.02, "b" * 40: 0.2, "b" * 40 + "/small": 0.4}.items():
        tiny.make_model(tokenizer, initializer_range=spread).save_pretrained(repo / "snapshots" / folder)
        tokenizer.save_pretrained(repo / "snapshots" / folder)
    return repo


def stock_loss(tokenizer, model=None, **where):
    model = model or AutoModelForCausalLM.from_pretrained("org/base", **where)
    return pytest.approx(tiny.full_loss(model, tokenizer, ROWS[4:]).item(), abs=1e-4)


def judge(old, new, make_config, **settings):
    protected = {"t": ProtectedTask(ROWS[:4], eval=ROWS[4:])}
    return check(old, new, protected_datasets=protected, args=make_config(compared_answers=0, **settings))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt2", ("gpt2", None, "v0")),
        ("org/name:a/b@refs/pr/1", ("org/name", "a/b", "refs/pr/1")),
        ("D:\\models\\base", ("D:\\models\\base", None, None)),
        ("/models/a@b", ("/models/a@b", None, None)),
    ],
)
def test_a_name_has_its_own_parts_before_those_of_the_settings(name, parts):
    assert ModelName.of(name, {"revision": "v0"}) == ModelName(*parts)


def test_a_revision_with_slashes_is_no_folder(tmp_path):
    assert locate_model("org/name@refs/pr/1", tmp_path) == "org/name@refs/pr/1"
    assert locate_model("a/b/c", tmp_path) == str(tmp_path / "a/b/c")


def test_the_settings_are_of_the_old_model_alone(hub, tokenizer, make_config):
    settings = {"revision": "v1", "subfolder": "small"}
    (task,) = judge("org/base", "org/base", make_config, model_init_kwargs=settings).tasks
    assert [task.before, task.after] == [stock_loss(tokenizer, **settings), stock_loss(tokenizer)]
    (task,) = judge("org/base@v1", "org/base:small@v1", make_config).tasks
    assert [task.before, task.after] == [stock_loss(tokenizer, revision="v1"), stock_loss(tokenizer, **settings)]


def test_an_adapter_is_saved_with_its_revision_and_judged_on_it(hub, tokenizer, make_recipe, make_config, tmp_path):
    tiny.write_jsonl(tmp_path / "few.jsonl", ROWS[:4])
    tiny.write_jsonl(tmp_path / "held.jsonl", ROWS[4:])
    protect = {"t": {"path": "few.jsonl", "eval": "held.jsonl"}}
    keys = {"train": "few.jsonl", "protect": protect, "max_steps": 2, "compared_answers": 0}
    recipe = make_recipe(model_name_or_path="org/base", model_init_kwargs={"revision": "v1"}, lora=LORA, **keys)
    assert main(["train", str(recipe)]) == 0
    truth = stock_loss(tokenizer, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run"))
    report = judge(None, tmp_path / "run", make_config)
    assert [report.tasks[0].before, report.tasks[0].after] == [stock_loss(tokenizer, revision="v1"), truth]
    assert not report.loaded
    main(["check", str(recipe), "--old", "org/base", "--report", str(tmp_path / "report.json")])
    assert "the base that it records, org/base@v1" in Report.load(tmp_path / "report.json").loaded[0]


def test_an_adapter_on_the_hub_has_its_own_revision_and_subfolder(hub, tmp_path):
    base = AutoModelForCausalLM.from_pretrained("org/base", revision="v1")
    adapter = get_peft_model(base, LoraConfig(**LORA, init_lora_weights=False), revision="v1")
    repo = hub.with_name("models--org--adapter")
    adapter.save_pretrained(repo / "snapshots" / ("c" * 40) / "last")
    (repo / "refs").mkdir()
    (repo / "refs" / "v2").write_text("c" * 40)
    source = ModelSource("org/adapter", {"revision": "v2", "subfolder": "last"})
    assert torch.equal(
        tiny.weights(source.with_adapter(source.load_base(AutoModelForCausalLM))), tiny.weights(adapter)
    )

    # Another name for the same commit is the same base, and the old model's revision fills a gap.
    assert not ModelSource("org/adapter:last@v2", None, "org/base@" + "b" * 40).notes
    config = shutil.copytree(repo / "snapshots" / ("c" * 40) / "last", tmp_path / "bare") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"revision": None}))
    source = ModelSource(str(tmp_path / "bare"), None, "org/base@v1")
    assert source.base == "org/base@v1" and "only as org/base" in source.notes[0]


def test_an_adapter_is_saved_with_the_subfolder_of_its_base(hub, tokenizer, make_trainer, make_config, tmp_path):
    arguments = {"model": "org/base:small@v1", "peft_config": LoraConfig(**LORA), "train_dataset": ROWS}
    make_trainer(trainer=arguments | {"protected_datasets": {"t": ROWS}}).save_model()
    (task,) = judge(None, tmp_path / "run", make_config).tasks
    assert [task.before, task.after] == [stock_loss(tokenizer, revision="v1", subfolder="small")] * 2


def test_a_host_that_loads_a_revision_saves_it_with_its_adapter(hub, tokenizer, tmp_path):
    trl = pytest.importorskip("trl")

    class Trainer(RetentionMixin, trl.SFTTrainer):
        pass

    settings = {"max_steps": 1, "use_cpu": True, "bf16": False, "model_init_kwargs": {"revision": "v1"}}
    trainer = Trainer(
        "org/base",
        trl.SFTConfig(tmp_path / "run", **settings),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tiny.make_tokenizer(),
        peft_config=LoraConfig(**LORA),
        protected_datasets={"t": ROWS},
        retention_kwargs={"compared_answers": 0, "reference_cache_dir": str(tmp_path / "cache")},
    )
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_text())["revision"] == "v1"
