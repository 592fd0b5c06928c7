"""Commands from flags alone, `init`, and `check` in Python."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import retention_trainer
from retention_trainer import Report
from retention_trainer.cli import main
from retention_trainer.cli.arguments import split_recipe
from retention_trainer.cli.recipes.load import load_recipe, recipe_keys

from .. import tiny, tiny_classifiers

SHORT = ["--max_new_tokens", "4", "--max_whole_answer_tokens", "0", "--reference_cache_dir", "cache"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "new.jsonl", tiny.skill_rows("new")[:40])
    for skill in ("first", "last"):
        tiny.write_jsonl(
            tmp_path / f"{skill}.jsonl", [{"prompt": row["prompt"]} for row in tiny.unseen_rows(skill, 60)]
        )


@pytest.fixture
def chat_model():
    tiny.make_model(tokenizer := tiny.make_tokenizer(tiny.CHATML)).save_pretrained("chat")
    tokenizer.save_pretrained("chat")
    return "chat"


@pytest.mark.parametrize(
    ("words", "recipe"),
    [
        ("r --seed 1", "r"),
        ("--seed=1 r", "r"),
        ("--bf16 r.yaml", "r.yaml"),
        ("--train a.jsonl b.jsonl", None),
        ("--benchmarks.own lm_eval:task.yaml", None),
        ("--bf16", None),
    ],
)
def test_which_word_is_the_recipe(words, recipe):
    assert split_recipe(words.split()) == (recipe and Path(recipe), [one for one in words.split() if one != recipe])


def test_every_missing_key_is_named_before_the_heavy_imports():
    code = "import sys; from retention_trainer.cli import main; print(main(['train']), 'torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(tiny.__file__).parents[1]
    )
    assert result.stdout.split() == ["2", "False"]
    assert (
        '"model_name_or_path", "train", "output_dir" are missing' in result.stderr and "--train data" in result.stderr
    )


def test_help_gives_each_command_its_own_settings(capsys):
    shown = {}
    for command in ("train", "check", "repair", "merge", "prepare", "init"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        shown[command] = set(re.findall(r"^  --([\w.]+)", capsys.readouterr().out.partition("\nsettings:")[2], re.M))
        assert {flag.partition(".")[0] for flag in shown[command]} <= set(recipe_keys())
    assert {"protect.NAME.split_by", "eval", "method", "lora.r"} <= shown["train"]
    assert "served_model_name" in shown["check"] - shown["train"]
    assert not {"method", "learning_rate"} & shown["check"] and "lora.r" not in shown["repair"]


@pytest.mark.parametrize(
    ("words", "shown"), [(["--version"], "retention-trainer 0."), (["train", "--help"], "--lora.r")]
)
def test_version_and_help(words, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    assert shown in capsys.readouterr().out


def test_check_needs_only_an_adapter_and_shows_each_finding_as_it_comes(tuned_model, capsys):
    flags = ["--protect.first", "first.jsonl", "--protect.last", "last.jsonl", *SHORT, "--report", "report.json"]
    assert main(["check", "--new", tuned_model(True), *flags]) == 3
    shown = capsys.readouterr().err
    for task in Report.load("report.json").tasks:
        assert (
            f"So far, {task.name}: {task.flips.flipped} of 60 answers flipped, and the KL is {task.kl:.3f}." in shown
        )
    assert shown.index("So far, first") < shown.index("Old model, held-out rows")
    assert main(["check", "--new", tuned_model(True), *flags, "--overwrite_output_dir"]) == 3
    assert "Old model" not in capsys.readouterr().err  # The first check has filled the cache.


def test_check_in_python(old_model, tuned_model, make_config):
    arguments = {"protected_datasets": {"first": tiny.unseen_rows("first", 160)}, "args": make_config()}
    assert retention_trainer.check(old_model, old_model, **arguments).verdict == "kept"
    quiz = [{"question": "a", "choices": ["b", "c"], "answer": 0}]
    report = retention_trainer.check(old_model, tuned_model(False), benchmarks={"quiz": quiz}, **arguments)
    assert report.verdict == "forgot" and [task.name for task in report.tasks] == ["first", "quiz"]


def test_a_chat_or_base_model_gets_a_starter_set_and_no_other_does(chat_model, old_model, old_classifier, capsys):
    flags = ["--train", "new.jsonl", "--output_dir", "run", "--dry_run"]
    assert main(["train", "--model_name_or_path", chat_model, *flags]) == 0
    printed = capsys.readouterr()
    assert "the starter set is used" in printed.err and "starter/reasoning: 96 replay" in printed.out
    assert "for the old model" in printed.out and " min: " in printed.out
    assert main(["train", "--model_name_or_path", old_model, *flags]) == 0
    printed = capsys.readouterr()
    assert "text that the old model samples" in printed.err
    assert "starter: 4000 replay, 300 validation, 300 held-out" in printed.out
    assert main(["init", "base.yaml", "--model_name_or_path", old_model, "--train", "new.jsonl"]) == 0
    assert load_recipe(Path("base.yaml"), []).protect["starter"].path == "starter"
    assert main(["train", "--model_name_or_path", old_classifier("bert"), *flags]) == 2
    assert "only a chat model or a causal language model has a default" in capsys.readouterr().err


def test_train_and_check_from_flags_alone(chat_model, tmp_path):
    tiny.write_jsonl(tmp_path / "quiz.jsonl", [{"question": "a", "choices": ["b", "c"], "answer": 0}])
    quick = [*SHORT, "--compared_answers", "0", "--per_device_eval_batch_size", "64"]
    flags = ["--train", "new.jsonl", "--output_dir", "run", "--max_steps", "1", "--protect.first", "first.jsonl"]
    assert main(["train", "--model_name_or_path", chat_model, *flags, *quick]) == 0
    flags = ["--old", chat_model, "--new", "run", "--benchmarks.quiz", "quiz.jsonl", "--report", "report.json"]
    assert main(["check", *flags, *quick]) in (0, 3, 4)
    assert {"starter/chat", "starter/reasoning", "quiz"} <= {task.name for task in Report.load("report.json").tasks}


def test_init_writes_a_recipe_that_runs_from_its_own_folder(old_model, capsys):
    Path("recipes").mkdir()
    words = ["init", "recipes/mine.yaml", "--model_name_or_path", old_model, "--train", "new.jsonl"]
    assert main([*words, "--lerning_rate", "1"]) == 2
    flags = ["--protect.first", "first.jsonl", "--max_steps", "1", "--lora.target_modules", ".*q_proj"]
    assert main([*words, *flags, "--run_name", "recipes"]) == 0
    written = Path("recipes/mine.yaml").read_text()
    assert "# The rows to learn" in written and "train: ../new.jsonl\n" in written
    assert "run_name: recipes\n" in written and yaml.safe_load(written)["lora"]["r"] == 16
    assert main(["train", "recipes/mine.yaml", *SHORT]) == 0
    assert Report.load("recipes/runs/mine/retention.json").tasks[0].name == "first"
    assert main(words) == 2 and Path("recipes/mine.yaml").read_text() == written


def test_init_suits_the_model_and_the_file(chat_model, old_classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("retention_trainer.cli.init.LARGE_MODEL", 60_000)
    assert main(["init", "chat.yaml", "--model_name_or_path", chat_model, "--train", "new.jsonl"]) == 0
    recipe = load_recipe(Path("chat.yaml"), [])
    assert (recipe.protect["starter"].path, recipe.lora.r, recipe.args.num_train_epochs) == ("starter", 16, 5)
    words = ["init", "bert.yaml", "--model_name_or_path", old_classifier("bert"), "--train"]
    assert main([*words, "new.jsonl"]) == 2 and "new.jsonl, line 1" in capsys.readouterr().err
    tiny.write_jsonl(tmp_path / "labels.jsonl", tiny_classifiers.rows("bert", tiny.WORDS, 0, 300))
    assert main([*words, "labels.jsonl"]) == 0 and "your old rows" in capsys.readouterr().out
    keys = yaml.safe_load(Path("bert.yaml").read_text())
    assert (keys["protect"]["old"]["split_by"], keys["num_train_epochs"], "lora" in keys) == ("label", 1, False)
