"""Which rows `check` judges, against the rows that the stock `Trainer` or our own was really given."""

import shutil

import pytest
import torch
import transformers as hf
import yaml

from retention_trainer import InputError, ProtectedTask, RetentionMixin, RetentionTrainer, check, comparison, repair
from retention_trainer.cli import main
from retention_trainer.recipe import Recipe
from retention_trainer.run import Run
from retention_trainer.tasks.trained import TRAINED_ROWS_NAME

from . import tiny
from . import tiny_classifiers as classifiers

ROWS = list({row["text"]: row for row in classifiers.rows("bert", classifiers.OLD_CLASSES, 100, 300)}.values())


def judged(old, new, rows, args, **task):
    """Return the texts that a check would judge."""
    recipe = Recipe.of_models(old, new, args, {"old": ProtectedTask(rows, **task)}, None)
    tasks = comparison.checking_run(recipe, None, str(new)).inputs.tasks
    return {item.question for task in tasks for item in task.held_out}


def texts(rows):
    return {row["text"] for row in rows}


def train(model, args, target, protected):
    """Return the texts that the run could train on."""
    trainer = RetentionTrainer(model, args, train_dataset=target, protected_datasets={"old": protected})
    trainer.train()
    trainer.save_model()
    return texts(target) | {item.question for task in trainer._inputs.tasks for item in task.replay + task.validation}


def test_no_trained_row_is_judged_and_every_other_one_is(old_classifier, make_config, tmp_path):
    old, first, second = old_classifier("bert"), tmp_path / "first", tmp_path / "second"
    seen = train(old, make_config("first", max_steps=2, save_strategy="steps", save_steps=1), ROWS[:20], ROWS[20:220])
    some = ROWS[:100] + ROWS[220:260]
    shouted = [row | {"text": row["text"].upper() + "!"} for row in some]
    for new in (first, first / "checkpoint-1"):
        assert judged(old, new, some, make_config()) == texts(some) - seen
    assert judged(old, first, shouted, make_config()) == {text.upper() + "!" for text in texts(some) - seen}
    assert not list(first.glob(f"*/{TRAINED_ROWS_NAME}"))  # `Trainer` may upload a checkpoint whole.
    with pytest.raises(InputError, match="trained on all its 20 rows"):
        judged(old, first, ROWS[:20], make_config())

    # Plain fine-tuning reads no protected row, and the first run's rows still count.
    train(str(first), make_config("second", max_steps=1, method="none"), ROWS[220:230], ROWS[230:260])
    assert judged(old, second, some, make_config()) == texts(some) - seen - texts(ROWS[220:230])

    copy = shutil.copytree(first, tmp_path / "copy", ignore=shutil.ignore_patterns("_*", "checkpoint-*"))
    assert judged(old, copy, ROWS[20:220], make_config()) == texts(ROWS[20:220]) - seen


def test_anyone_elses_model_is_judged_on_all_rows_up_to_the_cap(old_classifier, make_config):
    old = old_classifier("bert")
    assert judged(old, old, ROWS[:400], make_config()) == texts(ROWS[:400])
    report = check(old, old, protected_datasets={"old": ROWS[:400]}, args=make_config(max_checked_rows=90))
    assert (report.verdict, report.tasks[0].rows) == ("kept", 90)
    assert "leaves 310 unread. Raise max_checked_rows" in " ".join(report.warnings)


def test_a_refused_row_does_not_end_the_search_of_a_hosts_target(old_classifier, make_config, tmp_path):
    class Host(RetentionMixin, hf.Trainer): ...

    old = old_classifier("bert")
    model, tokenizer = classifiers.model_class("bert").from_pretrained(old), hf.AutoTokenizer.from_pretrained(old)
    target = [ROWS[0] | {"weight": 3}, *ROWS[1:9]]
    trainer = Host(
        model,
        hf.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, remove_unused_columns=False),
        lambda part: classifiers.batch(tokenizer, model.config.label2id, part),
        train_dataset=target,
        processing_class=tokenizer,
        protected_datasets={"old": ProtectedTask(ROWS[100:140], eval=ROWS[1:20])},
        retention_kwargs={"reference_cache_dir": str(tmp_path / "cache")},
    )
    assert {item.question for item in trainer._inputs.tasks[0].held_out} == texts(ROWS[9:20])
    assert "1 of the target's 9 rows were not searched" in " ".join(trainer._inputs.warnings.messages)
    trainer.train()
    trainer.save_model(str(tmp_path / "elsewhere"))
    assert judged(old, tmp_path / "elsewhere", ROWS[1:140], make_config()) == texts(ROWS[9:100])


def test_it_stops_once_forgot_is_certain_and_otherwise_reads_to_the_end(
    old_model, tuned_model, make_config, monkeypatch
):
    protected, looks, judge = {"first": tiny.unseen_rows("first", 200)}, [], Run.judge
    monkeypatch.setattr(Run, "judge", lambda run, new: looks.append(run.inputs.alpha_share) or judge(run, new))
    args = make_config(compared_answers=4)
    report = check(old_model, tuned_model(False), protected_datasets=protected, args=args)
    assert (report.verdict, report.tasks[0].rows, looks) == ("forgot", 40, [0.5])
    assert "stopped early" in report.warnings[0] and "first (40 of 200 rows)" in report.warnings[0]

    questions = {"b": tiny.skill_rows("first")[:60]}
    report = check(old_model, old_model, protected_datasets=protected, benchmarks=questions, args=args)
    assert (report.verdict, [task.rows for task in report.tasks], sum(looks[1:])) == ("kept", [200, 60], 1)


