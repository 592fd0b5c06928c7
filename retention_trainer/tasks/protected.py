"""The user's protected datasets as tasks, with rows encoded and given their roles. Needs no weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from ..config import ProtectedTask, RetentionConfig
from ..data.examples import Example
from ..data.sources import Source
from ..data.starter import fitted_to_template, named_topics, starter_rows
from ..data.tally import Tally
from ..errors import InputError, located
from ..objectives.base import Objective
from ..objectives.own_labels import LabelsItsRows
from ..objectives.rows import Row
from ..run_warnings import RunWarnings
from .classes import by_class
from .duplicates import Clusters
from .modes import in_other_modes
from .reading import Encoder, encoded, given_answers, one_row, put_in_context, read, report_tally
from .roles import MAX_TASKS, MOST_ROWS_CUT, ONE_IN, Roles, sample
from .samples import sampled_task
from .task import ROLES, Item, OwnLabels, Task
from .trained import TrainedRows
from .unseen import UnseenRows


def read_tasks(
    protected: Mapping[str, Any],
    objective: Objective,
    warnings: RunWarnings,
    rule: Roles,
    trained: TrainedRows | None = None,
) -> list[Task]:
    """Read the user's tasks. A value that is a `Task` already comes from an earlier stage."""
    tasks: dict[str, Task] = {}
    for name, given in protected.items():
        spec = given if isinstance(given, ProtectedTask) else ProtectedTask(given)
        family = read_family(str(name), spec, objective, warnings, rule, trained=trained)
        for task in [given] if isinstance(given, Task) else family:
            if tasks.setdefault(task.name, task) is not task:
                raise InputError(f'two protected tasks are named "{task.name}". Rename one.')
            if len(tasks) > MAX_TASKS:
                raise InputError(f'task "{name}": the run has more than {MAX_TASKS:,} tasks. Merge or remove some.')
    return list(tasks.values())


def starter_names(protected: Mapping[str, Any]) -> set[str]:
    return {str(name) for name, given in protected.items() if named_topics(getattr(given, "path", given))}


def chosen_metric(given: Any, args: RetentionConfig, objective: Objective, items: Sequence[Item] = ()) -> Any:
    return given or args.metric or objective.metric_for(items[0].row if items else Row.of())


def apply_settings(task: Task, spec: ProtectedTask, args: RetentionConfig, objective: Objective) -> None:
    """Set what a task is held to and judged by, none of which shapes its rows."""
    task.tolerance, task.allow = spec.tolerance or args.tolerance, spec.allow
    task.metric_tolerance, task.checks = spec.metric_tolerance, spec.checks
    task.flip_tolerance = args.flip_tolerance if spec.flip_tolerance is None else spec.flip_tolerance
    # Against its own answers the old model scores full marks, so a metric there says only how far they moved.
    has_metric = spec.metric or spec.metric_tolerance or task.has_given_answers or not task.are_own_words
    task.metric = chosen_metric(spec.metric, args, objective, task.replay or task.held_out) if has_metric else None


