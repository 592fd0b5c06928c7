"""The user's protected datasets as tasks, with rows encoded and given their roles. Needs no weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from ..config import ProtectedTask
from ..data.columns import ANSWER_COLUMNS, CONTEXT_COLUMNS, Example, digest
from ..data.sources import Source
from ..errors import InputError, located
from ..objectives.causal_lm import CausalLM, Row
from .notes import Notes
from .roles import cut, sample

ROLES = ("repair", "watch", "eval")


@dataclass
class Item:
    """An encoded row, with what is needed to find its repeats and to show it."""

    row: Row
    input_key: int
    row_key: int
    group: int
    #: The last thing asked, as the user wrote it.
    question: str | None

    @classmethod
    def of(cls, example: Example, row: Row, group_by: str | None = None) -> "Item":
        question = example.prompt[-1]["content"] if example.prompt else None
        # Only the labels tell where a tokenised row's prompt ends.
        input_key = digest(row.prompt_ids) if example.tokenised and row.has_prompt else example.input_key
        group = digest(example.kept[group_by]) if group_by else input_key
        return cls(row, input_key, example.row_key, group, question)


@dataclass
class Task:
    """One constraint."""

    name: str
    tolerance: float
    allow: float = 0.0
    #: Whether the rows are prompts, for the old model to answer.
    own_answers: bool = False
    pool: str | None = None
    repair: list[Item] = field(default_factory=list)
    watch: list[Item] = field(default_factory=list)
    eval: list[Item] = field(default_factory=list)


def rows_digest(items: list[Item]) -> str:
    hasher = xxhash.xxh3_128()
    for item in items:
        hasher.update(len(item.row).to_bytes(8) + item.row.input_ids.tobytes() + item.row.labels.tobytes())
    return hasher.hexdigest()


def distinct_prompts(items: list[Item], limit: int) -> list[int]:
    """Return the numbers of up to `limit` rows that have a prompt, no two of one group."""
    first: dict[int, int] = {}
    for index, item in enumerate(items):
        if item.row.has_prompt:
            first.setdefault(item.group, index)
    return list(first.values())[:limit]


def read_tasks(protected: Mapping[str, Any] | None, objective: CausalLM, notes: Notes) -> list[Task]:
    if not protected or not isinstance(protected, Mapping):
        raise InputError('protected_datasets: no tasks. Name each thing to keep, as in {"chat": prompts}.')
    tasks: dict[str, Task] = {}
    for name, given in protected.items():
        spec = given if isinstance(given, ProtectedTask) else ProtectedTask(given)
        for task in _read_group(str(name), spec, objective, notes):
            if tasks.setdefault(task.name, task) is not task:
                raise InputError(f'two protected tasks are named "{task.name}". Rename one.')
    return list(tasks.values())


def _read_group(name: str, spec: ProtectedTask, objective: CausalLM, notes: Notes) -> Iterator[Task]:
    keep = [column for column in (spec.split_by, spec.group_by) if column]
    examples: dict[str, dict[str, list[Example]]] = defaultdict(dict)
    for role, rows in zip(ROLES, (spec.path, spec.watch, spec.eval), strict=True):
        if rows is None and role != "repair":
            continue
        source = Source(rows, f'protected task "{name}"' + ("" if role == "repair" else f" ({role})"), spec.columns)
        for value, chosen in sample(source.examples(keep), spec.max_rows, spec.split_by).items():
            if role != "repair" and value not in examples:
                raise InputError(
                    f'{chosen[0].place}: {spec.split_by} is "{value}", which no row of the task\'s path has. '
                    "Add such rows there, or remove these."
                )
            examples[value][role] = chosen
            for example in chosen:
                report_unread(example, source.label, notes, wants_answer=spec.answers is None)

    for value, by_role in examples.items():
        prompts_alone = all(example.is_unanswered for example in by_role["repair"])
        task = Task(
            name=f"{name}/{value}" if spec.split_by else name,
            tolerance=spec.tolerance or objective.args.tolerance,
            allow=spec.allow,
            own_answers=spec.answers == "model" or (spec.answers is None and prompts_alone),
            pool=name if spec.judge == "pooled" else None,
        )
        items = {role: _encode(task, chosen, spec.group_by, objective, notes) for role, chosen in by_role.items()}
        path_items = items.pop("repair")
        roles = cut([item.group for item in path_items], [role for role in ("eval", "watch") if role not in items])
        for role, item in zip(roles, path_items, strict=True):
            getattr(task, role).append(item)
        for role, given in items.items():
            setattr(task, role, given)
        yield task


def _encode(
    task: Task, examples: list[Example], group_by: str | None, objective: CausalLM, notes: Notes
) -> list[Item]:
    encode = objective.encode_prompt if task.own_answers else objective.encode
    items, dropped = [], []
    for example in examples:
        with located(example.place):
            row = encode(example)
        if row is None:
            dropped.append(example.place)
        else:
            items.append(Item.of(example, row, group_by))
    report_dropped(f'task "{task.name}"', dropped, len(examples), objective, notes)
    return items


def report_unread(example: Example, label: str, notes: Notes, wants_answer: bool = True) -> None:
    """Warn about columns that look like part of the conversation, and are not read."""
    for name in example.unread:
        if name in CONTEXT_COLUMNS:
            notes.warn(f'{label}: the "{name}" column is not read. If the model needs it, put it in the prompt.')
        elif name in ANSWER_COLUMNS and wants_answer and example.is_unanswered:
            notes.warn(
                f'{label}: the "{name}" column is not read, so the old model answers. To protect that column, add '
                f"columns: {{completion: {name}}}; if this is meant, set answers: model."
            )


def report_dropped(what: str, dropped: list[str], total: int, objective: CausalLM, notes: Notes) -> None:
    """Warn about rows with no token to supervise, and refuse data that has no others."""
    if not dropped:
        return
    cause = f"no answer token within the first {objective.max_length} tokens. Raise max_length, or shorten them."
    if len(dropped) == total:
        raise InputError(f"{dropped[0]}: {what} is empty, as all its {total} rows have {cause}")
    notes.warn(f"{what}: dropped {len(dropped)} of {total} rows (such as {dropped[0]}) that have {cause}")
