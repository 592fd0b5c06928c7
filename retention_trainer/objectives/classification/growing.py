"""A head with named classes, which grows when the target brings new ones."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import set_seed

from ...config import RetentionConfig
from ...errors import InputError, located
from ...modeling.adapter_base import origin_of
from ...modeling.loading import CLASSES_NAME, ModelSource, class_names
from ...modeling.names import for_any_model
from ...text import listed
from ..base import Objective
from ..capabilities import NamesClasses
from ..model_hooks import ModelHooks, incomparable
from ..rows import Row, ScoredRow
from .classes import Classes, grow_head, head_modules, label_settings, logit_layers, matched_by_name, reorder_classes


class GrowingHead(Objective, NamesClasses):
    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(processor, model_config, args, collator)
        self.classes = Classes(class_names(model_config))
        #: Modules under the head that the checkpoint lacks, such as the pooler of a BERT saved for masked LM.
        self._drawn_at_random: list[str] = []

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    @property
    def old_class_count(self) -> int:
        return self.classes.old_count

    def add_classes(self, labels: Iterable[tuple[str, str]], least: int = 2) -> list[str]:
        """Add the new ones among the target's labels, each with its place. Return what to tell the user."""
        new: set[str] = set()
        for name, place in labels:
            if name not in new and self.classes.find(name) is None:
                with located(place):
                    self.classes.check_new(name)
                new.add(name)
        self.classes.add(sorted(new, key=lambda name: (name.isdigit() and len(name), name)))
        if len(self.classes.names) < least:
            raise InputError("the model has no classes yet, and the target has fewer than two. Add another.")
        return [f"The head grows by {len(new)} new classes: {listed(self.classes.names[-len(new) :])}"] if new else []

    def scored_classes(self, row: Row, positions: int, as_old: bool) -> int:
        """Return how many classes the model has that scores the row, which has that many values at each position."""
        if isinstance(row, ScoredRow) and row.old_values is not None:
            return len(row.old_values) // positions
        return self.classes.old_count if as_old else len(self.classes.names)

    def grow(self, model: Any, names: list[str]) -> None:
        grow_head(model, names)

    def class_layers(self, model: Any) -> list[tuple[str, Any]]:
        return logit_layers(model)

    def load(self, source: ModelSource) -> Any:
        """Load a model with its classes in this objective's order."""
        model, names = self._load_as_saved(source), class_names(source.config)
        order = [number for number in matched_by_name(names, self.classes.names) if number is not None]
        if len(order) == len(names) and order != sorted(order):
            with located(source.name):
                reorder_classes(model, self.class_layers(model), order)
        return model

    def _load_under_adapter(self, source: ModelSource) -> Any:
        names = class_names(source.config) or self.classes.names
        if class_names(source.base_config):
            model = source.load_base(self.model_class)
            self.grow(model, names)
            if names != class_names(source.base_config):  # An adapter's own head may have as many, in another order.
                model.config.update(label_settings(names))
        else:
            set_seed(self.args.seed)  # A backbone gets a head drawn at random.
            model, drawn = source.load_backbone(self.model_class, **label_settings(names))
            missing = {key.rpartition(".")[0] for key in drawn}
            self._drawn_at_random = sorted(name for name in missing if name.split(".")[0] not in head_modules(model))
        return model

    def _load_as_saved(self, source: ModelSource) -> Any:
        model = self._load_under_adapter(source)
        try:
            return source.with_adapter(model)
        except InputError as error:
            if "size mismatch" not in str(error.__cause__):
                raise
            raise InputError(
                f"{error} If its head has other classes than its base's, name them all in {CLASSES_NAME} beside it: "
                '{"format_version": 1, "classes": ["first", "second"]}'
            ) from error

    def adapt(self, model: Any) -> None:
        self.grow(model, self.classes.names)

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return self.classes.old_count

    def mark_learnt(self) -> None:
        self.classes.old_count = len(self.classes.names)

    def continue_from(self, earlier: ModelHooks) -> None:
        assert isinstance(earlier, GrowingHead)
        self.classes = Classes(earlier.classes.names)

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        super().compare_with(new, old_name)
        names = class_names(new.config)
        places = matched_by_name(names, self.classes.names)
        if lost := [name for name, place in zip(self.classes.names, places, strict=True) if place is None]:
            raise incomparable(new, f"classes lack {listed(lost)}, which are among those", old_name)
        taken = set(places)
        self.classes.add(name for number, name in enumerate(names) if number not in taken)

    def modules_to_save(self, model: Any) -> list[str]:
        return [*head_modules(model), *self._drawn_at_random]

    def head_settings(self) -> dict[str, Any]:
        """Return what an adapter has to record of its head, besides the classes."""
        return {}

    def save(self, model: Any, folder: Path) -> None:
        if isinstance(model, PeftModel):  # An adapter saves its head, and not the names of its classes.
            text = json.dumps({"format_version": 1, "classes": self.classes.names} | self.head_settings(), indent=2)
            (folder / CLASSES_NAME).write_text(text + "\n", encoding="utf-8")

    def finish_saving(self, model: Any, folder: Path) -> None:
        """Save the base beside an adapter that needs another head or config, or `pipeline` could not load it.

        Transformers reads a folder that has a config as a whole model, and then puts the folder's adapter on that.
        """
        if not isinstance(model, PeftModel) or not origin_of(model).path:
            return
        given = for_any_model(self.args.model_init_kwargs)
        kept = given.keys() - {"device_map", "quantization_config", "torch_dtype"}
        source = ModelSource(str(folder), {name: given[name] for name in kept} | {"dtype": "auto"})
        needed = ("id2label", "problem_type", "pad_token_id")
        ours, theirs = (
            {name: getattr(one, name, None) for name in needed} for one in (model.config, source.base_config)
        )
        if ours["problem_type"] == "single_label_classification":  # Training states it, and it is the default.
            theirs["problem_type"] = ours["problem_type"]
        if ours != theirs or not class_names(source.base_config):
            with torch.random.fork_rng(devices=[]):
                base = self._load_under_adapter(source)
            self.adapt(base)
            base.save_pretrained(folder)
