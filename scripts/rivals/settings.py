"""The small settings of `frontier.py`: an old model, a target, and the tasks to keep."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoTokenizer,
    BertConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.modeling_outputs import SequenceClassifierOutput

from retention_trainer.objectives.classification.classes import label_settings
from scripts import harness
from scripts.data import public, small_llama
from scripts.data.classifiers import MINILM, NEW_DOMAIN, NEW_SIGNS
from scripts.harness import Rows

VALIDATION_ROWS = 150
#: From the number of classes to a backbone and a head.
Network = Callable[[int], tuple[nn.Module, nn.Module]]


@dataclass
class Setting:
    #: Returns the old model afresh, or its folder.
    model: Callable[[], Any]
    target: Rows
    #: Each of these has its task under "task", unless `task` says otherwise.
    protected: Rows
    #: The target's rows and the tasks', under "validation" and "test".
    held_out: dict[str, tuple[Rows, Rows]]
    steps: int
    learning_rate: float
    #: Further arguments of `ProtectedTask`, `RetentionConfig` and `LoraConfig`.
    task: dict[str, Any] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    #: A setting with the same model, target and held-out rows. Runs that read no protected row are shared with it.
    twin: str | None = None
    is_classifier: bool = False


def skills(data: Path, work: Path, _: str | None, rows: int = 450, seen: bool = False, tasks: int = 12) -> Setting:
    """The small Llama learns nl2bash, and protects `rows` of `tasks` skills, `seen` in its training or not."""
    text, protected, validation, test = data / "text", [], [], []
    for skill in small_llama.SKILLS[:: 12 // tasks]:
        learnt, unseen = small_llama.seen_and_unseen(text, skill)
        protected += [row | {"task": skill} for row in (learnt if seen else unseen[VALIDATION_ROWS:])[:rows]]
        validation += [row | {"task": skill} for row in unseen[:VALIDATION_ROWS]]
        test += [row | {"task": skill} for row in harness.read_rows(text / "skills" / skill / "test.jsonl")]
    target, target_validation = public.read_text_task(text / "targets" / "nl2bash", validation=True)
    target_test = harness.read_rows(text / "targets" / "nl2bash" / "test.jsonl")
    held_out = {"validation": (target_validation, validation), "test": (target_test, test)}
    folder = small_llama.old_model(text, work / "small-llama")
    twin = "skills" if tasks == 12 else None
    return Setting(lambda: str(folder), target, protected, held_out, steps=300, learning_rate=1e-3, twin=twin)


def own_answers(data: Path, work: Path, model: str | None) -> Setting:
    """As `skills`, with the old model's own answers to the prompts of four skills."""
    return replace(skills(data, work, model, tasks=4), task={"answers": "model"}, args={"max_new_tokens": 32})


class Classifier(PreTrainedModel):
    """A network over a table of inputs. A row's text is its number there, so a run spends no time decoding."""

    base_model_prefix = "backbone"

    def __init__(self, names: list[str], network: Network, inputs: Tensor) -> None:
        # Any config that `text_classification` knows would do: only its classes and its vocabulary are read.
        super().__init__(BertConfig(vocab_size=len(inputs), **label_settings(names)))
        (self.backbone, self.classifier), self.inputs = network(len(names)), inputs

    @property
    def tokenizer(self) -> Any:
        numbers = WordLevel({str(number): number for number in range(len(self.inputs))}, unk_token="0")
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(numbers))

    def forward(self, input_ids: Tensor, attention_mask: Any = None, labels: Any = None) -> SequenceClassifierOutput:
        logits = self.classifier(self.backbone(self.inputs[input_ids[:, 0]]))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return SequenceClassifierOutput(loss=loss, logits=logits)


def old_classifier(network: Network, inputs: Tensor, rows: Rows, path: Path) -> Classifier:
    """Return a classifier trained on `rows` with the stock `Trainer`."""
    set_seed(0)
    names = sorted({row["label"] for row in rows})
    model = Classifier(names, network, inputs)
    if path.exists():
        load_model(model, path)
        return model
    training = {"learning_rate": 3e-3, "num_train_epochs": 10, "per_device_train_batch_size": 64}
    args = TrainingArguments(path.parent, save_strategy="no", use_cpu=True, **training)
    rows = [{"input_ids": [int(row["text"])], "labels": names.index(row["label"])} for row in rows]
    Trainer(model, args, train_dataset=rows).train()
    save_model(model, str(path))
    return model


