import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, pipeline

from retention_trainer import InputError, Report, RetentionMixin
from retention_trainer.cli import main

from ... import tiny, tiny_classifiers
from .rows import are_right, choice_rows, written_rows

CHOICES, WRITTEN = choice_rows(40), written_rows("last", 40)
BENCHMARKS = {"pick": CHOICES, "write": {"path": WRITTEN, "metric": "exact_match", "max_new_tokens": 8}}
OWN_METRIC = """
def same(predictions, references):
    return sum(a == b for a, b in zip(predictions, references)) / len(references)
"""
FORGETTING = {"max_steps": 20, "learning_rate": 0.03}
SMALL = {"train_dataset": tiny.skill_rows("new")[:32], "protected_datasets": {"first": tiny.unseen_rows("first", 10)}}


def written_right(model, tokenizer):
    prompts = [row["question"] for row in WRITTEN]
    outputs = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
        prompts, max_new_tokens=8, do_sample=False, return_full_text=False
    )
    return [one[0]["generated_text"].strip() == row["answer"] for one, row in zip(outputs, WRITTEN, strict=True)]


def assert_figures(result, old, new):
    lost, won = (sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((old, new), (new, old)))
    assert lost > 0
    assert (result.metric.before, result.metric.after) == pytest.approx((sum(old) / len(old), sum(new) / len(new)))
    assert (result.flips.rows, result.flips.lost, result.flips.won) == (len(old), lost, won)
    assert result.metric.lower <= result.metric.after - result.metric.before <= result.metric.upper


def test_figures_are_those_of_stock_transformers(make_trainer, old_model, tokenizer, tmp_path):
    trainer = make_trainer(trainer=SMALL | {"benchmarks": BENCHMARKS}, method="none", max_new_tokens=2, **FORGETTING)
    trainer.train()
    shutil.rmtree(tmp_path / "cache")  # The old model is gone, and its results are needed no more from disk.
    trainer.check()
    report, old = Report.load(tmp_path / "run" / "retention.json"), AutoModelForCausalLM.from_pretrained(old_model)
    task, pick, write = report.tasks
    assert (task.is_benchmark, pick.is_benchmark, write.verdict, report.verdict) == (False, True, "forgot", "forgot")
    before, after = (are_right(model, tokenizer, CHOICES) for model in (old, trainer.model))
    assert_figures(pick, before, after)
    assert_figures(write, *(written_right(model, tokenizer) for model in (old, trainer.model)))
    lost = next(row for row, was, now in zip(CHOICES, before, after, strict=True) if was and not now)
    shown = pick.flips.examples[0]
    assert (shown.input, shown.old) == (lost["question"], lost["choices"][lost["answer"]])


def test_training_is_the_same_to_the_bit_with_and_without_them(make_trainer, old_model):
    def noisy(predictions, references):
        return torch.rand(()).item()

    def trained(name, benchmarks):
        model = AutoModelForCausalLM.from_pretrained(old_model, attention_dropout=0.3)
        trainer = make_trainer(name, SMALL | {"model": model, "benchmarks": benchmarks}, max_steps=2)
        trainer.check()
        trainer.train()
        return tiny.weights(model)

    benchmarks = {"pick": CHOICES[:4], "write": {"path": WRITTEN[:4], "metric": noisy}}
    assert torch.equal(trained("with", benchmarks), trained("without", None))


def test_commands(make_recipe, old_model, tmp_path, capsys):
    tiny.write_jsonl(tmp_path / "pick.jsonl", CHOICES)
    tiny.write_jsonl(tmp_path / "write.jsonl", WRITTEN)
    (tmp_path / "own.py").write_text(OWN_METRIC)
    settings = {"path": "write.jsonl", "metric": "own.py:same", "max_new_tokens": 8}
    protect = {"first": {"path": "first.jsonl", "max_rows": 10, "metric": "own.py:same"}}
    keys = {"protect": protect, "lora": {"r": 4, "target_modules": "all-linear"}, "method": "none", "max_steps": 1}
    keys |= {"learning_rate": 0.03, "warmup_steps": 1, "lr_scheduler_type": "constant_with_warmup"}
    recipe, pick = (
        str(make_recipe(benchmarks={"write": settings}, **keys)),
        ["--benchmarks.pick", str(tmp_path / "pick.jsonl")],
    )
    assert main(["train", recipe, "--dry_run", *pick, "--benchmarks.pick.max_rows", "35"]) == 0
    assert "Benchmark write: 40 rows, by same\nBenchmark pick: 35 rows, by accuracy" in capsys.readouterr().out

    def cached():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache" / "benchmarks").iterdir()}

    assert main(["prepare", recipe]) == 0
    prepared = cached()
    assert main(["train", recipe]) == 0
    assert main(["check", recipe, *pick, "--new", old_model, "--report", str(tmp_path / "same.json")]) == 4
    assert cached().items() > prepared.items() and (len(prepared), len(cached())) == (1, 2)  # Only "pick" was new.
    _, write, same = Report.load(tmp_path / "same.json").tasks
    assert (write.verdict, write.flips.lost, same.verdict) == ("kept", 0, "kept")

    # A checkpoint knows nothing of them, so one may be added on resuming.
    assert main(["train", recipe, *pick, "--resume_from_checkpoint", "--max_steps", "20"]) == 0
    assert main(["merge", recipe, *pick, "--to", str(tmp_path / "merged")]) == 3
    trained, merged = (Report.load(tmp_path / name / "retention.json").tasks[1:] for name in ("run", "merged"))
    assert [one.metric.before for one in trained] == [write.metric.before, same.metric.before]
    assert [one.metric for one in merged] == [one.metric for one in trained]
    assert trained[0].verdict == "forgot"


