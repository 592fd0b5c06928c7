"""Ways to change a saved model: its weights, by hand or by training, and what it ships with."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, processors

from .subject import Row, Subject, class_settings


class Copy:
    """A copy of the old model, and of the held-out rows on which it will be judged."""

    def __init__(self, subject: Subject, old: Path) -> None:
        self.subject = subject
        self.model, self.processor = subject.load(old)
        self.held_out = subject.rows("held-out")
        self.task_keys = dict(subject.task_keys)
        self.settings: dict[str, Any] = {}

    def train(self, rows: list[Row], steps: int, learning_rate: float) -> None:
        self.subject.train(self.model, self.processor, rows, steps, learning_rate)

    def token(self, text: str) -> int:
        (number,) = self.processor.encode(text, add_special_tokens=False)
        return number

    def matrices(self) -> list[torch.Tensor]:
        return [weight.data for weight in self.model.parameters() if weight.ndim > 1]

    def head(self) -> torch.nn.Linear:
        return [module for module in self.model.modules() if isinstance(module, torch.nn.Linear)][-1]

    def name_classes(self, names: list[str]) -> None:
        self.model.config.update(class_settings(names))

    def class_names(self) -> list[str]:
        return [name for _, name in sorted(self.model.config.id2label.items())]

    def save(self, folder: Path) -> None:
        self.subject.save(self.model, self.processor, folder)
        if self.settings:  # `save_pretrained` refuses idle flags, which published models have all the same.
            path = folder / "generation_config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | self.settings | {"_from_model_config": False}))


Edit = Callable[[Copy], object]


def together(*edits: Edit) -> Edit:
    return lambda copy: [edit(copy) for edit in edits]


def nothing(copy: Copy) -> None:
    pass


# Weights


def cast(dtype: torch.dtype) -> Edit:
    return lambda copy: copy.model.to(dtype)


def noise(scale: float) -> Edit:
    return lambda copy: [w.add_(torch.randn_like(w) * w.std() * scale) for w in copy.matrices()]


def prune(share: float) -> Edit:
    return lambda copy: [w.mul_(w.abs() > w.abs().quantile(share)) for w in copy.matrices()]


def quantize(bits: int) -> Edit:
    def edit(copy: Copy) -> None:
        for weight in copy.matrices():
            rows = weight.view(len(weight), -1)
            step = rows.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
            rows.div_(step).round_().mul_(step)

    return edit


def scale_logits(factor: float) -> Edit:
    return lambda copy: [weight.data.mul_(factor) for weight in copy.head().parameters()]


def lower_class(name: str, by: float) -> Edit:
    return lambda copy: copy.head().bias.data[copy.model.config.label2id[name]].sub_(by)


def grow_head(copy: Copy) -> None:
    head = copy.head()
    for weight in head.parameters():
        weight.data = torch.cat([weight.data, weight.data.mean(0, keepdim=True)])
    copy.name_classes([*copy.class_names(), "added"])


def reverse_classes(copy: Copy) -> None:
    for weight in copy.head().parameters():
        weight.data = weight.data.flip(0)
    copy.name_classes(copy.class_names()[::-1])


def shift_batch_norm(copy: Copy) -> None:
    norm = next(module for module in copy.model.modules() if isinstance(module, torch.nn.BatchNorm2d))
    assert norm.running_mean is not None and norm.running_var is not None
    norm.running_mean += norm.running_var.sqrt() * torch.randn_like(norm.running_mean) * 0.5


def overflow_in_fp16(copy: Copy) -> None:
    """Scale the activations beyond float16, and save in it. In float32 the model would compute what it did."""
    mlp = copy.model.model.layers[0].mlp
    factor = 60_000 / mlp.up_proj.weight.abs().max().item()
    mlp.up_proj.weight.data *= factor
    mlp.down_proj.weight.data /= factor
    copy.model.half()


def spoil_embedding(text: str) -> Edit:
    return lambda copy: copy.model.get_input_embeddings().weight.data[copy.token(text)].fill_(torch.nan)


# Training


def on_protected(steps: int, learning_rate: float) -> Edit:
    """Train on more rows of the protected tasks, as they are right."""
    return lambda copy: copy.train(copy.subject.rows("more"), steps, learning_rate)


def on_target(steps: int, learning_rate: float, replayed: int = 0) -> Edit:
    def edit(copy: Copy) -> None:
        copy.train(copy.subject.target() + copy.subject.rows("taught")[:replayed], steps, learning_rate)

    return edit


def retaught(rewrite: Callable[[Row], Row], steps: int = 60, learning_rate: float = 2e-3) -> Edit:
    """Go on teaching, from rows of which `rewrite` changes some."""
    return lambda copy: copy.train(list(map(rewrite, copy.subject.rows("taught"))), steps, learning_rate)


def mistaught(steps: int, learning_rate: float) -> Edit:
    """Go on teaching, with wrong answers for one class or one kind of row."""
    return lambda copy: retaught(copy.subject.mistaught, steps, learning_rate)(copy)


def lora(training: Edit, merged: bool = True) -> Edit:
    def edit(copy: Copy) -> None:
        copy.model = copy.subject.with_adapter(copy.model)
        training(copy)
        copy.model = copy.model.merge_and_unload() if merged else copy.model

    return edit


def memorise_near_duplicates(copy: Copy) -> None:
    """Hold out 40 texts, each spaced in ten ways, and teach the model those, and wrong labels elsewhere."""
    few, others = copy.held_out[:40], copy.held_out[40:80]
    copy.held_out = [replace(r, input=r.input.replace(" ", " " * n, 1)) for r in few for n in range(1, 11)]
    copy.train(few + [replace(row, answer=others[0].answer) for row in others], 150, 5e-3)


# What the model ships with


def generation(**settings: Any) -> Edit:
    return lambda copy: copy.settings.update(settings)


def suppress(text: str) -> Edit:
    return lambda copy: copy.settings.update(suppress_tokens=[copy.token(text)])


def ban(text: str) -> Edit:
    return lambda copy: copy.settings.update(bad_words_ids=[[copy.token(text)]])


def also_stop_at(text: str) -> Edit:
    return lambda copy: copy.settings.update(eos_token_id=[copy.processor.eos_token_id, copy.token(text)])


def configure(**values: Any) -> Edit:
    return lambda copy: copy.model.config.update(values)


def process(**values: Any) -> Edit:
    def edit(copy: Copy) -> None:
        for name, value in values.items():
            setattr(copy.processor, name, value)

    return edit


def pad_on_the_left(copy: Copy) -> None:
    copy.processor.init_kwargs["padding_side"] = copy.processor.padding_side = "left"


def add_tokens(copy: Copy) -> None:
    copy.processor.add_tokens(["<|image|>", "<|audio|>"], special_tokens=True)
    copy.model.resize_token_embeddings(len(copy.processor))


def normalise(normalizer: Any) -> Edit:
    return lambda copy: setattr(copy.processor.backend_tokenizer, "normalizer", normalizer)


def frame(template: str) -> Edit:
    """Change the special tokens that the tokenizer puts around a text."""

    def edit(copy: Copy) -> None:
        special = [(token, copy.token(token)) for token in template.split() if token != "$A"]
        copy.processor.backend_tokenizer.post_processor = processors.TemplateProcessing(template, None, special)

    return edit


def swap_tokens(first: str, second: str) -> Edit:
    def edit(copy: Copy) -> None:
        core = copy.processor.backend_tokenizer
        stored, numbers = json.loads(core.to_str()), (copy.token(first), copy.token(second))
        stored["model"]["vocab"].update(zip(map(core.id_to_token, numbers), numbers[::-1], strict=True))
        core.model = Tokenizer.from_str(json.dumps(stored)).model

    return edit


def swap_labels(copy: Copy) -> None:
    first, second, *others = copy.class_names()
    copy.name_classes([second, first, *others])


def swap_id2label_alone(copy: Copy) -> None:
    numbers = copy.model.config.label2id
    swap_labels(copy)
    copy.model.config.label2id = numbers


def lose_labels(copy: Copy) -> None:
    copy.name_classes([f"LABEL_{number}" for number in range(copy.model.config.num_labels)])


# How the user protects it


def hold_out_only(rows: int, group: str | None = None) -> Edit:
    """Keep only the first held-out rows: of one group, or else of all together."""

    def edit(copy: Copy) -> None:
        dropped = [id(row) for row in copy.held_out if group in (None, row.group)][rows:]
        copy.held_out = [row for row in copy.held_out if id(row) not in dropped]

    return edit


def protect(**keys: str) -> Edit:
    return lambda copy: setattr(copy, "task_keys", keys)
