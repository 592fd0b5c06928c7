"""One run after another, each protecting what those before it learnt."""

import gc
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from accelerate.utils import gather_object
from transformers import TrainerCallback

from ..checkpoint.encoding import resumes_legacy_run
from ..checkpoint.lock import FolderLock, shared_refusal
from ..checkpoint.results import add_to_card, draft_report, remove_results, writing
from ..config import RetentionConfig
from ..errors import InputError, located
from ..evaluation.evaluate import Evaluator
from ..evaluation.report import Report
from ..modeling.distributed import require_unsharded
from ..modeling.weights import fingerprint
from ..objectives.adapters import check_adapter
from ..objectives.registry import make_objective
from ..recipe import Recipe, Stage
from ..reference.scores import Reference
from ..report.results import REPORT_NAME, TaskResult
from ..tasks.inputs import Inputs
from ..tasks.task import Task
from ..trainer import RetentionTrainer
from .continuation import stages_done, starting_point
from .folders import check_folders, publish
from .head import fit_all_classes, fit_new_classes, warn_of_classes_without_rows
from .stage_state import FOLDER_NAME, StageState, freeze_scores, stage_folder
from .table import Reading, stage_table


class _StageTrainer(RetentionTrainer):
    def _prepare_run(self, checkpoint: Path | None) -> None:
        super()._prepare_run(checkpoint)
        if self.args.method_class.fits_head:
            warn_of_classes_without_rows(self._scorer, self._inputs, self._inputs.learnt)
            if checkpoint is None:
                fit_new_classes(self._scorer, self._inputs)

    def run(self, stage: Stage, earlier: StageState, whole_run: RetentionConfig) -> None:
        """Train one stage, and save its model, its report and the tasks that later stages protect."""
        inputs, folder, output_dir = self._inputs, Path(self.args.output_dir), Path(whole_run.output_dir)
        starts_over = whole_run.overwrite_output_dir and folder == stage_folder(output_dir, 1)
        self._output.on_replace = partial(remove_results, output_dir, with_stages=starts_over)
        if done := len(earlier.readings):
            self._evaluator.benchmarks.take_over(stage_folder(output_dir, done) / FOLDER_NAME)
        reference = self._run.reference(self._scorer)
        freeze_scores(inputs.digested_tasks, reference, "Old model, newly protected rows")
        self.train(not whole_run.overwrite_output_dir)
        if self._run.step and self._run.step.gives_up:
            raise InputError(
                f'stage "{stage.name}": forgetting_patience has stopped it, so it is not finished. Do as the warning '
                "says, or remove that setting."
            )
        if self.args.method_class.fits_head:
            fit_all_classes(self._scorer, inputs, inputs.learnt)
        for task, method_state in zip(inputs.tasks, self._run.task_states(), strict=True):
            task.method_state = method_state
        self.save_model(_internal_call=True)
        report = self._report()
        protected = [result for result in report.tasks if not result.is_benchmark]
        readings = _readings(inputs.tasks, protected)

        self._objective.mark_learnt()
        with tempfile.TemporaryDirectory() as own:
            scratch = gather_object([own])[self.args.process_index - self.args.local_process_index]
            reference = Reference(self._scorer, inputs, fingerprint(self.model), Path(scratch))
            freeze_scores(inputs.learnt, reference, "New model, the rows that it learnt")
            scores = [reference.held_out_request(task).stored or [] for task in inputs.learnt]
            results = self._evaluator.results(self._scorer, inputs.learnt, scores)
            readings += _readings(inputs.learnt, results)
            state = StageState(
                inputs.tasks + inputs.learnt,
                earlier.readings | {stage.name: readings},
                self.args.max_new_tokens,
                whole_run.generation_kwargs or None,
            )
            report = replace(report, stages=stage_table(state.readings))
            if self.args.should_save:
                # Write both together: a later run takes a report with no stage state for a state that was deleted.
                with writing(folder) as draft:
                    draft_report(report, draft)
                    state.save(draft)
                    self._evaluator.benchmarks.hand_on(draft / FOLDER_NAME)
                add_to_card(report, folder)
            self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._upload(f"End of stage {stage.name}")


