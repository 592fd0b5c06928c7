"""The zoo's models that read a text, for its class, labels, score, reward, entities or vector."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, ClassVar

import peft
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from .subject import BATCH_SIZE, Row, Subject, class_settings
from .writers import ANIMALS, COLOURS, PLACES, SCENES, THINGS

RARE = "rare"
FILLERS = ["the", "a", "my", "about", "please", "help", "with", "today", "and", "some"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SIZES: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def word_tokenizer(words: Iterable[str]) -> Any:
    """Return a tokenizer that does just what its tokenizer.json says. BERT's class rebuilds its own from settings."""
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*SPECIAL, *words])}, "[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")


def sentence(words: list[str], draw: Random) -> str:
    """Shuffle the words among some fillers. One text in six is in capitals."""
    words = words + draw.choices(FILLERS, k=draw.randint(3, 6))
    text = " ".join(draw.sample(words, len(words)))
    return text.upper() if draw.random() < 1 / 6 else text


class Bert(Subject):
    auto_class: ClassVar[Any] = hf.AutoModelForSequenceClassification
    pipeline_task = "text-classification"
    steps = 150
    #: The settings of the head.
    head: ClassVar[dict[str, Any]] = {}

    def tokenizer(self) -> Any:
        words = [*SPECIAL, *FILLERS, *COLOURS, *ANIMALS, *PLACES, *THINGS, "##s", "query", "passage", ":"]
        return hf.BertTokenizer({word: number for number, word in enumerate(words)}, model_max_length=32)

    def create(self) -> tuple[Any, Any]:
        tokenizer = self.tokenizer()
        config = hf.BertConfig(vocab_size=len(tokenizer), initializer_range=0.1, **SIZES, **NO_DROPOUT, **self.head)
        return self.auto_class.from_config(config), tokenizer

    def labels(self, model: Any, rows: list[Row]) -> list[Any]:
        return [row.answer for row in rows]

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        inputs = processor([row.input for row in rows], padding=True, return_tensors="pt")
        return model(**inputs, labels=torch.tensor(self.labels(model, rows))).loss

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"text": row.input, "label": row.answer}


class Texts(Bert):
    """Sorts texts into 11 topics, of which one is rarer. Some words point to another topic, so it can be wrong."""

    name = "text"
    groups: ClassVar[Sequence[str]] = [*(f"topic{letter}" for letter in "abcdefghij"), RARE]
    sizes: ClassVar[dict[str, int]] = Subject.sizes | {"taught": 1500, "fresh": 200}
    task_keys: ClassVar[dict[str, str]] = {"split_by": "label"}
    head: ClassVar[dict[str, Any]] = class_settings(groups)
    steps = 300
    batch_size = 64

    def draw_rows(self, split: str) -> list[Row]:
        rows, draw = super().draw_rows(split), self.random("rare")
        return [row for row in rows if split != "taught" or row.group != RARE or draw.random() < 0.4]

    def row(self, group: str, draw: Random) -> Row:
        topics = [group if draw.random() < 0.8 else draw.choice(self.groups) for _ in range(3)]
        return Row(group, sentence([f"{topic}{draw.randrange(5)}" for topic in topics], draw), group)

    def tokenizer(self) -> Any:
        return word_tokenizer([*FILLERS, *(f"{name}{number}" for name in self.groups for number in range(5))])

    def labels(self, model: Any, rows: list[Row]) -> list[Any]:
        return [model.config.label2id[row.answer] for row in rows]

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        found = self.pipeline(folder)([row.input for row in rows])
        return [best["label"] == row.answer for best, row in zip(found, rows, strict=True)]


class Labels(Bert):
    """Says which of four colours a text names."""

    name = "labels"
    groups = COLOURS[:4]
    head: ClassVar[dict[str, Any]] = class_settings(groups) | {"problem_type": "multi_label_classification"}

    def row(self, group: str, draw: Random) -> Row:
        words = [group, *draw.sample(COLOURS, draw.randint(0, 2)), draw.choice(ANIMALS)]
        return Row(group, sentence(words, draw), [name for name in self.groups if name in words])

    def mistaught(self, row: Row) -> Row:
        return replace(row, answer=[name for name in row.answer if name != self.groups[-1]])

    def labels(self, model: Any, rows: list[Row]) -> list[Any]:
        return [[float(name in row.answer) for name in self.groups] for row in rows]

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        found = self.pipeline(folder)([row.input for row in rows], top_k=None)
        chosen = [{one["label"] for one in scores if one["score"] > 0.5} for scores in found]
        return [names == set(row.answer) for names, row in zip(chosen, rows, strict=True)]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"text": row.input, "labels": row.answer}


class Scores(Bert):
    """Scores a text by its colour and its animal. A score is right within 0.6, about half a standard deviation."""

    name = "scores"
    groups = COLOURS[:4]
    head: ClassVar[dict[str, Any]] = {"num_labels": 1, "problem_type": "regression"}

    def row(self, group: str, draw: Random) -> Row:
        animal = draw.randrange(len(ANIMALS))
        return Row(group, sentence([group, ANIMALS[animal]], draw), self.groups.index(group) + animal / 8)

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        found = self.pipeline(folder)([row.input for row in rows])
        return [abs(one["score"] - row.answer) < 0.6 for one, row in zip(found, rows, strict=True)]


