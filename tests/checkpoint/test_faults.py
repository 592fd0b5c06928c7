"""Killed jobs, full disks and shared caches, in real processes, against an unbroken run."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from unittest.mock import patch

import pytest
import torch
from transformers import Trainer

from retention_trainer import Report, RetentionTrainer
from retention_trainer.checkpoint.output_dir import OutputDir
from retention_trainer.checkpoint.record import RECORD_NAME, FileRecord
from retention_trainer.cli import main
from retention_trainer.reference import cache

from .. import tiny

pytestmark = pytest.mark.slow
FORK = multiprocessing.get_context("fork")  # A new interpreter would spend its life on imports.
EITHER_WAY = ["--resume_from_checkpoint", "--overwrite_output_dir"]
PHASES = {
    "preparation": (cache, "write"),
    "training": (RetentionTrainer, "training_step"),
    "checkpoint": (Trainer, "_save_checkpoint"),
    "saving": (RetentionTrainer, "save_model"),
    "reporting": (OutputDir, "write_report"),
}


@pytest.fixture
def recipe(make_recipe, tmp_path):
    """Epochs of two steps, with dropout. The rate is constant, so that a step too many would show."""
    tiny.write_jsonl(tmp_path / "few.jsonl", tiny.skill_rows("new")[:16])
    protect = {"first": {"path": "first.jsonl", "max_rows": 20}, "last": {"path": "last.jsonl", "max_rows": 20}}
    settings = {"max_steps": 5, "save_steps": 2, "save_total_limit": 1, "lr_scheduler_type": "constant"}
    settings |= {"model_init_kwargs": {"attention_dropout": 0.2}, "compared_answers": 0}
    return str(make_recipe(train="few.jsonl", protect=protect, **settings))


def outcome(folder):
    return (folder / "model.safetensors").read_bytes(), replace(Report.load(folder / "retention.json"), warnings=[])


def clear(tmp_path):
    for name in ("run", "cache"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)


@pytest.fixture
def unbroken(recipe, tmp_path):
    assert main(["train", recipe]) == 0
    return outcome(tmp_path / "run")


def around(phase, wrapper):
    function = getattr(*PHASES[phase])
    return patch.object(*PHASES[phase], lambda *args, **kwargs: wrapper(lambda: function(*args, **kwargs)))


def kill_during(recipe, phase, call, delay):
    """Kill a run `delay` seconds into a phase's `call`-th call, or at the end of that call if it is quicker."""
    has_begun, calls = FORK.Event(), iter(range(1000))

    def announce(run):
        if next(calls) != call:
            return run()
        has_begun.set()
        run()
        signal.pause()

    with around(phase, announce):
        (job := FORK.Process(target=main, args=(["train", recipe, *EITHER_WAY],))).start()
    was_reached = has_begun.wait(120)
    time.sleep(delay)
    job.kill()
    job.join()
    assert was_reached and job.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_run_resumes_to_the_unbroken_runs_weights(recipe, tmp_path, phase):
    durations = []

    def timed(run):
        start, result = time.perf_counter(), run()
        durations.append(time.perf_counter() - start)
        return result

    with around(phase, timed):
        assert main(["train", recipe]) == 0
    expected, chance = outcome(tmp_path / "run"), random.Random(phase)
    for call in [len(durations) - 1, *chance.choices(range(len(durations)), k=3)]:
        clear(tmp_path)
        kill_during(recipe, phase, call, chance.random() * durations[call])
        assert main(["train", recipe, *EITHER_WAY]) == 0
        assert outcome(tmp_path / "run") == expected
        written = {path for path in (tmp_path / "run").rglob("*") if path.is_file()}
        assert written - set(FileRecord(tmp_path / "run").owned()) == {tmp_path / "run" / RECORD_NAME}


@pytest.mark.parametrize("name", ["trainer_state.json", "model.safetensors", "optimizer.pt", "rng_state.pth"])
def test_a_checkpoint_that_is_cut_short_is_passed_over_or_refused(recipe, tmp_path, capsys, name):
    command = ["train", recipe, "--save_total_limit", "2"]
    assert main(command) == 0
    expected, last = outcome(tmp_path / "run"), tmp_path / "run" / "checkpoint-5"
    (last / name).write_bytes((last / name).read_bytes()[:-50])

    assert main([*command, "--resume_from_checkpoint", str(last)]) == 2
    assert "checkpoint-5: the checkpoint is cut short" in capsys.readouterr().err
    assert main([*command, "--resume_from_checkpoint"]) == 0
    assert outcome(tmp_path / "run") == expected
    warnings = Report.load(tmp_path / "run" / "retention.json").warnings
    assert "checkpoint-5 is cut short, so training goes on from step 4." in warnings


