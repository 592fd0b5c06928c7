"""What a notebook's user does: `DataFrame`s as rows, `predict`, `evaluate`, and the report as an object."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import pipeline

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer, check

from . import tiny, tiny_kinds
from . import tiny_classifiers as classifiers

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_notebook_runs_on_a_tiny_model(old_model, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "recipes" / "quickstart", tmp_path / "recipes" / "quickstart")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    names = {}
    for cell in json.loads((ROOT / "notebooks" / "quickstart.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if cell["metadata"].get("tags") == ["parameters"]:
            names["MODEL"] = old_model
            names["SETTINGS"] |= {"max_steps": 2, "max_new_tokens": 4, "reference_cache_dir": "cache"}
    report = names["report"]
    assert report.task("general").rows == 60 and report == Report.load(tmp_path / "runs/notebook/retention.json")
    assert len(repr(report)) < 80
    assert (tmp_path / "runs/notebook/retention.html").read_text() in html.unescape(report._repr_html_())


def test_data_frames_train_as_their_rows_do(make_trainer):
    def run(form):
        protected = {"first": form(tiny.unseen_rows("first", 40))}
        protected["last"] = ProtectedTask(form(tiny.unseen_rows("last", 40)), eval=form(tiny.skill_rows("last")[:9]))
        parts = {"train_dataset": form(tiny.skill_rows("new")[:64]), "eval_dataset": form(tiny.skill_rows("new")[-8:])}
        parts |= {"protected_datasets": protected, "benchmarks": {"b": form(tiny.skill_rows("middle")[:8])}}
        (trainer := make_trainer(form.__name__, parts, max_steps=2)).train()
        return trainer.check()

    assert run(pd.DataFrame) == run(list)


def test_a_missing_cell_in_a_data_frame_is_named(make_trainer):
    rows = pd.DataFrame(tiny.skill_rows("new")[:8])
    rows.loc[[2, 5], "completion"] = None
    with pytest.raises(InputError, match="train_dataset, row 3"):
        make_trainer(trainer={"train_dataset": rows})


@pytest.mark.parametrize(("kind", "column"), [("bert", "text"), ("vit", "image")])
def test_predict_takes_rows_with_no_labels(old_classifier, make_config, kind, column):
    rows = classifiers.rows(kind, classifiers.OLD_CLASSES, 0, 4)
    trainer = RetentionTrainer(
        old_classifier(kind),
        make_config(),
        None,
        rows,
        protected_datasets={"old": classifiers.rows(kind, classifiers.OLD_CLASSES, 50, 8)},
    )
    output = trainer.predict(pd.DataFrame(rows)[[column]])
    stock = pipeline(trainer._objective.name.replace("_", "-"), old_classifier(kind))
    best = [stock(row[column], top_k=1)[0] for row in rows]
    scores, classes = torch.tensor(output.predictions).softmax(-1).max(-1)
    assert [trainer.model.config.id2label[number] for number in classes.tolist()] == [one["label"] for one in best]
    assert scores.tolist() == pytest.approx([one["score"] for one in best], abs=1e-4) and output.label_ids is None


@pytest.mark.parametrize(("kind", "label"), [("tagger", "tags"), ("labels", "labels"), ("scores", "label")])
def test_other_kinds_predict_alike_with_and_without_labels(make_of_kind, kind, label):
    trainer, rows = make_of_kind(kind), pd.DataFrame(tiny_kinds.KINDS[kind].rows("old", 0, 6))
    np.testing.assert_allclose(
        trainer.predict(rows.drop(columns=label)).predictions, trainer.predict(rows).predictions
    )


def test_a_language_model_predicts_from_prompts(make_trainer, tokenizer):
    row = tiny.skill_rows("first")[0]
    logits = make_trainer().predict([{"prompt": row["prompt"]}]).predictions
    assert logits[0, -1].argmax() == tokenizer.encode(row["completion"])[0]


def test_evaluate_gives_the_protected_tasks_change_after_training(make_trainer, old_model, tokenizer):
    rows = tiny.unseen_rows("first", 60)
    parts = {"protected_datasets": {"t": ProtectedTask(rows[:40], watch=rows[40:])}}
    trainer = make_trainer(
        trainer=parts | {"eval_dataset": tiny.skill_rows("new")[-8:]}, finish=False, learning_rate=0.02
    )
    before = tiny.full_loss(trainer.model, tokenizer, rows[40:]).item()
    trainer.train()
    change = tiny.full_loss(trainer.model.eval(), tokenizer, rows[40:]).item() - before
    assert abs(change) > 0.01 and trainer.evaluate()["eval_retention/change/t"] == pytest.approx(change, abs=1e-4)
    assert not any("retention" in name for name in trainer.predict(rows[:4]).metrics)


def test_a_report_holds_every_flipped_row(old_model, tuned_model, make_config):
    rows = tiny.unseen_rows("first", 40)
    parts = {"protected_datasets": {"t": rows}, "benchmarks": {"b": tiny.unseen_rows("last", 30)}}
    parts["benchmarks"]["b"] = {"path": parts["benchmarks"]["b"], "metric": "exact_match"}
    report = check(old_model, tuned_model(False), args=make_config(), **parts)
    for task in report.tasks:
        assert len({row.input for row in task.flips.examples}) == task.flips.flipped > 20
    assert str(report).count("  old: ") <= 6


def test_texts_in_place_of_rows_are_explained(make_trainer):
    with pytest.raises(InputError, match=r'If it is a row, give dicts, as in \[\{"prompt"'):
        make_trainer(trainer={"protected_datasets": {"old": ["Tell me a story", "And another"]}})