def spaced_rows(rows: Rows, per_class: int | None) -> Rows:
    """Return `per_class` evenly spaced rows of each class, or all the rows."""
    if not per_class:
        return rows
    by_class = defaultdict(list)
    for row in rows:
        by_class[row["label"]].append(row)
    return [row for own in by_class.values() for row in own[:: max(len(own) // per_class, 1)][:per_class]]


def classifier_setting(setting: Setting, rows_per_class: int | None, twin: str | None) -> Setting:
    """Make each class a task, and leave it `rows_per_class` rows."""
    setting.protected = spaced_rows(setting.protected, rows_per_class)
    task, args = setting.task | {"split_by": "label"}, {"objective": "text_classification"}
    return replace(setting, task=task, args=args, is_classifier=True, twin=twin)


@torch.no_grad()
def embeddings(texts: list[str], model: str, path: Path) -> Tensor:
    if not path.exists():
        tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
        means = torch.zeros(len(texts), encoder.config.hidden_size)
        for numbers in torch.tensor([len(text) for text in texts]).argsort().split(128):
            batch = tokenizer([texts[number] for number in numbers], padding=True, return_tensors="pt")
            mask = batch["attention_mask"][..., None]
            means[numbers] = (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        save_file({"embeddings": means}, path)
    return load_file(path)["embeddings"]


def intents(
    data: Path, work: Path, embedder: str | None, conflicts: int | None = None, rows: int | None = None
) -> Setting:
    """An MLP on frozen embeddings learns a domain. With `conflicts`, the target covers all but so many old intents."""
    read = [row | {"split": split} for split in ("train", "val", "test") for row in public.read_intents(data, split)]
    inputs = embeddings([row["text"] for row in read], embedder or MINILM, work / "embeddings.safetensors")

    def part(split: str, new: bool) -> Rows:
        return [
            {"text": str(number), "label": row["label"]}
            for number, row in enumerate(read)
            if row["split"] == split and (row["domain"] == NEW_DOMAIN) == new
        ]

    def network(classes: int) -> tuple[nn.Module, nn.Module]:
        return nn.Identity(), nn.Sequential(nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Linear(256, classes))

    old, target = sorted(part("train", new=False), key=lambda row: row["label"]), part("train", new=True)
    seen, protected = old[::2], old[1::2]
    if conflicts:
        tasks = sorted({row["label"] for row in old})
        left_out = tasks[:: len(tasks) // conflicts]
        target += [row for row in seen if row["label"] not in left_out]
    splits = {"validation": "val", "test": "test"}
    held_out = {name: (part(split, new=True), part(split, new=False)) for name, split in splits.items()}
    model = partial(old_classifier, network, inputs, seen, work / "intents.safetensors")
    setting = Setting(model, target, protected, held_out, steps=600, learning_rate=3e-3)
    return classifier_setting(setting, rows, twin=None if conflicts else "intents")


def signs(data: Path, work: Path, _: str | None, rows: int | None = None) -> Setting:
    """A CNN of three layers learns six more traffic signs."""
    train, test = public.read_signs(data, "train"), public.read_signs(data, "test")
    images = np.stack([np.array(datasets.Image().decode_example(row["image"])) for row in train + test])
    inputs = nn.functional.layer_norm(torch.tensor(images).permute(0, 3, 1, 2).float(), (3, 32, 32))
    for number, row in enumerate(train + test):
        row["number"] = number

    def numbered(row: dict[str, Any]) -> dict[str, Any]:
        # The test set does not give its tracks, so each image there has its own.
        return {"text": str(row["number"]), "label": row["name"], "track": row["track"]}

    def new_and_old(rows: Rows) -> tuple[Rows, Rows]:
        new, old = ([row for row in rows if (row["label"] in NEW_SIGNS) == is_new] for is_new in (True, False))
        return list(map(numbered, new)), list(map(numbered, old))

    def network(classes: int) -> tuple[nn.Module, nn.Module]:
        layers: list[nn.Module] = []
        for channels, next_channels in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(channels, next_channels, 3, stride=2, padding=1), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten()), nn.Sequential(nn.Dropout(0.5), nn.Linear(1024, classes))

    validation, train = public.divide_tracks(train, slice(None, None, 5))
    protected, seen = (new_and_old(half)[1] for half in public.divide_tracks(train, slice(None, None, 2)))
    held_out = {"validation": new_and_old(validation), "test": new_and_old(test)}
    model = partial(old_classifier, network, inputs, seen, work / "signs.safetensors")
    setting = Setting(model, new_and_old(train)[0], protected, held_out, 600, 1e-3, {"group_by": "track"})
    return classifier_setting(setting, rows, twin="signs")


#: From DATA, WORK and the pretrained model to use in place of the setting's own, if it has one.
Builder = Callable[[Path, Path, str | None], Setting]
SETTINGS: dict[str, Builder] = {
    "skills": skills,
    "few-rows": partial(skills, rows=40),
    "seen-rows": partial(skills, seen=True),
    "own-answers": own_answers,
    "intents": intents,
    "intents-10": partial(intents, rows=10),
    "intents-5": partial(intents, rows=5),
    "signs": signs,
    "signs-10": partial(signs, rows=10),
    "signs-5": partial(signs, rows=5),
    "few-conflicts": partial(intents, conflicts=3),
    "four-skills": partial(skills, tasks=4),
}