def test_a_glance_finds_plain_damage_and_keeps_nothing(old_model, tuned_model, make_config, monkeypatch):
    looks, judge = [], Run.judge
    monkeypatch.setattr(Run, "judge", lambda run, new: looks.append(run.inputs.alpha_share) or judge(run, new))
    prompts = [{"prompt": row["prompt"]} for skill in tiny.OLD_SKILLS for row in tiny.skill_rows(skill)[:220]]
    report = check(old_model, tuned_model(False), protected_datasets={"t": prompts}, args=make_config())
    assert (report.verdict, report.tasks[0].rows, looks) == ("forgot", 32, [0.1])
    assert "t (32 of 660 rows)" in report.warnings[0]

    report = check(old_model, old_model, protected_datasets={"t": prompts}, args=(args := make_config()))
    assert (report.verdict, report.tasks[0].rows, looks[1:]) == ("kept", 660, [0.1, 0.4, 0.5])
    assert args.max_whole_answer_tokens == 24


def test_the_starter_set_is_read_only_until_it_is_plainly_kept(make_config, tmp_path):
    model = tiny.make_model(tokenizer := tiny.make_tokenizer(tiny.CHATML))
    for name in ("old", "new"):
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        model.model.norm.weight.data *= 1.1  # This moves the KL, and no greedy answer.

    def checked(**settings):
        args = make_config(max_new_tokens=2, max_whole_answer_tokens=0, per_device_eval_batch_size=64, **settings)
        protected = {"s": "starter:chat,code"}
        report = check(tmp_path / "old", tmp_path / "new", protected_datasets=protected, args=args)
        assert report.verdict == "kept"
        return report.pooled[0], " ".join(report.warnings)

    first, warnings = checked()
    assert first.rows == 64 and "s/chat (32 of 160 rows)" in warnings
    near, warnings = checked(tolerance=1.5 * first.distance.upper)
    assert near.rows == 320 and "stopped early" not in warnings


def test_stages_and_a_repair_hand_their_rows_on(old_classifier, make_config, tmp_path):
    old, stages = old_classifier("bert"), [ROWS[:40], ROWS[40:80]]
    paths = [str(tiny.write_jsonl(tmp_path / f"{number}.jsonl", rows)) for number, rows in enumerate(stages)]
    recipe = {"model_name_or_path": old, "output_dir": "run", "reference_cache_dir": "cache", "max_steps": 1}
    recipe["stages"] = [{"name": f"s{number}", "train": path} for number, path in enumerate(paths)]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"use_cpu": True}))
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 0
    left = judged(old, tmp_path / "run", ROWS[:200], make_config())
    assert [len(left & texts(rows)) for rows in (*stages, ROWS[80:200])] == [8, 8, 120]  # A fifth is held out.
    protected = {"old": ROWS[100:200], "seen": ProtectedTask(ROWS[200:210], eval=ROWS[:40])}
    report = repair(old, tmp_path / "run", tmp_path / "fixed", protected_datasets=protected, args=make_config())
    assert report.task("seen").rows == 8 and "earlier run trained the model on 32 of its 40" in str(report.warnings)
    assert report.provenance.tuned.name == str(tmp_path / "run") and "Tuned model" in str(report)
    mended = judged(old, tmp_path / "fixed", ROWS[:200], make_config())
    assert mended - texts(ROWS[100:200]) == left - texts(ROWS[100:200]) and len(mended & texts(ROWS[100:200])) == 20


def test_benchmarks_alone_are_enough(old_classifier, make_config, tmp_path):
    old = old_classifier("bert")
    model = classifiers.model_class("bert").from_pretrained(shutil.copytree(old, new := tmp_path / "new"))
    with torch.no_grad():
        model.classifier.bias[0] += 100
    model.save_pretrained(new)
    (result,) = check(old, new, benchmarks={"b": ROWS[:80]}, args=make_config()).tasks
    right = sum(row["label"] == classifiers.OLD_CLASSES[0] for row in ROWS[:80]) / 80
    assert (result.verdict, result.metric.after) == ("forgot", pytest.approx(right))


def test_a_merged_model_has_its_adapters_rows(old_classifier, make_config, tmp_path):
    old, path = old_classifier("bert"), str(tiny.write_jsonl(tmp_path / "old.jsonl", ROWS[20:60]))
    recipe = {"model_name_or_path": old, "output_dir": "run", "reference_cache_dir": "cache", "max_steps": 1}
    recipe |= {"train": str(tiny.write_jsonl(tmp_path / "new.jsonl", ROWS[:20])), "protect": {"old": path}}
    recipe |= {"lora": {"r": 2, "target_modules": "all-linear"}, "use_cpu": True}
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["train", str(file)]) == 0
    main(["merge", str(file), "--to", str(merged := tmp_path / "merged")])
    left = judged(old, merged, ROWS[:100], make_config())
    assert [len(left & texts(rows)) for rows in (ROWS[:20], ROWS[20:60], ROWS[60:100])] == [0, 8, 40]
    assert not any(text in (merged / "README.md").read_text() for text in texts(ROWS[:60]))
