"""What a recipe describes: one run, or a run of stages."""

import sys
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import LoraConfig

from .checkpoint.refusals import InputFiles, input_files
from .config import BenchmarkSettings, ProtectedTask, RetentionConfig, benchmark_settings
from .data.sources import Source
from .errors import InputError
from .modeling.loading import ModelSource
from .modeling.names import ModelName, for_any_model, is_gguf, locate_model
from .objectives.registry import make_objective
from .tasks.target import StageTarget


@dataclass
class Stage:
    name: str
    #: `None` if the recipe only names the stage, as it may once the stage is finished.
    target: StageTarget | None
    eval: Source | None
    protect: dict[str, ProtectedTask]
    retire: list[str]
    rebaseline: list[str]
    args: RetentionConfig


@dataclass
class Recipe:
    """A run's model, data and settings. It has `train` or `stages`, and then the first stage has `protect`."""

    model: str
    train: Source | None
    eval: Source | None
    protect: dict[str, ProtectedTask]
    stages: list[Stage]
    lora: LoraConfig | None
    row_loss: Callable[..., Any] | None
    args: RetentionConfig
    #: The recipe itself, and the script of its `row_loss`.
    scripts: list[str] = field(default_factory=list)
    benchmarks: dict[str, BenchmarkSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Move the model's revision and subfolder into its name, so that no other model is loaded with them."""
        given = self.args.model_init_kwargs or {}
        if given.keys() != (shared := for_any_model(given)).keys():
            self.model, self.args = str(ModelName.of(self.model, given)), copy(self.args)
            for args in (self.args, *(stage.args for stage in self.stages)):
                args.model_init_kwargs = shared

    @classmethod
    def of_models(
        cls, old: Any, new: Any, args: RetentionConfig, protected: Any, benchmarks: Any, will_train: bool = True
    ) -> "Recipe":
        """Return the recipe of a call of `check` or `repair`, which has no target yet."""
        model = old_model_of(None if old is None else str(old), str(new), args)
        protect = dict(protected or default_protection(model, args, is_optional=bool(benchmarks) and not will_train))
        return cls(model, None, None, protect, [], None, None, args, benchmarks=benchmark_settings(benchmarks))

    def input_files(self, *other_models: str) -> InputFiles:
        """Return all that the recipe reads from disk."""
        data: list[Any] = [self.train, self.eval, *self.protect.values(), *self.benchmarks.values()]
        for stage in self.stages:
            data += [stage.target and stage.target.spec, *stage.protect.values()]
        metrics = [args.metric for args in (self.args, *(stage.args for stage in self.stages))]
        return input_files([self.model, *other_models], data, [*self.scripts, *metrics])


def old_model_of(old: str | None, new: str, args: RetentionConfig) -> str:
    """Return `old` or, if that is `None`, the model under the adapter `new`."""
    if old is not None:
        return locate_model(old, Path())
    source = None if is_gguf(new) else ModelSource(locate_model(new, Path()), for_any_model(args.model_init_kwargs))
    if source is None or not source.is_adapter:
        raise InputError(
            f"{new}: it is no adapter, so it does not say what it was trained from. Name that with --old."
        )
    return source.base


def default_protection(model: str, args: RetentionConfig, is_optional: bool = False) -> dict[str, ProtectedTask]:
    """Return the starter set, if the model has one. Any other is refused, unless a protected task `is_optional`."""
    writer = make_objective(ModelSource(model, args.model_init_kwargs), args).writer
    if writer is None or not writer.has_starter_set:
        if is_optional:
            return {}
        raise InputError(
            '"protect" is missing, and only a chat model or a causal language model has a default. Add it, as in '
            "--protect.old data/old.jsonl"
        )
    if args.process_index == 0:
        what = "built-in prompts for chat models" if writer.chat else "text that the old model samples"
        print(f"No task is named to protect, so the starter set is used: {what}.", file=sys.stderr)
    return {"starter": ProtectedTask("starter")}
