import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from peft import LoraConfig
from PIL import Image
from transformers import (
    BertConfig,
    BertForQuestionAnswering,
    BertForTokenClassification,
    DataCollatorForTokenClassification,
    set_seed,
)

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer
from retention_trainer.cli import main

from .. import tiny, tiny_classifiers
from ..tiny_classifiers import SIZES

RECIPE = Path(__file__).parents[2] / "recipes" / "custom"
token_loss = runpy.run_path(str(RECIPE / "token_loss.py"))["token_loss"]
TOKENIZER = tiny.make_tokenizer(pad_token="<|end|>")
TAGS = ["O", "COLOUR", "ANIMAL"]


def rows(domain, start, stop):
    """Colours are tagged in the old domain, and animals in the new one. A row's first word tells its domain."""
    words, tag = (tiny.WORDS[:3], "COLOUR") if domain == "first" else (tiny.WORDS[3:6], "ANIMAL")
    sentences = [row["prompt"].split() for row in tiny.skill_rows(domain)[start:stop]]
    return [{"tokens": s, "tags": [tag if word in words else "O" for word in s]} for s in sentences]


def tokenise(row):
    encoding = TOKENIZER(row["tokens"], is_split_into_words=True)
    words = encoding.word_ids()
    labels = [TAGS.index(row["tags"][w]) if words.index(w) == i else -100 for i, w in enumerate(words)]
    return {"input_ids": encoding["input_ids"], "labels": labels}


@torch.no_grad()
def full_loss(model, some):
    batches = ({name: torch.tensor([ids]) for name, ids in tokenise(row).items()} for row in some)
    return torch.stack([model.eval()(**batch).loss for batch in batches]).mean().item()


def teach(folder):
    set_seed(0)
    labels = {"id2label": dict(enumerate(TAGS)), "label2id": {tag: i for i, tag in enumerate(TAGS)}}
    model = BertForTokenClassification(BertConfig(**SIZES, vocab_size=400, **labels))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    batch = DataCollatorForTokenClassification(TOKENIZER)(list(map(tokenise, rows("first", 0, 64))))
    for _ in range(40):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)


@pytest.fixture
def tagger(trained_once):
    return trained_once("tagger", teach)


@pytest.fixture
def make(tagger, make_config):
    def make(name="run", trainer=None, **settings):
        arguments = {
            "train_dataset": rows("new", 0, 200),
            "eval_dataset": rows("new", 200, 240),
            "protected_datasets": {"old": ProtectedTask(rows("first", 100, 300), eval=rows("first", 300, 400))},
            "row_loss": token_loss,
        }
        return RetentionTrainer(tagger, make_config(name, **settings), **arguments | (trainer or {}))

    return make