def test_a_report_never_replaces_a_benchmarks_file(make_recipe, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    tiny.write_jsonl(tmp_path / "run" / "retention.json", CHOICES)
    assert main(["train", str(make_recipe(benchmarks={"b": "run/retention.json"}, overwrite_output_dir=True))]) == 2
    assert "holds the run's data" in capsys.readouterr().err


def test_stages_are_judged_against_the_first_model(make_recipe, tmp_path):
    tiny.write_jsonl(tmp_path / "write.jsonl", WRITTEN)
    tiny.write_jsonl(tmp_path / "one.jsonl", tiny.skill_rows("new")[:20])
    tiny.write_jsonl(tmp_path / "two.jsonl", tiny.unseen_rows("last")[-1:])
    stages = [{"name": "one", "train": "one.jsonl"} | FORGETTING, {"name": "two", "train": "two.jsonl"}]
    benchmarks = {"write": {"path": "write.jsonl", "metric": "exact_match", "max_new_tokens": 8}}
    keys = {"train": None, "protect": None, "method": "none", "max_steps": 1, "benchmarks": benchmarks}
    recipe = str(make_recipe(stages=stages, **keys))
    assert main(["train", recipe]) == 0
    first, second = (Report.load(tmp_path / "run" / f"stage-{n}" / "retention.json").tasks[-1] for n in (1, 2))
    assert first.metric.after < 0.5 < first.metric.before
    assert (second.rows, second.metric.before) == (39, pytest.approx(first.metric.before, abs=1 / 39))

    flags = ["--benchmarks.late", str(tmp_path / "write.jsonl"), "--benchmarks.late.max_new_tokens", "7"]
    assert main(["check", recipe, *flags, "--report", str(tmp_path / "check.json")]) == 3
    report = Report.load(tmp_path / "check.json")
    assert report.tasks[-2].metric.before == second.metric.before
    assert any('"late": it is new or has changed' in warning for warning in report.warnings)


def test_a_classifiers_benchmark_is_labelled_rows(make_trainer, old_classifier):
    def rows(classes, start, count):
        return tiny_classifiers.rows("bert", classes, start, count)

    def right(model):
        outputs = pipeline("text-classification", model, tokenizer=folder, device="cpu")([r["text"] for r in unseen])
        return [output["label"] == row["label"] for output, row in zip(outputs, unseen, strict=True)]

    folder, unseen = old_classifier("bert"), rows(tiny_classifiers.OLD_CLASSES, 200, 10)
    protected = rows(tiny_classifiers.OLD_CLASSES, 100, 1)[:1]
    data = {"model": folder, "train_dataset": rows(tiny_classifiers.NEW_CLASSES, 0, 8)}
    data |= {"protected_datasets": {"old": protected}, "benchmarks": {"b": unseen + protected}}
    trainer = make_trainer(trainer=data, method="none", max_steps=20, learning_rate=1e-2)
    trainer.train()
    result = trainer.check().tasks[-1]
    assert_figures(result, right(folder), right(trainer.model))
    assert result.flips.examples[0].old in tiny_classifiers.OLD_CLASSES


def test_the_mixin_takes_them_and_a_benchmark_decides_the_verdict(old_model, tokenizer, make_config):
    class Mixed(RetentionMixin, Trainer): ...

    def check(benchmarks):
        model, protected = AutoModelForCausalLM.from_pretrained(old_model), {"first": tiny.skill_rows("first")[:300]}
        args = make_config(compared_answers=0)
        return Mixed(
            model, args, processing_class=tokenizer, protected_datasets=protected, benchmarks=benchmarks
        ).check()

    assert check({"b": CHOICES}).verdict == "kept"
    report = check({"b": {"path": CHOICES, "max_rows": 29}})
    assert (report.verdict, report.tasks[1].rows_needed) == ("unsure", 30)
    assert "29 distinct rows" in report.tasks[1].reason and "max_rows" in report.tasks[1].advice[0]
    with pytest.raises(InputError, match="has that name too"):
        check({"first": CHOICES})


def test_a_task_of_the_models_own_answers_is_scored_against_its_given_ones(make_recipe, old_model, tmp_path):
    rows = tiny.unseen_rows("last", 50)
    tiny.write_jsonl(tmp_path / "few.jsonl", rows[:10])
    tiny.write_jsonl(tmp_path / "held.jsonl", [row | {"completion": "wrong"} for row in rows[10:20]] + rows[20:])
    (tmp_path / "own.py").write_text(OWN_METRIC)
    protect = {"own": {"path": "few.jsonl", "eval": "held.jsonl", "answers": "model"}}
    recipe = make_recipe(train="few.jsonl", eval="held.jsonl", protect=protect, metric="own.py:same")
    main(["check", str(recipe), "--new", old_model, "--report", str(tmp_path / "report.json")])
    report = Report.load(tmp_path / "report.json")
    assert (report.tasks[0].metric.name, report.tasks[0].metric.before) == ("same", 30 / 40)
    assert report.target.metric.name == "same"
