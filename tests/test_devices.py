"""Every objective, command and precision on an accelerator, against float32 on the CPU.

Without a GPU, the tests marked `simulated` run on `simulated_device.py`, in a process of their own.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from retention_trainer import InputError, ProtectedTask, Report, RetentionMixin, RetentionTrainer, run
from retention_trainer.cli import main
from retention_trainer.modeling.precision import can_keep_dtype
from retention_trainer.objectives.generative import head
from retention_trainer.objectives.registry import OBJECTIVES
from retention_trainer.optim import Problem, regularity

from . import tiny, tiny_classifiers, tiny_kinds, tiny_sight
from .objectives import test_custom
from .objectives.contrastive import test_clip
from .objectives.generative import test_seq2seq
from .tiny import ACCELERATOR
from .tiny_classifiers import NEW_CLASSES, OLD_CLASSES

NEW_SKILL, OLD_SKILL = tiny.skill_rows("new")[:64], tiny.unseen_rows("first", 40)
LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}
#: The simulated device takes far longer over each operator than a CPU does.
BRIEF = {"compared_answers": 2, "max_new_tokens": 5, "max_whole_answer_tokens": 0, "max_steps": 3}
ONE_TASK = {"protected_datasets": {"old": OLD_SKILL}}
PROMPTS = [{"prompt": row["prompt"]} for row in OLD_SKILL]


def classifier(kind):
    rows = (tiny_classifiers.rows(kind, classes, 100, 10) for classes in (NEW_CLASSES, OLD_CLASSES))
    return kind, lambda folder: tiny_classifiers.train_old(kind, folder), *rows


def other(kind, library):
    pytest.importorskip(library)  # A machine set up for `make test-gpu` may lack it.
    own = tiny_kinds.KINDS[kind]
    return f"old-{kind}", own.teach, own.rows("new", 0, 24), own.rows("old", 1000, 35)


#: By objective: the old model's name and what trains it, the target's rows, and the protected rows.
KINDS = {
    "causal_lm": lambda: ("old", tiny.teach, NEW_SKILL, PROMPTS),
    "seq2seq": lambda: ("t5", test_seq2seq.teach, NEW_SKILL, OLD_SKILL),
    "image_text_to_text": lambda: ("seeing", tiny_sight.teach, NEW_SKILL, tiny_sight.colour_rows(range(100, 140))),
    "text_classification": lambda: classifier("bert"),
    "image_classification": lambda: classifier("vit"),
    "contrastive": lambda: ("clip", test_clip.teach, *classifier("vit")[2:]),
    "token_classification": lambda: other("tagger", "seqeval"),
    "object_detection": lambda: other("detector", "pycocotools"),
    "embedding": lambda: other("embedder", "sentence_transformers"),
    "speech": lambda: other("whisper", "soundfile"),
    "custom": lambda: (
        "tagger",
        test_custom.teach,
        test_custom.rows("new", 0, 64),
        test_custom.rows("first", 99, 139),
    ),
}


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    """With several, `Trainer` would take a batch on each, and so other steps than a CPU does."""
    count = min(torch.cuda.device_count(), 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


def simulated(test):
    return pytest.mark.gpu(pytest.mark.simulated(test))


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="they run on the accelerator itself")
def test_the_simulated_device_passes_its_tests(old_model, tmp_path):
    options = ["-p", "tests.simulated_device", "-m", "simulated", "-q", f"--basetemp={tmp_path}/child"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", __file__, *options, "--tb=short", "-p", "no:cacheprovider"],
        env=environment | {"TEST_MODELS_DIR": str(Path(old_model).parent)},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0 and "skipped" not in ended.stdout.splitlines()[-1], ended.stdout[-8000:]


@simulated
def test_the_device_refuses_to_mix_with_the_host():
    on_device = torch.ones(2, device=ACCELERATOR)
    assert (on_device + torch.tensor(1.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)


def test_no_objective_is_left_out():
    assert KINDS.keys() >= {objective.name for objective in OBJECTIVES}


def assert_alike(report, expected):
    """To within what bf16 rounds away."""
    for ours, theirs in zip([report.target, *report.tasks], [expected.target, *expected.tasks], strict=True):
        assert [ours.before, ours.after] == pytest.approx([theirs.before, theirs.after], rel=0.05, abs=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", [pytest.param(True, marks=pytest.mark.simulated), False])
@pytest.mark.parametrize("kind", KINDS)
def test_an_objective_trains_resumes_and_is_judged(kind, adapter, trained_once, make_config, tmp_path):
    name, teach, target, protected = KINDS[kind]()
    model = trained_once(name, teach)
    parts = {"train_dataset": target[8:], "eval_dataset": target[:8], "protected_datasets": {"old": protected}}
    parts |= {"row_loss": test_custom.token_loss} if kind == "custom" else {}
    settings = {"optim": "sgd", "learning_rate": 0.1, "compared_answers": 4, "save_strategy": "steps", "save_steps": 2}
    settings |= {"objective": kind, "learning_rate": 0.01} if name.startswith("old-") else {}
    settings |= {"max_new_tokens": 5, "max_whole_answer_tokens": 6}

    def trained(folder, checkpoint=None, **own):
        lora = LoraConfig(**LORA) if adapter else None
        args = make_config(folder, eval_strategy="steps", eval_steps=4, **settings | own)
        trainer = RetentionTrainer(model, args, peft_config=lora, **parts)
        assert trainer.model.device.type == args.device.type
        trainer.train(checkpoint)
        return trainer

    in_bf16 = {"bf16": True, "use_cpu": False}
    trainer = trained("bf16", **in_bf16)
    weights, report = tiny.weights(trainer.model).cpu(), trainer.check()
    assert report.precision.new == "float32 with bf16 mixed precision" and report.target.after < report.target.before
    resumed = trained("resumed", str(tmp_path / "bf16" / "checkpoint-2"), **in_bf16)
    assert_close(tiny.weights(resumed.model).cpu(), weights, atol=1e-3, rtol=0)
    assert_alike(report, trained("float32").check())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "method", [pytest.param("alexr2", marks=pytest.mark.simulated), "auto", "replay", "sonex", "sonx"]
)
def test_in_float32_a_gpu_takes_the_steps_of_a_cpu(make_trainer, method):
    weights = []
    for device in ("cpu", ACCELERATOR):
        tasks = {"protected_datasets": {"first": ProtectedTask(OLD_SKILL, allow=-0.1)}}
        optimizer = {"optim": "sgd"} if method in ("auto", "replay") else {}
        trainer = make_trainer(device, tasks, method=method, use_cpu=device == "cpu", max_steps=6, **optimizer)
        old = tiny.weights(trainer.model).cpu()
        trainer.train()
        assert trainer.model.device.type == device
        weights.append(tiny.weights(trainer.model).cpu() - old)
    assert_close(weights[1], weights[0], rtol=0, atol=0.02 * weights[0].abs().max().item())


@simulated
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_the_mixin_trains_and_is_judged(name, old_model, tmp_path):
    trl = pytest.importorskip("trl")
    host = type("Host", (RetentionMixin, getattr(trl, f"{name}Trainer")), {})
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "red"} for row in NEW_SKILL]
    settings = {"max_steps": 6, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}

    def trained(folder, **own):
        trainer = host(
            old_model,
            args=getattr(trl, f"{name}Config")(tmp_path / folder, **settings | own),
            train_dataset=Dataset.from_list(NEW_SKILL if name == "SFT" else pairs),
            protected_datasets={"old": OLD_SKILL},
            retention_kwargs={"reference_cache_dir": str(tmp_path / "cache"), "max_new_tokens": 8},
        )
        trainer.train()
        return trainer.check().tasks[0]

    task, expected = trained("bf16", bf16=True, use_cpu=False), trained("float32", bf16=False, use_cpu=True)
    assert task.kl > 0 and len(task.multipliers) == 6
    assert [task.before, task.after] == pytest.approx([expected.before, expected.after], rel=0.05, abs=0.03)


def stored_in(dtype, folder, new_folder, model_class=AutoModelForCausalLM):
    model_class.from_pretrained(folder, dtype=dtype).save_pretrained(new_folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(new_folder)
    return str(new_folder)


def dtypes(model, trained):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trained}


@simulated
@pytest.mark.parametrize(
    ("stored", "lora", "settings", "frozen"),
    [
        (torch.bfloat16, LORA, {}, {torch.bfloat16}),
        (torch.bfloat16, LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}, {}, {torch.bfloat16}),
        (torch.bfloat16, LORA, {"model_init_kwargs": {"dtype": "float32"}}, {torch.float32}),
        (torch.bfloat16, LORA | {"bias": "all"}, {}, {torch.float32}),
        (torch.bfloat16, None, {}, set()),
        (torch.float16, LORA, {}, {torch.float32}),
        (torch.float16, LORA, {"fp16": True}, {torch.float16}),
    ],
    ids=["lora", "whole layers", "given", "biases", "all weights", "no scaler", "a scaler"],
)
def test_frozen_weights_keep_their_type_and_trained_ones_are_float32(
    stored, lora, settings, frozen, make_trainer, old_model, tmp_path
):
    parts = {"model": stored_in(stored, old_model, tmp_path / "half"), "peft_config": lora and LoraConfig(**lora)}
    trainer = make_trainer("run", parts | ONE_TASK, use_cpu=False, compared_answers=0, max_steps=4, **settings)
    trainer.train()
    assert (dtypes(trainer.model, False), dtypes(trainer.model, True)) == (frozen, {torch.float32})
    assert (trainer.accelerator.scaler is not None) == ("fp16" in settings)
    report = trainer.check()
    assert report.precision.old == report.precision.new and report.target.after < report.target.before


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_that_is_stored_in_bf16_trains_without_autocast(
    kind, trained_once, make_config, monkeypatch, tmp_path
):
    """The CPU loads here by an accelerator's rule, and is as strict about types."""
    name, teach, target, protected = KINDS[kind]()
    model = Path(shutil.copytree(trained_once(name, teach), tmp_path / "half"))
    (model / "config.json").write_text((model / "config.json").read_text().replace('"float32"', '"bfloat16"'))
    on_accelerator = SimpleNamespace(use_cpu=False, mixed_precision="no")
    monkeypatch.setattr(
        run, "can_keep_dtype", lambda source, _, floats: can_keep_dtype(source, on_accelerator, floats)
    )
    parts = {"train_dataset": target[:8], "protected_datasets": {"old": protected}, "peft_config": LoraConfig(**LORA)}
    parts |= {"row_loss": test_custom.token_loss} if kind == "custom" else {}
    args = make_config(**BRIEF | ({"objective": kind} if name.startswith("old-") else {}))
    (trainer := RetentionTrainer(str(model), args, **parts)).train()
    has_numbers = kind in ("image_classification", "contrastive", "object_detection", "speech", "custom")
    assert dtypes(trainer.model, True) == {torch.float32}
    assert trainer.check().precision.new == ("float32" if has_numbers else "bfloat16")


