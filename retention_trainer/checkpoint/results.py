"""Putting a model and its report into a folder, and taking them out again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainingArguments

from ..report import html
from ..report.card import CARD_NAME, add_to_model_card, has_report, remove_from_model_card
from ..report.results import REPORT_NAME, Results
from .contents import FOLDER_NAME, MODEL_FILES, PAGE_NAME, REPORT_FILES, named_in
from .folders import checkpoints_in
from .record import FileRecord, delete_under


def write_report(report: Results, folder: Path) -> None:
    with writing(folder) as draft:
        draft_report(report, draft)
    add_to_card(report, folder)


def draft_report(report: Results, draft: Path) -> None:
    report.save(draft / REPORT_NAME)
    (draft / PAGE_NAME).write_text(html.render(report), encoding="utf-8")


def add_to_card(report: Results, folder: Path) -> None:
    if _may_edit(card := folder / CARD_NAME):
        with FileRecord(folder).editing(card) as copy:
            add_to_model_card(copy, report)


def _may_edit(card: Path) -> bool:
    return not card.is_symlink() and not card.is_dir()  # A link may lead to another model's card.


def model_files(folder: Path) -> set[Path]:
    """Return the files of the model in `folder`. Checkpoints, reports and a stage's tasks are no part of it."""
    record, others = FileRecord(folder), {*REPORT_FILES, FOLDER_NAME, *(path.name for path in checkpoints_in(folder))}
    written = (folder / name for name in record.files if name.partition("/")[0] not in others)
    return {*filter(record.owns, written), *named_in(folder, MODEL_FILES)}


def has_users_card(folder: Path) -> bool:
    return FileRecord(folder).is_users(folder / CARD_NAME)


@contextmanager
def writing(folder: Path, checkpoint: Path | None = None) -> Iterator[Path]:
    """Yield a folder to write in. Its files then move to `folder`, or to a checkpoint there, as the run's own."""
    destination = checkpoint or folder
    with FileRecord(folder).drafting(destination) as draft:
        yield draft
        record = FileRecord(folder)
        if record.is_users(destination / CARD_NAME):
            (draft / CARD_NAME).unlink(missing_ok=True)
        if named_in(draft, MODEL_FILES):  # Files left from an earlier model would be loaded with this one.
            earlier = named_in(destination, MODEL_FILES)
            record.remove(path for path in earlier if not (draft / path.relative_to(destination)).exists())
        record.publish(draft, destination)


@contextmanager
def writing_beside_card(folder: Path) -> Iterator[Path]:
    """As `writing`, with the run's model card copied in first, since PEFT and Transformers add to an existing one."""
    with writing(folder) as draft:
        if FileRecord(folder).owns(folder / CARD_NAME):
            shutil.copy(folder / CARD_NAME, draft)
        yield draft


@contextmanager
def with_output_dir(args: TrainingArguments, folder: str) -> Iterator[None]:
    """Redirect a method of `Trainer` that takes its folder from `args`."""
    args.output_dir, output_dir = folder, args.output_dir
    try:
        yield
    finally:
        args.output_dir = output_dir


def remove_report(folder: Path) -> None:
    record = FileRecord(folder)
    record.remove(named_in(folder, REPORT_FILES))
    if _may_edit(card := folder / CARD_NAME) and has_report(card):
        with record.editing(card) as copy:
            remove_from_model_card(copy)


def remove_results(folder: Path, with_stages: bool) -> None:
    """Remove all that runs wrote in `folder`."""
    stages = [stage.folder for stage in FileRecord(folder).stages() if stage.files] if with_stages else []
    for one in [folder, *stages]:
        remove_report(one)
        record = FileRecord(one)
        record.remove(record.owned())
    for stage in stages:
        if list(stage.iterdir()) == [record_path := FileRecord(stage).path]:
            delete_under(folder, record_path)
