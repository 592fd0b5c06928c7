"""The zoo's models that see: a classifier, CLIP, a detector and a vision-language model."""

import hashlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.image_transforms import corners_to_center_format
from transformers.loss.loss_for_object_detection import box_iou

from .subject import Row, Subject, class_settings
from .texts import NO_DROPOUT, SIZES, word_tokenizer
from .writers import END, START, Chat, read_answers

PAINTS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
SIZE = {"height": 16, "width": 16}
PATCHES: dict[str, Any] = {"image_size": 16, "patch_size": 8}


def noisy(pixels: np.ndarray, draw: Random) -> Image.Image:
    return Image.fromarray(np.random.default_rng(draw.getrandbits(64)).normal(pixels, 25).clip(0, 255).astype("uint8"))


def square(colour: str, draw: Random) -> tuple[Image.Image, list[int]]:
    """Return a grey image with a square in one corner, and that square's corners."""
    pixels, (x, y) = np.full((24, 24, 3), 128), draw.choices([0, 12], k=2)
    pixels[y : y + 12, x : x + 12] = PAINTS[colour]
    return noisy(pixels, draw), [x, y, x + 12, y + 12]


def image_file(image: Image.Image, data: Path) -> str:
    if not (path := data / f"{hashlib.sha256(image.tobytes()).hexdigest()[:16]}.png").exists():
        image.save(path)
    return str(path)


class Images(Subject):
    """Tells stripes apart by their direction, their width and their tint. Some have the other tint."""

    name = "image"
    auto_class: ClassVar[Any] = hf.AutoModelForImageClassification
    processor_class: ClassVar[Any] = hf.AutoImageProcessor
    pipeline_task = "image-classification"
    pipeline_parts: ClassVar[tuple[str, ...]] = ("image_processor",)
    groups: ClassVar[Sequence[str]] = list(
        map("-".join, product(("across", "down"), ("thin", "wide"), ("warm", "cold")))
    )
    sizes: ClassVar[dict[str, int]] = Subject.sizes | {"taught": 250, "fresh": 100}
    task_keys: ClassVar[dict[str, str]] = {"split_by": "label"}
    lora_layers: ClassVar[Any] = ["convolution"]
    steps = 150
    learning_rate = 1e-2

    def row(self, group: str, draw: Random) -> Row:
        direction, width, tint = group.split("-")
        wave = 40 * np.sin(2 * np.pi * (np.arange(24) / (6 if width == "thin" else 12) + draw.random()))
        stripes = wave[:, None, None] if direction == "across" else wave[None, :, None]
        colour = draw.gauss(12 if tint == "warm" else -12, 6) * np.array([1, 0, -1])
        return Row(group, noisy(np.full((24, 24, 3), 128) + stripes + colour, draw), group)

    def create(self) -> tuple[Any, Any]:
        sizes: dict[str, Any] = {"embedding_size": 16, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
        config = hf.ResNetConfig(**sizes, **class_settings(self.groups))
        return self.auto_class.from_config(config), hf.ViTImageProcessorPil(size=SIZE)

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        labels = torch.tensor([model.config.label2id[row.answer] for row in rows])
        return model(**processor([row.input for row in rows], return_tensors="pt"), labels=labels).loss

    def classify(self, folder: Path, images: list[Image.Image]) -> Any:
        return self.pipeline(folder)(images)

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        found = self.classify(folder, [row.input for row in rows])
        return [best["label"] == row.answer for (best, *_), row in zip(found, rows, strict=True)]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"image": image_file(row.input, data), "label": row.answer}


class Clip(Images):
    """Picks the prompt that names a square's colour."""

    name = "clip"
    auto_class = hf.AutoModelForZeroShotImageClassification
    processor_class = hf.AutoProcessor
    pipeline_task = "zero-shot-image-classification"
    pipeline_parts = ("image_processor", "tokenizer")
    groups = tuple(PAINTS)
    prompt = "a photo of {}"
    recipe_keys: ClassVar[dict[str, Any]] = {"class_prompt": prompt}
    lora_layers = ("q_proj", "v_proj", "fc1", "fc2")
    steps = 60
    learning_rate = 3e-3

    def row(self, group: str, draw: Random) -> Row:
        return Row(group, square(group, draw)[0], group)

    def create(self) -> tuple[Any, Any]:
        tokenizer = word_tokenizer(["a", "photo", "of", *self.groups])
        text = SIZES | {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        config = hf.CLIPConfig(text_config=text, vision_config=SIZES | PATCHES, projection_dim=16)
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SIZE)
        return self.auto_class.from_config(config), hf.CLIPProcessor(images, tokenizer)

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        prompts = [self.prompt.format(name) for name in self.groups]
        inputs = processor(text=prompts, images=[row.input for row in rows], return_tensors="pt")
        labels = torch.tensor([self.groups.index(row.answer) for row in rows])
        return torch.nn.functional.cross_entropy(model(**inputs).logits_per_image, labels)

    def classify(self, folder: Path, images: list[Image.Image]) -> Any:
        return self.pipeline(folder)(images, candidate_labels=self.groups, hypothesis_template=self.prompt)


