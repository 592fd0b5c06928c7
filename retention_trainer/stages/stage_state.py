"""What a finished stage hands on: every protected task, with its rows and the scores that it is held to."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..checkpoint.contents import FOLDER_NAME, INDEX_NAME, ROWS_NAME
from ..errors import InputError, require_format, suggest
from ..migrations import class_counts, migrate_task
from ..objectives.rows import Row, ScoredRow
from ..reference import cache
from ..reference.batches import BUNDLED_ROWS, chunks
from ..reference.cache import ScoredRows
from ..reference.requests import Request
from ..reference.scores import Reference
from ..tasks.task import ROLES, Item, Task
from .table import Reading

FORMAT_VERSION = 1
#: The fields of a task that hold rows, with their keys in `tasks.json`. The last is optional.
_ROW_FIELDS = {"replay": "repair", "validation": "watch", "held_out": "eval", "whole_answers": "whole_answers"}
#: What is stored of an item besides its row. The fields after `tools` are optional.
_ITEM_FIELDS = ("input_key", "row_key", "group", "question", "tools", "given_answer", "text_key")


def stage_folder(output_dir: Path, number: int) -> Path:
    return output_dir / f"stage-{number}"


def finished_stages(output_dir: Path) -> int:
    """Return the number of the last stage that has saved its state. The folders before it are not needed."""
    indexes = output_dir.glob(f"stage-*/{FOLDER_NAME}/{INDEX_NAME}")
    numbers = (path.parents[1].name.removeprefix("stage-") for path in indexes)
    return max((int(number) for number in numbers if number.isdigit()), default=0)


def freeze_scores(tasks: list[Task], reference: Reference, description: str) -> None:
    """Score all the tasks' rows that have no scores yet, and keep the scores with the rows."""
    classifier = reference.inputs.objective.classifier
    requests = [
        request
        for task in tasks
        for request in (
            Request(task.replay, task.own_answers, distributions=True),
            Request(task.validation, task.own_answers, distributions=True),
            reference.held_out_request(task),
        )
    ]
    scores = reference.scores(requests, description)
    for task, items in zip(tasks, reference.whole_answers(tasks, scores[2::3]), strict=True):
        task.whole_answers = items
    for request, rows in zip(requests, scores, strict=True):
        for item, row in zip(request.items, rows, strict=True):
            item.row = replace(row, class_count=classifier.classes_of_its_time(row)) if classifier else row


@dataclass
class StageState:
    tasks: list[Task] = field(default_factory=list)
    #: By the stage's name, each task's loss and metric after that stage.
    readings: dict[str, list[Reading]] = field(default_factory=dict)
    #: What the stored answers were written with, unless a stage has `generation_kwargs` of its own.
    max_new_tokens: int | None = None
    generation_kwargs: dict[str, Any] | None = None

    @property
    def families(self) -> set[str]:
        """Every task name that a stage has used, before any `split_by`. Retired tasks count too."""
        return {reading.family for stage in self.readings.values() for reading in stage}

    def named(self, names: list[str], key: str) -> list[Task]:
        """Return the tasks with these names, or split from them."""
        known = {name: None for task in self.tasks for name in (task.family, task.name)}
        for name in names:
            if name not in known:
                fix = suggest(name, known) if known else "Remove it."
                raise InputError(f'{key} names "{name}", which no earlier stage protects. {fix}')
        return [task for task in self.tasks if task.family in names or task.name in names]

    def for_stage(self, retire: list[str], rebaseline: list[str]) -> dict[str, Task]:
        """Return the tasks that a stage inherits. Those in `rebaseline` come without scores, to be scored anew."""
        tasks = {task.name: task for task in self.tasks}
        for task in self.named(rebaseline, "rebaseline"):
            roles: dict[str, Any] = {role: list(map(_unscored, getattr(task, role))) for role in ROLES}
            tasks[task.name] = replace(task, **roles, whole_answers=[])
        for task in self.named(retire, "retire"):
            del tasks[task.name]
        return tasks

    def save(self, stage: Path) -> None:
        (folder := stage / FOLDER_NAME).mkdir()
        rows = [item.row for task in self.tasks for role in _ROW_FIELDS for item in getattr(task, role)]
        cache.write(folder / ROWS_NAME, chunks(rows, BUNDLED_ROWS))
        index = {
            "format_version": FORMAT_VERSION,
            "max_new_tokens": self.max_new_tokens,
            "generation_kwargs": self.generation_kwargs,
            "readings": {name: list(map(asdict, readings)) for name, readings in self.readings.items()},
            "tasks": list(map(_entry, self.tasks)),
        }
        (folder / INDEX_NAME).write_text(json.dumps(index), encoding="utf-8")

    @classmethod
    def load(cls, stage: Path) -> "StageState":
        folder = stage / FOLDER_NAME
        try:
            index = json.loads((folder / INDEX_NAME).read_text(encoding="utf-8"))
            require_format(index.get("format_version"), FORMAT_VERSION, str(folder))
            rows = iter(ScoredRows(folder / ROWS_NAME))
            readings = {name: [Reading(**one) for one in stage] for name, stage in index["readings"].items()}
            counts = [entry.pop("class_count", 0) for entry in index["tasks"]]
            tasks = [_task(entry, rows) for entry in index["tasks"]]
            for task, count in zip(tasks, class_counts(tasks) if 0 in counts else counts, strict=True):
                for row in task.scored_rows:
                    row.class_count = count
            return cls(tasks, readings, index["max_new_tokens"], index.get("generation_kwargs"))
        except (OSError, json.JSONDecodeError, KeyError, StopIteration, pa.ArrowInvalid) as error:
            raise InputError(
                f"{folder}: a file is missing or cut short. Copy it again, or delete {stage} to train it again."
            ) from error


def _unscored(item: Item) -> Item:
    return replace(item, row=Row(item.row.input_ids, item.row.labels, payload=item.row.payload))


def _entry(task: Task) -> dict[str, Any]:
    entry = {item.name: getattr(task, item.name) for item in fields(task)}
    for role, key in _ROW_FIELDS.items():
        entry[key] = [[getattr(item, name) for name in _ITEM_FIELDS] for item in entry.pop(role)]
    return entry | {"class_count": next((row.class_count for row in task.scored_rows), None)}


def _task(entry: dict[str, Any], rows: Iterator[ScoredRow]) -> Task:
    for role, key in _ROW_FIELDS.items():
        entry[role] = [Item(next(rows), *keys) for keys in entry.pop(key, ())]
    return Task(**migrate_task(entry))
