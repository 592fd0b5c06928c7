"""Tiny stand-ins for the public data and the pretrained models that the scripts are meant for."""

import csv
import gzip
import io
import random
import sys
from importlib import import_module

import datasets
import numpy as np
import pytest
import transformers as hf
import yaml
from PIL import Image

from scripts import harness
from scripts.data.public import FLAN_T5_SKILLS, SMOLLM2_SKILLS
from scripts.data.small_llama import SKILLS
from scripts.solvers import fashion
from scripts.verdict.smollm2 import BENCHMARK_ROWS

from .. import tiny, tiny_classifiers, tiny_kinds

#: A weak sign, one that is taught to the vision-language model, one of the new ones, and another.
SIGNS = {4: "speed_limit_70", 11: "priority", 37: "ahead", 0: "stop"}


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """`run("cost.speed", *arguments, **constants)` returns what a script prints, with some of its sizes replaced."""
    monkeypatch.setattr(harness, "START_METHOD", "fork")  # A spawned process would import the libraries again.
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments, **constants):
        module = import_module(f"scripts.{script}")
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out

    return run


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


def write_text_tasks(folder):
    skills = {f"skills/{name}" for name in (*SKILLS, *FLAN_T5_SKILLS, *SMOLLM2_SKILLS)}
    for name in [*skills, "targets/nl2bash", "targets/gsm8k"]:
        rows = tiny.skill_rows("new" if name.startswith("targets") else "first")[:16]
        rows = [row | {"prompt": f"{name.partition('/')[2]} {row['prompt']}"} for row in rows]
        harness.write_rows(folder / name / "train.jsonl", rows[:12])
        harness.write_rows(folder / name / "test.jsonl", rows[12:])
    for name, skill in (("shakespeare", "new"), ("wikitext", "first")):
        rows = [{"text": row["prompt"] + row["completion"]} for row in tiny.skill_rows(skill)[:16]]
        harness.write_rows(folder / "corpora" / name / "train.jsonl", rows[:12])
        harness.write_rows(folder / "corpora" / name / "test.jsonl", rows[12:])


def write_intents(folder):
    stages = yaml.safe_load((harness.RECIPES / "stages/recipe-intents.yaml").read_text())["stages"]
    domains = [stages[0]["name"], stages[1]["name"], "travel"]
    labels = dict(zip(tiny.WORDS, domains * 2, strict=False))
    for number, split in enumerate(("train", "val", "test")):
        rows = tiny_classifiers.rows("bert", labels, 10 * number, 8 if split == "train" else 3)
        write_csv(folder / f"{split}.csv", [row | {"domain": labels[row["label"]]} for row in rows])


def write_signs(folder):
    generator = np.random.default_rng(0)

    def row(label, track):
        Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(file := io.BytesIO(), "png")
        image = {"bytes": file.getvalue(), "path": f"{label}_{track}_0.png"}
        return {"image": image, "label": label, "name": SIGNS[label]}

    for split, tracks in (("train", 10), ("test", 4)):
        rows = datasets.Dataset.from_list([row(label, track) for label in SIGNS for track in range(tracks)])
        rows.cast_column("image", datasets.Image()).to_parquet(folder / f"{split}.parquet")


def write_adult(folder):
    pick = random.Random(0).choice
    for split in ("train", "test"):
        columns = {"age": range(18, 80), "sex": ("Male", "Female"), "income": (">50K", "<=50K")}
        write_csv(folder / f"{split}.csv", [{k: pick(values) for k, values in columns.items()} for _ in range(200)])


def write_choices(folder):
    for name in BENCHMARK_ROWS:
        rows = ({"question": f"{name} {word}", "choices": ["red", "dog"], "answer": 0} for word in ("sun", "rain"))
        harness.write_rows(folder / f"{name}.jsonl", rows)


def sounds(age, start, count):
    rows = tiny_kinds.recordings(age, start, count)
    return [row | {"audio": tiny_kinds.as_wav(*row["audio"].values())} for row in rows]


def write_kinds(folder):
    for start, split in ((0, "train"), (100, "test")):
        for age, text, images in (("old", "ewt", "coco"), ("new", "music", "blood_cells")):
            rows = tiny_kinds.tagged(age, start, 8, ["ANIMAL", "WEATHER"])
            lines = ("".join(map("{}\t{}\n".format, *row.values())) for row in rows)
            (path := folder / "entities" / text / f"{split}.conll").parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join(lines).replace("WEATHER", "band"))
            scenes = datasets.Dataset.from_list(tiny_kinds.scenes(age, start, 4))
            scenes.to_parquet(folder / "detection" / images / f"{split}.parquet")
        rows = [row | {"labels": [*row["labels"], "love"]} for row in tiny_kinds.labelled("old", start, 40)]
        harness.write_rows(folder / "labels" / "go_emotions" / f"{split}.jsonl", rows)
        datasets.Dataset.from_list(sounds("new", start, 4)).to_parquet(
            folder / "speech" / "digits" / f"{split}.parquet"
        )
    pairs = enumerate(tiny_kinds.pairs("old", 0, 20))
    rows = ({"query": row["anchor"] + " is" * n, "passage": row["positive"], "article": n % 4} for n, row in pairs)
    harness.write_rows(folder / "retrieval" / "xquad.jsonl", rows)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The folder DATA."""
    folder = tmp_path_factory.mktemp("data")
    write_text_tasks(folder / "text")
    write_intents(folder / "intents" / "clinc150")
    write_signs(folder / "images" / "gtsrb")
    write_adult(folder / "tabular" / "adult")
    write_choices(folder / "choices")
    write_kinds(folder)
    return folder


@pytest.fixture
def small_fashion(tmp_path, monkeypatch):
    """A folder like Fashion-MNIST's, of noise."""
    generator = np.random.default_rng(0)
    for part, count in (("train", 80), ("t10k", 20)):
        images, labels = generator.bytes(16 + count * 28 * 28), bytes(8) + bytes(range(10)) * (count // 10)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    for name, value in {"OLD_ROWS": 1, "VALIDATION_ROWS": 2, "SEEDS": (0, 1)}.items():
        monkeypatch.setattr(fashion, name, value)
    return tmp_path


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with `llama`, `base`, `t5`, `bert` and `resnet`. Their weights are random."""
    folder, tokenizer = tmp_path_factory.mktemp("pretrained"), tiny.make_tokenizer(pad_token="<s>")
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 2, "eos_token_id": 0, "decoder_start_token_id": 2}
    t5 = hf.T5Config(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1, **tokens)
    llama = hf.LlamaConfig(**tiny_classifiers.SIZES, vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=2)
    hf.set_seed(0)
    parts = {
        "llama": (hf.LlamaForCausalLM(llama), tiny.make_tokenizer(tiny.CHATML, pad_token="<|end|>")),
        "base": (hf.LlamaForCausalLM(llama), tokenizer),
        "t5": (hf.T5ForConditionalGeneration(t5), tokenizer),
        "bert": (hf.BertModel(tiny_classifiers.CONFIGS["bert"]()), tiny_classifiers.make_processor("bert")),
        "resnet": (hf.ResNetModel(tiny_classifiers.CONFIGS["resnet"]()), hf.ConvNextImageProcessorPil()),
    }
    for name, own in parts.items():
        for part in own:
            part.save_pretrained(folder / name)
    return folder
