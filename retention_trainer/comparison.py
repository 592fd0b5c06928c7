"""Judging one saved model against another, on a recipe's held-out rows."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .checkpoint.contents import FOLDER_NAME
from .checkpoint.folders import step_of
from .checkpoint.state import stored_run
from .config import RetentionConfig
from .errors import InputError
from .evaluation.report import Report
from .modeling.distributed import require_unsharded
from .modeling.loading import ModelSource
from .modeling.names import locate_model
from .modeling.saved_weights import last_checkpoint, progress_of
from .recipe import Recipe
from .run import Run, RunData
from .stages.continuation import starting_point
from .stages.stage_state import finished_stages


def check(
    old: str | os.PathLike[str] | None,
    new: str | os.PathLike[str],
    *,
    protected_datasets: Mapping[str, Any] | None = None,
    benchmarks: Mapping[str, Any] | None = None,
    args: RetentionConfig | None = None,
) -> Report:
    """Find what a fine-tuned model forgot, however it was trained. Only the reference cache is written.

    Args:
        old: The model before fine-tuning: a folder, or a hub id with any subfolder and revision, as in
            `org/name:subfolder@revision`. `None` takes the base of an adapter.
        new: The fine-tuned model or adapter, named in the same way.
        protected_datasets: What it should have kept, as for `RetentionTrainer`. A chat model gets the starter set.
        benchmarks: As for `RetentionTrainer`.
        args: Settings such as `tolerance`, `max_new_tokens` and `bf16`.

    Example:
        >>> report = check("HuggingFaceTB/SmolLM2-135M-Instruct", "runs/tuned")
        >>> report.verdict
    """
    recipe = Recipe.of_models(old, new, args or RetentionConfig(), protected_datasets, benchmarks)
    return checking_run(recipe, None, str(new)).judge()


def _require_a_model(folder: Path) -> None:
    """Refuse an `output_dir` whose run has not taken all its steps."""
    checkpoint = last_checkpoint(folder)
    if checkpoint and progress_of(checkpoint):
        raise InputError(
            f"{folder}: the run is unfinished, at step {step_of(checkpoint)}. Go on with --resume_from_checkpoint, or "
            f"judge it as it is with --new {checkpoint}"
        )
    if not checkpoint and not any(
        any(folder.glob(name)) for name in ("config.json", "adapter_config.json", "stage-*")
    ):
        raise InputError(f"{folder}: no model to judge. Train first, or name one with --new.")


def checking_run(recipe: Recipe, old: str | None, new: str | None) -> Run:
    """Return the run that judges the saved model `new` against `old`. Both default to the recipe's."""
    args, progress = recipe.args, None
    require_unsharded(args, "a check of saved models")
    if new is None:
        _require_a_model(Path(args.output_dir))
    if recipe.stages:
        if old is not None:
            raise InputError("--old: each stage's bounds are stored in output_dir, and are what is used. Remove it.")
        if not (done := finished_stages(Path(args.output_dir))):
            raise InputError(f"{args.output_dir}: no stage has finished there. Train first.")
        before, _, state = starting_point(recipe, done)
        protected: dict = {task.name: task for task in state.tasks}
        progress = f"at stage {done} of {len(recipe.stages)}" if done < len(recipe.stages) and not new else None
        new = new or before.name
    else:
        before = ModelSource(locate_model(old, Path()) if old else recipe.model, args.model_init_kwargs)
        protected = recipe.protect
    after = ModelSource(locate_model(new or args.output_dir, Path()), args.model_init_kwargs, before.base)
    data = RunData(recipe.train, recipe.eval, protected, recipe.benchmarks)
    # The rows keep the roles that they had in training. Others could hold out rows that the model was trained on.
    stored = stored_run(Path(after.name))
    run = Run(before, args, data, new=after, will_train=False, row_loss=recipe.row_loss, stored=stored)
    if progress := progress or progress_of(Path(after.name)):
        run.inputs.warnings.warn(f"the run that trains this model is unfinished, {progress}.")
    if recipe.stages:
        run.evaluator.benchmarks.take_over(Path(before.name) / FOLDER_NAME)
    return run
