"""One run after another, each protecting what those before it learnt."""

import gc
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import TrainerCallback

from ..callbacks import RunCallback
from ..checkpoint import hub
from ..checkpoint.lock import FolderLock, shared_refusal
from ..checkpoint.results import add_to_card, draft_report, remove_results, writing
from ..checkpoint.scratch import shared_temporary_folder
from ..config import RetentionConfig
from ..errors import InputError, located
from ..evaluation.report import Report
from ..modeling.distributed import require_unsharded
from ..modeling.weights import fingerprint
from ..recipe import Recipe, Stage
from ..reference.scores import Reference
from ..report.results import REPORT_NAME, TaskResult
from ..run import Run, RunData
from ..run_warnings import RunWarnings
from ..tasks.task import Task
from ..trainer import RetentionTrainer
from ..workflow import announce_saved, saying_where, trainer_arguments
from .continuation import stages_done, starting_point
from .folders import check_folders, publish
from .stage_state import FOLDER_NAME, StageState, freeze_scores, stage_folder
from .table import Reading, stage_table

_OLD_ROWS = "Old model, newly protected rows"


class _FreezeScores(RunCallback):
    """Scores every protected row for the later stages before training, unless that can wait until after it."""

    def __init__(self, run: Run) -> None:
        self.run, self.has_waited = run, False

    def on_old_model(self, reference: Reference) -> None:
        self.has_waited = self.run.can_wait(reference)
        if not self.has_waited:
            freeze_scores(self.run.inputs.tasks, reference, _OLD_ROWS)


def _train_stage(trainer: RetentionTrainer, stage: Stage, earlier: StageState, whole_run: RetentionConfig) -> None:
    """Train one stage, and save its model, its report and the tasks that later stages protect."""
    run, folder, output_dir = trainer._run, Path(stage.args.output_dir), Path(whole_run.output_dir)
    starts_over = whole_run.overwrite_output_dir and folder == stage_folder(output_dir, 1)
    trainer._output.on_replace = partial(remove_results, output_dir, with_stages=starts_over)
    if done := len(earlier.readings):
        run.evaluator.benchmarks.take_over(stage_folder(output_dir, done) / FOLDER_NAME)
    trainer.add_callback(freezing := _FreezeScores(run))
    trainer.train(not whole_run.overwrite_output_dir)
    if (step := trainer._protection.step) and step.gives_up:
        raise InputError(
            f'stage "{stage.name}": forgetting_patience has stopped it, so it is not finished. Do as the warning '
            "says, or remove that setting."
        )
    trainer.save_model(_internal_call=True)
    with saying_where(stage.args):
        if freezing.has_waited:
            with run.reference(trainer.model, has_trained=True) as reference:
                freeze_scores(run.inputs.tasks, reference, _OLD_ROWS)
                run.held_out(reference, reviews=False)
        _hand_on(trainer, stage, earlier, whole_run)
        announce_saved(trainer)


def _hand_on(trainer: RetentionTrainer, stage: Stage, earlier: StageState, whole_run: RetentionConfig) -> None:
    """Judge the stage's model, score what it has learnt, and write its report together with the stage's state."""
    run, inputs, scorer, folder = trainer._run, trainer._inputs, trainer._scorer, Path(stage.args.output_dir)
    report = trainer._report()
    readings = _readings(inputs.tasks, [result for result in report.tasks if not result.is_benchmark])
    run.objective.mark_learnt()
    with shared_temporary_folder(stage.args) as scratch:  # No other run could use this model's scores.
        reference = Reference(scorer, inputs, fingerprint(scorer.model), scratch)
        freeze_scores(inputs.learnt, reference, "New model, the rows that it learnt")
        scores = [reference.held_out_request(task).stored or [] for task in inputs.learnt]
        readings += _readings(inputs.learnt, run.evaluator.results(scorer, inputs.learnt, scores))
        state = StageState(
            inputs.tasks + inputs.learnt,
            earlier.readings | {stage.name: readings},
            stage.args.max_new_tokens,
            whole_run.generation_kwargs or None,
        )
        report = replace(report, stages=stage_table(state.readings))
        if stage.args.should_save:
            # Write both together: a later run takes a report with no stage state for a state that was deleted.
            with writing(folder) as draft:
                draft_report(report, draft)
                state.save(draft)
                run.evaluator.benchmarks.hand_on(draft / FOLDER_NAME)
            add_to_card(report, folder)
        trainer.accelerator.wait_for_everyone()


