"""A run of stages in its `output_dir`: what may be replaced there, and where the last model goes."""

import shutil
from pathlib import Path

from ..checkpoint.contents import FOLDER_NAME, STAGE_FILES, named_in
from ..checkpoint.folders import checkpoints_in, is_complete, step_of
from ..checkpoint.record import FileRecord
from ..checkpoint.refusals import check_output_dir, refuse_to_lose_inputs, refuse_users_files, users_files_in_the_way
from ..checkpoint.results import model_files, remove_results, write_report, writing
from ..errors import InputError
from ..evaluation.report import Report
from ..recipe import Recipe
from ..report.results import REPORT_NAME
from .stage_state import stage_folder


def check_folders(recipe: Recipe, done: int) -> None:
    """Refuse a run that would lose something, in `output_dir` or in the folder of a stage still to train."""
    args, output_dir, inputs = recipe.args, Path(recipe.args.output_dir), recipe.input_files()
    records = {record.folder: record for record in FileRecord(output_dir).stages()}
    folders = [stage_folder(output_dir, number) for number in range(1, len(recipe.stages) + 1)]
    cut_off, goes_on = stage_folder(output_dir, done + 1), not args.overwrite_output_dir
    begun = {folder for folder, record in records.items() if record.owned()}
    later = begun - {stage_folder(output_dir, number) for number in range(1, done + 2)}
    if goes_on and (later or (cut_off in begun and (cut_off / REPORT_NAME).exists())):
        raise InputError(
            f"{output_dir}: output_dir holds a model whose stage has no {FOLDER_NAME} folder, and so cannot go on. "
            "Put that folder back, choose another output_dir, or set overwrite_output_dir to train every stage again."
        )
    check_output_dir(args, None, inputs, is_own=goes_on and bool(done or not FileRecord(output_dir).owned()))

    foreign = [folder for folder in folders[done:] if folder.is_symlink() or folder.is_file()]
    for stage, folder in zip(recipe.stages[done:], folders[done:], strict=True):
        if folder in records:
            resumed_at = max(map(step_of, filter(is_complete, checkpoints_in(folder))), default=0) if goes_on else 0
            foreign += users_files_in_the_way(records[folder], stage.args, resumed_at)
    for folder in set(output_dir.glob("stage-*")) - {stage_folder(output_dir, n) for n in range(1, done + 1)}:
        # Stage files in such a folder would be taken for a finished stage.
        if folder.name.removeprefix("stage-").isdigit():
            handed_on = named_in(folder, STAGE_FILES)
            foreign += [path for path in handed_on if folder not in records or not records[folder].owns(path)]
    refuse_to_lose_inputs(inputs, foreign, f"{output_dir}: output_dir")
    refuse_users_files(output_dir, foreign)


def publish(stage: Path, output_dir: Path) -> None:
    """Copy the last stage's model to where a run's model is looked for, and then its report."""
    remove_results(output_dir, with_stages=False)
    with writing(output_dir) as draft:
        for path in model_files(stage):
            (copy := draft / path.relative_to(stage)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    write_report(Report.load(stage / REPORT_NAME), output_dir)
