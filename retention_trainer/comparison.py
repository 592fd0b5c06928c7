"""Judging one saved model against another, on the rows that the new one was not trained on."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINING_ARGS_NAME

from .checkpoint.contents import FOLDER_NAME
from .checkpoint.folders import step_of
from .checkpoint.record import RECORD_NAME
from .checkpoint.state import stored_run
from .config import RetentionConfig
from .errors import InputError
from .evaluation.benchmarks.suite import Benchmarks
from .evaluation.report import Report
from .evaluation.verdict import run_verdict
from .modeling.distributed import require_second_model
from .modeling.gguf import GgufSource
from .modeling.loading import ModelSource, is_quantized
from .modeling.modes import replaced
from .modeling.names import is_gguf, is_url, locate_model
from .modeling.saved_weights import last_checkpoint, progress_of
from .recipe import Recipe
from .report.card import CARD_NAME, START
from .report.results import REPORT_NAME, TaskResult
from .run import Run, RunData
from .served.run import ServedRun
from .stages.continuation import starting_point
from .stages.stage_state import finished_stages
from .tasks.roles import flip_limit
from .tasks.task import Task
from .tasks.trained import TRAINED_ROWS_NAME, TrainedRows
from .tasks.unseen import first_look, glance

#: The share of the chance of a false "forgot" that a glance spends.
GLANCE_ALPHA = 0.1
_OUR_MARKS = (START.encode(), b"retention_trainer.config")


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
        new: The fine-tuned model or adapter, named in the same way; a GGUF file; or an OpenAI-compatible server's URL.
        protected_datasets: What it should have kept, as for `RetentionTrainer`. By default, the starter set.
        benchmarks: As for `RetentionTrainer`. They are enough alone.
        args: Settings such as `tolerance`, `max_new_tokens` and `bf16`.

    Example:
        >>> report = check("HuggingFaceTB/SmolLM2-135M-Instruct", "runs/tuned")
        >>> report.verdict
    """
    recipe = Recipe.of_models(old, new, args or RetentionConfig(), protected_datasets, benchmarks, will_train=False)
    return judge(checking_run(recipe, None, str(new)))


def judge(run: Run, new: ModelSource | None = None) -> Report:
    """Judge a first part of each task's rows and then, unless that settles the verdict, all of them.

    The last look may spend half the chance of a false "forgot". Benchmarks are read once, in the first. Writing is
    slow, so a model that writes gets a glance before that, unless it has benchmarks.
    """
    inputs, tasks = run.inputs, run.inputs.tasks
    if not run.args.stop_check_early or (parts := first_look(tasks, inputs.objective.writer is not None)) is None:
        return run.judge(new)
    spent = 0.0
    if inputs.objective.writer and not run.evaluator.benchmarks.all and (few := glance(parts)):
        inputs.tasks, inputs.alpha_share, inputs.was_judged = few, (spent := GLANCE_ALPHA), True
        with replaced(run.args, "max_whole_answer_tokens", 0):
            report = run.judge(new)
        if report.verdict == "forgot":
            return _stopped_early(report, few, tasks)
    inputs.tasks, inputs.alpha_share = parts, 0.5 - spent
    first = run.judge(new)
    if first.verdict == "forgot" or _is_plainly_kept(first, tasks):
        return _stopped_early(first, parts, tasks)
    inputs.tasks, inputs.alpha_share, inputs.was_judged = tasks, 0.5, True
    run.evaluator.benchmarks = Benchmarks(None, inputs)
    report, benchmarks = run.judge(new), [result for result in first.tasks if result.is_benchmark]
    results = report.tasks + benchmarks
    if report.provenance and first.provenance:
        report.provenance.data += [source for source in first.provenance.data if "benchmark" in source.rows]
    return replace(report, tasks=results, verdict=run_verdict(results + report.pooled))


def _is_plainly_kept(report: Report, tasks: list[Task]) -> bool:
    """Whether the starter set is kept within half its limits, so that looking twice adds no chance to speak of.

    The user's own rows are all read, since any one of them may matter.
    """
    if report.verdict != "kept" or not all(task.is_starter for task in tasks):
        return False
    judged = (one for one in report.pooled + report.tasks if one.pool is None and not one.is_benchmark)
    most_flips = min(map(flip_limit, tasks)) / 2
    return all(
        one.flips
        and one.flips.flipped <= most_flips * one.flips.rows
        and one.distance
        and one.distance.upper is not None
        and one.distance.upper <= one.distance.limit / 2
        for one in judged
    )


