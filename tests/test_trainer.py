"""`RetentionTrainer` against the stock `Trainer`, and through its own interface."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import datasets
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    TrainerCallback,
    TrainingArguments,
)

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer

from . import tiny


def lora():
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda args, state, control, **_: self.seen.append((name, state.global_step))
        return super().__getattribute__(name)


def test_none_gives_the_stock_trainers_weights(make_trainer, old_model, tmp_path):
    def model():
        return AutoModelForCausalLM.from_pretrained(old_model, attention_dropout=0.1)

    settings = {"max_steps": 6, "learning_rate": 3e-3, "gradient_accumulation_steps": 2}
    stock = tiny.stock_trainer(model(), tiny.skill_rows("new")[:256], tmp_path / "stock", **settings)
    stock.train()
    ours = make_trainer(method="none", trainer={"model": model()}, **settings)
    ours.train()
    assert torch.equal(tiny.weights(ours.model), tiny.weights(stock.model))


def test_callbacks_evaluation_and_logged_losses_are_the_stock_trainers(make_trainer, old_model, tmp_path):
    def accuracy(prediction):
        labels = prediction.label_ids[:, 1:]
        return {"accuracy": (prediction.predictions.argmax(-1)[:, :-1] == labels)[labels != -100].mean()}

    # At a rate of 0 both have the same weights throughout, so any difference is the constraints leaking in.
    settings = {"max_steps": 4, "learning_rate": 0, "gradient_accumulation_steps": 2, "logging_steps": 1}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    settings |= {"per_device_eval_batch_size": 8}
    rows, events = tiny.skill_rows("new")[:256], [Events(), Events()]
    stock = tiny.stock_trainer(AutoModelForCausalLM.from_pretrained(old_model), rows, tmp_path / "stock", **settings)
    stock.compute_metrics = accuracy
    ours = make_trainer(trainer={"eval_dataset": rows[:20], "compute_metrics": accuracy}, **settings)
    for trainer, callback in zip((stock, ours), events, strict=True):
        trainer.add_callback(callback)
        trainer.train()

    assert events[0].seen == events[1].seen
    for key in ("loss", "eval_loss", "eval_accuracy"):
        expected, actual = ([log[key] for log in t.state.log_history if key in log] for t in (stock, ours))
        assert expected
        assert actual == pytest.approx(expected)
    assert ours.evaluate(rows[:20])["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"])
    assert ours.predict(rows[:20]).metrics["test_loss"] == pytest.approx(stock.evaluate()["eval_loss"])


@pytest.mark.outcome
@pytest.mark.parametrize("adapter", [False, True])
def test_plain_fine_tuning_forgets_and_auto_does_not(make_trainer, old_model, tokenizer, adapter):
    old = AutoModelForCausalLM.from_pretrained(old_model)
    held_out = {skill: tiny.unseen_rows(skill)[200:] for skill in tiny.OLD_SKILLS}
    target = tiny.skill_rows("new")[256:356]
    reports, before = {}, [tiny.full_loss(old, tokenizer, rows).item() for rows in (target, *held_out.values())]
    for method in ("none", "auto"):
        protected = {name: ProtectedTask(tiny.unseen_rows(name, 200), eval=rows) for name, rows in held_out.items()}
        arguments = {
            "protected_datasets": protected,
            "eval_dataset": target,
            "peft_config": lora() if adapter else None,
        }
        trainer = make_trainer(method, arguments, method=method, max_steps=150, per_device_train_batch_size=16)
        trainer.train()
        trainer.save_model()
        report = reports[method] = trainer.check()

        folder = Path(trainer.args.output_dir)
        assert Report.load(folder / "retention.json") == report
        assert (folder / "adapter_model.safetensors").exists() == adapter
        saved = AutoModelForCausalLM.from_pretrained(folder)
        after = [tiny.full_loss(saved, tokenizer, rows).item() for rows in (target, *held_out.values())]
        assert [result.before for result in (report.target, *report.tasks)] == pytest.approx(before, abs=1e-4)
        assert [result.after for result in (report.target, *report.tasks)] == pytest.approx(after, abs=1e-4)

    plain, auto = reports.values()
    assert [task.verdict for task in plain.tasks] == ["forgot"] * 3
    assert auto.verdict == "kept"
    assert auto.target.before - auto.target.after > 0.9 * (plain.target.before - plain.target.after)


@pytest.mark.parametrize("method", ["auto", "sonex", "replay"])
def test_accumulation_gives_the_same_update(make_trainer, method):
    results = []
    for steps in (1, 4):
        batch = {"per_device_train_batch_size": 16 // steps, "gradient_accumulation_steps": steps}
        trainer = make_trainer(str(steps), method=method, optim="sgd", learning_rate=0.1, **batch)
        trainer.train()
        results.append(tiny.weights(trainer.model))
    assert_close(*results)


def test_the_worst_task_and_the_multipliers_are_logged(make_trainer):
    protected = {
        "../easy": tiny.unseen_rows("first", 160),
        "hard": ProtectedTask(tiny.unseen_rows("last", 40), allow=-1),
    }
    trainer = make_trainer(trainer={"protected_datasets": protected}, logging_steps=4, learning_rate=0)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["retention/worst_task"], log["retention/worst_estimate"]) == ("hard", pytest.approx(1, abs=1e-5))
    assert log["retention/change/hard"] == pytest.approx(0, abs=1e-5)
    multipliers = [log["retention/multiplier/___easy"], log["retention/multiplier/hard"]]
    assert multipliers == [task.multiplier for task in trainer.check().tasks]
    assert multipliers[0] < 0.5 < multipliers[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "adapter"),
    [
        ("auto", False),
        ("auto", True),
        ("sonex", False),
        ("replay", False),
        ("none", False),
        ("sox", True),
        ("sonx", True),
        ("alexr2", True),
        ("alexr2", False),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(make_trainer, tmp_path, method, adapter):
    def run(resume):
        # 40 rows make an epoch of five steps, so the checkpoint is inside the second.
        arguments = {"train_dataset": tiny.skill_rows("new")[:40], "peft_config": lora() if adapter else None}
        saving = {"save_strategy": "steps", "save_steps": 7}
        trainer = make_trainer("run", arguments, method=method, max_steps=11, compared_answers=4, **saving)
        trainer.train(resume)
        return tiny.weights(trainer.model), trainer.state.stateful_callbacks["RetentionTrainer"], trainer.check()

    unbroken = run(None)
    assert run(True)[2] == unbroken[2], "with no step left to take"
    shutil.rmtree(tmp_path / "run" / "checkpoint-11")
    shutil.rmtree(tmp_path / "cache")
    resumed = run(True)
    assert torch.equal(resumed[0], unbroken[0])
    assert resumed[1:] == unbroken[1:]


def test_resuming_after_a_change_is_refused_with_its_name(make_trainer, old_model, tmp_path):
    make_trainer(save_strategy="steps").train()
    fewer = {skill: tiny.unseen_rows(skill, 39 if skill == "last" else 40) for skill in tiny.OLD_SKILLS}
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "checkpoint-4")
    trained.name_or_path = old_model
    for changes, message in [
        ({"method": "sonex"}, r"method \(from auto to sonex\)"),
        ({"trainer": {"protected_datasets": fewer}}, 'saved: the data of task "last"\\.'),
        ({"trainer": {"peft_config": lora()}}, r"saved: the weights to train \(lora\)\."),
        ({"trainer": {"model": trained}}, "the old model"),
    ]:
        with pytest.raises(InputError, match=message):
            make_trainer(**changes).train(True)

    longer = make_trainer(max_steps=6)
    assert longer.train(True).global_step == 6
    path = tmp_path / "run" / "checkpoint-4" / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["RetentionTrainer"]["format_version"] = 2
    path.write_text(json.dumps(state))
    with pytest.raises(InputError, match="format is 2"):
        make_trainer().train(True)


def test_resuming_under_another_lora_alpha_is_refused(make_trainer):
    make_trainer(trainer={"peft_config": lora()}, save_strategy="steps").train()
    with pytest.raises(InputError, match="lora"):
        make_trainer(trainer={"peft_config": LoraConfig(r=8, lora_alpha=64, target_modules="all-linear")}).train(True)


def test_trained_weights_are_never_cached_as_the_old_models(make_trainer):
    trainer = make_trainer(method="none")
    trainer.train()
    trainer.args.method = "auto"
    with pytest.raises(InputError, match="its weights have changed"):
        trainer.train()


def test_a_change_of_method_takes_effect_in_the_next_run(make_trainer):
    trainer = make_trainer()
    trainer.train()
    trainer.args.method = "none"
    trainer.train()
    assert trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"] is None


def test_model_init_leaves_one_model_in_memory(make_trainer, old_model, tokenizer):
    alive = weakref.WeakSet()

    def model_init():
        alive.add(model := AutoModelForCausalLM.from_pretrained(old_model))
        return model

    trainer = make_trainer(trainer={"model": None, "model_init": model_init, "processing_class": tokenizer})
    trainer.train()
    gc.collect()
    assert set(alive) == {trainer.model}


def test_rows_that_the_collator_would_spoil_are_refused(make_trainer):
    with pytest.raises(InputError, match="row 1: the row is packed"):
        make_trainer(trainer={"train_dataset": [{"input_ids": [3, 4, 5, 6], "position_ids": [0, 1, 0, 1]}]})
    collator = DataCollatorForLanguageModeling(tiny.make_tokenizer(pad_token="<|start|>"), mlm=False)
    with pytest.raises(InputError, match="cannot pad"):
        make_trainer(trainer={"data_collator": collator})


def test_a_result_is_replaced_only_on_request(make_trainer, tmp_path):
    first = make_trainer(trainer={"peft_config": lora()}, save_strategy="steps")
    first.train()
    first.save_model()
    (tmp_path / "run" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already holds a result"):
        make_trainer().train()
    make_trainer().check()
    assert not (tmp_path / "run" / "retention.json").exists()

    with pytest.raises(ValueError, match="Invalid beta"):
        make_trainer(overwrite_output_dir=True, adam_beta2=999).train()
    with pytest.raises(InputError, match="holds the old model"):
        make_trainer(trainer={"model": tmp_path / "run"}, overwrite_output_dir=True).train()
    assert (tmp_path / "run" / "adapter_model.safetensors").exists()

    (tmp_path / "run" / "chat_template.jinja").write_text("of the earlier model")
    with pytest.raises(InputError, match="no run wrote them"):
        make_trainer(overwrite_output_dir=True).train()
    (tmp_path / "run" / "chat_template.jinja").unlink()
    make_trainer(overwrite_output_dir=True).train()
    left = {path.name for path in (tmp_path / "run").iterdir()}
    assert "notes.txt" in left
    assert not left & {"checkpoint-4", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"}


def test_an_adapter_that_goes_on_training_is_part_of_the_old_model(make_trainer, tmp_path, tokenizer):
    first = make_trainer("first", {"peft_config": lora()}, method="none", max_steps=20)
    first.train()
    first.save_model()
    rows = tiny.unseen_rows("last")
    arguments = {
        "model": tmp_path / "first",
        "protected_datasets": {"last": ProtectedTask(rows[:40], eval=rows[40:50])},
    }
    second = make_trainer("second", arguments)
    second.train()
    task = second.check().tasks[0]
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "first")
    assert task.before == pytest.approx(tiny.full_loss(adapted, tokenizer, rows[40:50]).item(), abs=1e-4)
    assert task.change != 0
    with pytest.raises(InputError, match="an adapter already"):
        make_trainer("third", arguments | {"peft_config": lora()})


@pytest.mark.parametrize("form", ["labels", "completion_mask", "tensors", "stream", "model_init"])
def test_other_forms_of_input_train_as_raw_rows_do(make_trainer, old_model, tokenizer, form):
    def tokenised(rows):
        rows = [tiny.tokenise(tokenizer, row) for row in rows]
        if form == "completion_mask":
            rows = [{"input_ids": r["input_ids"], form: [int(label != -100) for label in r["labels"]]} for r in rows]
        return datasets.Dataset.from_list(rows).with_format("torch" if form == "tensors" else None)

    target, protected = tiny.skill_rows("new")[:8], tiny.unseen_rows("last", 1)
    raw = {"train_dataset": target, "protected_datasets": {"last": protected}}
    if form == "stream":
        other = raw | {"train_dataset": datasets.Dataset.from_list(target).to_iterable_dataset()}
    elif form == "model_init":
        other = raw | {"model": None, "model_init": lambda: AutoModelForCausalLM.from_pretrained(old_model)}
        other["processing_class"] = tokenizer
    else:
        other = {"train_dataset": tokenised(target), "protected_datasets": {"last": tokenised(protected)}}
    trainers = [
        make_trainer(str(i), arguments, optim="sgd", learning_rate=0.1) for i, arguments in enumerate([raw, other])
    ]
    for trainer in trainers:
        trainer.train()
    assert_close(*(tiny.weights(trainer.model) for trainer in trainers))


def test_tokenised_rows_are_cut_to_max_length_too(make_trainer):
    rows = [{"input_ids": list(range(3, 23))}]
    assert make_trainer(trainer={"train_dataset": rows}, max_length=12).train_dataset[0]["input_ids"] == [
        *range(3, 15)
    ]


def test_the_users_collator_makes_the_labels_of_protected_rows_too(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    model, ids = tiny.make_model(tokenizer), [5, 6, 7, 1, 8]
    expected = model(torch.tensor([ids]), labels=torch.tensor([[5, 6, 7, -100, 8]])).loss.item()
    trainer = RetentionTrainer(
        model,
        TrainingArguments(tmp_path / "run", max_steps=2, use_cpu=True),
        DataCollatorForLanguageModeling(tiny.make_tokenizer(pad_token="<|start|>"), mlm=False),
        [{"input_ids": [9] * n} for n in range(2, 6)],
        protected_datasets={"task": ProtectedTask([{"input_ids": [3, 4]}], eval=[{"input_ids": ids}])},
    )
    assert trainer.train().global_step == 2
    assert trainer.check().tasks[0].before == pytest.approx(expected)
    assert list((tmp_path / "assets" / "retention-trainer").glob("*.arrow"))