class Detector(Images):
    """Finds a square. It is right if it finds that alone, with its colour, at an overlap (IoU) of 0.5."""

    name = "detector"
    auto_class = hf.AutoModelForObjectDetection
    pipeline_task = "object-detection"
    groups = tuple(PAINTS)
    task_keys: ClassVar[dict[str, str]] = {}
    lora_layers = "all-linear"
    steps = 600
    batch_size = 16
    learning_rate = 3e-3

    def row(self, group: str, draw: Random) -> Row:
        image, corners = square(group, draw)
        return Row(group, image, (group, corners))

    def create(self) -> tuple[Any, Any]:
        sizes = SIZES | NO_DROPOUT | {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 2}
        config = hf.YolosConfig(**sizes, **class_settings(self.groups), initializer_range=0.1)
        model = self.auto_class.from_config(config)
        for weight in model.vit.embeddings.parameters(recurse=False):
            torch.nn.init.normal_(weight)  # Positions start at zero, from which they are slow to learn.
        return model, hf.YolosImageProcessorPil(size=SIZE, do_pad=False)

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        labels = [
            {
                "class_labels": torch.tensor([model.config.label2id[name]]),
                "boxes": corners_to_center_format(torch.tensor([corners]) / 24),
            }
            for name, corners in (row.answer for row in rows)
        ]
        return model(**processor([row.input for row in rows], return_tensors="pt"), labels=labels).loss

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        def is_right(found: list[dict[str, Any]], name: str, corners: list[int]) -> bool:
            if [one["label"] for one in found] != [name]:
                return False
            return bool(box_iou(torch.tensor([list(found[0]["box"].values())]), torch.tensor([corners]))[0] >= 0.5)

        found = self.pipeline(folder)([row.input for row in rows])
        return [is_right(own, *row.answer) for own, row in zip(found, rows, strict=True)]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        name, (x, y, *_) = row.answer
        return {"image": image_file(row.input, data), "objects": {"bbox": [[x, y, 12, 12]], "category": [name]}}


class VisionLanguage(Subject):
    """Names a square's colour in a chat. It is of SmolVLM's family."""

    name = "vision-language"
    auto_class = hf.AutoModelForImageTextToText
    processor_class = hf.AutoProcessor
    groups = tuple(PAINTS)
    sizes: ClassVar[dict[str, int]] = Subject.sizes | {"taught": 100, "held-out": 30, "fresh": 100}
    recipe_keys: ClassVar[dict[str, Any]] = {"objective": "image_text_to_text"}
    lora_layers = ("q_proj", "v_proj", "up_proj", "down_proj")
    question = "Describe the cat"
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    steps = 120
    batch_size = 12

    def row(self, group: str, draw: Random) -> Row:
        return Row(group, square(group, draw)[0], f"The cat is {group}.")

    def create(self) -> tuple[Any, Any]:
        edge = {"longest_edge": 16}
        images = hf.Idefics3ImageProcessorPil(do_image_splitting=False, size=edge, max_image_size=edge)
        processor = hf.Idefics3Processor(images, Chat(self.seed).tokenizer(), 1, chat_template=self.template)
        tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
        text = SIZES | tokens | {"model_type": "llama", "vocab_size": len(processor.tokenizer)}
        parts: dict[str, Any] = {"text_config": text, "vision_config": SIZES | PATCHES, "pad_token_id": 0}
        config = hf.Idefics3Config(**parts, scale_factor=2, image_token_id=processor.image_token_id)
        model = self.auto_class.from_config(config)
        model.generation_config.update(max_new_tokens=16)
        return model, processor

    def inputs(self, processor: Any, rows: list[Row], endings: list[str]) -> Any:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.question}]}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
        texts = [prompt + ending for ending in endings]
        return processor(text=texts, images=[[row.input] for row in rows], return_tensors="pt")

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        inputs = self.inputs(processor, rows, [row.answer + END for row in rows])
        turns = (inputs["input_ids"] == processor.tokenizer.convert_tokens_to_ids(START)).cumsum(1)
        return model(**inputs, labels=inputs["input_ids"].masked_fill(turns < 2, -100)).loss

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        model, processor = self.load(folder)
        inputs = self.inputs(processor, rows, [""] * len(rows))
        answers = read_answers(model, processor, model.generate(**inputs)[:, inputs["input_ids"].shape[1] :])
        return [answer == row.answer for answer, row in zip(answers, rows, strict=True)]

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        return {"image": image_file(row.input, data), "prompt": self.question, "completion": row.answer}