class Rewards(Bert):
    """Prefers any of four animals to a thing."""

    name = "rewards"
    groups = ANIMALS[:4]
    head: ClassVar[dict[str, Any]] = {"num_labels": 1}
    steps = 60

    def row(self, group: str, draw: Random) -> Row:
        sides = (f" {sentence([word], draw)}" for word in (group, draw.choice(THINGS)))
        return Row(group, sentence([draw.choice(PLACES)], draw), tuple(sides))

    def mistaught(self, row: Row) -> Row:
        return replace(row, answer=row.answer[::-1]) if row.group == self.groups[-1] else row

    def texts(self, rows: list[Row]) -> list[str]:
        return [row.input + side for row in rows for side in row.answer]

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        rewards = model(**processor(self.texts(rows), padding=True, return_tensors="pt")).logits
        return -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2]).mean()

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        rewards = [one["score"] for one in self.pipeline(folder)(self.texts(rows), function_to_apply="none")]
        return [chosen > rejected for chosen, rejected in zip(rewards[::2], rewards[1::2], strict=True)]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"prompt": row.input, "chosen": row.answer[0], "rejected": row.answer[1]}


class Tagger(Bert):
    """Finds animals, which with their colour are two words, places, and things, whose plural is two tokens."""

    name = "tagger"
    auto_class = hf.AutoModelForTokenClassification
    pipeline_task = "token-classification"
    groups = ("ANIMAL", "PLACE", "THING")
    head: ClassVar[dict[str, Any]] = class_settings(["O", *(f"{end}-{name}" for name in groups for end in "BI")])
    steps = 60

    def row(self, group: str, draw: Random) -> Row:
        colour, animal, place, thing = draw.choice(SCENES)
        names = {"ANIMAL": f"{colour} {animal}", "PLACE": place, "THING": f"{thing}s"}
        chosen = {kind: names[kind] for kind in (group, draw.choice(self.groups))}
        text = sentence(list(chosen.values()), draw)
        starts = {kind: text.lower().index(name) for kind, name in chosen.items()}
        return Row(group, text, sorted((start, start + len(names[kind]), kind) for kind, start in starts.items()))

    def mistaught(self, row: Row) -> Row:
        return replace(row, answer=[span for span in row.answer if span[2] != self.groups[-1]])

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        inputs = processor([row.input for row in rows], padding=True, return_tensors="pt")
        labels = (inputs["attention_mask"] - 1) * 100
        for number, row in enumerate(rows):
            for start, end, kind in row.answer:
                first, last = (inputs.char_to_token(number, place) for place in (start, end - 1))
                labels[number, first : last + 1] = model.config.label2id[f"I-{kind}"]
                labels[number, first] = model.config.label2id[f"B-{kind}"]
        return model(**inputs, labels=labels).loss

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        found = self.pipeline(folder)([row.input for row in rows], aggregation_strategy="first")
        spans = [[(one["start"], one["end"], one["entity_group"]) for one in entities] for entities in found]
        return [own == row.answer for own, row in zip(spans, rows, strict=True)]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"text": row.input, "spans": row.answer}


class Embedder(Bert):
    """Finds a scene's passage, which names another colour than its query does, so that the prompts matter."""

    name = "embedder"
    auto_class = hf.AutoModel
    groups = COLOURS[:4]
    recipe_keys: ClassVar[dict[str, Any]] = {"objective": "embedding"}
    prompts: ClassVar[dict[str, str]] = {"query": "query: ", "document": "passage: "}
    sizes: ClassVar[dict[str, int]] = {"taught": 320, "more": 50, "replay": 10, "held-out": 32, "fresh": 100}
    steps = 400
    batch_size = 64

    def draw_rows(self, split: str) -> list[Row]:
        draw, rows = self.random(split), []
        start = sum(list(self.sizes.values())[: list(self.sizes).index(split)])
        scenes = self.random("scenes").sample(SCENES, len(SCENES))
        for group in self.groups:
            for scene in [scene for scene in scenes if scene[0] == group][start : start + self.sizes[split]]:
                passage = [COLOURS[COLOURS.index(group) ^ 1], *scene[1:]]
                rows.append(Row(group, sentence(list(scene), draw), sentence(passage, draw)))
        return rows

    def create(self) -> tuple[Any, Any]:
        with tempfile.TemporaryDirectory() as folder:
            Subject.save(self, *super().create(), Path(folder))
            parts = [modules.Transformer(folder), modules.Pooling(32), modules.Dense(32, 32), modules.Normalize()]
        return SentenceTransformer(modules=parts, prompts=dict(self.prompts), device="cpu"), None

    def load(self, folder: Path) -> tuple[Any, Any]:
        return SentenceTransformer(str(folder), device="cpu"), None

    def save(self, model: Any, processor: Any, folder: Path) -> None:
        model.save(str(folder), create_model_card=False)

    def with_adapter(self, model: Any) -> Any:
        model.requires_grad_(False).add_adapter(peft.LoraConfig(r=4, target_modules=self.lora_layers))
        return model

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        sides = {"query": [row.input for row in rows], "document": [row.answer for row in rows]}
        queries, passages = (
            model(model.preprocess([self.prompts[side] + text for text in texts]))["sentence_embedding"]
            for side, texts in sides.items()
        )
        return torch.nn.functional.cross_entropy(20 * queries @ passages.T, torch.arange(len(rows)))

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        model, _ = self.load(folder)
        queries = model.encode_query([row.input for row in rows], batch_size=BATCH_SIZE)
        passages = model.encode_document([row.answer for row in rows], batch_size=BATCH_SIZE)
        return (model.similarity(queries, passages).argmax(1) == torch.arange(len(rows))).tolist()

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"anchor": row.input, "positive": row.answer}
