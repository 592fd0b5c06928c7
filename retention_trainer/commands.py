"""What the `train` and `check` commands do."""

import gc
import tempfile
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import gather_object

from .errors import InputError
from .models import ModelSource, fingerprint
from .objectives.causal_lm import CausalLM
from .protection.check import check as check_model
from .protection.inputs import Inputs
from .protection.outputs import check_output_dir, require_writable, results_in
from .protection.passes import Reader
from .protection.reference import Reference
from .recipe.load import load_recipe, locate_model
from .report.results import Report
from .trainer import RetentionTrainer


def train(recipe_path: Path, flags: list[str]) -> Report:
    recipe = load_recipe(recipe_path, flags)
    args = recipe.args
    check_output_dir(args, args.resume_from_checkpoint, [recipe.model])
    trainer = RetentionTrainer(
        model=recipe.model,
        args=args,
        train_dataset=recipe.train,
        eval_dataset=recipe.eval,
        protected_datasets=recipe.protect,
        peft_config=recipe.lora,
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
    report = trainer.check()
    if args.process_index == 0:
        print(report)
        print(f"The model and retention.json are in {args.output_dir}")
    trainer.accelerator.end_training()
    return report


def check(recipe_path: Path, flags: list[str], old: str | None, new: str | None, report_path: Path | None) -> Report:
    recipe = load_recipe(recipe_path, flags)
    args = recipe.args
    if report_path is not None:
        require_writable(report_path.parent, "--report")
        if report_path.is_dir() or (report_path.exists() and not args.overwrite_output_dir):
            raise InputError(f"{report_path}: already exists. Name a new file, or add --overwrite_output_dir.")
    if new is None and not results_in(Path(args.output_dir)):
        raise InputError(f"{args.output_dir}: no model to judge. Train first, or name one with --new.")
    old_model = ModelSource(locate_model(old, Path()) if old else recipe.model, args.model_init_kwargs)
    new_model = ModelSource(locate_model(new or args.output_dir, Path()), args.model_init_kwargs)
    tokenizer, new_tokenizer = old_model.tokenizer(), new_model.tokenizer()
    if tokenizer and new_tokenizer and not tokenizer.get_vocab().items() <= new_tokenizer.get_vocab().items():
        raise InputError(
            f"{new_model.name}: its tokenizer is not that of {old_model.name}, so their losses cannot be compared. "
            "Name the model that it was trained from with --old."
        )
    objective = CausalLM(tokenizer, old_model.config, args)
    inputs = Inputs(recipe.train, recipe.eval, recipe.protect, objective)
    accelerator = Accelerator(cpu=args.use_cpu, mixed_precision=args.mixed_precision)

    def reader(source: ModelSource) -> Reader:
        model = source.load()
        return Reader(
            model if hasattr(model, "hf_device_map") else model.to(accelerator.device), objective, accelerator
        )

    with tempfile.TemporaryDirectory() as folder:
        # One process on each machine writes, and the others there read its files.
        scratch = gather_object([folder])[accelerator.process_index - accelerator.local_process_index]
        old_reader = reader(old_model)
        held_out = Reference(old_reader, inputs, fingerprint(old_reader.model), Path(scratch)).held_out()
        del old_reader
        gc.collect()  # The old model goes before the new one comes.
        report = check_model(reader(new_model), inputs, held_out)
    if accelerator.is_main_process:
        print(report)
        if report_path is not None:
            report.save(report_path)
    accelerator.end_training()
    return report