def read_family(
    name: str,
    spec: ProtectedTask,
    objective: Objective,
    warnings: RunWarnings,
    rule: Roles,
    is_target: bool = False,
    trained: TrainedRows | None = None,
) -> Iterator[Task]:
    """Yield the task that `spec` gives, or each of its `split_by`.

    A target's rows may be new to the old model. With `trained`, every row but those is held out, for a check.
    """
    with located(f'task "{name}"'):
        _check_settings(spec, objective)
        if topics := named_topics(spec.path):
            if objective.writer and (start_id := objective.writer.start_id) is not None and not is_target:
                only_judged = None if trained is None else objective.args.max_checked_rows or MOST_ROWS_CUT
                apply_settings(
                    task := sampled_task(name, spec, start_id, only_judged), spec, objective.args, objective
                )
                yield task
                return
            spec = _starter_set(spec, topics, objective, warnings)
    if (predictor := objective.predictor) and spec.split_by in predictor.class_columns:
        spec = replace(spec, split_by=None, judge=None if spec.judge == "pooled" else spec.judge)
    unseen = None if trained is None else UnseenRows(name, spec, trained, objective, warnings)
    examples, tallies = _sampled(name, spec, objective, warnings, unseen)
    are_classes = spec.split_by is not None and objective.classifier is not None
    are_classes = are_classes and all(len({row.label for row in rows["replay"]}) == 1 for rows in examples.values())
    one_in = rule.of_target if is_target else ONE_IN
    for value in list(examples):
        by_role = examples.pop(value)  # A row takes far less memory once it is encoded.
        prompts_alone = all(example.is_unanswered for example in by_role["replay"])
        task = Task(
            name=f"{name}/{value}" if spec.split_by else name,
            own_answers=spec.answers == "model" or (spec.answers is None and prompts_alone),
            pool=name if spec.judge == "pooled" or (spec.judge is None and are_classes) else None,
            family=name,
            was_learnt=is_target,
            is_imported=spec.answers == "imported",
            is_cut="held_out" not in by_role,
            is_starter=bool(topics),
        )
        held_out = by_role.get("held_out", by_role["replay"])
        task.has_given_answers = task.own_answers and any(map(_given_answer, held_out))
        needs_labels = task.own_answers and _labeller(objective)
        if is_target and needs_labels:
            raise InputError(f'stage "{name}": its rows are to be learnt, so they need labels. Add a "label" column.')
        if needs_labels:
            with located(f'task "{name}"'):
                for message in needs_labels.meet_unlabelled(list(chain(*by_role.values())), spec.classes):
                    warnings.warn_about([name], message)
        items = {}
        for role, chosen in by_role.items():
            pairs = encoded(
                f'task "{task.name}"', chosen, task_encoder(task, objective), tallies[role], objective, warnings
            )
            items[role] = [Item.of(example, row, spec.group_by) for example, row in pairs]
            for item in items[role]:
                item.has_own_label = bool(needs_labels)
            if unseen and role == unseen.role:
                items[role] = unseen.items(items[role])
            # From this file alone, so that a task's roles do not depend on what else a recipe protects.
            if not spec.group_by:
                Clusters(items[role], objective).merge_groups(items[role])
        path_items = items.pop("replay")
        judges_all = unseen is not None and unseen.role == "replay"
        if judges_all:
            roles = ["held_out"] * len(path_items)
        else:
            roles = rule.assign(path_items, {r: n for r, n in one_in.items() if r not in items}, spec, objective)
        for role, item in zip(roles, path_items, strict=True):
            getattr(task, role).append(item)
        for role, given in items.items():
            setattr(task, role, given)
        source = [item.example for role in ROLES for item in getattr(task, role) if item.example]
        source += unseen.left_out[value] if unseen else []
        for role in ROLES:
            put_in_context(getattr(task, role), source, task_encoder(task, objective), objective)
        apply_settings(task, spec, objective.args, objective)
        for item in task.held_out if task.has_given_answers else ():
            item.given_answer = _given_answer(item.example) if item.example else None
        modes = [] if is_target else in_other_modes(task, spec.modes, objective)
        for item in (item for one in (task, *modes) for item in one.replay + one.validation):
            item.example = None  # Only held-out rows are encoded again.
        if judges_all:
            task.replay = task.held_out  # A class gets a task of its own if it has rows to replay.
        parts = (
            by_class(task, predictor, spec.judge != "each", warnings) if predictor and not spec.split_by else [task]
        )
        for part in parts + modes:
            part.replay = [] if judges_all else part.replay
            yield part
    for tally in tallies.values():
        report_tally(tally, warnings)
    if unseen:
        unseen.report()


def _check_settings(spec: ProtectedTask, objective: Objective) -> None:
    if spec.answers == "imported" and not objective.writer:
        raise InputError(f"answers: imported is for models that write, and this one is {objective.name}. Remove it.")
    if spec.answers == "model" and not (objective.writer or objective.predictor or _labeller(objective)):
        raise InputError(f"answers: model needs the model's predictions, and {objective.name} gives none. Remove it.")
    if spec.classes and not getattr(_labeller(objective), "needs_class_names", False):
        raise InputError(f"classes is for CLIP-style models, and this one is {objective.name}. Remove it.")


