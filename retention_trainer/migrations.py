"""All that opens what an earlier release stored. No other module knows of those releases."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .config import ProtectedTask
from .data.examples import digest, normalised
from .data.files.lines import Record
from .data.sources import Source
from .modeling.distributed import is_sharded
from .modeling.loading import ModelSource
from .objectives.base import Objective
from .objectives.joined_rows import JoinedRows
from .objectives.losses import TOP_CLASSES
from .objectives.rows import ScoredRow
from .run_warnings import RunWarnings
from .tasks.reading import read
from .tasks.roles import ONE_IN, Roles, cut
from .tasks.task import Item, Task, rows_digest
from .text import listed

Rows = Sequence[ScoredRow]
#: The layout of a checkpoint's `constraints`. The first two releases recorded none.
CONSTRAINTS_VERSION = 3
_FIRST_TOPICS = "chat,instructions,reasoning,code,tools,languages,refusals"


def migrate_constraints(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `constraints` in today's layout, with its estimates, penalties and counters kept."""
    state = state if "version" in state else _with_one_constraint_a_task(state)
    if state["version"] < 3 and "rho" in (method := state["method"]):  # `auto` tracked no flips.
        state = state | {"method": method | {"shares": [[0.0, 0.0] for _ in method["rho"]]}}
    return state | {"version": CONSTRAINTS_VERSION}


def _with_one_constraint_a_task(state: dict[str, Any]) -> dict[str, Any]:
    state = state | {"version": 2}
    if state.pop("answer_rules", None) is None:
        # The first release. Its early readings may be placeholders, or changes in loss where probes now read the KL.
        state["next_probes"] = [probe | {"previous": None} for probe in state["next_probes"]]
    if owners := state.pop("deciding", None):
        # It also had constraints on control tokens, after the tasks' own. `owners` has the task of each. A task's
        # flips now hold what such a constraint did, so the task takes over its penalty.
        tasks, history = len(state["repairs_read"]) - len(owners), state["history"]
        estimates, rho = (state["method"][name] for name in ("estimates", "rho"))
        inherited = dict(zip(owners, rho[tasks:], strict=True))
        state |= {
            "method": {"estimates": estimates[:tasks], "rho": [rho[k] + inherited.get(k, 0) for k in range(tasks)]},
            "history": history | {key: [row[:tasks] for row in history[key]] for key in ("estimates", "multipliers")},
            "next_probes": [probe for probe in state["next_probes"] if probe["task"] < tasks],
            **{name: state[name][:tasks] for name in ("probes_read", "repairs_read")},
        }
    return state


