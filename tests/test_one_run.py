"""What a run does, whichever way it is started: from Python, under the mixin, by a command or as a stage."""

import json
import os
import shutil
import signal
from datetime import datetime, timedelta

import pytest
import torch
import transformers as hf
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from retention_trainer import InputError, ProtectedTask, Report, RetentionMixin, RetentionTrainer, repair, run
from retention_trainer.cli import main
from retention_trainer.finishing import shaping
from retention_trainer.objectives.classification.classes import grow_head
from retention_trainer.reference.cache import ScoredRows
from retention_trainer.repairing.pace import Pace
from retention_trainer.training.head import HeadFit

from . import hosts, tiny
from . import tiny_classifiers as toy

LORA = {"r": 4, "target_modules": "all-linear"}


@pytest.fixture
def classes_recipe(old_classifier, tmp_path):
    """At this rate, two steps cannot teach a new class."""
    for name, classes in (("new", toy.NEW_CLASSES), ("old", toy.OLD_CLASSES)):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", toy.rows("bert", classes, 100, 50))
    keys = {"model_name_or_path": old_classifier("bert"), "train": "new.jsonl", "protect": {"old": "old.jsonl"}}
    keys |= {"output_dir": "run", "reference_cache_dir": "cache", "max_steps": 2, "learning_rate": 1e-5}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(keys | {"save_strategy": "no"}))
    return str(path)


@pytest.mark.parametrize("flags", [[], ["--lora.r", "2", "--lora.target_modules", "all-linear"]], ids=["all", "lora"])
def test_train_fits_a_grown_head_where_the_steps_alone_learn_nothing(classes_recipe, tmp_path, flags):
    accuracy = {}
    for method in ("none", "auto"):
        assert main(["train", classes_recipe, "--method", method, "--overwrite_output_dir", *flags]) == 0
        report = Report.load(tmp_path / "run" / "retention.json")
        accuracy[method] = report.target.metric.after
    assert accuracy["none"] < 0.1 and accuracy["auto"] > 0.8 and report.tasks[0].metric.after > 0.95


@pytest.mark.parametrize("method", ["none", "auto"])
def test_the_mixin_fits_a_head_that_the_user_has_grown(old_classifier, tmp_path, method):
    class Trainer(RetentionMixin, hf.Trainer):
        pass

    model, tokenizer = toy.model_class("bert").from_pretrained(old_classifier("bert")), toy.make_processor("bert")
    grow_head(model, names := [*toy.OLD_CLASSES, *toy.NEW_CLASSES])
    rows = [
        {**tokenizer(row["text"]), "label": names.index(row["label"])}
        for row in toy.rows("bert", toy.NEW_CLASSES, 100, 50)
    ]
    args = hf.TrainingArguments(tmp_path / "run", max_steps=2, learning_rate=1e-5, save_strategy="no", use_cpu=True)
    own = {"protected_datasets": {"old": toy.rows("bert", toy.OLD_CLASSES, 100, 50)}}
    own["retention_kwargs"] = {"method": method, "reference_cache_dir": str(tmp_path / "cache")}
    Trainer(model, args, train_dataset=rows, processing_class=tokenizer, **own).train()
    old, new = (
        toy.loss_and_accuracy(model, tokenizer, toy.rows("bert", classes, 300, 40))[1]
        for classes in (toy.OLD_CLASSES, toy.NEW_CLASSES)
    )
    assert old > 0.95 and (new > 0.8 if method == "auto" else new < 0.1)


def test_a_repair_pulls_a_grown_classifier_to_the_old_weights_but_for_its_head(classes_recipe, tmp_path, monkeypatch):
    assert (
        main(
            [
                "train",
                classes_recipe,
                "--method",
                "none",
                "--learning_rate",
                "0.01",
                "--output_dir",
                str(tmp_path / "tuned"),
            ]
        )
        == 0
    )
    seen, step = [], Pace.on_optimizer_step
    monkeypatch.setattr(Pace, "on_optimizer_step", lambda self, *a, **k: seen.append(self) or step(self, *a, **k))
    assert main(["repair", classes_recipe, "--new", str(tmp_path / "tuned")]) == 0
    pulled = {weight for weight, _ in seen[0].pulled}
    left = [name for name, weight in seen[0].trainer.model.named_parameters() if weight not in pulled]
    assert left == ["classifier.weight", "classifier.bias"]


