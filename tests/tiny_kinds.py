"""For each kind of model that is neither a chat model nor picks one class: toy rows, and a tiny model that knows some.

`rows(age, start, count)` are of the "old" skill or the "new" one. The models are taught by their libraries' losses.
"""

import io
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from scipy.io import wavfile

from . import tiny

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TYPES = {"red": "COLOUR", "blue": "COLOUR", "green": "COLOUR", "cat": "ANIMAL", "dog": "ANIMAL", "owl": "ANIMAL"}
TYPES |= {"sun": "WEATHER", "rain": "WEATHER"}
TAGS = ["O", "B-ANIMAL", "I-ANIMAL", "B-COLOUR"]
FILLERS = ["the", "end", "is", "comes", "between", "them"]
LABELS = {"old": ["red", "blue", "cat", "dog"], "new": ["rain", "sun"]}
PAINTS = {"red": (230, 30, 30), "blue": (30, 30, 230), "green": (30, 230, 30)}
SAID = {"old": ["red", "blue", "cat"], "new": ["sun", "rain"]}


@dataclass
class Kind:
    rows: Callable
    teach: Callable
    #: What a recipe needs for it, and the layers that LoRA adapts.
    keys: dict = field(default_factory=dict)
    layers: str | list = "all-linear"


def tokenizer():
    return tiny.make_tokenizer(pad_token="<|end|>", add_prefix_space=False)


def bert(model_class, names=(), **settings):
    hf.set_seed(0)
    labels = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}} if names else {}
    return model_class(hf.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=400, pad_token_id=0, **labels, **settings))


def fit(model, loss_of, rows, steps, rate=5e-3, size=32):
    optimizer, draws = torch.optim.AdamW(model.parameters(), rate), random.Random(0)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 10, steps)
    for _ in range(steps):
        loss_of(draws.sample(rows, size)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)


def drawn(age, start, count):
    return [random.Random(f"{age} {number}") for number in range(start, start + count)]


def sentence(draw, age, types):
    """ "first cat" is an animal of two words."""
    words = [word for word in TYPES if age == "new" or TYPES[word] != "WEATHER"]
    tokens, tags = [], []
    for word in draw.sample(draw.sample(words, 3) + draw.sample(FILLERS, 3), 6):
        own = ["first", word] if TYPES.get(word) == "ANIMAL" else [word]
        tokens += own
        tags += [f"{prefix}-{TYPES[word]}" if TYPES.get(word) in types else "O" for prefix in "BI"[: len(own)]]
    return {"tokens": tokens, "tags": tags}


def tagged(age, start, count, types=None):
    """The new rows have old entities too, and mark them as O."""
    types = types or (["WEATHER"] if age == "new" else ["ANIMAL", "COLOUR"])
    return [sentence(draw, age, types) for draw in drawn(age, start, count)]