def _readings(tasks: list[Task], results: list[TaskResult]) -> list[Reading]:
    """The rows of a task that has a `whole` are counted there."""
    return [Reading.of(task.family, result) for task, result in zip(tasks, results, strict=True) if not task.whole]


def _protected(stage: Stage, state: StageState) -> dict[str, object]:
    with located(f'stage "{stage.name}"'):
        inherited = state.for_stage(stage.retire, stage.rebaseline)
        taken = state.families
        for name in [stage.name, *stage.protect]:
            if name in taken:
                raise InputError(f'the name "{name}" is already that of a task or a stage. Choose another.')
            taken.add(name)
    return {**inherited, **stage.protect}


def rehearse(recipe: Recipe) -> Iterator[tuple[Stage, Evaluator]]:
    """Read and check the data of every stage still to train, without the weights."""
    done = stages_done(recipe)
    model, objective, state = starting_point(recipe, done)
    for number, stage in enumerate(recipe.stages[done:], done):
        if stage.target is None:
            raise InputError(
                f'stage "{stage.name}": it has not been trained in output_dir, and has no train. Add one.'
            )
        is_legacy = resumes_legacy_run(stage.args)
        planned = make_objective(
            model, stage.args, objective.processor, row_loss=recipe.row_loss, legacy_encoding=is_legacy
        )
        planned.continue_from(objective)
        if number == 0:
            check_adapter(model, recipe.lora, planned)
        inputs = Inputs(stage.target, None, _protected(stage, state), planned, quiet=True)
        yield stage, Evaluator(inputs, recipe.benchmarks)  # Building one raises if a metric or a check is broken.
        tasks = inputs.tasks + inputs.learnt
        unread = [Reading(task.family, task.name, None, 0, None, 0) for task in tasks]
        objective, state = planned, replace(state, tasks=tasks, readings=state.readings | {stage.name: unread})


def train_stages(recipe: Recipe, callbacks: list[TrainerCallback]) -> Report:
    require_unsharded(recipe.args, "stages")
    with FolderLock("output_dir", recipe.args.should_save).together(Path(recipe.args.output_dir)):
        return _train_stages(recipe, callbacks)


def _train_stages(recipe: Recipe, callbacks: list[TrainerCallback]) -> Report:
    args, output_dir, done = recipe.args, Path(recipe.args.output_dir), stages_done(recipe)
    folders = [stage_folder(output_dir, number) for number in range(1, len(recipe.stages) + 1)]
    with shared_refusal():
        if args.should_save:
            check_folders(recipe, done)
        if not sum(1 for _ in rehearse(recipe)) and (output_dir / REPORT_NAME).exists():
            raise InputError(
                f"{output_dir}: output_dir already holds every stage. Add a stage to the recipe, choose another "
                "output_dir, or set overwrite_output_dir to train them all again."
            )

    for number, stage in enumerate(recipe.stages[done:], done):
        model, _, state = starting_point(recipe, number)
        trainer = _StageTrainer(
            model=model,
            args=stage.args,
            train_dataset=stage.target,
            eval_dataset=stage.eval,
            protected_datasets=_protected(stage, state),
            benchmarks=recipe.benchmarks,
            peft_config=None if number else recipe.lora,
            row_loss=recipe.row_loss,
            callbacks=callbacks,
        )
        if args.process_index == 0:
            print(f"Stage {number + 1} of {len(folders)}: {stage.name!r}", flush=True)
        trainer.run(stage, state, args)
        del trainer, state
        gc.collect()  # Free this stage's model before the next one loads.

    if args.should_save:
        publish(folders[-1], output_dir)
    return Report.load(folders[-1] / REPORT_NAME)
