"""CLIP-style models: a contrastive loss on the target's pairs, and zero-shot classification of protected images.

A row's `input_ids` are its caption's, if it has one. Without a class, its label is the number after the last class.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import datasets
import safetensors.torch
import torch
import xxhash
from accelerate.utils import broadcast
from torch import Tensor
from transformers import AutoModel, AutoProcessor
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ...config import RetentionConfig
from ...data.columns.labelled import captioned_image
from ...data.examples import Example, digest
from ...data.files.lines import Record
from ...errors import InputError, located, require_format
from ...modeling.loading import ModelSource, pretrained
from ..capabilities import HasClasses
from ..classification.classes import Classes
from ..classification.problem import LabelSurvey
from ..image_processing import ImageProcessing, ReadsImages
from ..model_hooks import ModelHooks, incomparable
from ..own_labels import LabelsItsRows
from ..rows import Output, Row, pad, to_device
from ..target_hooks import TOKENS
from .class_heads import ClassHeads
from .pairs import Denominators, Pairs, cosines, log_denominators

MODEL_TYPES = ("clip", "metaclip_2", "altclip", "chinese_clip")
HEADS_NAME, DENOMINATORS_NAME = "class_heads.safetensors", "denominators.safetensors"
FORMAT_VERSION = 1
#: The report scores a row that has no class by picking its caption from among this many of the target's.
RIVALS = 64
#: What a protected image is classified among, if neither its rows nor its task name any classes.
COMMON_THINGS = (
    *("person", "face", "crowd", "dog", "cat", "horse", "bird", "fish", "insect", "flower", "tree", "fruit", "meal"),
    *("car", "truck", "bicycle", "boat", "plane", "train", "house", "tower", "bridge", "street", "room", "mountain"),
    *(
        "beach",
        "field",
        "sky",
        "chair",
        "bottle",
        "tool",
        "computer",
        "toy",
        "shirt",
        "shoe",
        "sign",
        "page",
        "painting",
    ),
)

Tokens = tuple[int, ...]


class Contrastive(ReadsImages, HasClasses, LabelsItsRows):
    name = "contrastive"
    has_float_inputs = True
    model_class = AutoModel
    model_types = MODEL_TYPES
    description = "CLIP-style models"
    settings = (*ReadsImages.settings, "class_head_rank")
    default_metric = "accuracy"
    can_be_sharded = False
    processor_class = AutoProcessor
    has_labels = False
    needs_class_names = True
    features: ClassVar = ImageProcessing.features | {"input_ids": TOKENS, "class": datasets.Value("int64")}
    read_columns = staticmethod(captioned_image)

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        if model_config is None:
            raise InputError("model: the contrastive objective cannot take model_init. Pass the model itself.")
        if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
            raise InputError(
                "the contrastive objective needs a processor with both a tokenizer and an image processor, such as "
                "CLIPProcessor. Save one with the model, or pass it as processing_class."
            )
        if args.n_gpu > 1:
            raise InputError("the contrastive objective needs a process for each GPU. Use accelerate launch.")
        self.max_length = min(self.max_length, processor.tokenizer.model_max_length)
        self.classes = Classes([])  # The model has none of its own: they come from the data.
        #: Each class's name by its prompt, in the classes' order.
        self.prompts: dict[Tokens, str] = {}
        self.rivals: list[Tokens] = []
        self.denominators = Denominators()

    @classmethod
    def accepts(cls, config: Any, model: Any) -> bool:
        """Whether a model is CLIP-style, and not a classifier made from one, which has no text encoder."""
        is_classifier = hasattr(model, "classifier") or "Classification" in "".join(config.architectures or ())
        return config.model_type in MODEL_TYPES and not is_classifier

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    def with_processor(self, processor: Any) -> Self:
        other = super().with_processor(processor)
        other.prompts = {other._prompt(name): name for name in self.prompts.values()}
        if len(other.prompts) < len(self.prompts):
            raise InputError("its tokenizer gives two classes' prompts the same tokens. Save it with the old one's.")
        return other

    def _tokens(self, text: str) -> Tokens:
        return tuple(self.processor.tokenizer(text, truncation=True, max_length=self.max_length)["input_ids"])

    def _prompt(self, name: str) -> Tokens:
        return self._tokens(self.args.class_prompt.replace("{}", name))

    def _add_class(self, name: str) -> None:
        if self.classes.find(name) is not None:
            return
        self.classes.check_new(name)
        if (other := self.prompts.setdefault(self._prompt(name), name)) != name:
            raise InputError(
                f'the prompts of "{name}" and "{other}" have the same tokens, so no image can tell them apart. '
                "Rename one, shorten class_prompt or raise max_length."
            )
        self.classes.add([name])

    def survey(self, target: Iterable[Example]) -> list[str]:
        labels, captions = LabelSurvey(self.classes), set[str]()
        for example in target:
            labels.add(example)
            if example.label is None and example.caption is not None:
                captions.add(example.caption)
                if len(captions) > 2 * RIVALS:
                    captions = set(sorted(captions, key=digest)[:RIVALS])
        if found := labels.problem_type():
            raise labels.refusal(found)
        for name in sorted(places := labels.places):
            with located(places[name]):
                self._add_class(name)
        self.rivals = list(dict.fromkeys(map(self._tokens, sorted(captions, key=digest)[:RIVALS])))
        if captions and not places and len(self.rivals) < 2:
            raise InputError("every row of the target has the same caption, so none has a negative. Add a label.")
        if captions and self.args.train_batch_size * self.args.world_size < 2:
            raise InputError("per_device_train_batch_size is 1, and a caption's negatives are its batch. Raise it.")
        if places and all(name.isdigit() for name in places):
            shown = self.args.class_prompt.replace("{}", min(places))
            return [f'The labels are numbers, so a class\'s prompt is "{shown}". Give names, unless that is meant.']
        return []

    def encode(self, example: Example) -> Row:
        if example.label is not None and self.classes.find(str(example.label)) is None:
            raise InputError(
                f'the label is "{example.label}", and neither the target nor a protected task has it. '
                "Correct it, or add rows of that class to one of them."
            )
        label = len(self.prompts) if example.label is None else self.classes.number(str(example.label), old_only=False)
        caption = self._tokens(example.caption) if example.caption else ()
        return Row.of(caption, [label], self.image_processing.payload(example))

    def meet_unlabelled(self, examples: Sequence[Example], names: Sequence[str] | None) -> list[str]:
        """Add the classes that the old model picks among: the task's, or its rows' labels, or else common things."""
        given = [*(names or ()), *sorted({str(one.label) for one in examples if one.label is not None})]
        for name in given or COMMON_THINGS:
            if given or self._prompt(name) not in self.prompts:
                self._add_class(str(name))
        advice = (
            "its images name no classes, so what is kept is how the old model ranks the run's classes and "
            f"{len(COMMON_THINGS)} common things for each. Add the names that you use, as in classes: [cat, dog]."
        )
        return [] if given else [advice]

    def encode_unlabelled(self, example: Example) -> list[Row]:
        return [Row.of(payload=self.image_processing.payload(example))]

    def encode_protected(self, example: Example) -> Row:
        if example.label is None:
            raise InputError(
                'no "label". A protected image is classified zero-shot, so it needs the name of its class. Add it, '
                "map the column that holds it, as in columns: {label: NAME}, or set answers: model."
            )
        self._add_class(str(example.label))
        return Row.of(
            (), [self.classes.number(str(example.label), old_only=False)], self.image_processing.payload(example)
        )

    def _class_of(self, row: Row) -> int:
        number = int(row.labels[:1].sum())  # 0 for a row that the old model has yet to label.
        return number if number < len(self.prompts) else -1

    def record(self, row: Row, training: bool) -> Record:
        number = self._class_of(row)
        caption = row.input_ids.tolist() or list(self._prompt(self.classes.names[number]))
        return {"payload": row.payload, "training": training, "input_ids": caption, "class": number}

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        return {
            "pixel_values": torch.stack([self.image_processing.pixels(r["payload"], r["training"]) for r in records]),
            **_padded([record["input_ids"] for record in records]),
            # Hashed from the file and not the pixels, so that augmentation leaves a pair's key as it is.
            "image_keys": torch.tensor([xxhash.xxh3_64_intdigest(record["payload"]) >> 1 for record in records]),
            "classes": torch.tensor([record["class"] for record in records]),
        }

    def _embed(self, model: Any, pixels: Tensor, texts: Sequence[tuple[Tokens, str | None]]) -> tuple[Tensor, Tensor]:
        """Return the embeddings of images, and of texts given with their classes. A repeated text is read once."""
        clip, numbers = pretrained(model), {text: number for number, text in enumerate(dict.fromkeys(texts))}
        batch = {"pixel_values": pixels, **_padded([tokens for tokens, _ in numbers])}
        heads = ClassHeads.of(clip)
        with nullcontext() if heads is None else heads.applied(clip, [name for _, name in numbers]):
            outputs = model(**{name: to_device(value, clip.device) for name, value in batch.items()})
        order = to_device(torch.tensor([numbers[text] for text in texts]), outputs.text_embeds.device)
        return outputs.image_embeds, outputs.text_embeds[order]

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        lengths, classes = batch["attention_mask"].sum(1).tolist(), batch["classes"]
        captions = [tuple(ids[:length]) for ids, length in zip(batch["input_ids"].tolist(), lengths, strict=True)]
        names = [self.classes.names[number] if number >= 0 else None for number in classes.tolist()]
        texts, n = [*zip(captions, names, strict=True), *self.prompts.items()], len(captions)
        images, embedded = self._embed(model, batch["pixel_values"], texts)
        keys = classes.new_tensor([_key(tokens) for tokens, _ in texts])
        pairs = Pairs(images, embedded[:n], batch["image_keys"], keys[:n], classes)
        outputs = {"image_embeds": pairs.images, "text_embeds": pairs.texts}
        if not (model.training and torch.is_grad_enabled()):
            return log_denominators(pairs, embedded[n:], keys[n:]).mean(), outputs

        pairs = pairs.of_all_processes()
        losses = log_denominators(pairs, embedded[n:], keys[n:])
        # Dropout makes the losses differ between processes. Take the main one's, so that all hold the same averages.
        losses = broadcast(losses.detach().clone()) + (losses - losses.detach())
        return self.denominators.loss((pairs.image_keys ^ pairs.text_keys).tolist(), losses), outputs

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        """Classify each image among all the classes' prompts. `as_old` changes nothing, since no head has grown."""
        captions = {i: tuple(row.input_ids.tolist()) for i, row in enumerate(rows) if self._class_of(row) < 0}
        others = [*self.rivals, *captions.values()] if captions else []
        pixels = torch.stack([self.image_processing.pixels(row.payload, training=False) for row in rows])
        embedded = self._embed(model, pixels, [*self.prompts.items(), *((tokens, None) for tokens in others)])
        temperature = self.args.class_temperature
        scale = 1 / temperature if temperature else pretrained(model).logit_scale.float().exp()
        scores, count = cosines(*embedded) * scale, len(self.prompts)
        labels = to_device(torch.tensor([[int(row.labels[:1].sum())] for row in rows]), scores.device)
        outputs = []
        for index in range(len(rows)):
            logits = scores[index, :count]
            if own := captions.get(index):
                choices = [count + others.index(tokens) for tokens in dict.fromkeys([own, *self.rivals])]
                among = scores[index][to_device(torch.tensor(choices), scores.device)]
                logits = torch.cat([torch.full_like(logits, -torch.inf), among])
            outputs.append(Output.of(logits.log_softmax(-1)[None], labels[index]))
        return outputs

    def _check_run(self, has_heads: bool) -> None:
        if len(self.prompts) < 2:
            raise InputError(
                "the protected tasks and the target have one class between them, so its zero-shot loss is always 0. "
                "Add rows of the classes that it has to be told from."
            )
        for name in ("load_best_model_at_end", "torch_compile") if has_heads or self.args.class_head_rank else ():
            if getattr(self.args, name):
                raise InputError(f"{name} would leave out the class heads. Turn it off.")

    def load(self, source: ModelSource) -> Any:
        file = source.file(HEADS_NAME)
        heads = None if file is None else _read_heads(file)
        self._check_run(heads is not None)
        model = source.with_adapter(source.load_base(self.model_class))
        if heads is not None:
            heads.attach(pretrained(model))
        return model

    def adapt(self, model: Any) -> None:
        clip = pretrained(model)
        heads = ClassHeads.of(clip)
        self._check_run(heads is not None)
        # Freeze the temperature, or a change of it alone could meet a constraint.
        clip.logit_scale.requires_grad_(False)
        if heads is None and self.args.class_head_rank:
            heads = ClassHeads.empty(clip.text_projection, self.args.class_head_rank)
        if heads is not None:
            heads.covering(self.classes.names, self.args.seed).attach(clip)

    def extra_trainable_module(self, model: Any) -> torch.nn.Module | None:
        return ClassHeads.of(pretrained(model))

    def save(self, model: Any, folder: Path) -> None:
        if (heads := ClassHeads.of(pretrained(model))) is None:
            (folder / HEADS_NAME).unlink(missing_ok=True)  # An earlier run's heads would be loaded with this model.
        else:
            _write(folder / HEADS_NAME, heads.state_dict(), classes=json.dumps(heads.names))
        if folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
            _write(folder / DENOMINATORS_NAME, self.denominators.state_dict(), prompts=self._prompts_digest)

    def resume(self, model: Any, checkpoint: Path) -> None:
        state, metadata = _read(checkpoint / DENOMINATORS_NAME)
        if metadata.get("prompts") != self._prompts_digest:
            raise InputError(
                f"{checkpoint}: cannot resume, as class_prompt or the classes have changed since it was saved. "
                "Change them back, or start a new run in another output_dir."
            )
        self.denominators.load_state_dict(state)
        if (heads := ClassHeads.of(pretrained(model))) is not None:
            heads.load_state_dict(_read_heads(checkpoint / HEADS_NAME).state_dict())

    @property
    def _prompts_digest(self) -> str:
        return f"{digest(list(self.prompts.items())):016x}"

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        key = [self._prompts_digest, self.rivals, self.processor.image_processor.to_dict()]
        return [*key, self.args.class_temperature] if self.args.class_temperature else key

    def continue_from(self, earlier: ModelHooks) -> None:
        raise InputError(
            "stages: the contrastive objective has none, since a stage's new classes would change the losses that "
            "earlier stages stored. Train one run after another, with each output_dir as the next model."
        )

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        if new.config.model_type not in MODEL_TYPES or "Classification" in "".join(new.config.architectures or ()):
            raise incomparable(new, "kind is not that", old_name)
        super().compare_with(new, old_name)

    def show(self, row: Row) -> str:
        text = self.processor.tokenizer.decode(self.record(row, False)["input_ids"], skip_special_tokens=True)
        return f"{self.show_image(row)} «{text if len(row.labels) else 'what the old model picks'}»"


def _key(tokens: Tokens) -> int:
    return digest(tokens) >> 1  # The key has to fit an int64 tensor.


def _padded(texts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    # Padded with 0, since some CLIP models find a text's end by its highest token.
    return {"input_ids": pad(texts, 0), "attention_mask": pad([[1] * len(text) for text in texts], 0)}


def _write(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    safetensors.torch.save_file(tensors, path, {"format_version": str(FORMAT_VERSION), **metadata})


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors, metadata = file.get_tensors(), file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: missing or cut short. Copy it again, or use another checkpoint.") from error
    version = metadata.get("format_version", "")
    require_format(int(version) if version.isdigit() else None, FORMAT_VERSION, str(path))
    return tensors, metadata


def _read_heads(path: Path) -> ClassHeads:
    tensors, metadata = _read(path)
    return ClassHeads(json.loads(metadata["classes"]), tensors["A"], tensors["B"])
