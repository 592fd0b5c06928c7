"""Half precision and 4-bit weights: rounding is not forgetting, and the report describes what was saved."""

import pytest
import torch
from peft import LoraConfig, PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer
from retention_trainer.cli import main
from retention_trainer.modeling.weights import keep_trainable

from .. import tiny, tiny_classifiers

LORA = {"r": 8, "lora_alpha": 32, "target_modules": "all-linear"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
HELD_OUT = tiny.unseen_rows("last")[-12:]


def with_scaler(trainer, scale, autocast=True):
    """Accelerate makes a scaler only on a GPU."""
    trainer.accelerator.native_amp = autocast
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=scale, backoff_factor=1e-9)
    return trainer


class Weights(TrainerCallback):
    def __init__(self):
        self.after_step = []

    def on_step_end(self, args, state, control, model, **_):
        self.after_step.append(tiny.weights(model))


@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({"bf16": True}, "float32 with bf16 mixed precision"),
        ({"fp16": True}, "float32 with fp16 mixed precision"),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, "bfloat16"),
        ({"model_init_kwargs": {"dtype": "float16"}}, "float16"),
        ({"model_init_kwargs": {"quantization_config": NF4}, "bf16": True}, "nf4 with bf16 mixed precision"),
    ],
    ids=["bf16", "fp16", "bf16 weights", "fp16 weights", "nf4"],
)
def test_an_untouched_model_reads_as_unchanged(make_trainer, device, settings, precision):
    adapter = {"peft_config": LoraConfig(**LORA)}
    trainer = make_trainer(trainer=adapter, learning_rate=0, use_cpu=device == "cpu", compared_answers=2, **settings)
    if "fp16" in settings:
        with_scaler(trainer, 1024.0)
    trainer.train()
    report = trainer.check()
    assert (report.precision.old, report.precision.new) == (precision, precision)
    assert [task.change for task in report.tasks] == pytest.approx([0] * 3, abs=1e-6)
    assert max(abs(estimate) for task in report.tasks for estimate in task.estimates) < 0.005


def test_skipped_steps_leave_the_weights_and_the_trackers_sound(make_trainer, device):
    settings = {"fp16": True, "max_steps": 30, "use_cpu": device == "cpu", "compared_answers": 0}
    trainer = with_scaler(make_trainer(trainer={"callbacks": [weights := Weights()]}, **settings), 1e30)
    old = tiny.weights(trainer.model)
    trainer.train()
    assert [torch.equal(old, new) for new in weights.after_step[:4]] == [True, True, True, False]
    report = trainer.check()
    for task in report.tasks:
        assert task.estimates[:4] == pytest.approx([0] * 4, abs=0.005)
        assert all(0 < multiplier < 3 for multiplier in task.multipliers)
    assert report.target.after < report.target.before - 1


def test_the_protected_gradient_is_scaled_with_the_targets(make_trainer):
    settings = {"optim": "sgd", "learning_rate": 0.1, "compared_answers": 0}
    plain, scaled = make_trainer("plain", **settings), with_scaler(make_trainer(**settings), 1024.0, autocast=False)
    scaled.args.max_grad_norm = plain.args.max_grad_norm = 0  # Only autocast makes clipping unscale first.
    plain.train()
    scaled.train()
    assert_close(tiny.weights(scaled.model), tiny.weights(plain.model))


@pytest.mark.outcome
def test_qlora_keeps_what_plain_training_loses(make_trainer, device):
    settings = {"model_init_kwargs": {"quantization_config": NF4}, "use_cpu": device == "cpu", "compared_answers": 0}
    changes = {}
    for method in ("none", "auto"):
        trainer = make_trainer(method, {"peft_config": LoraConfig(**LORA)}, method=method, max_steps=60, **settings)
        trainer.train()
        report = trainer.check()
        assert report.target.after < report.target.before / 2
        changes[method] = max(task.change for task in report.tasks)
    assert changes["auto"] < 0.15 and changes["none"] > 1


def test_a_quantized_model_needs_an_adapter(make_trainer):
    with pytest.raises(InputError, match=r"quantized.*Add lora"):
        make_trainer(model_init_kwargs={"quantization_config": NF4})


