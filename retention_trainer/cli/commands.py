"""What the `train`, `repair`, `prepare`, `check` and `merge` commands do."""

import errno
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback

from ..checkpoint.contents import PAGE_NAME
from ..checkpoint.encoding import resumes_legacy_run
from ..checkpoint.lock import LOCK_NAME, FolderLock, require_writable, shared_refusal
from ..checkpoint.record import DRAFTS_NAME, RECORD_NAME
from ..checkpoint.refusals import check_cache, check_output_dir
from ..checkpoint.results import write_report
from ..comparison import Comparison
from ..errors import InputError
from ..evaluation.evaluate import Evaluator
from ..evaluation.report import Report
from ..modeling.distributed import require_unsharded
from ..modeling.loading import ModelSource, is_quantized, locate_model
from ..objectives.adapters import check_adapter
from ..objectives.registry import make_objective
from ..recipe import Recipe
from ..reference.answers import describe_answers
from ..repair.target import with_answers
from ..repair.trainer import RepairTrainer
from ..run_warnings import RunWarnings
from ..stages.continuation import stages_done
from ..stages.run import rehearse, train_stages
from ..tasks.inputs import Inputs
from ..text import printable
from ..trainer import RetentionTrainer
from ..training.engine_support import check_engine
from .dry_run import describe_run
from .report_file import check_report_path, save_report


def train(recipe: Recipe, callbacks: list[TrainerCallback]) -> None:
    if recipe.stages:
        report = train_stages(recipe, callbacks)
    else:
        report = _run(recipe, partial(_Runner, **trainer_arguments(recipe), callbacks=callbacks))
    _show(recipe, report)


def repair(recipe: Recipe, old: str | None, new: str, given: set[str], callbacks: list[TrainerCallback]) -> None:
    """`given` has the keys that the user has set. The repair chooses some of the others."""
    args = recipe.args
    require_unsharded(args, "repair")
    for key in sorted(given & {"stages", "lora"}):
        if getattr(recipe, key):
            raise InputError(f"repair trains the tuned model as it is, so it takes no {key}. Add --{key} null.")
    if not args.method_class.protects:
        raise InputError(f"method {args.method} protects nothing, so it cannot repair. Remove it.")
    if args.load_best_model_at_end:
        raise InputError("a repair ends on the weights that hold, so it takes no load_best_model_at_end. Remove it.")
    recipe.model = locate_model(old, Path()) if old else recipe.model
    before = ModelSource(recipe.model, args.model_init_kwargs)
    tuned = ModelSource(locate_model(new, Path()), args.model_init_kwargs, before.base)

    def trainer() -> RetentionTrainer:
        objective = make_objective(before, args, row_loss=recipe.row_loss)
        target = with_answers(recipe.train, tuned, objective, RunWarnings(args.process_index == 0))
        arguments = trainer_arguments(recipe) | {"train_dataset": target, "callbacks": callbacks}
        return RepairTrainer(tuned, given, **arguments)

    _show(recipe, _run(recipe, trainer, tuned.name))


def _show(recipe: Recipe, report: Report) -> None:
    if recipe.args.process_index == 0:
        print(report)
        print(printable(f"The model, retention.json and {PAGE_NAME} are in {recipe.args.output_dir}"))
    PartialState().destroy_process_group()


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    return {
        "model": recipe.model,
        "args": recipe.args,
        "train_dataset": recipe.train,
        "eval_dataset": recipe.eval,
        "protected_datasets": recipe.protect,
        "benchmarks": recipe.benchmarks,
        "peft_config": recipe.lora,
        "row_loss": recipe.row_loss,
    }


class _Runner(RetentionTrainer):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run.owns_model = True


def _run(recipe: Recipe, make_trainer: Callable[[], RetentionTrainer], *other_models: str) -> Report:
    """Train, save and judge, having refused an `output_dir` that would lose something before any weights load."""
    args = recipe.args
    lock = FolderLock("output_dir", args.should_save)
    with lock.together(Path(args.output_dir)):
        with shared_refusal():
            check_output_dir(args, args.resume_from_checkpoint, recipe.input_files(*other_models))
        trainer = make_trainer()
        trainer._output.lock = lock
        trainer.train(args.resume_from_checkpoint)
        trainer.save_model(_internal_call=True)
        report = trainer.check()
        if args.push_to_hub:
            trainer._upload()
        return report


