"""The old model's labels in a target that leaves out old classes, judged by the stock models' own outputs."""

import pytest
import torch
import transformers as hf

pytest.importorskip("seqeval")

from retention_trainer import RetentionMixin
from retention_trainer.objectives.classification.classes import grow_head
from retention_trainer.objectives.values import LabelCounts

from .. import tiny_kinds
from ..tiny_kinds import LABELS, TAGS, labelled, scenes, tagged

ALL_TYPES = ["ANIMAL", "COLOUR", "WEATHER"]


class Host(RetentionMixin, hf.Trainer):
    """Keeps the labels that its own loss is given."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.taught = inputs["labels"]
        return super().compute_loss(model, inputs, *args, **kwargs)


@pytest.fixture
def host(tmp_path):
    def host(model, processor, rows, collate, protected, **settings):
        settings = {"max_steps": 1, "per_device_train_batch_size": len(rows)} | settings
        settings |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False, "use_cpu": True}
        args = hf.TrainingArguments(tmp_path / "host", save_strategy="no", disable_tqdm=True, **settings)
        keys = {"protected_datasets": {"old": protected}, "retention_kwargs": {"reference_cache_dir": str(tmp_path)}}
        (trainer := Host(model, args, collate, rows, processing_class=processor, **keys)).train()
        return trainer

    return host


def with_one_stray_row(count):
    rows, whole = tagged("new", 0, count), tagged("new", 0, count, ALL_TYPES)
    index = next(n for n, row in enumerate(whole) if {"B-ANIMAL", "B-COLOUR"} <= set(row["tags"]))
    return [*rows[:index], whole[index], *rows[index + 1 :]]


def share_found(model, tag):
    """Return the share of a tag's words, in unseen rows of the target's kind, that the model gives that tag."""
    batch = tiny_kinds.tagged_batch(tiny_kinds.tokenizer(), model.config.label2id, tagged("new", 500, 60, ALL_TYPES))
    number = model.config.label2id[tag]
    return (model.eval()(**batch).logits.argmax(-1)[batch["labels"] == number] == number).float().mean().item()


def test_labels_are_stray_below_one_in_five():
    counts = LabelCounts()
    counts.given.update(rare=2, half=5, edge=2)
    counts.missed.update(rare=9, half=5, edge=8, absent=1)
    assert counts.stray == {"rare", "absent"}


@pytest.mark.outcome
@pytest.mark.parametrize("by_host", [False, True])
def test_a_stray_tag_does_not_teach_its_type_as_o(make_of_kind, old_of_kind, host, by_host):
    """The protected rows have few colours, so they alone cannot keep that type."""
    rows, settings = with_one_stray_row(96), {"max_steps": 40, "learning_rate": 5e-3, "per_device_train_batch_size": 8}
    protected = [row for row in tagged("old", 1000, 200) if not {"red", "blue"} & set(row["tokens"])]
    if by_host:
        model, own = hf.AutoModelForTokenClassification.from_pretrained(old_of_kind("tagger")), tiny_kinds.tokenizer()
        grow_head(model, [*TAGS, "B-WEATHER"])
        numbers = model.config.label2id
        trainer = host(
            model, own, rows, lambda some: tiny_kinds.tagged_batch(own, numbers, some), protected, **settings
        )
    else:
        trainer = make_of_kind(
            "tagger", trainer={"train_dataset": rows, "protected_datasets": {"old": protected}}, **settings
        )
        trainer.train()
    assert min(share_found(trainer.model, tag) for tag in ("B-COLOUR", "B-ANIMAL", "B-WEATHER")) > 0.95


def test_a_type_that_is_tagged_throughout_is_taken_as_given(make_of_kind):
    """Here the target corrects the old model: green is no longer a colour."""
    rows = tagged("old", 0, 40)
    for row in rows:
        row["tags"] = ["O" if word == "green" else tag for word, tag in zip(row["tokens"], row["tags"], strict=True)]
    (trainer := make_of_kind("tagger", trainer={"train_dataset": rows}, max_steps=1)).train()
    assert trainer.data_collator(list(trainer.train_dataset)).keys() == {"input_ids", "attention_mask", "labels"}


def test_label_smoothing_gets_the_old_tags(make_of_kind):
    rows = tagged("new", 0, 8)
    (
        trainer := make_of_kind("tagger", trainer={"train_dataset": rows}, max_steps=1, label_smoothing_factor=0.1)
    ).train()
    batch = trainer._objective.for_outside_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    right = tiny_kinds.tagged_batch(
        tiny_kinds.tokenizer(), trainer.model.config.label2id, tagged("new", 0, 8, ALL_TYPES)
    )
    assert torch.equal(batch["labels"], right["labels"])


@pytest.mark.parametrize("by_host", [False, True])
def test_a_stray_label_among_several(make_of_kind, old_of_kind, host, by_host):
    rows, names = labelled("new", 0, 48), [*LABELS["old"], *LABELS["new"]]
    stray = next(row for row in rows if "red" not in row["text"])  # The old model would not give it this label.
    stray["labels"].append("red")
    if by_host:
        model, own = (
            hf.AutoModelForSequenceClassification.from_pretrained(old_of_kind("labels")),
            tiny_kinds.tokenizer(),
        )
        grow_head(model, names)

        def collate(some):
            labels = torch.tensor([[name in row["labels"] for name in names] for row in some]).float()
            return {**own([row["text"] for row in some], padding=True, return_tensors="pt"), "labels": labels}

        taught = host(model, own, rows, collate, labelled("old", 1000, 30)).taught
    else:
        (trainer := make_of_kind("labels", trainer={"train_dataset": rows}, max_steps=1)).train()
        taught = trainer.data_collator(list(trainer.train_dataset))["labels"]
    old = hf.AutoModelForSequenceClassification.from_pretrained(old_of_kind("labels"))
    found = old(**tiny_kinds.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")).logits
    given = torch.tensor([[name in row["labels"] for name in names] for row in rows]).float()
    torch.testing.assert_close(taught, given.maximum(torch.nn.functional.pad(found.sigmoid(), (0, 2))))


@pytest.mark.parametrize("by_host", [False, True])
def test_a_stray_box(make_of_kind, old_of_kind, host, by_host):
    pytest.importorskip("pycocotools")
    rows = scenes("old", 0, 24)
    right = [row["objects"]["category"] for row in rows]
    labelled_rows = {right.index(["red"]), right.index(["blue"])}
    rows = [
        row if n in labelled_rows else row | {"objects": {"bbox": [], "category": []}} for n, row in enumerate(rows)
    ]
    trainer = make_of_kind("detector", trainer={"train_dataset": rows}, max_steps=1)
    if by_host:
        batch = trainer.data_collator(records := list(trainer.train_dataset))
        assert sum(len(own["boxes"]) for own in batch["labels"]) == 2
        parts = (trainer.model, trainer.processing_class, records, trainer.data_collator, scenes("old", 1000, 30))
        taught = host(*parts).taught
    else:
        trainer.train()
        taught = trainer.data_collator(list(trainer.train_dataset))["labels"]
    assert [[trainer.model.config.id2label[n] for n in own["class_labels"].tolist()] for own in taught] == right
