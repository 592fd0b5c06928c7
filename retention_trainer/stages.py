"""One run after another, each protecting what those before it learnt."""

import gc
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accelerate.utils import gather_object
from transformers.trainer_utils import get_last_checkpoint

from .errors import InputError, located
from .models import ModelSource, fingerprint
from .objectives.base import Objective
from .objectives.choose import make_objective
from .protection.check import evidence, measure
from .protection.inputs import Inputs
from .protection.ledger import Ledger, finished_stages, fix_bounds, stage_folder
from .protection.outputs import check_output_dir, outdated_results, remove, write_report
from .protection.reference import Reference
from .protection.tasks import Task
from .recipe.load import Recipe
from .recipe.stages import Stage
from .report.continual import add_stage
from .report.results import REPORT_NAME, Report
from .report.verdict import judge_task
from .trainer import RetentionTrainer


class _StageTrainer(RetentionTrainer):
    def run(self, stage: Stage, earlier: Ledger, resume: bool) -> None:
        """Train one stage, and save its model, its report and what it hands on."""
        inputs, folder = self._inputs, Path(self.args.output_dir)
        fix_bounds(inputs.tasks, self._reference, "Old model, newly protected rows")
        self.train(resume)
        self.save_model()
        report = self.check()

        self._objective.mark_learnt()
        with tempfile.TemporaryDirectory() as own:
            scratch = gather_object([own])[self.args.process_index - self.args.local_process_index]
            reference = Reference(self._reader, inputs, fingerprint(self.model), Path(scratch))
            fix_bounds(inputs.learnt, reference, "New model, the rows that it learnt")
            families = defaultdict(list)
            for task, result in zip(inputs.tasks, report.tasks, strict=True):
                families[task.family].append(result)
            for task in inputs.learnt:
                rows, quiet = reference.held_out_request(task).stored or [], self._reader.progress("", 0)
                measured = measure(self._reader, task.eval, rows, self.args.compared_answers, quiet)
                families[task.family].append(judge_task(evidence(task, measured)))
            report.stages = add_stage(earlier.table, stage.name, families)
            ledger = Ledger(inputs.tasks + inputs.learnt, report.stages)
            if self.args.should_save:
                write_report(report, folder)
                ledger.save(folder)
            self.accelerator.wait_for_everyone()


def starting_point(recipe: Recipe, done: int) -> tuple[ModelSource, Objective, Ledger]:
    """Return the model after `done` stages, its objective and what it has to keep."""
    folder = stage_folder(Path(recipe.args.output_dir), done)
    model = ModelSource(str(folder.resolve()) if done else recipe.model, recipe.args.model_init_kwargs)
    objective = make_objective(model, recipe.args, row_loss=recipe.row_loss)
    ledger = Ledger.load(folder, objective) if done else Ledger()
    if ledger.table.stages != [stage.name for stage in recipe.stages[:done]]:
        raise InputError(
            f"{recipe.args.output_dir}: its stages are {', '.join(ledger.table.stages)}, and the recipe does not "
            "begin with them. List them first, by name alone if you like, or choose another output_dir."
        )
    return model, objective, ledger


def _protected(stage: Stage, ledger: Ledger) -> dict[str, object]:
    with located(f'stage "{stage.name}"'):
        inherited = ledger.for_stage(stage.retire, stage.rebaseline)
        taken = {*ledger.table.tasks, *(task.family for task in ledger.tasks)}
        for name in [stage.name, *stage.protect]:
            if name in taken:
                raise InputError(f'the name "{name}" is already that of a task or a stage. Choose another.')
            taken.add(name)
    return {**inherited, **stage.protect}


def stages_done(recipe: Recipe) -> int:
    return 0 if recipe.args.overwrite_output_dir else finished_stages(Path(recipe.args.output_dir))


def rehearse(recipe: Recipe) -> Iterator[tuple[Stage, Inputs]]:
    """Read and check the data of every stage still to train, without the weights."""
    done = stages_done(recipe)
    model, objective, ledger = starting_point(recipe, done)
    for stage in recipe.stages[done:]:
        if stage.target is None:
            raise InputError(
                f'stage "{stage.name}": it has not been trained in output_dir, and has no train. Add one.'
            )
        planned = make_objective(model, stage.args, objective.processor, row_loss=recipe.row_loss)
        planned.continue_from(objective)
        inputs = Inputs(stage.target, None, _protected(stage, ledger), planned, quiet=True)
        yield stage, inputs
        objective, families = planned, [task.family for task in ledger.tasks]
        ledger = Ledger(inputs.tasks + inputs.learnt, replace(ledger.table, tasks=ledger.table.tasks + families))


def train_stages(recipe: Recipe) -> Report:
    args, output_dir = recipe.args, Path(recipe.args.output_dir)
    done = stages_done(recipe)
    folders = [stage_folder(output_dir, number) for number in range(1, len(recipe.stages) + 1)]
    # A stage that was cut off is taken up from its checkpoint, or else begun again.
    is_own = not args.overwrite_output_dir and any(output_dir.glob("stage-*"))
    check_output_dir(args, None, [recipe.model], is_own)
    if not sum(1 for _ in rehearse(recipe)) and (output_dir / REPORT_NAME).exists():
        raise InputError(
            f"{output_dir}: output_dir already holds every stage. Add a stage to the recipe, choose another "
            "output_dir, or set overwrite_output_dir to train them all again."
        )
    outdated = outdated_results(args, None, is_own=False)
    outdated = [path for path in outdated if not (is_own and path.name.startswith("stage-"))]

    for number, (stage, folder) in enumerate(zip(recipe.stages[done:], folders[done:], strict=True), done):
        model, _, ledger = starting_point(recipe, number)
        stage.args.output_dir, stage.args.overwrite_output_dir = str(folder), True
        trainer = _StageTrainer(
            model=model,
            args=stage.args,
            train_dataset=stage.target,
            eval_dataset=stage.eval,
            protected_datasets=_protected(stage, ledger),
            peft_config=None if number else recipe.lora,
            row_loss=recipe.row_loss,
        )
        if args.process_index == 0:
            print(f"Stage {number + 1} of {len(folders)}: {stage.name!r}", flush=True)
        if not is_own:
            while outdated:
                remove(outdated.pop())
        resume = is_own and folder.is_dir() and get_last_checkpoint(folder) is not None
        trainer.run(stage, ledger, resume)
        del trainer, ledger
        gc.collect()  # One stage's model goes before the next one's comes.

    if args.should_save:
        for path in outdated:
            remove(path)
        _publish(folders[-1], output_dir)
    return Report.load(folders[-1] / REPORT_NAME)


def _publish(stage: Path, output_dir: Path) -> None:
    """Copy the last stage's model to where a run's model is looked for, and then its report."""
    for path in stage.iterdir():
        keeps_users_card = path.name == "README.md" and (output_dir / path.name).exists()
        if path.is_file() and path.name != REPORT_NAME and not keeps_users_card:
            shutil.copy(path, output_dir)
    write_report(Report.load(stage / REPORT_NAME), output_dir)


def stored_tasks(recipe: Recipe) -> tuple[ModelSource, list[Task]]:
    """Return the last finished stage's model, and the tasks that it handed on."""
    if not (done := finished_stages(Path(recipe.args.output_dir))):
        raise InputError(f"{recipe.args.output_dir}: no stage has finished there. Train first.")
    model, _, ledger = starting_point(recipe, done)
    return model, ledger.tasks