@pytest.mark.parametrize("moment", [(HeadFit, "fit_all_classes"), (RetentionTrainer, "save_model")], ids=str)
def test_a_signal_after_the_last_step_waits_for_the_model_to_be_saved(
    classes_recipe, tmp_path, monkeypatch, capsys, moment
):
    assert main(["train", classes_recipe, "--output_dir", str(tmp_path / "unbroken")]) == 0
    original = getattr(*moment)
    monkeypatch.setattr(*moment, lambda *a, **k: os.kill(os.getpid(), signal.SIGTERM) or original(*a, **k))
    assert main(["train", classes_recipe]) == 143
    assert f"The trained model is saved in {tmp_path / 'run'}" in capsys.readouterr().err
    ours, expected = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "unbroken"))
    assert ours == expected


@pytest.mark.parametrize("error", [InputError("a metric failed"), OSError(28, os.strerror(28)), RuntimeError("a bug")])
def test_any_ending_after_the_save_says_where_the_model_is(classes_recipe, tmp_path, monkeypatch, capsys, error):
    def fail(_):
        raise error

    monkeypatch.setattr(RetentionTrainer, "_report", fail)
    if isinstance(error, RuntimeError):
        with pytest.raises(RuntimeError, match="The trained model is saved in"):
            main(["train", classes_recipe])
    else:
        assert main(["train", classes_recipe]) == 2 and "The trained model is saved in" in capsys.readouterr().err
    assert hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run").config.num_labels == 6


@pytest.mark.parametrize("door", ["python", "mixin", "train", "stage"])
def test_the_model_is_judged_as_it_is_saved(make_trainer, make_recipe, old_model, tmp_path, monkeypatch, door):
    save = hf.LlamaForCausalLM.save_pretrained

    def lossy(model, folder, **kwargs):
        weights = model.state_dict() | {"model.norm.weight": torch.zeros_like(model.model.norm.weight)}
        save(model, folder, **kwargs | {"state_dict": weights})

    monkeypatch.setattr(hf.LlamaForCausalLM, "save_pretrained", lossy)
    settings = {"learning_rate": 0.0, "max_steps": 1}
    if door in ("python", "mixin"):
        host = hosts.make_host("SFT", old_model, tmp_path, "auto", **settings) if door == "mixin" else None
        (trainer := host or make_trainer(**settings)).train()
        report = trainer.check()
        assert not list(tmp_path.glob("*/_retention_*/"))
    else:
        stages = {"train": None, "stages": [{"name": "a", "train": "new.jsonl"}]} if door == "stage" else {}
        assert main(["train", str(make_recipe(save_strategy="no", compared_answers=0, **settings, **stages))]) == 0
        report = Report.load(tmp_path / "run" / "retention.json")
    assert report.verdict == "forgot" and len(report.loaded) == (door == "mixin")  # Its old model is in memory.


@pytest.mark.parametrize("door", ["python", "mixin", "stage"])
def test_under_a_fresh_adapter_rows_are_scored_as_they_are_needed(
    make_trainer, make_recipe, old_model, tmp_path, monkeypatch, door
):
    counts, step = [], hf.Trainer.training_step

    def counted(*args, **kwargs):
        counts.append(sum(len(ScoredRows(path)) for path in (tmp_path / "cache").glob("*.arrow")))
        return step(*args, **kwargs)

    monkeypatch.setattr(hf.Trainer, "training_step", counted)
    monkeypatch.setattr(shaping, "PROTECTED_TOKENS", 256)  # Or the preconditioner would read all of so few rows.
    settings = {"max_steps": 16, "learning_rate": 0.02}
    if door == "stage":
        stages = [{"name": "a", "train": "new.jsonl"}]
        assert main(["train", str(make_recipe(train=None, stages=stages, lora=LORA, **settings))]) == 0
        report = Report.load(tmp_path / "run" / "retention.json")
    else:
        if door == "mixin":
            model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(old_model), LoraConfig(**LORA))
            trainer = hosts.make_host("SFT", model, tmp_path, "auto", **settings)
        else:
            parts = {"peft_config": LoraConfig(**LORA), "protected_datasets": hosts.PROTECTED}
            trainer = make_trainer(trainer=parts, **settings)
        trainer.train()
        trainer.model.merge_and_unload()  # The old model is no longer there to be had by switching the adapter off.
        report = trainer.check() if door == "mixin" else trainer._run.old_results(trainer.model, has_trained=True)
    assert counts[0] < counts[-1]
    if door == "python":
        old, item = hf.AutoModelForCausalLM.from_pretrained(old_model), trainer._inputs.tasks[0].held_out[0]
        ids, labels = (torch.tensor(values).long()[None] for values in (item.row.input_ids, item.row.labels))
        assert report.tasks[0][0].loss == pytest.approx(old(ids, labels=labels).loss.item(), abs=1e-5)
    else:
        assert all(task.kl > 1e-4 for task in report.tasks)


