"""Watching a run, and ending it early: by a signal, or because its tasks cannot be held."""

import multiprocessing
import os
import shlex
import signal
import time

import pytest

from retention_trainer import ProtectedTask, Report, RetentionTrainer
from retention_trainer.cli import main

from .. import tiny


@pytest.fixture
def signal_at(monkeypatch):
    def arrange(number, step):
        training_step, sent = RetentionTrainer.training_step, []

        def interrupted(self, *args):
            if self.state.global_step == step and not sent:
                sent.append(os.kill(os.getpid(), number))
            return training_step(self, *args)

        monkeypatch.setattr(RetentionTrainer, "training_step", interrupted)

    return arrange


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_gives_the_command_that_goes_on(
    make_recipe, signal_at, tmp_path, capsys, number
):
    protect = {"first": {"path": "first.jsonl", "max_rows": 20}}
    recipe, handler = (
        str(make_recipe(protect=protect, save_strategy="no", compared_answers=0)),
        signal.getsignal(number),
    )
    assert main(["train", recipe, "--output_dir", str(tmp_path / "unbroken")]) == 0
    signal_at(number, step=1)
    assert main(["train", recipe]) == 128 + number and signal.getsignal(number) is handler
    command = resume_command(capsys)

    assert main(["check", recipe]) == 2 and "unfinished, at step 2" in capsys.readouterr().err
    report = tmp_path / "report.json"
    main(["check", recipe, "--new", str(tmp_path / "run" / "checkpoint-2"), "--report", str(report)])
    assert "unfinished, at step 2 of 4" in "".join(Report.load(report).warnings)

    assert main(command) == 0
    ours, expected = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "unbroken"))
    assert ours == expected


def resume_command(capsys):
    return shlex.split(capsys.readouterr().err.partition("To go on:")[2].splitlines()[1])[1:]


def test_a_repair_goes_on_after_a_signal(make_recipe, tuned_model, signal_at, tmp_path, capsys):
    recipe = make_recipe(protect={"first": {"path": "first.jsonl", "max_rows": 20}}, compared_answers=0)
    repair = ["repair", str(recipe), "--new", tuned_model(True)]
    assert main([*repair, "--output_dir", str(tmp_path / "unbroken")]) == 0
    signal_at(signal.SIGINT, step=1)
    assert main(repair) == 130 and main(resume_command(capsys)) == 0
    ours, expected = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("run", "unbroken"))
    assert ours == expected


def test_the_command_that_goes_on_keeps_the_finished_stages(make_recipe, monkeypatch, tmp_path, capsys):
    stages = [{"name": name, "train": {"path": f"{name}.jsonl", "max_rows": 20}} for name in ("first", "last")]
    recipe = make_recipe(train=None, protect=None, stages=stages, overwrite_output_dir=True, compared_answers=0)
    training_step, steps = RetentionTrainer.training_step, []

    def interrupted(*args):
        steps.append(os.kill(os.getpid(), signal.SIGINT) if len(steps) == 5 else None)
        return training_step(*args)

    monkeypatch.setattr(RetentionTrainer, "training_step", interrupted)
    assert main(["train", str(recipe)]) == 130
    assert main(resume_command(capsys)) == 0 and len(steps) == 2 * 4


def test_patience_leaves_a_stage_unfinished(make_recipe, tmp_path, capsys):
    protect, stages = (
        {"hard": {"path": "first.jsonl", "max_rows": 20, "allow": -1}},
        [{"name": "a", "train": "new.jsonl"}],
    )
    recipe = make_recipe(train=None, protect=protect, stages=stages, forgetting_patience=2, compared_answers=0)
    assert main(["train", str(recipe)]) == 2 and "has stopped it" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/stage-1/protected"))


@pytest.mark.slow
def test_a_signal_to_the_whole_group_spares_the_loaders_workers(make_recipe, monkeypatch, tmp_path):
    recipe = make_recipe(protect={"first": {"path": "first.jsonl", "max_rows": 20}}, dataloader_num_workers=1)
    training_step = RetentionTrainer.training_step

    def interrupted(*args):
        os.killpg(os.getpid(), signal.SIGTERM)  # The group that `job` makes, and no other.
        time.sleep(0.2)
        return training_step(*args)

    def job():
        os.setsid()
        os._exit(main(["train", str(recipe), "--compared_answers", "0"]))

    monkeypatch.setattr(RetentionTrainer, "training_step", interrupted)
    (process := multiprocessing.get_context("fork").Process(target=job)).start()
    process.join(120)
    assert process.exitcode == 143 and (tmp_path / "run" / "checkpoint-1").exists()


def test_a_signal_before_training_ends_the_command_at_once(make_recipe, monkeypatch, capsys):
    monkeypatch.setattr(RetentionTrainer, "_prepare_run", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["train", str(make_recipe())]) == 143
    assert capsys.readouterr().err.endswith("Interrupted, with no checkpoint to resume from.\n")


def test_patience_stops_a_run_and_names_the_task(make_trainer):
    rows = tiny.unseen_rows("first", 20)
    tasks = {"hard": ProtectedTask(rows, allow=-1), "easy": ProtectedTask(tiny.unseen_rows("last", 20))}
    settings = {"learning_rate": 0, "max_steps": 9, "gradient_accumulation_steps": 2, "compared_answers": 0}
    trainer = make_trainer(trainer={"protected_datasets": tasks}, forgetting_patience=3, **settings)
    trainer.train()
    (warning,) = [warning for warning in trainer.check().warnings if "forgetting_patience" in warning]
    assert trainer.state.global_step == 3 and warning.startswith("hard: over the tolerance for 3 steps")


def test_evaluation_reports_each_tasks_change_on_its_validation_rows(make_trainer, tokenizer):
    rows = tiny.unseen_rows("first", 24)
    arguments = {"protected_datasets": {"first": ProtectedTask(rows[4:], watch=rows[:4])}}
    arguments["eval_dataset"] = tiny.skill_rows("new")[300:304]
    trainer = make_trainer(trainer=arguments, eval_strategy="steps", eval_steps=4, compared_answers=0, finish=False)
    before = tiny.full_loss(trainer.model, tokenizer, rows[:4]).item()
    trainer.train()
    (log,) = [log for log in trainer.state.log_history if "eval_loss" in log]
    change = tiny.full_loss(trainer.model, tokenizer, rows[:4]).item() - before
    assert log["eval_retention/change/first"] == pytest.approx(change, abs=1e-5) and abs(change) > 1e-3
