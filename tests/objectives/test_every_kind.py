"""What every kind of model in `tiny_kinds` has to do, from files and the command line."""

import json
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file

from retention_trainer import InputError, Report, errors
from retention_trainer.cli import main

from ..tiny_kinds import KINDS, write_rows

METRICS = {"tagger": "f1", "labels": "f1", "scores": "pearsonr", "rewards": "accuracy", "embedder": "ndcg@10"}
METRICS |= {"detector": "mAP", "whisper": "wer"}


@pytest.fixture
def recipe_of(old_of_kind, tmp_path):
    def make(kind, **keys):
        own = KINDS[kind]
        recipe = {
            "model_name_or_path": old_of_kind(kind),
            "train": write_rows(tmp_path / "new.jsonl", own.rows("new", 0, 16)),
            "eval": write_rows(tmp_path / "eval.jsonl", own.rows("new", 500, 8)),
            "protect": {"old": write_rows(tmp_path / "old.jsonl", own.rows("old", 1000, 30))},
            "output_dir": "run",
            "reference_cache_dir": "cache",
        }
        recipe |= {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "use_cpu": True, "max_new_tokens": 8}
        recipe |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 32, "disable_tqdm": True}
        (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | own.keys | keys))
        return str(path)

    return make


def figures(path):
    tasks = Report.load(path).tasks
    return [number for task in tasks if task.metric for number in (task.change, task.kl, task.metric.after)]


@pytest.mark.slow
@pytest.mark.parametrize("with_lora", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_resumes_and_is_checked_and_repaired(recipe_of, tmp_path, capsys, kind, with_lora):
    recipe = recipe_of(kind, lora={"r": 2, "target_modules": KINDS[kind].layers} if with_lora else None)
    run, resumed, fixed = (tmp_path / name for name in ("run", "resumed", "fixed"))
    assert main(["train", recipe]) == 0
    report = Report.load(run / "retention.json")
    assert report.tasks[0].metric.name == report.target.metric.name == METRICS[kind]
    assert report.tasks[0].kl > 0 and report.tasks[0].flips.rows == report.tasks[0].rows

    assert main(["check", recipe, "--report", str(tmp_path / "checked.json")]) in (3, 4)
    assert figures(tmp_path / "checked.json") == pytest.approx(figures(run / "retention.json"), abs=1e-5)

    if with_lora:
        flags = [
            "--new",
            str(run),
            "--lora",
            "null",
            "--train",
            "null",
            "--output_dir",
            str(fixed),
            "--max_steps",
            "1",
        ]
        assert main(["repair", recipe, *flags]) == 0
        before = Report.load(fixed / "retention.json").before_repair
        assert before.tasks[0].change == pytest.approx(report.tasks[0].change, abs=1e-5)
    else:
        flags = ["--output_dir", str(resumed), "--resume_from_checkpoint", str(run / "checkpoint-1")]
        assert main(["train", recipe, *flags]) == 0
        one, other = (load_file(folder / "model.safetensors") for folder in (run, resumed))
        assert all(torch.equal(one[name], other[name]) for name in one)
        capsys.readouterr()
        assert main(["train", recipe, "--dry_run"]) == 0
        assert re.search(r"Target: 16 rows\n    \S.*\n(.*\n)*    .*«.+»", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tagger", "labels", "detector"])
def test_a_stage_protects_the_classes_that_the_one_before_it_added(recipe_of, tmp_path, kind):
    recipe = recipe_of(kind)
    keys = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    del keys["eval"]
    lines = (tmp_path / "new.jsonl").read_text()
    for name in ('"B-WEATHER"', '"sun"', '"green"'):
        lines = re.sub(rf'("(?:tags|labels|category)": [^]]*){name}', rf'\1{name[:-1]}2"', lines)
    (tmp_path / "newer.jsonl").write_text(lines)
    stages = [{"name": "one", "train": keys.pop("train"), "protect": keys.pop("protect")}]
    (tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump(keys | {"stages": [*stages, {"name": "two", "train": "newer.jsonl"}]})
    )
    assert main(["train", recipe]) == 0

    added = {"tagger": "WEATHER", "labels": "sun", "detector": "green"}[kind]
    first, last = (Report.load(tmp_path / "run" / f"stage-{number}" / "retention.json") for number in (1, 2))
    tasks = {task.name: task for task in last.tasks}
    assert f"one/{added}" in tasks and last.stages.tasks == ["old", "one", "two"]
    assert tasks["one/all"].before == pytest.approx(first.stages.losses[0][1], abs=1e-5)
    assert tasks["old/all"].before == first.tasks[0].before
    names = json.loads((tmp_path / "run" / "config.json").read_text())["label2id"]
    assert max(names, key=names.get).endswith(f"{added}2")


@pytest.mark.outcome
@pytest.mark.parametrize(("kind", "steps"), [("scores", 120), ("rewards", 60), ("embedder", 60), ("whisper", 50)])
def test_plain_fine_tuning_forgets_and_auto_does_not(make_of_kind, kind, steps):
    """The kinds with classes have such a test of their own."""
    settings = {"max_steps": steps, "learning_rate": 5e-3}
    plain, auto = (make_of_kind(kind, method, method=method, **settings) for method in ("none", "auto"))
    for trainer in (plain, auto):
        trainer.train()
    plain, auto = plain.check(), auto.check()
    sign = -1 if kind == "whisper" else 1
    falls = [sign * (report.tasks[0].metric.before - report.tasks[0].metric.after) for report in (plain, auto)]
    gains = [sign * (report.target.metric.after - report.target.metric.before) for report in (plain, auto)]
    assert plain.verdict == "forgot" and falls[0] > 0.2 and falls[1] < 0.05
    assert gains[1] > 0.5 * gains[0] > 0.1


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("tagger", "token-classification"),
        ("embedder", "embedding"),
        ("detector", "detection"),
        ("whisper", "speech"),
    ],
)
def test_a_missing_library_gives_the_command_that_installs_it(make_of_kind, old_of_kind, monkeypatch, kind, extra):
    old_of_kind(kind)
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=re.escape(f'pip install "retention-trainer[{extra}]"')):
        make_of_kind(kind)
