"""Tiny real classifiers of images and texts, with toy classes and the stock `Trainer` to teach them."""

from functools import cache

import numpy as np
import torch
import transformers as hf
from PIL import Image

from . import tiny

OLD_CLASSES, NEW_CLASSES = tiny.WORDS[:4], tiny.WORDS[4:6]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 8, "patch_size": 4}
CONFIGS = {
    "vit": lambda: hf.ViTConfig(**SIZES, **PATCHES),
    "dinov2": lambda: hf.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, **PATCHES),
    "resnet": lambda: hf.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic"),
    "bert": lambda: hf.BertConfig(**SIZES, vocab_size=400, pad_token_id=0),
}
LORA_MODULES = {"resnet": ["convolution"]}


@cache
def picture(name, number):
    """A class's own pattern of blocks, under noise."""
    pattern = np.random.default_rng(tiny.WORDS.index(name)).uniform(60, 200, (2, 2, 3)).repeat(4, 0).repeat(4, 1)
    noise = np.random.default_rng([tiny.WORDS.index(name), number]).normal(0, 20, pattern.shape)
    return Image.fromarray((pattern + noise).clip(0, 255).astype(np.uint8))


def rows(kind, classes, start, count):
    numbers = range(start, start + count)
    if kind != "bert":
        return [{"image": picture(name, number), "label": name} for number in numbers for name in classes]
    fillers = [row["prompt"].split(maxsplit=1)[1].strip() for row in tiny.skill_rows("first")]
    return [{"text": f"{name} {fillers[number]}", "label": name} for number in numbers for name in classes]


def write_folders(folder, classes):
    for number, row in enumerate(rows("vit", classes, 100, 16)):
        (folder / row["label"]).mkdir(parents=True, exist_ok=True)
        row["image"].save(folder / row["label"] / f"{number}.png")


def make_processor(kind):
    if kind == "bert":
        return tiny.make_tokenizer(pad_token="<|end|>")
    return hf.ViTImageProcessorPil(size={"height": 8, "width": 8})


def model_class(kind):
    return hf.AutoModelForSequenceClassification if kind == "bert" else hf.AutoModelForImageClassification


def batch(processor, label2id, some):
    if "text" in some[0]:
        inputs = processor([row["text"] for row in some], padding=True, return_tensors="pt")
    else:
        inputs = processor([row["image"] for row in some], return_tensors="pt")
    return {**inputs, "labels": torch.tensor([label2id[row["label"]] for row in some])}


def stock_trainer(model, processor, some, folder, **settings):
    fixed = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "remove_unused_columns": False}
    args = hf.TrainingArguments(folder, **fixed | settings)
    return hf.Trainer(model, args, lambda part: batch(processor, model.config.label2id, part), some, None, processor)


def train_old(kind, folder):
    config = CONFIGS[kind]()
    config.id2label, config.label2id = dict(enumerate(OLD_CLASSES)), {n: i for i, n in enumerate(OLD_CLASSES)}
    hf.set_seed(0)
    model, some = model_class(kind).from_config(config), rows(kind, OLD_CLASSES, 0, 60)
    settings = {"max_steps": 100, "learning_rate": 1e-2, "per_device_train_batch_size": 16}
    trainer = stock_trainer(model, make_processor(kind), some, folder, **settings)
    trainer.train()
    trainer.save_model()
    return str(folder)


@torch.no_grad()
def loss_and_accuracy(model, processor, some):
    """By the model's own loss function."""
    inputs = batch(processor, model.config.label2id, some)
    output = model.eval()(**inputs)
    return output.loss.item(), (output.logits.argmax(-1) == inputs["labels"]).float().mean().item()