def migrate_task(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a stage's stored task without the penalty that it once carried over. Each stage now finds its own."""
    return {name: value for name, value in entry.items() if name != "method_state"}


def migrate_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state with the fields that it lacks. The first release recorded no `encoding`."""
    roles = Roles.version if saved.get("encoding", 1) > 1 else _FirstRoles.version
    unset = dict.fromkeys(("penalty", "class_temperature", "generation_kwargs", "packing"))
    unset |= {"preconditioner": "none"}
    # The default of `max_new_tokens` was once the same for a model that thinks.
    lacking = {"encoding": 1, "roles": roles, "answer_tokens": 64, "keeps_dtype": False}
    lacking["finishes"] = False  # The finish would replace a model that the run may have saved already.
    return lacking | saved | {"settings": unset | saved["settings"]}


def state_without_checkpoint(has_report: bool, has_record: bool) -> dict[str, Any]:
    """Return what is known of a run that left no checkpoint. Only the first release kept no record of its files."""
    return {"roles": _FirstRoles.version} if has_report and not has_record else {}


def as_once_hashed(target: Any) -> Iterator[Any]:
    """Yield the forms in which an earlier release may have hashed a target: as encoded, and with no `payload`."""
    yield target
    if "payload" in (getattr(target, "column_names", None) or ()):
        yield target.remove_columns("payload")


def with_todays_hashes(
    stored: dict[str, Any], today: dict[str, Any], target_hashes: Iterable[object], warnings: RunWarnings
) -> dict[str, Any]:
    """Return an earlier encoding's settings with today's hashes of the rows, which the same rows need not share."""
    if (name := "the target's rows") in stored.keys() & today.keys() and stored[name] in target_hashes:
        stored = stored | {name: today[name]}
    of_rows = [name for name in today if name.startswith(("the data of", "the target's rows", "the stage's"))]
    changed = {name: today[name] for name in of_rows if stored.get(name, today[name]) != today[name]}
    if changed:
        warnings.warn(
            f"an earlier release wrote the checkpoint, and these now give other tokens: {listed(list(changed))}. "
            "Training goes on with today's. If you have changed that data, held-out rows may have been trained on."
        )
    return stored | changed


def class_counts(tasks: list[Task]) -> list[int | None]:
    """Return how many classes scored each task of a stage that was stored without `class_count`.

    A row has an entry for each class of a small head. Of a larger one it has the likeliest, so the count goes up to
    the last class that any row of the task's family has as its label or among those.
    """
    entries, named = [], dict.fromkeys((task.family for task in tasks), 0)
    for task in tasks:
        most = 0
        for row in task.scored_rows:
            if len(row.labels) == len(row.token_losses) == 1 and len(row.top_classes):
                existed = row.top_log_probs > -1e30  # A head that had grown already gave its new classes no chance.
                most = max(most, int(existed.sum()))
                last = row.top_classes[existed[:-1]].max(initial=row.labels[0])
                named[task.family] = max(named[task.family], int(last) + 1)
        entries.append(most)
    return [
        (most if most <= TOP_CLASSES else max(most, named[task.family])) or None
        for task, most in zip(tasks, entries, strict=True)
    ]


class _WithoutContext(Source):
    """Rows as the first release read them, with no `system` or `history` column."""

    def records(self, *args: Any, **kwargs: Any) -> Iterator[tuple[Path, str, Record]]:
        for folder, place, record in super().records(*args, **kwargs):
            yield (
                folder,
                place,
                {key: record[key] for key in record if normalised(str(key)) not in ("system", "history")},
            )


class _FirstRoles(Roles):
    """The first release's rule: by the exact input, one row to a long text, and a fifth of a stage's to validate."""

    version, of_target = 1, ONE_IN

    def assign(
        self, items: list[Item], one_in: dict[str, int], spec: ProtectedTask, objective: Objective
    ) -> list[str]:
        examples = [item.example for item in items if item.example]
        groups = {example.number: item.input_key for example, item in zip(examples, items, strict=True)}
        if spec.group_by:
            groups = {example.number: item.group for example, item in zip(examples, items, strict=True)}
        elif objective.writer:
            bare = read(_WithoutContext(spec.path, "rows", spec.columns), objective, only=groups)
            groups |= {example.number: example.input_key for example in bare if example.messages}
        roles = dict(zip(groups, cut(list(groups.values()), one_in), strict=True))
        return [roles[example.number] for example in examples]


def as_first_release(protected: Any, old: ModelSource | None) -> tuple[Roles, Any]:
    """Return the first release's rule for roles, and `protected` with the starter set's topics of that time.

    It also took the language model out of a multimodal one, so `old` is marked to be loaded as that class.
    """
    if old and hasattr(config := old.base_config, "vision_config"):
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) or config.architectures[0]]

    def with_topics(given: Any) -> Any:
        task = given if isinstance(given, ProtectedTask) else ProtectedTask(given)
        is_starter = isinstance(task.path, str) and task.path == "starter"
        return replace(task, path=f"starter:{_FIRST_TOPICS}") if is_starter else given

    return _FirstRoles(), {name: with_topics(given) for name, given in (protected or {}).items()}


def cached_by_set(
    reference: Any,
    requests: Mapping[int, Any],
    view: object,
    generation: list[object],
    find: Callable[[Path], Rows | None],
) -> dict[int, Rows]:
    """Return the requests' scores that every process finds in the cache's `v1-*.arrow` files.

    Such a file has no keys. Its name is a hash of one request's rows and settings or, if more than 64 requests had
    fewer than 64 rows each, of all their names.
    """
    if not all(gather_object([any(reference.folder.glob("v1-*.arrow"))])):
        return {}
    accelerator, sampling = reference.scorer.accelerator, reference.args.generation_kwargs

    def name_of(request: Any) -> str:
        answered = len(request.items) if request.own_answers else sorted(request.to_answer)
        key = [reference.old_model, view, request.as_old, accelerator.mixed_precision, accelerator.device.type]
        key += [rows_digest(request.items), request.own_answers, request.distributions]
        key.append([answered, *generation[:3]] if answered else None)
        key += [accelerator.distributed_type.value] if is_sharded(accelerator) else []
        key += [[sampling, sorted(request.to_answer)]] if request.own_answers and sampling else []
        if request.max_new_tokens:
            key += [request.max_new_tokens, *(["by generation_kwargs"] if sampling and not request.greedy else [])]
        return f"v1-{digest(key):016x}.arrow"

    names = {number: name_of(request) for number, request in requests.items()}
    found = {number: rows for number, name in names.items() if (rows := find(reference.folder / name))}
    small = [number for number, request in requests.items() if number not in found and len(request.items) < 64]
    if shared := find(reference.folder / f"v1-{digest([names[number] for number in small]):016x}.arrow"):
        ends = accumulate((len(requests[number].items) for number in small), initial=0)
        found.update(zip(small, (JoinedRows([shared]).select(range(*span)) for span in pairwise(ends)), strict=True))
    everywhere = set(found).intersection(*gather_object([set(found)]))
    return {number: found[number] for number in everywhere}