def _readings(tasks: list[Task], results: list[TaskResult]) -> list[Reading]:
    """Return a reading for each task, but for those whose rows are counted in their `whole`."""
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


def rehearse(recipe: Recipe) -> Iterator[tuple[Stage, Run]]:
    """Read and check the data of every stage still to train, without the weights."""
    done = stages_done(recipe)
    model, objective, state = starting_point(recipe, done)
    for stage in recipe.stages[done:]:
        if stage.target is None:
            raise InputError(
                f'stage "{stage.name}": it has not been trained in output_dir, and has no train. Add one.'
            )
        data = RunData(stage.target, None, _protected(stage, state), recipe.benchmarks)
        lora, processor = None if done else recipe.lora, objective.processor
        run = Run(
            model, stage.args, data, processor=processor, row_loss=recipe.row_loss, peft_config=lora, earlier=objective
        )
        yield stage, run
        tasks = run.inputs.tasks + run.inputs.learnt
        unread = [Reading(task.family, task.name, None, 0, None, 0) for task in tasks]
        objective, state = run.objective, replace(state, tasks=tasks, readings=state.readings | {stage.name: unread})


def train_stages(recipe: Recipe, callbacks: list[TrainerCallback]) -> Report:
    require_unsharded(recipe.args, "stages")
    with FolderLock("output_dir", recipe.args.should_save).together(Path(recipe.args.output_dir)):
        return _train_stages(recipe, callbacks)


def _train_stages(recipe: Recipe, callbacks: list[TrainerCallback]) -> Report:
    args, output_dir, done = recipe.args, Path(recipe.args.output_dir), stages_done(recipe)
    folders = [stage_folder(output_dir, number) for number in range(1, len(recipe.stages) + 1)]
    last = recipe.stages[-1].args
    uploads: list[tuple[Stage, Future]] = []
    with shared_refusal():
        if args.should_save:
            check_folders(recipe, done)
        if not sum(1 for _ in rehearse(recipe)) and (output_dir / REPORT_NAME).exists() and not last.push_to_hub:
            raise InputError(
                f"{output_dir}: output_dir already holds every stage. Add a stage to the recipe, choose another "
                "output_dir, or set overwrite_output_dir to train them all again."
            )

    for number, stage in enumerate(recipe.stages[done:], done):
        model, _, state = starting_point(recipe, number)
        arguments = trainer_arguments(
            recipe, model=model, args=stage.args, peft_config=None if number else recipe.lora
        )
        arguments.update(
            train_dataset=stage.target, eval_dataset=stage.eval, protected_datasets=_protected(stage, state)
        )
        trainer = RetentionTrainer(**arguments, callbacks=callbacks)
        if args.process_index == 0:
            print(f"Stage {number + 1} of {len(folders)}: {stage.name!r}", flush=True)
        _train_stage(trainer, stage, state, args)
        # In the background, since the other processes would wait for it in the next stage's first collective.
        if stage.args.push_to_hub and (upload := trainer._upload(f"End of stage {stage.name}", blocking=False)):
            uploads.append((stage, upload))
        del trainer, state
        gc.collect()  # Free this stage's model before the next one loads.

    if args.should_save:
        publish(folders[-1], output_dir)
    with saying_where(args), hub.advising_retry(args):
        for stage, upload in uploads:
            if stage.args is last:
                upload.result()
            elif error := upload.exception():
                RunWarnings(True).say(f'stage "{stage.name}" was not pushed ({error}).')
        if last.push_to_hub and done >= len(folders):
            hub.upload_finished(last)
    return Report.load(folders[-1] / REPORT_NAME)
