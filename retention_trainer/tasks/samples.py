"""The starter set of a base model: text that the old model samples from its start token."""

from ..config import ProtectedTask
from ..data.examples import digest
from ..errors import InputError
from ..objectives.rows import Row
from .roles import MOST_ROWS_CUT, ONE_IN
from .task import ROLES, Item, Task

#: The most samples to replay. The old model writes only as many as a run can draw.
REPLAYED_SAMPLES = 4000
_NOT_FOR_SAMPLES = (
    "watch",
    "eval",
    "split_by",
    "group_by",
    "columns",
    "metric",
    "metric_tolerance",
    "checks",
    "modes",
)


def sampled_task(name: str, spec: ProtectedTask, start_id: int, only_judged: int | None = None) -> Task:
    """Return a task whose rows are yet to be sampled. For a check, it has `only_judged` rows, all held out."""
    given = [key for key in _NOT_FOR_SAMPLES if getattr(spec, key)] + ["answers"] * (
        spec.answers not in (None, "model")
    )
    if spec.path.partition(":")[2].strip() or given:
        raise InputError(
            "this model has no chat template, so its starter set is text that it samples, with no topics, prompts or "
            f"columns. {'Remove ' + ', '.join(given) if given else 'Write starter alone'}."
        )
    counts = {role: min(max(spec.max_rows // one_in, 1), MOST_ROWS_CUT) for role, one_in in ONE_IN.items()}
    counts["replay"] = min(max(spec.max_rows - sum(counts.values()), 1), REPLAYED_SAMPLES)
    if only_judged:
        counts = {"held_out": min(only_judged, spec.max_rows)}
    task = Task(name, own_answers=True, family=name)
    for role in ROLES:
        # A seed has its role in it, so that no setting can make a row held out that another run has trained on.
        seeds = (digest(["sample", role, number]) for number in range(counts.get(role, 0)))
        setattr(task, role, [Item(Row.to_sample(start_id, key), key, key, key, None, text_key=key) for key in seeds])
    return task
