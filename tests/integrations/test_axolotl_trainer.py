"""`AxolotlRetentionMixin` on the stock `Trainer`, called in axolotl's order. `test_axolotl.py` has the real one."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

from retention_trainer import InputError, ProtectedTask
from retention_trainer.checkpoint import hub
from retention_trainer.integrations.axolotl_trainer import AxolotlRetentionMixin

from .. import tiny


class Host(Trainer):
    def __init__(self, *args, **kwargs):  # As in axolotl's, `train_dataset` is not named.
        super().__init__(*args, **kwargs)


class Protected(AxolotlRetentionMixin, Host):
    pass


@pytest.fixture
def start(old_model, tmp_path):
    """Return a trainer, as it is when axolotl calls `train`."""

    def start(resume=None, **settings):
        tokenizer, rows = tiny.make_tokenizer(pad_token="<|end|>"), tiny.unseen_rows("first", 14)
        settings |= {"reference_cache_dir": str(tmp_path / "cache"), "compared_answers": 0, "preconditioner": "none"}
        trainer = Protected(
            model=AutoModelForCausalLM.from_pretrained(old_model),
            args=TrainingArguments(tmp_path / "run", max_steps=2, save_steps=1, disable_tqdm=True, use_cpu=True),
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            train_dataset=[tiny.tokenise(tokenizer, row) for row in [*tiny.skill_rows("new")[:8], rows[-1]]],
            processing_class=tokenizer,
            protected_datasets={"first": ProtectedTask(rows[:8], eval=rows[8:])},
            retention_kwargs=settings,
        )
        trainer.take_output_dir(resume)
        tokenizer.save_pretrained(trainer.args.output_dir)
        trainer.model.config.save_pretrained(trainer.args.output_dir)
        return trainer

    return start


def train_and_save(trainer, resume=None):
    trainer.train(resume)
    trainer.model.save_pretrained(folder := Path(trainer.args.output_dir))
    return folder


def test_it_judges_the_files_that_the_host_saved_and_replaces_them_only_if_asked(start, tokenizer, capsys):
    folder = train_and_save(trainer := start())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "sigmoid"}))
    trainer.create_model_card()
    (task,) = json.loads((folder / "retention.json").read_text())["tasks"]
    rows = tiny.unseen_rows("first")[8:13]  # The sixth held-out row is in the target.
    models = AutoModelForCausalLM.from_pretrained(folder), trainer.model
    saved, in_memory = (tiny.full_loss(model, tokenizer, rows).item() for model in models)
    assert task["after"] == pytest.approx(saved, rel=1e-3) != in_memory
    assert task["rows"] == 5 and "Verdict: " in capsys.readouterr().out

    with pytest.raises(InputError, match="already holds a result"):
        start()
    (folder / "notes.txt").write_text("mine")
    start(overwrite_output_dir=True)
    assert (folder / "notes.txt").exists() and not [*folder.rglob("*.safetensors"), *folder.glob("retention.*")]


def test_a_run_that_stopped_goes_on_in_its_folder(start, tmp_path):
    class Crash(TrainerCallback):
        def on_step_begin(self, *_, **__):
            raise ZeroDivisionError

    class CtrlC(TrainerCallback):
        def on_save(self, args, *_, model, **__):
            model.save_pretrained(args.output_dir)
            raise SystemExit

    for callback, error in ((Crash, ZeroDivisionError), (CtrlC, SystemExit)):
        (trainer := start()).add_callback(callback)
        with pytest.raises(error):
            trainer.train()
    train_and_save(trainer := start(checkpoint := str(tmp_path / "run" / "checkpoint-1")), checkpoint)
    assert trainer.state.global_step == 2 and not list(tmp_path.rglob("yours-*"))


def test_a_push_has_the_verdict_in_its_card(start, monkeypatch):
    cards = []
    monkeypatch.setattr(hub, "upload", lambda folder, *_, **__: cards.append((folder / "README.md").read_text()))
    folder = train_and_save(trainer := start())
    trainer.hub_model_id, trainer.push_in_progress = "org/tuned", None
    trainer.push_to_hub()
    assert json.loads((folder / "retention.json").read_text())["verdict"] in cards[0]


def test_a_failed_check_is_no_error_that_axolotl_ignores(start, monkeypatch):
    train_and_save(trainer := start())
    monkeypatch.setattr(trainer, "check", lambda: trainer.missing)
    with pytest.raises(RuntimeError, match="but was not judged"):
        trainer.create_model_card()