def _labeller(objective: Objective) -> LabelsItsRows | None:
    return objective if isinstance(objective, LabelsItsRows) and objective.needs_labels else None


def _sampled(
    name: str, spec: ProtectedTask, objective: Objective, warnings: RunWarnings, unseen: UnseenRows | None
) -> tuple[dict[str, dict[str, list[Example]]], dict[str, Tally]]:
    """Return the examples that are taken, by `split_by` value and then by role; and each role's count of rows."""
    keep = [column for column in (spec.split_by, spec.group_by) if column]
    examples: dict[str, dict[str, list[Example]]] = defaultdict(dict)
    tallies: dict[str, Tally] = {}
    for role, key in zip(ROLES, ("path", "watch", "eval"), strict=True):
        if (rows := getattr(spec, key)) is None and role != "replay":
            continue
        source = Source(rows, f'protected task "{name}"' + ("" if role == "replay" else f" ({key})"), spec.columns)
        tallies[role] = tally = Tally(source.label, wants_answers=spec.answers is None)
        rows = read(source, objective, keep, tally, needs_labels=spec.answers == "given" or not _labeller(objective))
        is_judged = unseen is not None and role == unseen.role
        sampled = unseen.sample(rows) if unseen and is_judged else sample(rows, spec.max_rows, spec.split_by)
        if (taken := sum(map(len, sampled.values()))) < tally.rows - tally.dropped:
            report_tally(tally, warnings)
            tallies[role] = Tally(f"the sample of {source.label}", taken)  # Only these are encoded.
        for value, chosen in sampled.items():
            if role == "validation" and value not in examples and unseen and unseen.role == "replay":
                continue
            if role != "replay" and value not in examples:
                raise InputError(
                    f'{chosen[0].place}: {spec.split_by} is "{value}", which no row of the task\'s path has. '
                    "Add such rows there, or remove these."
                )
            examples[value][role] = chosen
    return examples, tallies


def _starter_set(spec: ProtectedTask, topics: list[str], objective: Objective, warnings: RunWarnings) -> ProtectedTask:
    if objective.writer is None or (chat := objective.writer.chat) is None:
        raise InputError(
            "the starter set is for protecting chat models and causal language models, and this one is "
            f"{objective.name}, with no chat template. Give rows of your own."
        )
    if spec.split_by or spec.group_by or spec.columns or spec.answers not in (None, "model"):
        raise InputError("the starter set is prompts, split by topic. Remove split_by, group_by, columns and answers.")
    if "tools" in topics and not chat.reads_tools:
        if topics == ["tools"]:
            raise InputError("the chat template has no place for tools. Choose another topic of the starter set.")
        warnings.warn("the chat template has no place for tools, so the starter set's tools topic is left out.")
        topics.remove("tools")
    rows = [fitted_to_template(row, partial(chat.render, open_turn=True)) for row in starter_rows(topics)]
    return replace(spec, path=rows, split_by="topic", judge=spec.judge or "pooled")


def task_encoder(task: Task, objective: Objective) -> Encoder:
    if task.own_answers and objective.writer:
        return partial(one_row, objective.writer.encode_prompt)
    if task.own_answers and (labeller := _labeller(objective)):
        return partial(_with_own_labels, labeller)
    if task.own_answers:
        return lambda example: one_row(objective.encode_protected, replace(example, is_unlabelled=True))
    if task.is_imported and objective.writer:
        return partial(one_row, objective.writer.encode_imported)
    return partial(given_answers, objective, is_protected=not task.was_learnt)


def _with_own_labels(labeller: LabelsItsRows, example: Example) -> list[Row]:
    rows = labeller.encode_unlabelled(example)
    if not isinstance(example.context, OwnLabels):
        return rows
    return [replace(row, labels=labels) for row, labels in zip(rows, example.context, strict=True)]


def _given_answer(example: Example) -> str | None:
    has_answer = example.messages and not example.is_unanswered and not example.flaw
    return example.messages[-1]["content"].strip() or None if has_answer else None