@pytest.mark.parametrize("quantized", [False, True], ids=["float32", "nf4"])
def test_the_saved_adapter_and_the_merged_model_give_the_reported_losses(
    make_recipe, old_model, tokenizer, tmp_path, quantized
):
    protect = {"last": {"path": "last.jsonl", "eval": str(tiny.write_jsonl(tmp_path / "eval.jsonl", HELD_OUT))}}
    loading = {"quantization_config": NF4} if quantized else None
    keys = {"lora": LORA, "model_init_kwargs": loading, "compared_answers": 0, "learning_rate": 0.02}
    recipe = str(make_recipe(protect=protect, finish=False, preconditioner="none", **keys))
    assert main(["train", recipe]) == 0
    assert main(["merge", recipe, "--to", str(tmp_path / "merged")]) in (3, 4)
    assert main(["merge", recipe, "--to", str(tmp_path / "merged")]) == 2
    assert main(["merge", recipe, "--new", str(tmp_path / "merged"), "--to", str(tmp_path / "again")]) == 2

    base = AutoModelForCausalLM.from_pretrained(old_model, quantization_config=loading and BitsAndBytesConfig(**NF4))
    keep_trainable(base)
    models = {
        "run": PeftModel.from_pretrained(base, tmp_path / "run"),
        "merged": AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    }
    for folder, model in models.items():
        report = Report.load(tmp_path / folder / "retention.json")
        assert abs(report.tasks[0].change) > 0.01
        assert report.tasks[0].after == pytest.approx(tiny.full_loss(model, tokenizer, HELD_OUT).item(), abs=1e-4)
        assert report.precision.new == ("nf4" if quantized and folder == "run" else "float32")


def test_merging_into_weights_that_are_stored_quantized_is_refused(
    make_recipe, old_model, tokenizer, tmp_path, capsys
):
    base = AutoModelForCausalLM.from_pretrained(old_model, quantization_config=BitsAndBytesConfig(**NF4))
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    LoraConfig(**LORA, base_model_name_or_path=str(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    flags = ["--new", str(tmp_path / "adapter"), "--to", str(tmp_path / "merged")]
    assert main(["merge", str(make_recipe(model_name_or_path="base")), *flags]) == 2
    assert "stored quantized" in capsys.readouterr().err and not (tmp_path / "merged").exists()


def test_an_image_model_with_half_precision_weights_is_read_without_autocast(make_trainer, old_classifier):
    rows = tiny_classifiers.rows("resnet", tiny_classifiers.OLD_CLASSES, 100, 5)
    parts = {"model": old_classifier("resnet"), "train_dataset": rows[:4], "protected_datasets": {"old": rows[4:]}}
    (task,) = make_trainer(trainer=parts, model_init_kwargs={"dtype": "bfloat16"}).check().tasks
    assert task.change == 0 and task.before < 0.5


def test_the_report_names_both_precisions_when_they_differ(make_trainer):
    trainer = make_trainer(trainer={"protected_datasets": {"t": ProtectedTask(HELD_OUT)}}, compared_answers=0)
    assert "float32" not in str(trainer.check())
    trainer.model.bfloat16()
    report = trainer.check()
    assert (report.precision.old, report.precision.new) == ("float32", "bfloat16")
    assert "bfloat16" in str(report)


@pytest.mark.parametrize("averages", [True, False])
def test_a_second_visible_gpu_does_not_double_a_quantized_models_loss(make_config, old_model, averages):
    weights = []
    for count in (1, 2):
        settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "max_grad_norm": 0, "finish": False}
        settings |= {"model_init_kwargs": {"quantization_config": NF4}, "average_tokens_across_devices": averages}
        args = make_config(str(count), per_device_train_batch_size=8 // count, **settings)
        args._n_gpu = count
        parts = {"train_dataset": tiny.skill_rows("new")[:8], "protected_datasets": {"old": HELD_OUT}}
        (trainer := RetentionTrainer(old_model, args, peft_config=LoraConfig(**LORA), **parts)).train()
        weights.append([one for one in trainer.model.parameters() if one.requires_grad])
    assert_close(weights[1], weights[0])


def test_training_half_precision_weights_is_warned_of(make_trainer, caplog):
    make_trainer(model_init_kwargs={"dtype": "bfloat16"}, max_steps=1).train()
    assert "train in half precision" in caplog.text


@pytest.mark.parametrize("command", ["train", "check"])
def test_running_out_of_memory_gives_advice(make_recipe, tuned_model, monkeypatch, capsys, command):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. If reserved memory is large")

    flags = ["--new", tuned_model(True)] * (command == "check")
    monkeypatch.setattr(torch.nn.Embedding, "forward", full)
    assert main([command, str(make_recipe()), *flags]) == 2
    last = capsys.readouterr().err.splitlines()[-2:]
    assert last[0].endswith("Tried to allocate 2.00 GiB)") and "gradient_checkpointing" in last[1]
