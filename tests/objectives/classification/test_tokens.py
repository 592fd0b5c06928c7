"""Taggers, against Transformers' own loss and pipeline, and seqeval."""

import datasets
import pytest
import torch
import transformers as hf

pytest.importorskip("seqeval")  # A machine set up for `make test-gpu` may lack it.
from seqeval.metrics import classification_report

from retention_trainer import InputError, ProtectedTask
from retention_trainer.objectives.classification.classes import grow_head

from ... import tiny, tiny_kinds
from ...tiny_kinds import tagged


def by_pipeline(folder, rows):
    """Return seqeval's F1 for each type, of the tags that the stock pipeline gives."""
    tag = hf.pipeline("token-classification", str(folder), ignore_labels=[], device="cpu")
    predictions = []
    for row, found in zip(rows, tag([" ".join(row["tokens"]) for row in rows], batch_size=64), strict=True):
        words = tag.tokenizer(" ".join(row["tokens"])).word_ids()
        predictions.append([found[words.index(word)]["entity"] for word in range(len(row["tokens"]))])
    scores = classification_report([row["tags"] for row in rows], predictions, output_dict=True, zero_division=0)
    return {name: own["f1-score"] for name, own in scores.items()}


@pytest.mark.outcome
def test_old_types_are_kept_where_the_new_rows_mark_them_as_o(make_of_kind, tmp_path):
    """No row that is trained on has a tag for COLOUR, so only the old model can speak for it."""
    held_out = tagged("old", 2000, 60, ["ANIMAL"])
    protected = {"old": ProtectedTask(tagged("old", 1000, 100, ["ANIMAL"]), eval=held_out)}
    scores, reports = {}, {}
    for method in ("none", "auto"):
        trainer = make_of_kind(
            "tagger", method, {"protected_datasets": protected}, method=method, max_steps=50, learning_rate=5e-3
        )
        trainer.train()
        trainer.save_model()
        reports[method] = trainer.check()
        scores[method] = by_pipeline(tmp_path / method, tagged("new", 500, 60, ["ANIMAL", "COLOUR", "WEATHER"]))
    assert scores["none"]["WEATHER"] > 0.95 and scores["none"]["COLOUR"] < 0.1 and reports["none"].verdict == "forgot"
    assert min(scores["auto"].values()) > 0.95 and reports["auto"].verdict == "kept"
    for method, report in reports.items():
        (animal,) = [task for task in report.tasks if task.name == "old/ANIMAL"]
        assert animal.metric.after == pytest.approx(by_pipeline(tmp_path / method, held_out)["ANIMAL"])


def test_a_types_f1_counts_its_false_positives_in_rows_that_lack_it(make_of_kind):
    rows = [
        {"tokens": ["the", "red", "end"], "tags": ["O", "B-COLOUR", "O"]},
        {"tokens": ["first", "cat", "is", "blue"], "tags": ["B-ANIMAL", "I-ANIMAL", "O", "O"]},
    ]
    protected = {"old": ProtectedTask(tagged("old", 1000, 20), eval=rows)}
    report = make_of_kind(
        "tagger", trainer={"protected_datasets": protected, "train_dataset": tagged("old", 0, 4)}
    ).check()
    found = {task.name: (task.rows, task.metric.before) for task in report.pooled + report.tasks}
    assert found == {
        "old": (2, 0.8),
        "old/all": (2, 0.8),
        "old/ANIMAL": (1, 1.0),
        "old/COLOUR": (1, pytest.approx(2 / 3)),
    }


def test_a_rows_loss_is_half_its_words_and_half_its_entities(make_of_kind, old_of_kind):
    row = {"tokens": ["the", "red", "is", "first", "owl"], "tags": ["O", "B-COLOUR", "B-COLOUR", "B-ANIMAL", "O"]}
    protected = {"old": ProtectedTask(tagged("old", 1000, 20), eval=[row])}
    report = make_of_kind("tagger", trainer={"protected_datasets": protected}).check()
    model = hf.AutoModelForTokenClassification.from_pretrained(old_of_kind("tagger"))
    batch = tiny_kinds.tagged_batch(tiny_kinds.tokenizer(), model.config.label2id, [row])
    of_entities = batch | {"labels": batch["labels"].where(batch["labels"] != 0, -100)}
    assert report.tasks[0].before == pytest.approx(
        (model(**batch).loss + model(**of_entities).loss).item() / 2, rel=1e-4
    )


def test_an_iob1_model_that_has_both_prefixes_has_a_low_loss_in_either_scheme(make_of_kind, old_of_kind):
    model = hf.AutoModelForTokenClassification.from_pretrained(old_of_kind("tagger"))
    grow_head(model, ["O", "B-ANIMAL", "I-ANIMAL", "I-COLOUR", "B-COLOUR"])  # Its colours now begin with I-.
    rows = [{"tokens": ["the", "red", "end"], "tags": ["O", tag, "O"]} for tag in ("I-COLOUR", "B-COLOUR")]
    parts = {"model": model, "processing_class": tiny_kinds.tokenizer()}
    for row in rows:
        protected = {"old": ProtectedTask(tagged("old", 1000, 20), eval=[row])}
        assert make_of_kind("tagger", trainer=parts | {"protected_datasets": protected}).check().tasks[0].before < 0.3


def test_under_none_it_is_the_stock_trainer(make_of_kind, old_of_kind, tmp_path):
    rows, settings = tagged("old", 0, 16, ["ANIMAL"]), {"max_steps": 3, "learning_rate": 3e-3}
    (ours := make_of_kind("tagger", trainer={"train_dataset": rows}, method="none", **settings)).train()
    model, tokenizer = (
        hf.AutoModelForTokenClassification.from_pretrained(old_of_kind("tagger")),
        tiny_kinds.tokenizer(),
    )
    args = hf.TrainingArguments(
        tmp_path / "stock", remove_unused_columns=False, use_cpu=True, save_strategy="no", **settings
    )
    hf.Trainer(model, args, lambda some: tiny_kinds.tagged_batch(tokenizer, model.config.label2id, some), rows).train()
    torch.testing.assert_close(tiny.weights(ours.model), tiny.weights(model))


def test_class_labels_and_words_alone_are_read(make_of_kind):
    names = ["B-COLOUR", "O", "I-ANIMAL", "B-ANIMAL"]  # Not the model's order.
    rows = [
        {"tokens": row["tokens"], "ner_tags": list(map(names.index, row["tags"]))} for row in tagged("old", 1000, 40)
    ]
    numbered = datasets.Dataset.from_list(rows).cast_column(
        "ner_tags", datasets.List(datasets.ClassLabel(names=names))
    )
    texts = [{"text": " ".join(row["tokens"])} for row in tagged("old", 3000, 40)]
    trainer = make_of_kind("tagger", trainer={"protected_datasets": {"old": numbered, "texts": texts}})
    trainer.train()
    first, *_, last = trainer.check().tasks
    assert (first.metric.before, last.name, last.metric) == (1, "texts", None) and last.distance.upper > 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "row 1: 2 tokens and 1 tags"),
        ({"tokens": ["a"], "tags": [3]}, "row 1: the label is the number 3"),
        ({"tokens": ["a"], "tags": ["b-animal"]}, "differs only in case"),
        ({"tokens": ["a"]}, 'no "tags" to learn'),
    ],
)
def test_a_bad_row_is_refused(make_of_kind, row, cause):
    with pytest.raises(InputError, match=cause):
        make_of_kind("tagger", trainer={"train_dataset": [row], "eval_dataset": None})