def test_a_checkpoint_with_files_missing_is_never_resumed_in_silence(recipe, tmp_path, caplog):
    command = ["train", recipe, "--save_total_limit", "2"]
    assert main(command) == 0
    (tmp_path / "run" / "checkpoint-5" / "model.safetensors").unlink()
    (tmp_path / "run" / "checkpoint-4" / "optimizer.pt").unlink()
    assert main([*command, "--resume_from_checkpoint"]) == 0
    assert "checkpoint-5 is cut short" in caplog.text and "checkpoint-4 lacks the optimizer's" in caplog.text
    assert "nothing is trained" not in caplog.text
    assert main([*command, "--resume_from_checkpoint", "--learning_rate", "0.5"]) == 0
    assert "nothing is trained" in caplog.text


def test_a_checkpoint_that_is_being_replaced_does_not_pass_for_whole(recipe, unbroken, tmp_path):
    assert main(["train", recipe, "--save_total_limit", "3", "--overwrite_output_dir"]) == 0
    shutil.rmtree(tmp_path / "run" / "checkpoint-5")
    again = ["--resume_from_checkpoint", str(tmp_path / "run" / "checkpoint-2"), "--seed", "1"]
    with patch.object(Trainer, "_save_rng_state", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        main(["train", recipe, *again])
    assert main(["train", recipe, "--resume_from_checkpoint"]) == 0
    assert outcome(tmp_path / "run") == unbroken


@pytest.mark.parametrize("first_to_fail", ["cache", "model.safetensors", "optimizer.pt"])
def test_a_full_disk_gives_a_clear_error_and_no_verdict(recipe, unbroken, tmp_path, first_to_fail):
    files = [*(tmp_path / "cache").iterdir()] if first_to_fail == "cache" else tmp_path.glob(f"run/*/{first_to_fail}")
    room = max(path.stat().st_size for path in files) - 1000
    clear(tmp_path)

    def run_without_room(results):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with redirect_stderr(StringIO()) as errors, patch("sys.stdout", StringIO()):
            results.put((main(["train", recipe]), errors.getvalue()))

    FORK.Process(target=run_without_room, args=(results := FORK.Queue(),)).start()
    code, errors = results.get(timeout=120)
    assert code == 2 and "the disk seems full" in errors
    assert not (tmp_path / "run" / "retention.json").exists()
    assert main(["train", recipe, *EITHER_WAY]) == 0
    assert outcome(tmp_path / "run") == unbroken


def test_a_disk_that_fills_at_the_last_checkpoint_still_gives_the_model_and_its_verdict(recipe, unbroken, tmp_path):
    room = (tmp_path / "run" / "checkpoint-5" / "optimizer.pt").stat().st_size - 1000
    shutil.rmtree(tmp_path / "run")

    def run_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with redirect_stderr(StringIO()), patch("sys.stdout", StringIO()):
            sys.exit(main(["train", recipe, "--save_steps", "100"]))

    (job := FORK.Process(target=run_without_room)).start()
    job.join(120)
    assert job.exitcode == 0 and outcome(tmp_path / "run") == unbroken
    assert not (tmp_path / "run" / "checkpoint-5" / "optimizer.pt").exists()
    assert main(["train", recipe, "--resume_from_checkpoint"]) == 0 and outcome(tmp_path / "run") == unbroken


def test_a_kill_while_the_only_checkpoints_optimizer_is_written_keeps_the_finished_weights(recipe, unbroken, tmp_path):
    shutil.rmtree(tmp_path / "run")
    command, save = ["train", recipe, "--save_steps", "100"], torch.save

    def cut_short(value, path, **kwargs):
        save(value, path, **kwargs)
        if str(path).endswith("optimizer.pt"):
            os.truncate(path, 1000)
            os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(torch, "save", cut_short):
        (job := FORK.Process(target=main, args=(command,))).start()
    job.join(120)
    assert job.exitcode == -signal.SIGKILL
    with patch.object(RetentionTrainer, "training_step", side_effect=AssertionError):
        assert main([*command, "--resume_from_checkpoint"]) == 0 and outcome(tmp_path / "run") == unbroken


def test_two_runs_fill_one_cache_at_once(recipe, unbroken, tmp_path):
    clear(tmp_path)
    together = FORK.Barrier(2)

    def in_step(run):
        together.wait(120)
        return run()

    commands = [["train", recipe, "--output_dir", str(tmp_path / name)] for name in "ab"]
    with around("preparation", in_step):
        jobs = [FORK.Process(target=main, args=(command,)) for command in commands]
        for job in jobs:
            job.start()
    for job in jobs:
        job.join()
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") == unbroken
