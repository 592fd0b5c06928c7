"""`repair`: training from a fine-tuned model, with the old one as `ref_model`."""

import os
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..config import RetentionConfig
from ..data.sources import Source
from ..errors import InputError
from ..evaluation.report import Report
from ..modeling.distributed import require_second_model
from ..modeling.loading import ModelSource
from ..modeling.names import locate_model
from ..objectives.registry import make_objective
from ..recipe import Recipe
from ..run import Run, RunData
from ..run_warnings import RunWarnings
from ..trainer import RetentionTrainer
from ..workflow import train_and_judge, trainer_arguments
from . import pace
from .target import has_prompts_alone, with_answers


def repair(
    old: str | os.PathLike[str] | None,
    new: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    protected_datasets: Mapping[str, Any] | None = None,
    benchmarks: Mapping[str, Any] | None = None,
    args: RetentionConfig | None = None,
) -> Report:
    """Train back what a fine-tuned model forgot, then save the result and judge it.

    Args:
        old: The model before fine-tuning, named as for `check`. `None` takes the base of an adapter.
        new: The fine-tuned model or adapter. It is not changed.
        output_dir: Gets the repaired model, in the form of `new`, and the report.
        train_dataset: Rows or prompts of the new skill. Without them, less of it is kept.
        eval_dataset: Held-out rows of the new skill.
        protected_datasets: What to win back, as for `RetentionTrainer`. A chat model gets the starter set.
        benchmarks: As for `RetentionTrainer`.
        args: Further settings. The repair chooses the rate, its schedule and the steps, if they are left at their
            defaults.

    Example:
        >>> report = repair(None, "runs/tuned", "runs/fixed", train_dataset="data/bash.jsonl")
        >>> report.before_repair.verdict, report.verdict
    """
    args = copy(args or RetentionConfig())
    given = {item.name for item in fields(args) if item.init and getattr(args, item.name) != item.default}
    args.output_dir = str(output_dir)
    recipe = Recipe.of_models(old, new, args, protected_datasets, benchmarks)
    recipe.train = None if train_dataset is None else Source(train_dataset, "train_dataset")
    recipe.eval = eval_dataset
    return Repair(recipe, None, str(new), given).train()


class Repair:
    """A repair of the model `new`. `given` has the keys that the user has set, and it chooses some of the others."""

    def __init__(self, recipe: Recipe, old: str | None, new: str, given: Collection[str]) -> None:
        self.recipe, self.given, args = recipe, given, recipe.args
        require_second_model(args, "repair")
        for key in ("lora", "stages"):
            if getattr(recipe, key):
                raise InputError(f"repair trains the tuned model as it is, so it takes no {key}. Add --{key} null.")
        if not args.method_class.protects:
            raise InputError(f"method {args.method} protects nothing, so it cannot repair. Remove it.")
        if args.load_best_model_at_end:
            raise InputError(
                "a repair ends on the weights that hold, so it takes no load_best_model_at_end. Remove it."
            )
        recipe.model, self.new = locate_model(old, Path()) if old else recipe.model, locate_model(new, Path())
        self.old = ModelSource(recipe.model, args.model_init_kwargs)
        self.tuned = ModelSource(self.new, args.model_init_kwargs, self.old.base)
        self.objective = make_objective(self.old, args, row_loss=recipe.row_loss)
        for name, value in (pace.DEFAULTS | (pace.WRITER_DEFAULTS if self.objective.writer else {})).items():
            if name not in given and not (name == "max_steps" and "num_train_epochs" in given):
                setattr(args, name, value)

    def rehearse(self) -> Run:
        """Read and check the data, without the weights. So a target of prompts alone is left out."""
        recipe = self.recipe
        train = None if has_prompts_alone(recipe.train, self.objective) else recipe.train
        data = RunData(train, recipe.eval, recipe.protect, recipe.benchmarks)
        return Run(self.old, recipe.args, data, new=self.tuned, row_loss=recipe.row_loss)

    def train(self, callbacks: Sequence[TrainerCallback] = ()) -> Report:
        return train_and_judge(self.recipe, partial(self._trainer, callbacks), self.tuned.name)

    def _trainer(self, callbacks: Sequence[TrainerCallback]) -> RetentionTrainer:
        recipe, target = self.recipe, self.recipe.train
        if target and has_prompts_alone(target, self.objective):
            target = with_answers(target, self.tuned, self.objective, RunWarnings(recipe.args.process_index == 0))
        arguments = trainer_arguments(recipe, model=self.new, train_dataset=target)
        trainer = RetentionTrainer(**arguments, ref_model=recipe.model, callbacks=list(callbacks))
        trainer.add_callback(pace.Pace(trainer, chooses_rate="learning_rate" not in self.given))
        return trainer