def _stopped_early(report: Report, parts: list[Task], tasks: list[Task]) -> Report:
    """Say which tasks were not read to the end, in place of any request for more rows."""
    pairs = [(part, task) for part, task in zip(parts, tasks, strict=True) if len(part.held_out) < len(task.held_out)]
    names = {name for _, task in pairs for name in (task.name, task.pool)}
    unread = [
        f"{task.name} ({len(part.held_out):,} of {len(task.held_out):,} rows)"
        for part, task in pairs
        if not task.whole
    ]
    note = (
        f"the check stopped early, since {report.verdict} was plain. Not read to the end: {', '.join(unread)}. To "
        "read every row, set stop_check_early: false."
    )

    def marked(result: TaskResult) -> TaskResult:
        if result.name not in names or result.verdict != "unsure":
            return result
        return replace(result, reason="the check stopped before its rows were all read", advice=[], rows_needed=None)

    results, pooled = (list(map(marked, some)) for some in (report.tasks, report.pooled))
    return replace(report, tasks=results, pooled=pooled, warnings=[note, *report.warnings])


def _trained_rows(model: ModelSource) -> TrainedRows | None:
    """Return the rows that a run of ours trained the model on: none for anyone else's, and `None` if they are lost."""
    folder = Path(model.name)
    if (trained := TrainedRows.find(folder)) is not None:
        return trained
    if stored_run(folder) or any((folder / name).exists() for name in (RECORD_NAME, REPORT_NAME)):
        return None
    # A copy from the hub has only its card and its arguments to tell. Those are a pickle, so they are not loaded.
    files = filter(None, (model.file(name) for name in (CARD_NAME, TRAINING_ARGS_NAME)))
    own = (file.read_bytes() for file in files if not folder.is_dir() or file.parent.resolve() == folder.resolve())
    return None if any(mark in text for text in own for mark in _OUR_MARKS) else TrainedRows()


def _rows_behind(names: Sequence[str]) -> TrainedRows:
    """Return all the trained rows whose hashes are saved with these models, or beside a GGUF file among them."""
    trained, paths = TrainedRows(), (Path(locate_model(name, Path())) for name in names if not is_url(name))
    for path in paths:
        trained.add(TrainedRows.find(path.parent if path.is_file() else path) or ())
    return trained


def _new_model(name: str, old: ModelSource, args: RetentionConfig) -> ModelSource:
    if is_gguf(name):  # Links stay as they are: in the hub's cache, they lead to a file with no suffix.
        return GgufSource(str(Path(name).expanduser().absolute()), old)
    return ModelSource(locate_model(name, Path()), args.model_init_kwargs, old.base)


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


def checking_run(recipe: Recipe, old: str | None, new: str | None, others: Sequence[str] = ()) -> Run:
    """Return the run that judges the model `new` against `old`. Both default to the recipe's.

    `others` are judged beside it, so the rows that they were trained on are left out too.
    """
    args, progress = recipe.args, None
    require_second_model(args, "a check of saved models")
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
    new = new or args.output_dir
    after = None if is_url(new) else _new_model(new, before, args)
    is_folder = after is not None and not is_gguf(new)
    trained = None if recipe.stages else _trained_rows(after) if after and is_folder else TrainedRows()
    # An export has lost the hashes of the run that it comes from.
    if trained is not None and (others or not is_folder or is_quantized(after)):
        trained.add(_rows_behind([new, *others, args.output_dir]))
    data = RunData(recipe.train, recipe.eval, protected, recipe.benchmarks, trained)
    if after is None:
        return ServedRun(before, args, data, new)
    # Without hashes, the rows keep the roles that they had in training, so that none that was trained on is judged.
    stored = stored_run(Path(after.name))
    run = Run(before, args, data, new=after, will_train=False, row_loss=recipe.row_loss, stored=stored)
    if trained is None and not recipe.stages and any(getattr(one, "eval", None) is None for one in protected.values()):
        run.inputs.warnings.warn(
            f"the model was trained by retention-trainer and has no {TRAINED_ROWS_NAME}, so only the rows that its "
            "run would hold out are judged. That is right if the run had these same files. Give other rows as eval."
        )
    if progress := progress or progress_of(Path(after.name)):
        run.inputs.warnings.warn(f"the run that trains this model is unfinished, {progress}.")
    if recipe.stages:
        run.evaluator.benchmarks.take_over(Path(before.name) / FOLDER_NAME)
    return run