class _Preparer(RetentionTrainer):
    def prepare(self) -> list[str]:
        """Fill the cache as training would. Return a summary line for each task of the old model's own answers."""
        self._run.writes_scratch = False  # Scores in a temporary folder would be gone before `train` could use them.
        self._prepare_run(None)
        if (writer := self._objective.writer) is None:
            return []
        lines, stops, step = [], writer.stop_ids(self.model), self._run.step
        for index, task in enumerate(self._inputs.tasks):
            parts = [self._run.held_out(self._scorer).tasks[index]]
            if step is not None:
                repair, probe = step.constraints[index].replay_rows, step.constraints[index].probe_rows
                parts += [repair] if probe is repair else [repair, probe]
            if task.are_own_words:
                lines.append(f"{task.name}: {describe_answers(chain(*parts), stops)}")
        return lines


def prepare(recipe: Recipe) -> None:
    if recipe.stages:
        raise InputError("prepare: a stage's old model exists only once the stage before it has run. Use train.")
    require_unsharded(recipe.args, "prepare")
    check_cache(recipe.args)
    folder = recipe.args.cache_folder
    try:
        lines = _Preparer(**trainer_arguments(recipe)).prepare()
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            require_writable(folder, "reference_cache_dir")
        raise
    if recipe.args.process_index == 0:
        print(printable("\n".join([*lines, f"The old model's answers and scores are in {folder}"])))
    PartialState().destroy_process_group()


def dry_run(recipe: Recipe) -> None:
    model = ModelSource(recipe.model, recipe.args.model_init_kwargs)
    describe = partial(describe_run, model=model, has_adapter=recipe.lora is not None or model.is_adapter)
    if recipe.stages:
        for stage in recipe.stages[: stages_done(recipe)]:
            print(printable(f"Stage {stage.name!r} has finished.\n"))
        for stage, evaluator in rehearse(recipe):
            warnings = "".join(f"Warning: {warning}\n" for warning in evaluator.inputs.warnings.messages)
            print(printable(f"Stage {stage.name!r}\n{warnings}{describe(evaluator.inputs, evaluator.benchmarks)}\n"))
        return
    objective = make_objective(
        model, recipe.args, row_loss=recipe.row_loss, legacy_encoding=resumes_legacy_run(recipe.args)
    )
    check_engine(recipe.args, objective, model)
    check_adapter(model, recipe.lora, objective)
    inputs = Inputs(recipe.train, recipe.eval, recipe.protect, objective)
    evaluator = Evaluator(inputs, recipe.benchmarks)  # Building one raises if a metric or a check is broken.
    print(describe(inputs, evaluator.benchmarks))


def check(recipe: Recipe, old: str | None, new: str | None, report_path: Path | None) -> Report:
    if report_path is not None:
        check_report_path(recipe, report_path)
    comparison = Comparison(recipe, old, new)
    report = comparison.judge(comparison.new)
    if comparison.accelerator.is_main_process:
        print(report)
        if report_path is not None:
            save_report(report, report_path)
    comparison.accelerator.end_training()
    return report


def merge(recipe: Recipe, new: str | None, folder: Path) -> Report:
    # Merged into 4-bit weights, most of an adapter would be rounded away.
    (recipe.args.model_init_kwargs or {}).pop("quantization_config", None)
    with FolderLock("--to", recipe.args.process_index == 0).together(folder):
        with shared_refusal():
            if {path.name for path in folder.glob("*")} - {LOCK_NAME, DRAFTS_NAME, RECORD_NAME}:
                raise InputError(f"{folder}: --to is not empty. Name a new folder.")
        return _merge(recipe, new, folder)


def _merge(recipe: Recipe, new: str | None, folder: Path) -> Report:
    comparison = Comparison(recipe, None, new)
    if not comparison.new.is_adapter:
        raise InputError(f"{comparison.new.name}: not an adapter, so there is nothing to merge. Name one with --new.")
    if is_quantized(comparison.new):
        raise InputError(
            f"{comparison.new.base}: its weights are stored quantized, and merging would round the adapter away. Name "
            "the unquantized model in the recipe, and as base_model_name_or_path in adapter_config.json."
        )
    report = comparison.judge(comparison.merged(folder))
    if comparison.accelerator.is_main_process:
        write_report(report, folder)
        print(report)
        print(printable(f"The merged model, retention.json and {PAGE_NAME} are in {folder}"))
    comparison.accelerator.end_training()
    return report
