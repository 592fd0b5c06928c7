"""A verdict rests on what the stock call gives for the saved folder, and what a run saves loads under that call."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    TextClassificationPipeline,
    pipeline,
)

from retention_trainer import InputError, ProtectedTask, RetentionTrainer, check

from .. import tiny, tiny_classifiers
from ..tiny_kinds import KINDS, SIZES, fit, recordings, save

CLASSES = tiny_classifiers.OLD_CLASSES
MULTI = "multi_label_classification"
TASKS = {"tagger": "token-classification", "labels": "text-classification", "detector": "object-detection"}


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.fixture
def judge(make_config, tmp_path):
    """`judge(old, rows, file, **keys)` checks a copy of `old`, in `tmp_path / "new"`, with those keys edited."""

    def run(old, rows, file, settings=None, **keys):
        edit(shutil.copytree(old, tmp_path / "new", dirs_exist_ok=True) / file, **keys)
        protected = {"old": ProtectedTask(rows[:8], eval=rows[8:])}
        return check(old, tmp_path / "new", protected_datasets=protected, args=make_config(**settings or {}))

    return run


def uneven_rows(start, count):
    rows = tiny_classifiers.rows("bert", CLASSES, start, count)
    return [row | {"text": "the end " * (number % 5) + row["label"]} for number, row in enumerate(rows)]


def teach_decoder(folder):
    tokenizer, numbers = tiny.make_tokenizer(), {name: number for number, name in enumerate(CLASSES)}
    tokenizer.pad_token = tokenizer.eos_token
    labels = {"label2id": numbers, "id2label": dict(enumerate(CLASSES)), "pad_token_id": tokenizer.pad_token_id}
    model = AutoModelForSequenceClassification.from_config(LlamaConfig(**SIZES, **labels, vocab_size=len(tokenizer)))

    def loss(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        output = model(
            **batch, labels=torch.tensor([numbers[row["label"]] for row in rows]), output_hidden_states=True
        )
        # Padding always gets the first class, so a row that is read there is wrong whatever the initial weights were.
        at_padding = model.score(output.hidden_states[-1][batch["attention_mask"] == 0])
        return output.loss - at_padding.log_softmax(-1)[:, 0].mean()

    fit(model, loss, uneven_rows(0, 10), 30)
    save(folder, model, tokenizer)


def test_a_decoder_is_judged_in_the_batches_of_the_pipeline(judge, trained_once, make_config, tmp_path):
    old = trained_once("decoder-classifier", teach_decoder)
    rows = [row | {"text": f"{n} {row['text']}"} for n, row in enumerate(uneven_rows(0, 18))]
    report = judge(old, rows, "config.json", pad_token_id=1)
    found = pipeline("text-classification", str(tmp_path / "new"))([row["text"] for row in rows[8:]], batch_size=64)
    right = sum(one["label"] == row["label"] for one, row in zip(found, rows[8:], strict=True)) / len(found)
    assert report.verdict == "forgot" and report.tasks[0].metric.after == pytest.approx(right) and right < 0.6

    benchmark = check(old, tmp_path / "new", benchmarks={"b": rows[8:]}, args=make_config()).tasks[-1]
    assert benchmark.verdict == "forgot" and benchmark.metric.after < 0.6

    report = judge(old, rows, "config.json", pad_token_id=None)
    assert report.verdict == "forgot" and "no padding token" in report.tasks[0].reason


def test_labels_are_read_by_the_problem_type_that_is_saved(judge, old_of_kind, tmp_path):
    edit((old := shutil.copytree(old_of_kind("labels"), tmp_path / "old")) / "config.json", problem_type=MULTI)
    report = judge(old, rows := KINDS["labels"].rows("old", 1000, 68), "config.json", problem_type=None)
    found = pipeline("text-classification", str(tmp_path / "new"))([row["text"] for row in rows[8:]], top_k=None)
    given = [{one["label"] for one in scores if one["score"] > 0.5} for scores in found]
    right = [set(row["labels"]) for row in rows[8:]]
    f1 = 2 * sum(len(a & b) for a, b in zip(given, right, strict=True)) / sum(map(len, given + right))
    assert report.verdict == "forgot" and report.tasks[0].metric.after == pytest.approx(f1)


def test_a_tagger_is_cut_where_its_own_tokenizer_cuts(judge, old_of_kind):
    rows = KINDS["tagger"].rows("old", 1000, 68)
    report = judge(old_of_kind("tagger"), rows, "tokenizer_config.json", model_max_length=2)
    assert report.verdict == "forgot" and report.tasks[0].metric.after < 0.6 < report.tasks[0].metric.before


def test_an_embedder_that_sentence_transformers_cannot_load_is_not_kept(judge, old_of_kind, tmp_path):
    SentenceTransformer(str(old_of_kind("embedder"))).save(str(old := tmp_path / "old"), create_model_card=False)
    rows, file = KINDS["embedder"].rows("old", 1000, 108), "config_sentence_transformers.json"
    report = judge(old, rows, file, {"objective": "embedding"})
    assert report.verdict == "kept", report
    report = judge(old, rows, file, {"objective": "embedding"}, default_prompt_name="absent")
    with pytest.raises(ValueError, match="absent"):
        SentenceTransformer(str(tmp_path / "new"))
    assert report.verdict != "kept" and "absent" in report.loaded[0]


@pytest.mark.parametrize("kind", TASKS)
def test_pipeline_loads_an_adapter_whose_head_has_grown(make_of_kind, tmp_path, kind):
    rows = KINDS[kind].rows
    arguments = {"peft_config": LoraConfig(r=2, target_modules=KINDS[kind].layers)}
    arguments |= {"train_dataset": rows("new", 0, 16), "protected_datasets": {"old": rows("old", 1000, 20)}}
    trainer = make_of_kind(kind, trainer=arguments, max_steps=2, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    assert trainer.check().loaded == []
    pipe = pipeline(TASKS[kind], str(shutil.move(tmp_path / "run", tmp_path / "moved")))
    assert pipe.model.config.id2label == trainer.model.config.id2label
    inputs = pipe.preprocess(rows("new", 0, 1)[0]["image"]) if kind == "detector" else pipe.tokenizer(["red cat"])
    inputs = {name: torch.as_tensor(inputs[name]) for name in inputs.keys() & {"pixel_values", "input_ids"}}
    assert torch.allclose(pipe.model(**inputs).logits, trainer.model.eval()(**inputs).logits, atol=1e-5)


def test_an_adapter_whose_base_has_moved_is_run_on_the_old_model(old_classifier, make_config, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(old := old_classifier("bert"))
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2)).save_pretrained(new := tmp_path / "adapter")
    edit(new / "adapter_config.json", base_model_name_or_path="./gone/base")
    rows = tiny_classifiers.rows("bert", CLASSES, 100, 22)
    report = check(old, new, protected_datasets={"old": ProtectedTask(rows[:8], eval=rows[8:])}, args=make_config())
    assert report.verdict == "kept" and len(report.loaded) == 1 and "./gone/base" in report.loaded[0]


@pytest.mark.parametrize(("pad_token", "verdict"), [("<|end|>", "kept"), ("<no embedding>", "forgot")])
def test_an_adapter_is_padded_by_its_own_tokenizer(old_classifier, make_config, tmp_path, pad_token, verdict):
    model = AutoModelForSequenceClassification.from_pretrained(
        old := shutil.copytree(old_classifier("bert"), tmp_path / "old")
    )
    model.resize_token_embeddings(len(tokenizer := AutoTokenizer.from_pretrained(old)))
    model.save_pretrained(old)
    adapter = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2))
    save(new := tmp_path / "adapter", adapter, tokenizer)
    edit(new / "tokenizer_config.json", pad_token=pad_token)
    rows = tiny_classifiers.rows("bert", CLASSES, 100, 22)
    rows = [row | {"text": row["text"] + " sun" * (number % 2)} for number, row in enumerate(rows)]
    batch = AutoTokenizer.from_pretrained(new)([row["text"] for row in rows], padding=True, return_tensors="pt")
    assert (batch["input_ids"].max() >= model.config.vocab_size) == (verdict == "forgot")

    report = check(old, new, protected_datasets={"old": ProtectedTask(rows[:8], eval=rows[8:])}, args=make_config())
    assert report.verdict == verdict
    assert verdict == "kept" or "pipeline cannot run it" in report.tasks[0].reason


def test_a_tokenizer_that_panics_is_refused(judge, old_classifier):
    pieces = [{"SpecialToken": {"id": "[SEP]", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    broken = {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": {}}
    with pytest.raises(InputError, match="tokenizer"):
        judge(old_classifier("bert"), uneven_rows(0, 4), "tokenizer.json", post_processor=broken)


def test_a_trainer_does_not_keep_a_saved_model_that_it_cannot_load(old_classifier, make_config, tmp_path):
    rows = tiny_classifiers.rows("bert", CLASSES, 100, 22)
    protected = {"old": ProtectedTask(rows[:8], eval=rows[8:])}
    trainer = RetentionTrainer(
        old_classifier("bert"), make_config(), train_dataset=rows[:8], protected_datasets=protected
    )
    trainer.save_model()
    assert trainer.check().verdict == "kept"
    edit(tmp_path / "run" / "config.json", hidden_size=8)
    report = trainer.check()
    assert report.verdict == "unsure" and "cannot load the weights" in report.loaded[-1]


def test_the_pipeline_reads_every_row(judge, old_classifier, monkeypatch):
    """A sample would miss a break that shows only on a rare class, or on long rows."""
    rows = [
        row | {"text": f"{row['text']} {'red ' * (n % 7)}"}
        for n, row in enumerate(tiny_classifiers.rows("bert", CLASSES, 100, 60))
    ]
    rows = list({row["text"]: row for row in rows}.values())
    rare, run = {row["text"] for row in rows[50:53]}, TextClassificationPipeline.preprocess

    def preprocess(self, text, **settings):
        is_broken = self.model.config.name_or_path.endswith("new") and text in rare
        return run(self, other(text) if is_broken else text, **settings)

    def other(text):
        label = next(row["label"] for row in rows if row["text"] == text)
        return next(row["text"] for row in rows if row["label"] != label)

    monkeypatch.setattr(TextClassificationPipeline, "preprocess", preprocess)
    assert judge(old_classifier("bert"), rows, "config.json").tasks[0].flips.flipped == 3


def test_an_adapter_that_was_left_beside_a_whole_model_does_not_answer_for_it(
    judge, old_model, tuned_model, make_config, tmp_path
):
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(old_model), LoraConfig(r=2, task_type="CAUSAL_LM"))
    adapter.save_pretrained(new := tmp_path / "new")
    rows = tiny.unseen_rows("first", 70)
    assert judge(old_model, rows, "config.json", {"compared_answers": 8}).verdict == "kept"
    shutil.copy(Path(tuned_model(False), "model.safetensors"), new)
    protected = {"old": ProtectedTask(rows[:8], eval=rows[8:])}
    report = check(old_model, new, protected_datasets=protected, args=make_config(compared_answers=8))
    assert report.verdict == "unsure" and "both an adapter and a whole model" in report.loaded[-1]


def test_a_writer_whose_tokenizer_lost_its_pad_token_is_not_kept(judge, old_model, tmp_path):
    edit((old := shutil.copytree(old_model, tmp_path / "old")) / "tokenizer_config.json", pad_token="<|end|>")
    report = judge(
        old, tiny.unseen_rows("first", 70), "tokenizer_config.json", {"compared_answers": 1}, pad_token=None
    )
    with pytest.raises(ValueError, match="padding"):
        AutoTokenizer.from_pretrained(tmp_path / "new")(["red", "red cat"], padding=True)
    assert report.verdict == "unsure" and "pad_token" in report.loaded[-1]


def test_a_report_says_that_an_old_model_in_memory_had_no_stock_call(old_classifier, make_config):
    model = AutoModelForSequenceClassification.from_pretrained(old_classifier("bert"))
    rows = tiny_classifiers.rows("bert", CLASSES, 100, 5)
    trainer = RetentionTrainer(model, make_config(), train_dataset=rows[:4], protected_datasets={"old": rows[4:]})
    assert "old model was given in memory" in trainer.check().loaded[0]


def test_another_vocabulary_is_refused_inside_a_processor_too(judge, old_of_kind):
    added = json.loads(Path(old := old_of_kind("whisper"), "tokenizer.json").read_text())["added_tokens"]
    renamed = [*added[:-1], added[-1] | {"content": "<|other|>"}]
    with pytest.raises(InputError, match="its tokenizer is not that of"):
        judge(old, recordings("old", 1000, 20), "tokenizer.json", added_tokens=renamed)


def test_processor_kwargs_reach_both_models_pipelines(old_classifier, make_config):
    rows = tiny_classifiers.rows("vit", CLASSES, 100, 30)
    # The new model is saved with this setting. Under it, the old one gets many rows wrong that it otherwise has right.
    args = make_config(max_steps=1, learning_rate=0, processor_kwargs={"image_mean": [3.0, -3.0, 0.0]})
    task = ProtectedTask(rows[::3], eval=rows[1::3] + rows[2::3])
    (
        trainer := RetentionTrainer(old_classifier("vit"), args, None, rows[:3], protected_datasets={"old": task})
    ).train()
    (found,) = trainer.check().tasks
    assert found.metric.before == found.metric.after < 0.9 and found.flips.flipped == 0
