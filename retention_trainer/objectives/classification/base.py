"""What classifiers have in common: cross-entropy on a row's class, over a head that may have grown."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from transformers import set_seed

from ...config import RetentionConfig
from ...data.examples import Example
from ...errors import InputError, located
from ...modeling.loading import CLASSES_NAME, ModelSource, class_names
from ...text import listed
from ..base import Objective
from ..capabilities import HasClasses
from ..losses import TOP_CLASSES
from ..model_hooks import ModelHooks, incomparable
from ..rows import Output, Row, ScoredRow, to_device
from .classes import Classes, grow_head, head_modules, label_settings, output_layers


class Classification(Objective, HasClasses):
    default_metric = "accuracy"

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        self.classes = Classes(class_names(model_config))
        #: Modules under the head that the checkpoint lacks, such as the pooler of a BERT saved for masked LM.
        self._drawn_at_random: list[str] = []
        kind = getattr(model_config, "problem_type", None)
        if self.classes.old_count == 1 or kind not in (None, "single_label_classification"):
            raise InputError("the model scores or tags rows, and does not pick one class. Give its loss as row_loss.")

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    @property
    def old_class_count(self) -> int:
        return self.classes.old_count

    def scored_class_count(self, row: ScoredRow) -> int:
        # An earlier stage's head may have been smaller. A row stores all its classes but one, up to `TOP_CLASSES`.
        stored = len(row.top_classes)
        return min(stored + 1, self.classes.old_count) if stored < TOP_CLASSES else self.classes.old_count

    def trainable_output_layer(self, model: Any) -> torch.nn.Linear | None:
        trained = (layer for layer in output_layers(model) if all(one.requires_grad for one in layer.parameters()))
        return next(trained, None)

    @abstractmethod
    def encode_input(self, example: Example, label: int) -> Row: ...

    def survey(self, target: Iterable[Example]) -> list[str]:
        new: set[str] = set()
        for example in target if self.legacy_encoding else self.classes.screened(target):
            if isinstance(name := example.label, str) and name not in new and self.classes.find(name) is None:
                with located(example.place):
                    self.classes.check_new(name)
                new.add(name)
        self.classes.add(sorted(new, key=lambda name: (name.isdigit() and len(name), name)))
        if len(self.classes.names) < 2:
            raise InputError("the model has no classes yet, and the target has fewer than two. Add another.")
        shown = listed(self.classes.names[-len(new) :])
        return [f"The head grows by {len(new)} new classes: {shown}"] if new else []

    def encode(self, example: Example, old_only: bool = False) -> Row:
        assert example.label is not None
        return self.encode_input(example, self.classes.number(example.label, old_only))

    def encode_protected(self, example: Example) -> Row:
        return self.encode(example, old_only=True)

    def logits(self, model: Any, rows: Sequence[Row]) -> torch.Tensor:
        batch = self.collate([self.record(row, training=False) for row in rows])
        del batch["labels"]
        # DeepSpeed casts the weights and has no autocast, and few image models cast their own input.
        kinds = {name: model.dtype if value.is_floating_point() else value.dtype for name, value in batch.items()}
        return model(**{name: to_device(value, model.device).to(kinds[name]) for name, value in batch.items()}).logits

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        logits = self.logits(model, rows).float()
        if as_old:
            logits[:, self.classes.old_count :] = -torch.inf
        labels = to_device(np.array([row.labels[0] for row in rows], np.int64), logits.device)
        return Output.of(logits.log_softmax(-1), labels).split([1] * len(rows))

    def load(self, source: ModelSource) -> Any:
        names = class_names(source.config) or self.classes.names
        if class_names(source.base_config):
            model = source.load_base(self.model_class)
            grow_head(model, names)
        else:
            set_seed(self.args.seed)  # A backbone gets a head drawn at random.
            model, drawn = source.load_backbone(self.model_class, **label_settings(names))
            missing = {key.rpartition(".")[0] for key in drawn}
            self._drawn_at_random = sorted(name for name in missing if name.split(".")[0] not in head_modules(model))
        return source.with_adapter(model)

    def adapt(self, model: Any) -> None:
        grow_head(model, self.classes.names)

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return self.classes.old_count

    def mark_learnt(self) -> None:
        self.classes.old_count = len(self.classes.names)

    def continue_from(self, earlier: ModelHooks) -> None:
        assert isinstance(earlier, Classification)
        self.classes = Classes(earlier.classes.names)

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        super().compare_with(new, old_name)
        names, old_count = class_names(new.config), self.classes.old_count
        if names[:old_count] != self.classes.names:
            raise incomparable(new, "classes do not begin with those", old_name)
        self.classes.add(names[old_count:])

    def modules_to_save(self, model: Any) -> list[str]:
        return [*head_modules(model), *self._drawn_at_random]

    def save(self, model: Any, folder: Path) -> None:
        if isinstance(model, PeftModel):  # An adapter saves its head, and not the names of its classes.
            text = json.dumps({"format_version": 1, "classes": self.classes.names}, indent=2)
            (folder / CLASSES_NAME).write_text(text + "\n", encoding="utf-8")