@simulated
def test_a_grown_head_trains_in_float32_on_a_half_precision_backbone(make_trainer, old_classifier, tmp_path):
    _, _, new, old = classifier("bert")
    model = stored_in(torch.bfloat16, old_classifier("bert"), tmp_path / "half", AutoModelForSequenceClassification)
    parts = {"train_dataset": new, "protected_datasets": {"old": old}, "peft_config": LoraConfig(**LORA)}
    (trainer := make_trainer("run", parts | {"model": model}, use_cpu=False)).train()
    assert (dtypes(trainer.model, False), dtypes(trainer.model, True)) == ({torch.bfloat16}, {torch.float32})
    report = trainer.check()
    assert report.precision.new == "bfloat16" and report.target.metric.after > 0.8


@simulated
def test_a_checkpoint_of_a_float32_run_goes_on_in_float32(make_trainer, old_model, tmp_path):
    parts = {"model": stored_in(torch.bfloat16, old_model, tmp_path / "half"), "peft_config": LoraConfig(**LORA)}
    parts |= ONE_TASK
    settings = {"use_cpu": False, "save_strategy": "steps", "save_steps": 2, "compared_answers": 0}
    (first := make_trainer("first", parts, model_init_kwargs={"dtype": "float32"}, **settings)).train()
    state = json.loads((path := tmp_path / "first" / "checkpoint-2" / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["RetentionTrainer"]["keeps_dtype"]
    path.write_text(json.dumps(state))
    shutil.rmtree(tmp_path / "first" / "checkpoint-4")
    with pytest.raises(InputError, match="Set resume_from_checkpoint in the trainer's args"):
        make_trainer("another", parts, **settings).train(str(path.parent))
    (resumed := make_trainer("first", parts, **settings)).train(True)
    assert_close(tiny.weights(resumed.model), tiny.weights(first.model))
    assert resumed.check().precision.old == "float32"


@simulated
def test_check_repair_and_merge_give_the_figures_of_a_cpu(make_recipe, tuned_model, old_model, tmp_path):
    protect = {"first": {"path": "first.jsonl", "max_rows": 40}}
    recipe, reports = str(make_recipe(protect=protect, optim="sgd", learning_rate=0.1, **BRIEF)), {}
    for device in ("cpu", ACCELERATOR):
        flags = [recipe, "--use_cpu", str(device == "cpu"), "--new", tuned_model(True)]
        checked, repaired, merged = (tmp_path / f"{device}{end}" for end in (".json", "-repaired", "-merged"))
        assert main(["check", *flags, "--report", str(checked)]) == 3
        assert main(["repair", *flags, "--output_dir", str(repaired)]) == 0
        assert main(["merge", *flags, "--to", str(merged)]) == 3
        reports[device] = map(Report.load, (checked, repaired / "retention.json", merged / "retention.json"))
    for on_cpu, on_device in zip(*reports.values(), strict=True):
        assert on_device.tasks[0].after == pytest.approx(on_cpu.tasks[0].after, rel=1e-3)

    half = stored_in(torch.bfloat16, old_model, tmp_path / "half")
    whole = stored_in(torch.float32, half, tmp_path / "whole")
    for new, precision in ((half, "bfloat16"), (whole, "float32")):
        assert main(["check", *flags[:-2], "--old", half, "--new", new, "--report", f"{new}.json"]) in (0, 4)
        report = Report.load(f"{new}.json")
        assert (report.precision.old, report.precision.new, report.tasks[0].change) == (precision, precision, 0)


@simulated
def test_a_model_that_is_split_over_two_devices_takes_the_steps_of_one(make_trainer, monkeypatch, tmp_path):
    if getattr(torch, ACCELERATOR).device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setattr(head, "MOST_LOGITS", 3 * 400)  # The target's loss is then computed in chunks.
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], f"{ACCELERATOR}:0")
    split = first | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], f"{ACCELERATOR}:1")
    settings = {"optim": "sgd", "learning_rate": 0.1, "use_cpu": False} | BRIEF
    for name, loading in (("one", None), ("two", {"device_map": split})):
        trainer = make_trainer(
            name, ONE_TASK | {"peft_config": LoraConfig(**LORA)}, model_init_kwargs=loading, **settings
        )
        trainer.train()
        trainer.save_model()
    report = trainer.check()
    assert report.target.after < report.target.before
    assert {weight.device.index for weight in trainer.model.parameters()} == {0, 1}
    one, two = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two"))
    assert_close(two, one, atol=1e-4, rtol=1e-3)


@simulated
def test_every_model_is_scored_with_the_kernels_of_its_device(make_trainer, monkeypatch):
    pytest.importorskip("kernels")
    chosen_on, choose, forward, seen = {}, PreTrainedModel.set_use_kernels, tiny.LlamaForCausalLM.forward, set()

    def choosing(self, *args, **kwargs):
        chosen_on[id(self)] = self.device.type
        return choose(self, *args, **kwargs)

    def running(self, *args, **kwargs):
        seen.add(chosen_on[id(self)])
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", choosing)
    monkeypatch.setattr(tiny.LlamaForCausalLM, "forward", wraps(forward)(running))
    (trainer := make_trainer("run", ONE_TASK, use_cpu=False, max_steps=1, compared_answers=0)).train()
    trainer.check()
    assert seen == {ACCELERATOR}


@simulated
def test_diagnostics_need_no_float64_on_the_device():
    point = torch.nn.Parameter(torch.ones(2, device=ACCELERATOR))
    problem = Problem(lambda _: point.sum(), lambda indices, _: (point * point.new_tensor([3, 4])).sum()[None], 1)
    assert regularity(problem, [point], draws=1) == pytest.approx(5)
