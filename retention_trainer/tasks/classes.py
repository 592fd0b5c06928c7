"""A task for each class, where a row can have several: an entity's type, a label or a kind of object."""

from collections import defaultdict
from dataclasses import replace

from ..objectives.values import PredictsValues
from ..run_warnings import RunWarnings
from ..text import listed
from .task import ROLES, Item, Task


def by_class(task: Task, predictor: PredictsValues, is_pooled: bool, warnings: RunWarnings) -> list[Task]:
    """Return the task as `NAME/all`, and one with the rows of each class. A row has the same role in all of them."""
    items: dict[str, dict[str, list[Item]]] = defaultdict(lambda: {role: [] for role in ROLES})
    for role in ROLES:
        for item in getattr(task, role):
            for name in predictor.classes_in(item.row):
                items[name][role].append(replace(item))
    for role, rows in (
        ("replay", "rows to replay, and so no constraint"),
        ("held_out", "held-out rows, and so no verdict"),
    ):
        if lacking := sorted(name for name, own in items.items() if not own[role]):
            warnings.warn(f"{task.name}: these classes have no {rows} of their own: {listed(lacking)}. Add rows.")
    if not (names := sorted(name for name, own in items.items() if own["replay"])):
        return [task]
    suffix = "all classes" if "all" in names else "all"
    whole = replace(task, name=f"{task.name}/{suffix}", pool=task.name if is_pooled else None)
    tasks = [whole]
    for name in names:
        tasks.append(own := replace(whole, name=f"{task.name}/{name}", class_name=name, whole=whole.name))
        for role, chosen in items[name].items():
            setattr(own, role, chosen)
    return tasks