@pytest.mark.outcome
@pytest.mark.parametrize("adapter", [False, True], ids=["all weights", "lora"])
def test_plain_fine_tuning_forgets_and_auto_does_not(make, adapter):
    reports = []
    for method in ("none", "auto"):
        arguments = {"peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if adapter else None}
        trainer = make(method, arguments, method=method, max_steps=400, learning_rate=3e-3)
        before = full_loss(trainer.model, rows("first", 300, 400))
        trainer.train()
        reports.append(trainer.check())
        (task,), after = reports[-1].tasks, full_loss(trainer.model, rows("first", 300, 400))
        assert (task.before, task.after) == pytest.approx((before, after), abs=1e-4)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(reports[-1].target.after, abs=1e-4)
    plain, auto = reports
    assert (plain.verdict, auto.verdict) == ("forgot", "kept")
    assert auto.target.before - auto.target.after > 0.9 * (plain.target.before - plain.target.after)
    assert 0 < auto.tasks[0].kl < plain.tasks[0].kl


def test_losses_alone_on_the_users_own_batches(make):
    def row_loss(model, batch, _):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        return losses.sum(1) / (batch["labels"] != -100).sum(1)

    train, old, held_out = (
        list(map(tokenise, rows(*part))) for part in [("new", 0, 40), ("first", 0, 40), ("first", 40, 80)]
    )
    arguments = {"train_dataset": train, "eval_dataset": train[:8], "row_loss": row_loss}
    arguments |= {"protected_datasets": {"old": ProtectedTask(old, eval=held_out)}}
    trainer = make(trainer=arguments | {"data_collator": DataCollatorForTokenClassification(TOKENIZER)})
    trainer.train()
    (task,) = trainer.check().tasks
    assert (task.after, task.kl) == (pytest.approx(full_loss(trainer.model, rows("first", 40, 80)), abs=1e-5), None)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(full_loss(trainer.model, rows("new", 0, 8)), abs=1e-5)


def test_another_function_does_not_get_the_first_ones_cached_scores(make):
    def scaled(factor):
        return make(trainer={"row_loss": lambda *given: factor * token_loss(*given)[0]}).check().tasks[0]

    assert scaled(2).before == pytest.approx(2 * scaled(1).before)


def test_a_mean_loss_is_refused(make):
    with pytest.raises(InputError, match="one loss for each row"):
        make(trainer={"row_loss": lambda *given: token_loss(*given)[0].mean()}).train()


def test_a_model_of_no_built_in_kind_needs_a_function(make_config):
    model = BertForQuestionAnswering(BertConfig(**SIZES, architectures=["BertForQuestionAnswering"]))
    with pytest.raises(InputError, match=r"BertForQuestionAnswering model has no built-in objective.*row_loss"):
        RetentionTrainer(model, make_config(), protected_datasets={"old": rows("first", 0, 5)})


def test_the_recipe_trains_and_its_adapter_is_judged_alike(tagger, tmp_path):
    recipe = yaml.safe_load((RECIPE / "recipe.yaml").read_text()) | {"row_loss": f"{RECIPE}/token_loss.py:token_loss"}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"model_name_or_path": tagger}))
    (tmp_path / "data").mkdir()
    tiny.write_jsonl(tmp_path / "data" / "new.jsonl", rows("new", 0, 40))
    tiny.write_jsonl(tmp_path / "data" / "old.jsonl", rows("first", 0, 160))
    flags = ["--max_steps", "4", "--reference_cache_dir", str(tmp_path / "cache")]
    assert main(["train", str(path), *flags]) == 0
    main(["check", str(path), *flags, "--report", str(tmp_path / "again.json")])
    trained, again = (Report.load(tmp_path / name).tasks[0] for name in ("runs/custom/retention.json", "again.json"))
    assert again.after == pytest.approx(trained.after, abs=1e-6) != trained.before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda losses: losses + torch.rand(len(losses)), "when it is read again"),
        (lambda losses: losses + math.log(len(losses)), "alone"),  # As the loss with in-batch negatives does.
    ],
    ids=["random", "by its batch"],
)
def test_a_loss_that_is_not_the_rows_own_is_refused_before_training(make, change, cause):
    trainer = make(trainer={"row_loss": lambda *given: change(token_loss(*given)[0])}, per_device_eval_batch_size=1)
    with pytest.raises(InputError, match=f"row_loss gives a protected row a loss of .* {cause}, so"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_images_nested_arrays_columns_and_a_metric(old_classifier, make_config):
    def row_loss(model, rows, processor):
        assert all(row["extra"] == {"mask": [[1, 1]], "raw": b"\0"} for row in rows)
        assert all(np.array(row["depths"]).tolist() == [[1000, 3000]] for row in rows)
        logits = model(**processor([row["picture"] for row in rows], return_tensors="pt")).logits
        labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none"), logits

    given, names = tiny_classifiers.rows("vit", tiny_classifiers.OLD_CLASSES, 100, 6), tiny_classifiers.OLD_CLASSES
    given[-1]["label"] = names[0]
    extra = {"extra": {"mask": [np.ones(2, int)], "raw": b"\0"}}
    extra["depths"] = Image.fromarray(np.array([[1000, 3000]], np.uint16))
    theirs = [{"photo": row["image"], "class": row["label"]} | extra for row in given]
    task = ProtectedTask(
        theirs[:8], eval=theirs[8:], columns={"picture": "photo", "label": "class"}, metric="accuracy"
    )
    target = [{"picture": tiny_classifiers.picture(names[0], 0), "label": names[1]} | extra]
    trainer = RetentionTrainer(
        old_classifier("vit"), make_config(), train_dataset=target, protected_datasets={"old": task}, row_loss=row_loss
    )
    trainer.train()
    (result,) = trainer.check().tasks
    expected = tiny_classifiers.loss_and_accuracy(trainer.model, trainer.processing_class, given[8:])
    assert (result.after, result.metric.after) == pytest.approx(expected, rel=1e-4) and result.metric.before == 15 / 16
