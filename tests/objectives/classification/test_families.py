"""Classifiers whose layers are laid out in unusual ways, against the stock classes and `pipeline`."""

import math

import pytest
import transformers as hf
from peft import LoraConfig, PeftModel

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.data.examples import Example
from retention_trainer.objectives.classification.classes import label_settings
from retention_trainer.objectives.registry import make_objective

from ... import tiny
from ... import tiny_classifiers as toy
from ...tiny_families import TEXT, VISION, qwen3_5

TEXT_CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**TEXT),
    "qwen3_5": qwen3_5,
    "xlnet": lambda: hf.XLNetConfig(
        vocab_size=400,
        d_model=16,
        n_layer=1,
        n_head=2,
        d_inner=32,
        use_mems_eval=False,
        pad_token_id=0,
        initializer_range=0.2,
    ),
}
IMAGE_CONFIGS = {
    "siglip": lambda: hf.SiglipConfig(vision_config=dict(VISION)),
    "clip": lambda: hf.CLIPConfig(vision_config=dict(VISION)),
}


def save(kind, config, processor, folder):
    hf.set_seed(0)
    config.update(label_settings(toy.OLD_CLASSES))
    toy.model_class(kind).from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def train(kind, base, args, held_out, classes=toy.OLD_CLASSES, **arguments):
    protected = {"t": ProtectedTask(toy.rows(kind, toy.OLD_CLASSES, 0, 1), eval=held_out)}
    target = toy.rows(kind, classes, 10, 2)
    trainer = RetentionTrainer(base, args, train_dataset=target, protected_datasets=protected, **arguments)
    trainer.train()
    trainer.save_model()
    return trainer.check().tasks[0]


@pytest.mark.parametrize("family", TEXT_CONFIGS)
def test_a_batched_pipeline_has_the_losses_in_the_report(make_config, tmp_path, family):
    settings = {"pad_token": "<|end|>", "padding_side": "left"} if family == "xlnet" else {}
    base = save("bert", TEXT_CONFIGS[family](), tiny.make_tokenizer(**settings), tmp_path / "base")
    rows = [{"text": f"{name} " * length + "sun", "label": name} for length, name in enumerate(toy.OLD_CLASSES, 1)]
    task = train("bert", base, make_config(max_steps=2), rows, toy.NEW_CLASSES)
    classify = hf.pipeline("text-classification", str(tmp_path / "run"), device="cpu", top_k=None)
    for batch_size in (1, 4):
        results = zip(rows, classify([row["text"] for row in rows], batch_size=batch_size), strict=True)
        losses = [-math.log(one["score"]) for row, scores in results for one in scores if one["label"] == row["label"]]
        assert task.after == pytest.approx(sum(losses) / 4, abs=1e-4)


@pytest.mark.parametrize("family", IMAGE_CONFIGS)
def test_lora_adapts_the_vision_tower_and_trains_only_the_head_whole(make_config, tmp_path, family):
    processor, rows = toy.make_processor("vit"), toy.rows("vit", toy.OLD_CLASSES, 50, 1)
    base = save("vit", IMAGE_CONFIGS[family](), processor, tmp_path / "base")
    lora = LoraConfig(r=4, target_modules="all-linear")
    task = train("vit", base, make_config(max_steps=2), rows, peft_config=lora)
    new = PeftModel.from_pretrained(hf.AutoModelForImageClassification.from_pretrained(base), tmp_path / "run")
    assert new.active_peft_config.modules_to_save == ["classifier"]
    assert task.after == pytest.approx(toy.loss_and_accuracy(new, processor, rows)[0], abs=1e-4)


@pytest.mark.parametrize(("words", "is_cut"), [(4, False), (5, True)])
def test_a_text_that_is_cut_is_remarked_on(make_config, tokenizer, tmp_path, words, is_cut):
    tokenizer.save_pretrained(tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    objective = make_objective(None, make_config(objective="text_classification", max_length=4), tokenizer)
    example = Example("row 1", text=" sun" * words)
    assert len(objective.encode_input(example).input_ids) == 4
    assert ["cut to 4 tokens" in remark for remark in example.remarks] == [True] * is_cut
