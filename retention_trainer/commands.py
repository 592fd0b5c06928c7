"""What the `train` and `check` commands do."""

import gc
import tempfile
from pathlib import Path

from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object

from .errors import InputError
from .models import ModelSource, fingerprint
from .objectives.adapters import check_adapter
from .objectives.base import Objective
from .objectives.choose import make_objective
from .protection.check import check as check_model
from .protection.inputs import Inputs
from .protection.ledger import finished_stages
from .protection.outputs import PAGE_NAME, check_output_dir, require_writable, results_in
from .protection.passes import Reader
from .protection.plan import describe_run
from .protection.reference import Reference
from .recipe.continuation import stages_done, starting_point
from .recipe.load import Recipe, load_recipe
from .recipe.parts import locate_model
from .report import html
from .report.results import Report
from .report.terminal import printable
from .stages import rehearse, train_stages
from .trainer import RetentionTrainer


def train(recipe_path: Path, flags: list[str]) -> Report:
    recipe = load_recipe(recipe_path, flags)
    report = train_stages(recipe) if recipe.stages else _train_once(recipe)
    if recipe.args.process_index == 0:
        print(report)
        print(f"The model, retention.json and {PAGE_NAME} are in {recipe.args.output_dir}")
    PartialState().destroy_process_group()
    return report


def _train_once(recipe: Recipe) -> Report:
    args = recipe.args
    check_output_dir(args, args.resume_from_checkpoint, [recipe.model])
    trainer = RetentionTrainer(
        model=recipe.model,
        args=args,
        train_dataset=recipe.train,
        eval_dataset=recipe.eval,
        protected_datasets=recipe.protect,
        peft_config=recipe.lora,
        row_loss=recipe.row_loss,
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
    return trainer.check()


def dry_run(recipe_path: Path, flags: list[str]) -> None:
    recipe = load_recipe(recipe_path, flags)
    if recipe.stages:
        for stage in recipe.stages[: stages_done(recipe)]:
            print(printable(f"Stage {stage.name!r} has finished.\n"))
        for stage, inputs in rehearse(recipe):
            warnings = "".join(f"Warning: {warning}\n" for warning in inputs.notes.warnings)
            print(printable(f"Stage {stage.name!r}\n{warnings}{describe_run(inputs)}\n"))
        return
    model = ModelSource(recipe.model, recipe.args.model_init_kwargs)
    objective = make_objective(model, recipe.args, row_loss=recipe.row_loss)
    if recipe.lora is not None:
        check_adapter(model, recipe.lora, objective)
    print(describe_run(Inputs(recipe.train, recipe.eval, recipe.protect, objective)))


def check(recipe_path: Path, flags: list[str], old: str | None, new: str | None, report_path: Path | None) -> Report:
    recipe = load_recipe(recipe_path, flags)
    args = recipe.args
    if report_path is not None:
        require_writable(report_path.parent, "--report")
        if report_path.is_dir() or (report_path.exists() and not args.overwrite_output_dir):
            raise InputError(f"{report_path}: already exists. Name a new file, or add --overwrite_output_dir.")
    if new is None and not results_in(Path(args.output_dir)):
        raise InputError(f"{args.output_dir}: no model to judge. Train first, or name one with --new.")
    if recipe.stages:
        if old is not None:
            raise InputError("--old: each stage's bounds are stored in output_dir, and are what is used. Remove it.")
        if not (done := finished_stages(Path(args.output_dir))):
            raise InputError(f"{args.output_dir}: no stage has finished there. Train first.")
        old_model, _, ledger = starting_point(recipe, done)
        protected: dict = {task.name: task for task in ledger.tasks}
        new = new or old_model.name
    else:
        old_model = ModelSource(locate_model(old, Path()) if old else recipe.model, args.model_init_kwargs)
        protected = recipe.protect
    new_model = ModelSource(locate_model(new or args.output_dir, Path()), args.model_init_kwargs, old_model.base)
    objective = make_objective(old_model, args, row_loss=recipe.row_loss)
    objective.compare_with(new_model, old_model.name)
    inputs = Inputs(recipe.train, recipe.eval, protected, objective)
    accelerator = Accelerator(cpu=args.use_cpu, mixed_precision=args.mixed_precision)

    with tempfile.TemporaryDirectory() as folder:
        # One process on each machine writes, and the others there read its files.
        scratch = gather_object([folder])[accelerator.process_index - accelerator.local_process_index]
        old_reader = _reader(old_model, objective, accelerator)
        held_out = Reference(old_reader, inputs, fingerprint(old_reader.model), Path(scratch)).held_out()
        del old_reader
        gc.collect()  # The old model goes before the new one comes.
        report = check_model(_reader(new_model, objective, accelerator), inputs, held_out)
    if accelerator.is_main_process:
        print(report)
        if report_path is not None and report_path.suffix.lower() == ".html":
            report_path.parent.mkdir(parents=True, exist_ok=True)
            report_path.write_text(html.render(report), encoding="utf-8")
        elif report_path is not None:
            report.save(report_path)
    accelerator.end_training()
    return report


def _reader(source: ModelSource, objective: Objective, accelerator: Accelerator) -> Reader:
    model = objective.load(source)
    objective.adapt(model)
    return Reader(model if hasattr(model, "hf_device_map") else model.to(accelerator.device), objective, accelerator)
