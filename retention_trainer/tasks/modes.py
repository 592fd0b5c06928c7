"""A task for each of a model's other modes, on the same inputs, with the old model's own answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import InputError, suggest
from ..objectives.base import Objective
from ..objectives.modes import MODE, HasModes
from ..run_warnings import RunWarnings
from .task import ROLES, Item, Task


def in_other_modes(task: Task, wanted: Sequence[str] | None, objective: Objective) -> list[Task]:
    """Return `NAME/MODE` for each mode that is `wanted`, by default all. A row has the same role in all of them."""
    known, writer = objective.modes if isinstance(objective, HasModes) else (), objective.writer
    for mode in set(wanted or ()).difference(known):
        fix = suggest(str(mode), known) if known else "Remove modes."
        raise InputError(f'task "{task.family}": the model has no mode "{mode}". {fix}')

    def asked(item: Item, mode: str) -> Item:
        assert item.example and writer
        example = replace(item.example, template_kwargs=item.example.template_kwargs | {MODE: mode})
        row = writer.encode_prompt(example)
        assert row is not None
        # The payload is shared, or each mode would hold another copy of every recording.
        return replace(item, row=replace(row, payload=item.row.payload), example=example, given_answer=None)

    tasks = []
    for mode in (mode for mode in known if wanted is None or mode in wanted):
        own = Task(f"{task.name}/{mode}", task.tolerance, max(task.allow, 0), own_answers=True, family=task.family)
        own.pool, own.flip_tolerance = task.pool and f"{task.pool}/{mode}", task.flip_tolerance
        for role in ROLES:
            setattr(own, role, [asked(item, mode) for item in getattr(task, role)])
        tasks.append(own)
    return tasks


def drop_new_modes(
    tasks: list[Task], settings: Mapping[str, Any], objective: Objective, warnings: RunWarnings
) -> None:
    """Remove the modes that a checkpoint with these `settings` did not protect, so that its run can go on."""
    endings = tuple(f"/{mode}" for mode in objective.modes) if isinstance(objective, HasModes) else ()
    before = settings.get("the list of tasks", ())
    names = [task.name for task in tasks if task.name.endswith(endings) and task.name not in before]
    warnings.warn_about(
        names, "the checkpoint's run did not protect this mode, and goes on without it. Run check after it."
    )
    tasks[:] = [task for task in tasks if task.name not in names]
