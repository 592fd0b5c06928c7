"""Judging one saved model against another, on a recipe's held-out rows."""

import gc
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from .checkpoint.encoding import is_legacy_run
from .checkpoint.folders import step_of
from .checkpoint.results import writing
from .config import RetentionConfig, benchmark_settings
from .errors import InputError
from .evaluation.evaluate import Evaluator
from .evaluation.report import Report
from .evaluation.shipping import Shipment
from .modeling.distributed import require_unsharded
from .modeling.loading import ModelSource, locate_model
from .modeling.saved_weights import last_checkpoint, progress_of
from .modeling.weights import fingerprint, keep_trainable
from .objectives.adapters import warn_of_adapter
from .objectives.base import Objective
from .objectives.registry import make_objective
from .objectives.rows import ScoredRow
from .recipe import Recipe, default_protection, old_model_of
from .reference.scorer import Scorer
from .reference.scores import Reference
from .report.tables import number
from .stages.continuation import starting_point
from .stages.stage_state import FOLDER_NAME, finished_stages
from .tasks.inputs import Inputs
from .tasks.task import Task
from .text import printable


def check(
    old: str | os.PathLike[str] | None,
    new: str | os.PathLike[str],
    *,
    protected_datasets: Mapping[str, Any] | None = None,
    benchmarks: Mapping[str, Any] | None = None,
    args: RetentionConfig | None = None,
) -> Report:
    """Find what a fine-tuned model forgot, however it was trained. Nothing is written.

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
    args = args or RetentionConfig()
    model = old_model_of(None if old is None else str(old), str(new), args)
    protect = dict(protected_datasets or default_protection(model, args))
    recipe = Recipe(model, None, None, protect, [], None, None, args, benchmarks=benchmark_settings(benchmarks))
    comparison = Comparison(recipe, None, str(new))
    return comparison.judge(comparison.new)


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


class Comparison:
    """Two saved models, `old` and `new`, and the data to judge them on. Both default to the recipe's.

    The constructor checks the models and the data, and loads no weights.
    """

    def __init__(self, recipe: Recipe, old: str | None, new: str | None) -> None:
        args = recipe.args
        require_unsharded(args, "a check of saved models")
        if new is None:
            _require_a_model(Path(args.output_dir))
        progress = None
        if recipe.stages:
            if old is not None:
                raise InputError(
                    "--old: each stage's bounds are stored in output_dir, and are what is used. Remove it."
                )
            if not (done := finished_stages(Path(args.output_dir))):
                raise InputError(f"{args.output_dir}: no stage has finished there. Train first.")
            self.old, _, state = starting_point(recipe, done)
            protected: dict = {task.name: task for task in state.tasks}
            progress = f"at stage {done} of {len(recipe.stages)}" if done < len(recipe.stages) and not new else None
            new = new or self.old.name
        else:
            self.old = ModelSource(locate_model(old, Path()) if old else recipe.model, args.model_init_kwargs)
            protected = recipe.protect
        self.new = ModelSource(locate_model(new or args.output_dir, Path()), args.model_init_kwargs, self.old.base)
        # Use the encoding version that trained the model. Another could hold out rows that it was trained on.
        is_legacy = is_legacy_run(Path(self.new.name))
        self.objective = make_objective(self.old, args, row_loss=recipe.row_loss, legacy_encoding=is_legacy)
        self.objective.compare_with(self.new, self.old.name)
        self.inputs = Inputs(recipe.train, recipe.eval, protected, self.objective, will_train=False)
        if progress := progress or progress_of(Path(self.new.name)):
            self.inputs.warnings.warn(f"the run that trains this model is unfinished, {progress}.")
        self.evaluator = Evaluator(self.inputs, recipe.benchmarks)
        if recipe.stages:
            self.evaluator.benchmarks.take_over(Path(self.old.name) / FOLDER_NAME)
        self.shipment = Shipment(self.inputs, self.old, self.new)
        self.accelerator = Accelerator(cpu=args.use_cpu, mixed_precision=args.mixed_precision)

    def merged(self, folder: Path) -> ModelSource:
        """Save the new model, an adapter, merged into the weights under it."""
        if self.accelerator.is_main_process:
            model = self._load(self.new).merge_and_unload()
            with writing(folder) as draft:  # A failure then leaves the folder empty.
                self.objective.save(model, draft)
                model.save_pretrained(draft)
                if (processor := self.new.processor(self.objective.processor_class)) is not None:
                    self.objective.adapt_processor(processor)
                    processor.save_pretrained(draft)
        self.accelerator.wait_for_everyone()
        return ModelSource(str(folder.absolute()), self.objective.args.model_init_kwargs)

    def judge(self, new: ModelSource) -> Report:
        shipment = self.shipment if new is self.new else Shipment(self.inputs, self.old, new)
        with tempfile.TemporaryDirectory() as folder:
            # One process on each machine writes, and the others there read its files.
            scratch = gather_object([folder])[self.accelerator.process_index - self.accelerator.local_process_index]
            slow = [] if shipment.has_other_rows else [task for task in self.inputs.tasks if task.own_answers]
            if len(slow) > 1:
                self._preview(slow[0], shipment, Path(scratch))
            old_scorer = self._scorer(self.old, self.objective)
            reference = Reference(old_scorer, self.inputs, fingerprint(old_scorer.model), Path(scratch))
            held_out = shipment.held_out(reference.held_out(), old_scorer)
            self.evaluator.benchmarks.run_old(reference, as_shipped=not shipment.answers_alike)
            del old_scorer, reference
            gc.collect()  # Free the old model before the new one loads.
            scorer = self._scorer(shipment.source, shipment.objective)
            shipment.adapt(scorer.model)
            warn_of_adapter(scorer.model, self.objective, self.inputs.warnings)
            with shipment.running():
                for task, rows in zip(self.inputs.tasks, held_out.tasks, strict=True):
                    if any(task is one for one in slow[1:]):
                        self._show(task, rows, scorer)
                report = self.evaluator.report(scorer, held_out, differences=shipment.differences)
        return replace(report, loaded=[*self.old.notes, *self.new.notes])

    def _preview(self, task: Task, shipment: Shipment, scratch: Path) -> None:
        """Show one task's finding before the old model answers all the others. One model is loaded at a time."""
        scorer = self._scorer(self.old, self.objective)
        reference = Reference(scorer, self.inputs, fingerprint(scorer.model), scratch)
        (rows,) = reference.scores([reference.held_out_request(task)], "Old model, the first task")
        del scorer, reference
        gc.collect()
        with shipment.running():
            self._show(task, rows, self._scorer(shipment.source, shipment.objective))
        gc.collect()

    def _show(self, task: Task, rows: Sequence[ScoredRow], scorer: Scorer) -> None:
        (result,) = self.evaluator.results(scorer, [task], [rows], writes=False)
        if self.accelerator.is_main_process and result.flips:
            flips = f"{result.flips.flipped} of {result.flips.rows} answers flipped"
            print(printable(f"So far, {task.name}: {flips}, and the KL is {number(result.kl)}."), file=sys.stderr)

    def _load(self, source: ModelSource) -> Any:
        model = self.objective.load(source)
        self.objective.adapt(model)
        keep_trainable(model)  # So that 4-bit weights compute exactly as they did in training.
        return model

    def _scorer(self, source: ModelSource, objective: Objective) -> Scorer:
        model = self._load(source)
        placed = model if hasattr(model, "hf_device_map") else model.to(self.accelerator.device)
        return Scorer(placed, objective, self.accelerator)
