import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from retention_trainer import Report
from retention_trainer.cli import main

from .. import tiny


@pytest.mark.slow
def test_train_then_check(make_recipe, old_model, tmp_path, capsys):
    recipe = str(make_recipe(lora={"r": 4, "target_modules": "all-linear"}))
    assert main(["train", recipe, "--method", "none", "--max_steps", "40"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("old answer", "new answer", "Flipped rows", "Verdict: forgot"))
    stored = json.loads((tmp_path / "run" / "retention.json").read_text())
    assert (stored["format_version"], stored["verdict"], stored["pooled"]) == (1, "forgot", [])
    promised = {"name", "verdict", "before", "after", "change", "lower", "upper", "kl", "allow", "tolerance", "rows"}
    assert stored["tasks"][0].keys() >= promised | {"multiplier"}

    for name in ("retention.html", "README.md"):
        assert f"{stored['tasks'][0]['change']:+.3f}" in (tmp_path / "run" / name).read_text(encoding="utf-8")

    shutil.rmtree(tmp_path / "cache")
    files = set(tmp_path.rglob("*"))
    assert main(["check", recipe]) == 3
    assert main(["check", recipe, "--new", old_model]) == 0
    assert main(["check", recipe, "--old", str(tmp_path / "run")]) == 0
    assert main(["check", recipe, "--new", old_model, "--protect.last.max_rows", "10"]) == 4
    assert {path for path in tmp_path.rglob("*") if not path.is_relative_to(tmp_path / "cache")} == files

    path = tmp_path / "reports" / "again.json"
    assert main(["check", recipe, "--report", str(path)]) == 3  # It stops after the rows that training held out.
    assert [task.after for task in Report.load(path).tasks] == pytest.approx([t["after"] for t in stored["tasks"]])
    assert main(["check", recipe, "--report", str(path)]) == 2
    assert main(["check", recipe, "--report", str(path.with_suffix(".html"))]) == 3
    assert "<svg" in path.with_suffix(".html").read_text(encoding="utf-8")


def test_resume_by_flag(make_recipe, tmp_path):
    recipe = str(make_recipe())
    assert main(["train", recipe]) == 0
    assert main(["train", recipe, "--resume_from_checkpoint", "--max_steps", "6"]) == 0
    assert {path.name for path in (tmp_path / "run").glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-6"}


@pytest.fixture
def weightless(old_model, tmp_path):
    """A model whose weights cannot be loaded, so any other error came before them."""
    folder = Path(shutil.copytree(old_model, tmp_path / "model"))
    (folder / "model.safetensors").write_text("not weights")
    return str(folder)


@pytest.mark.parametrize(
    ("keys", "files", "message"),
    [
        ({}, {}, "cannot load the weights"),
        ({"learning_rat": 1}, {}, 'recipe.yaml, line 16: unknown key "learning_rat" in the recipe. Did you mean'),
        ({"train": "gone.jsonl"}, {}, "gone.jsonl: no such file or folder. Correct the path"),
        ({"train": None}, {}, '"train" is missing. Add it'),
        ({}, {"new.jsonl": '{"text": "a"}\n{"text"'}, "new.jsonl, line 2: not valid JSON"),
        (
            {},
            {"last.jsonl": '{"question": "a"}'},
            'last.jsonl, line 1: no known column has a value (found "question")',
        ),
        ({}, {"last.jsonl": ""}, "last.jsonl: no rows. Add some"),
        ({"max_length": 2}, {}, 'task "first" is empty'),
        ({}, {"run/retention.json": "{}"}, "already holds a result (retention.json). Choose another output_dir"),
        ({}, {"run/tokenizer.json": "{}"}, "already holds a result (tokenizer.json)"),
        ({"overwrite_output_dir": True}, {"run/config.json": "{}"}, "not even overwrite_output_dir replaces them"),
        ({"train": "\x1b[2Jgone.jsonl"}, {}, "\ufffd[2Jgone.jsonl: no such file"),
        ({}, {"run": "a file"}, "not a writable folder"),
        ({"output_dir": "model", "overwrite_output_dir": True}, {}, "holds the old model"),
        ({"resume_from_checkpoint": True}, {}, "no checkpoint to resume from"),
        ({"eval_strategy": "steps"}, {}, "eval_strategy"),
        ({"max_steps": 0}, {}, "max_steps"),
        ({"max_steps": None, "num_train_epochs": 0}, {}, "num_train_epochs is 0"),
        ({"save_strategy": "best"}, {}, "metric_for_best_model is None"),
        ({"report_to": "wanb"}, {}, 'report_to cannot be "wanb". Did you mean "wandb"?'),
        ({"report_to": "swanlab"}, {}, "not installed"),
        ({"eval_on_start": True}, {}, "line 16: eval_on_start is set, and the recipe has no eval"),
        ({"metric_for_best_model": "accuracy"}, {}, "the only metric"),
        ({"seed": -1}, {}, "seed is -1"),
        ({"use_liger_kernel": True}, {}, "or install it"),
        ({"adam_beta2": 999}, {}, "optim cannot be built (Invalid beta"),
        ({"optim": "schedule_free_adamw"}, {}, "line 16: optim cannot be built"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, {}, "line 16: lr_scheduler_type cannot be built"),
        ({"lora": {"bias": "some"}}, {}, "lora: "),
        ({"lora": {"r": 0}}, {}, "lora: "),
        ({"lora": {"target_modules": ["query"]}}, {}, "target_modules: all-linear"),
        ({"model_name_or_path": "./gone"}, {}, "gone: no such folder"),
        ({}, {"model/config.json": '{"model_type": "wav2vec2"}'}, "has no built-in objective"),
    ],
)
def test_bad_input_exits_2_before_the_weights_load(make_recipe, weightless, tmp_path, capsys, keys, files, message):
    recipe = make_recipe(**{"model_name_or_path": weightless} | keys)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert main(["train", str(recipe)]) == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_loads_no_weights_and_writes_nothing(make_recipe, weightless, tmp_path, capsys):
    recipe = make_recipe(model_name_or_path=weightless)
    files = set(tmp_path.rglob("*"))
    assert main(["train", str(recipe), "--dry_run", "--method", "replay", "--replay_weight", "0.5"]) == 0
    output = capsys.readouterr().out
    assert "Target: 256 rows" in output
    assert re.search(
        r"last: 96 replay, 32 validation, 32 held-out rows\n +last \w+ \w+ (\w+)\\n«the end is \1<\|end\|>»", output
    )
    assert "4 steps of 8 rows" in output
    assert "scores 162 protected rows" in output  # Of each task, 32 held out and twice its third of 32 draws.
    assert "about 1.5 times" in output
    assert set(tmp_path.rglob("*")) == files


def test_check_refuses_what_it_cannot_compare(make_recipe, weightless, capsys):
    recipe = str(make_recipe())
    assert main(["check", recipe]) == 2
    assert "no model to judge" in capsys.readouterr().err
    tiny.make_tokenizer().train_new_from_iterator(["other"], 260).save_pretrained(weightless)
    assert main(["check", recipe, "--new", weightless]) == 2
    assert "its tokenizer is not that of" in capsys.readouterr().err


def test_the_report_prints_where_only_ascii_can(make_recipe, old_model, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    assert main(["check", str(make_recipe()), "--new", old_model]) == 0
    assert stdout.buffer.getvalue().endswith(b"Verdict: kept\n")


@pytest.mark.slow
def test_a_real_process_shows_no_traceback(make_recipe, tmp_path):
    recipe = make_recipe()
    (tmp_path / "new.jsonl").write_text('{"text": "a"}\n{')
    result = subprocess.run(
        [sys.executable, "-m", "retention_trainer", "train", recipe], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "new.jsonl, line 2" in result.stderr
    assert "Traceback" not in result.stderr