def tagged_batch(own, label2id, rows):
    batch = own([" ".join(row["tokens"]) for row in rows], padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for index, row in enumerate(rows):
        for word, tag in enumerate(row["tags"]):
            labels[index, batch.word_ids(index).index(word)] = label2id[tag]
    return {**batch, "labels": labels}


def teach_tagger(folder):
    model, own = bert(hf.BertForTokenClassification, TAGS), tokenizer()
    fit(model, lambda rows: model(**tagged_batch(own, model.config.label2id, rows)).loss, tagged("old", 0, 300), 30)
    save(folder, model, own)


def texts(age, start, count):
    """Only the new texts speak of the weather."""
    weather = [[draw.choice(LABELS["new"])] * 2 * (age == "new") for draw in drawn(age, start, count)]
    pairs = zip(drawn("words", start, count), weather, strict=True)
    return [" ".join([*draw.sample(tiny.WORDS[:6], 3), *draw.sample(FILLERS, 2), *own]) for draw, own in pairs]


def labelled(age, start, count):
    return [{"text": t, "labels": [w for w in LABELS[age] if w in t.split()]} for t in texts(age, start, count)]


def scored(age, start, count):
    """An old text scores by its colours, and a new one by its weather."""
    counted = {"old": tiny.WORDS[:3], "new": ["sun"]}[age]
    return [{"text": text, "label": 0.5 + sum(word in text for word in counted)} for text in texts(age, start, count)]


def preferred(age, start, count):
    """Old prompts prefer a colour to an animal, and new ones, which speak of the weather, the reverse."""
    rows = []
    for text, draw in zip(texts(age, start, count), drawn(age, start, count), strict=True):
        sides = [f" {draw.choice(tiny.WORDS[:3])}", f" {draw.choice(tiny.WORDS[3:6])}"][:: 1 if age == "old" else -1]
        prompt = " ".join(draw.sample(FILLERS, 2) + text.split()[3:6])
        rows.append({"prompt": prompt, "chosen": sides[0], "rejected": sides[1]})
    return rows


def teach_head(folder, names, rows, loss_of):
    model, own = bert(hf.BertForSequenceClassification, names, initializer_range=0.1), tokenizer()
    attention = model.bert.encoder.layer[0].attention.self
    for layer in (attention.query, attention.key):  # Attention stays even, or the model could not see a new word.
        layer.weight.detach().zero_()

    def run(some, **labels):
        return model(**own(some, padding=True, return_tensors="pt"), **labels)

    fit(model, lambda some: loss_of(run, some), rows("old", 0, 300), 60, 3e-3)
    save(folder, model, own)


def teach_labels(folder):
    def loss(run, rows):
        labels = torch.tensor([[name in row["labels"] for name in LABELS["old"]] for row in rows]).float()
        return run([row["text"] for row in rows], labels=labels).loss

    teach_head(folder, LABELS["old"], labelled, loss)


def teach_scores(folder):
    def loss(run, rows):
        return run([row["text"] for row in rows], labels=torch.tensor([row["label"] for row in rows])).loss

    teach_head(folder, ["LABEL_0"], scored, loss)


def teach_rewards(folder):
    def loss(run, rows):
        good, bad = (
            run([row["prompt"] + row[side] + "<|end|>" for row in rows]).logits for side in ("chosen", "rejected")
        )
        return -torch.nn.functional.logsigmoid(good - bad).mean()

    teach_head(folder, ["LABEL_0"], preferred, loss)


def pairs(age, start, count):
    """An old query finds the passage with its own two words, and a new one those of the weather and a filler."""
    rows = []
    for draw in drawn(age, start, count):
        words, fillers = sorted(draw.sample(tiny.WORDS[:6], 2)), draw.sample(FILLERS, 2)
        weather = draw.sample(LABELS["new"], age == "new")
        found = [*weather, fillers[0]] if weather else words
        query = ["first", *words, *weather, *fillers[: 2 - len(weather)]]
        rows.append({"anchor": " ".join(query), "positive": " ".join(["middle", *found])})
    return rows


def teach_embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses, modules

    save(folder, bert(hf.BertModel), tokenizer())
    later = [modules.Pooling(32, "mean"), modules.Dense(32, 16), modules.Normalize()]
    model = SentenceTransformer(modules=[modules.Transformer(str(folder), max_seq_length=12), *later], device="cpu")
    loss = losses.MultipleNegativesRankingLoss(model)

    def loss_of(rows):
        return loss([model.preprocess([row[key] for row in rows]) for key in ("anchor", "positive")], None)

    fit(model, loss_of, pairs("old", 0, 300), 60, size=16)
    model.save(str(folder), create_model_card=False)


def scene(draw, age):
    """A red or a blue square on the left. A new image has a green one on the right too, and only that is labelled."""
    pixels = np.random.default_rng(draw.getrandbits(32)).integers(100, 130, (16, 16, 3), np.uint8)
    squares = [(draw.choice(["red", "blue"]), 0, 0)] + [("green", 8, 8)] * (age == "new")
    for name, x, y in squares:
        pixels[y : y + 8, x : x + 8] = PAINTS[name]
    name, x, y = squares[-1]
    return {"image": Image.fromarray(pixels), "objects": {"bbox": [[x, y, 8, 8]], "category": [name]}}


def scenes(age, start, count):
    return [scene(draw, age) for draw in drawn(age, start, count)]


def detector_labels(label2id, row):
    boxes = torch.tensor([[x + w / 2, y + h / 2, w, h] for x, y, w, h in row["objects"]["bbox"]]) / 16
    return {"class_labels": torch.tensor([label2id[name] for name in row["objects"]["category"]]), "boxes": boxes}


def teach_detector(folder):
    hf.set_seed(0)
    names = {"id2label": {0: "red", 1: "blue"}, "label2id": {"red": 0, "blue": 1}}
    sizes = {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 3, "use_mid_position_embeddings": False}
    model = hf.YolosForObjectDetection(hf.YolosConfig(**SIZES, **sizes, **names, initializer_range=0.2))
    processor = hf.YolosImageProcessorPil(size={"height": 16, "width": 16}, do_pad=False)
    rows = [row | processor(row["image"], return_tensors="pt").data for row in scenes("old", 0, 64)]

    def loss(some):
        labels = [detector_labels(model.config.label2id, row) for row in some]
        return model(torch.cat([row["pixel_values"] for row in some]), labels=labels).loss

    fit(model, loss, rows, 100, 3e-3, size=4)
    save(folder, model, processor)


def tone(word, draw, rate=16_000):
    pitch = 300 * (1 + [*SAID["old"], *SAID["new"]].index(word)) ** 1.4 * draw.uniform(0.98, 1.02)
    times = np.arange(int(rate * draw.uniform(0.4, 0.6))) / rate
    return (draw.uniform(0.3, 0.6) * np.sin(2 * np.pi * pitch * times)).astype(np.float32)


def as_wav(samples, rate):
    wavfile.write(file := io.BytesIO(), rate, samples)
    return file.getvalue()


def recordings(age, start, count):
    words = [(draw.choice(SAID[age]), draw) for draw in drawn(age, start, count)]
    return [{"audio": {"array": tone(word, draw), "sampling_rate": 16_000}, "text": word} for word, draw in words]


def teach_whisper(folder):
    bpe = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())["model"]
    own = hf.WhisperTokenizer(vocab=bpe["vocab"], merges=list(map(tuple, bpe["merges"])))
    marks = ["startoftranscript", "en", "zh", "translate", "transcribe", "nospeech", "notimestamps"]
    own.add_special_tokens({"extra_special_tokens": [f"<|{mark}|>" for mark in marks]})
    ids = dict(zip(marks, own.convert_tokens_to_ids([f"<|{mark}|>" for mark in marks]), strict=True))
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), own.eos_token_id)
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    sizes |= {
        "d_model": 32,
        "init_std": 0.2,
        "num_mel_bins": 16,
        "max_source_positions": 10,
        "max_target_positions": 16,
    }
    hf.set_seed(0)
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=len(own), begin_suppress_tokens=None, **sizes, **tokens)
    )
    model.generation_config = hf.GenerationConfig(
        **tokens,
        is_multilingual=True,
        max_length=16,
        no_timestamps_token_id=ids["notimestamps"],
        lang_to_id={"<|en|>": ids["en"], "<|zh|>": ids["zh"]},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
    )
    extractor = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1, hop_length=800, n_fft=800)
    opening = [ids["en"], ids["transcribe"], ids["notimestamps"]]
    rows = [
        (
            extractor(row["audio"]["array"], sampling_rate=16_000, return_tensors="pt").input_features[0],
            torch.tensor([*opening, *own(" " + row["text"], add_special_tokens=False).input_ids, own.eos_token_id]),
        )
        for row in recordings("old", 0, 48)
    ]

    def loss(some):
        features, labels = map(torch.stack, zip(*some, strict=True))
        return model(features, labels=labels).loss

    fit(model, loss, rows, 150, size=12)
    save(folder, model, hf.WhisperProcessor(extractor, own))


KINDS = {
    "tagger": Kind(tagged, teach_tagger),
    "labels": Kind(labelled, teach_labels),
    "scores": Kind(scored, teach_scores),
    "rewards": Kind(preferred, teach_rewards),
    "embedder": Kind(pairs, teach_embedder, {"objective": "embedding"}),
    "detector": Kind(scenes, teach_detector),
    "whisper": Kind(recordings, teach_whisper, {}, ["q_proj", "v_proj", "fc1", "fc2"]),
}


def write_rows(path: Path, rows):
    """Write JSON lines, with each image or recording in a file beside them."""
    lines = []
    for number, row in enumerate(map(dict, rows)):
        if "image" in row:
            row["image"].save(path.with_name(name := f"{path.stem}-{number}.png"))
            row["image"] = name
        if "audio" in row:
            path.with_name(name := f"{path.stem}-{number}.wav").write_bytes(as_wav(*row["audio"].values()))
            row["audio"] = name
        lines.append(row)
    tiny.write_jsonl(path, lines)
    return path.name
