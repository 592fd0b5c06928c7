"""Every objective and the mixin in bf16, on each device, against float32 on the CPU."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close

from retention_trainer import ProtectedTask, RetentionMixin, RetentionTrainer
from retention_trainer.objectives.registry import OBJECTIVES

from . import tiny, tiny_classifiers, tiny_kinds, tiny_sight
from .objectives import test_custom
from .objectives.contrastive import test_clip
from .objectives.generative import test_seq2seq
from .tiny_classifiers import NEW_CLASSES, OLD_CLASSES

NEW_SKILL, OLD_SKILL = tiny.skill_rows("new")[:64], tiny.unseen_rows("first", 40)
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


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def test_no_objective_is_left_out():
    assert KINDS.keys() >= {objective.name for objective in OBJECTIVES}


def assert_alike(report, expected):
    """To within what bf16 rounds away."""
    for ours, theirs in zip([report.target, *report.tasks], [expected.target, *expected.tasks], strict=True):
        assert [ours.before, ours.after] == pytest.approx([theirs.before, theirs.after], rel=0.05, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "adapter"), [("cpu", True), on_gpu("cuda", True), on_gpu("cuda", False)])
@pytest.mark.parametrize("kind", KINDS)
def test_an_objective_trains_resumes_and_is_judged(kind, adapter, device, trained_once, make_config, tmp_path):
    name, teach, target, protected = KINDS[kind]()
    model = trained_once(name, teach)
    parts = {"train_dataset": target[8:], "eval_dataset": target[:8], "protected_datasets": {"old": protected}}
    parts |= {"row_loss": test_custom.token_loss} if kind == "custom" else {}
    settings = {"optim": "sgd", "learning_rate": 0.1, "compared_answers": 4, "save_strategy": "steps", "save_steps": 2}
    settings |= {"objective": kind, "learning_rate": 0.01} if name.startswith("old-") else {}

    def trained(run, checkpoint=None, **own):
        lora = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear") if adapter else None
        args = make_config(run, eval_strategy="steps", eval_steps=4, **settings | own)
        trainer = RetentionTrainer(model, args, peft_config=lora, **parts)
        assert trainer.model.device.type == args.device.type
        trainer.train(checkpoint)
        return trainer.check()

    in_bf16 = {"bf16": True, "use_cpu": device == "cpu"}
    report = trained("bf16", **in_bf16)
    assert report.precision.new == "float32 with bf16 mixed precision" and report.target.after < report.target.before
    assert_alike(trained("resumed", str(tmp_path / "bf16" / "checkpoint-2"), **in_bf16), report)
    assert_alike(report, trained("float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["auto", "replay", "sonex", "sonx", "alexr2"])
def test_in_float32_a_gpu_takes_the_steps_of_a_cpu(make_trainer, method):
    weights = []
    for device in ("cpu", "cuda"):
        tasks = {"protected_datasets": {"first": ProtectedTask(OLD_SKILL, allow=-0.1)}}
        optimizer = {"optim": "sgd"} if method in ("auto", "replay") else {}
        trainer = make_trainer(device, tasks, method=method, use_cpu=device == "cpu", max_steps=6, **optimizer)
        old = tiny.weights(trainer.model).cpu()
        trainer.train()
        assert trainer.model.device.type == device
        weights.append(tiny.weights(trainer.model).cpu() - old)
    assert_close(weights[1], weights[0], rtol=0, atol=0.02 * weights[0].abs().max().item())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_the_mixin_trains_and_is_judged(name, device, old_model, tmp_path):
    trl = pytest.importorskip("trl")
    host = type("Host", (RetentionMixin, getattr(trl, f"{name}Trainer")), {})
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "red"} for row in NEW_SKILL]
    settings = {"max_steps": 6, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}

    def trained(run, **own):
        trainer = host(
            old_model,
            args=getattr(trl, f"{name}Config")(tmp_path / run, **settings | own),
            train_dataset=Dataset.from_list(NEW_SKILL if name == "SFT" else pairs),
            protected_datasets={"old": OLD_SKILL},
            retention_kwargs={"reference_cache_dir": str(tmp_path / "cache"), "max_new_tokens": 8},
        )
        trainer.train()
        return trainer.check().tasks[0]

    task, expected = trained("bf16", bf16=True, use_cpu=device == "cpu"), trained("float32", bf16=False, use_cpu=True)
    assert task.kl > 0 and len(task.multipliers) == 6
    assert [task.before, task.after] == pytest.approx([expected.before, expected.after], rel=0.05, abs=0.03)