@pytest.mark.parametrize("command", ["check", "repair"])
def test_a_dry_run_loads_no_weights(make_recipe, tuned_model, tmp_path, monkeypatch, capsys, command):
    words = [command, str(make_recipe(max_steps=None)), "--new", tuned_model(True), "--dry_run"]
    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    assert main(words) == 0 and not (tmp_path / "run").exists()
    shown = capsys.readouterr().out
    expected = (
        ("32 held-out rows", "100 steps") if command == "repair" else ("160 held-out rows", "scores 480 protected")
    )
    assert all(text in shown for text in expected)


def test_repair_in_python_gives_what_the_command_does(make_recipe, make_config, tuned_model, tmp_path):
    recipe = make_recipe(protect={"first": "first.jsonl"}, learning_rate=None, compared_answers=0)
    assert main(["repair", str(recipe), "--new", tuned_model(True)]) == 0
    args = make_config("unused", learning_rate=5e-5, compared_answers=0)
    parts = {"train_dataset": tmp_path / "new.jsonl", "protected_datasets": {"first": tmp_path / "first.jsonl"}}
    report = repair(None, tuned_model(True), tmp_path / "python", args=args, **parts)
    assert report == Report.load(tmp_path / "run" / "retention.json") and report.before_repair.verdict == "forgot"
    weights = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("run", "python")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert (args.learning_rate, args.output_dir) == (5e-5, str(tmp_path / "unused"))


def test_a_trainer_with_a_ref_model_is_held_to_that_model(make_trainer, old_model, tuned_model, tokenizer):
    rows = tiny.unseen_rows("first", 40)
    parts = {"model": tuned_model(False), "protected_datasets": {"t": ProtectedTask(rows[8:], eval=rows[:8])}}
    trainer = make_trainer(trainer=parts | {"ref_model": old_model}, compared_answers=0)
    trainer.train()
    report = trainer.check()
    figures = report.tasks[0].before, report.before_repair.tasks[0].after
    models = map(hf.AutoModelForCausalLM.from_pretrained, (old_model, tuned_model(False)))
    assert figures == pytest.approx([tiny.full_loss(model, tokenizer, rows[:8]).item() for model in models], abs=1e-4)


@pytest.mark.parametrize("door", ["python", "elsewhere", "mixin"])
def test_a_template_that_prints_the_date_resumes_on_another_day(make_trainer, old_model, tmp_path, monkeypatch, door):
    template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML
    talk = [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]}
        for row in hosts.ROWS[:32]
    ]
    monkeypatch.setattr(hosts, "ROWS", talk)
    monkeypatch.setattr(hosts, "preference", dict)
    make_tokenizer = tiny.make_tokenizer
    monkeypatch.setattr(tiny, "make_tokenizer", lambda **kwargs: make_tokenizer(template, **kwargs))

    def trainer(name):
        settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        if door == "mixin":
            return hosts.make_host("SFT", old_model, tmp_path, "auto", **settings)
        return make_trainer(name, {"processing_class": tiny.make_tokenizer()}, **settings)

    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    (unbroken := trainer("run")).train()
    folder = unbroken._output.path
    shutil.rmtree(folder / "checkpoint-4")
    for module in (run, hf.utils.chat_template_utils):
        monkeypatch.setattr(module, "datetime", Tomorrow)
    resumed = trainer("other" if door == "elsewhere" else "run")
    assert resumed.train(str(folder / "checkpoint-2")).global_step == 4
    # A host encodes its own target, with its own clock.
    assert door == "mixin" or torch.equal(tiny.weights(resumed.model), tiny.weights(unbroken.model))
    saved = json.loads((resumed._output.path / "checkpoint-4" / "trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["RetentionTrainer"]["date"] == unbroken._run.reading["date"] is not None
