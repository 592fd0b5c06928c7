"""What the `train`, `repair`, `prepare` and `merge` commands do."""

import errno
from itertools import chain
from pathlib import Path

from accelerate import PartialState
from transformers import TrainerCallback

from .. import workflow
from ..checkpoint.contents import PAGE_NAME
from ..checkpoint.lock import LOCK_NAME, FolderLock, require_writable, shared_refusal
from ..checkpoint.record import DRAFTS_NAME, RECORD_NAME
from ..checkpoint.refusals import check_cache
from ..checkpoint.results import write_report, writing
from ..comparison import checking_run, judge
from ..errors import InputError
from ..evaluation.report import Report
from ..modeling.distributed import require_unsharded
from ..modeling.loading import ModelSource, is_quantized
from ..recipe import Recipe
from ..reference.answers import describe_answers
from ..repairing.run import Repair
from ..run import Run, RunData
from ..stages.continuation import stages_done
from ..stages.run import rehearse, train_stages
from ..tasks.trained import TrainedRows
from ..text import printable
from ..trainer import RetentionTrainer
from .dry_run import describe_run
from .estimate import OLD_MODEL, SayHowLong


def train(recipe: Recipe, callbacks: list[TrainerCallback]) -> None:
    callbacks = [*callbacks, SayHowLong(recipe.lora is not None)]
    _show((train_stages if recipe.stages else workflow.train)(recipe, callbacks), "model", recipe.args.output_dir)


def repair(planned: Repair, callbacks: list[TrainerCallback]) -> None:
    _show(planned.train([*callbacks, SayHowLong()]), "model", planned.recipe.args.output_dir)


def _show(report: Report, what: str, folder: str | Path) -> None:
    if PartialState().is_main_process:
        print(report)
        print(printable(f"The {what}, retention.json and {PAGE_NAME} are in {folder}"))
    PartialState().destroy_process_group()


def prepare(recipe: Recipe) -> None:
    """Fill the cache as training would, and print a line on each task of the old model's own answers."""
    if recipe.stages:
        raise InputError("prepare: a stage's old model exists only once the stage before it has run. Use train.")
    require_unsharded(recipe.args, "prepare")
    check_cache(recipe.args)
    trainer, folder = RetentionTrainer(**workflow.trainer_arguments(recipe)), recipe.args.cache_folder
    run, lines = trainer._run, []
    SayHowLong(phases=(OLD_MODEL,)).on_run_begin(run)
    run.scratch = None  # Scores in a temporary folder would be gone before `train` could use them.
    try:
        trainer._prepare_run(None, may_wait=False)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            require_writable(folder, "reference_cache_dir")
        raise
    step, held_out = trainer._protection.step, run.old_results(trainer.model, has_trained=False)
    for index, task in enumerate(run.inputs.tasks):
        if task.are_own_words and (writer := run.objective.writer):
            drawn = (step.constraints[index].replay_rows, step.constraints[index].probe_rows) if step else ()
            rows = chain(held_out.tasks[index], *{id(part): part for part in drawn}.values())
            lines.append(f"{task.name}: {describe_answers(rows, writer.stop_ids(trainer.model))}")
    if recipe.args.process_index == 0:
        print(printable("\n".join([*lines, f"The old model's answers and scores are in {folder}"])))
    PartialState().destroy_process_group()


def dry_run(recipe: Recipe) -> None:
    if not recipe.stages:
        data = RunData(recipe.train, recipe.eval, recipe.protect, recipe.benchmarks)
        run = Run(recipe.model, recipe.args, data, row_loss=recipe.row_loss, peft_config=recipe.lora)
        print(describe_run(run, recipe.lora is not None))
        return
    for stage in recipe.stages[: stages_done(recipe)]:
        print(printable(f"Stage {stage.name!r} has finished.\n"))
    for stage, run in rehearse(recipe):
        warnings = "".join(f"Warning: {warning}\n" for warning in run.inputs.warnings.messages)
        print(printable(f"Stage {stage.name!r}\n{warnings}{describe_run(run, recipe.lora is not None)}\n"))


def merge(recipe: Recipe, new: str | None, folder: Path) -> Report:
    # Merged into 4-bit weights, most of an adapter would be rounded away.
    (recipe.args.model_init_kwargs or {}).pop("quantization_config", None)
    with FolderLock("--to", is_main := recipe.args.process_index == 0).together(folder):
        with shared_refusal():
            if {path.name for path in folder.glob("*")} - {LOCK_NAME, DRAFTS_NAME, RECORD_NAME}:
                raise InputError(f"{folder}: --to is not empty. Name a new folder.")
        SayHowLong().on_run_begin(run := checking_run(recipe, None, new))
        _save_merged(run, folder)
        report = judge(run, ModelSource(str(folder.absolute()), recipe.args.model_init_kwargs))
        if is_main:
            write_report(report, folder)
        _show(report, "merged model", folder)
    return report


def _save_merged(run: Run, folder: Path) -> None:
    adapter, objective = run.new, run.objective
    assert adapter is not None
    if not adapter.is_adapter:
        raise InputError(f"{adapter.name}: not an adapter, so there is nothing to merge. Name one with --new.")
    if is_quantized(adapter):
        raise InputError(
            f"{adapter.base}: its weights are stored quantized, and merging would round the adapter away. Name "
            "the unquantized model in the recipe, and as base_model_name_or_path in adapter_config.json."
        )
    if run.accelerator.is_main_process:
        model = run.adapted(adapter).merge_and_unload()
        with writing(folder) as draft:  # A failure then leaves the folder empty.
            objective.save(model, draft)
            model.save_pretrained(draft)
            if trained := TrainedRows.find(Path(adapter.name)):
                trained.save(draft)
            if (processor := adapter.processor(objective.processor_class)) is not None:
                objective.adapt_processor(processor)
                processor.save_pretrained(draft)
    run.accelerator.wait_for_everyone()
