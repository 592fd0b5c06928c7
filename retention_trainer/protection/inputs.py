"""All of a run's data, read, encoded and checked against itself before any weights are needed."""

import atexit
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError

from ..data.columns import Example
from ..data.sources import Source
from ..errors import located
from ..objectives.causal_lm import CausalLM, Row
from ..report.verdict import LEAST_ROWS_KEPT
from .notes import Notes
from .roles import sample
from .tasks import Item, read_tasks, report_dropped, report_unread

#: Rows that the target's loss is reported on, if they are held out and if they are not.
TARGET_ROWS = 1000
TARGET_TRAINING_ROWS = 100
_FEATURES = datasets.Features({name: datasets.List(datasets.Value("int32")) for name in ("input_ids", "labels")})


class Inputs:
    """The target and the protected tasks.

    Attributes:
        train, eval: The target's datasets, ready for `Trainer`.
        tasks: The protected tasks, with no held-out row that is also trained on.
        target: The rows that the report measures the target on, and `target_is_held_out`.
    """

    def __init__(self, train: Any, evaluation: Any, protected: Mapping[str, Any] | None, objective: CausalLM) -> None:
        self.objective = objective
        self.notes = Notes(objective.args.process_index == 0)
        self.tasks = read_tasks(protected, objective, self.notes)
        self.train = self.prepare(train, "train_dataset")
        self.eval = self.prepare(evaluation, "eval_dataset")

        held_out = []
        for rows in evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]:
            held_out += self._sample(rows, "eval_dataset", TARGET_ROWS)
        held_out = self._leave_out_overlap(train, held_out)
        self.target_is_held_out = bool(held_out)
        self.target = held_out or self._sample(train, "train_dataset", TARGET_TRAINING_ROWS)
        self.notes.warn_about(
            [
                task.name
                for task in self.tasks
                if len({item.group for item in task.eval}) < LEAST_ROWS_KEPT and not task.pool
            ],
            f"fewer than {LEAST_ROWS_KEPT} distinct held-out rows, so the verdict cannot be kept. "
            f"Give at least {5 * LEAST_ROWS_KEPT} rows, or an eval file.",
        )

    def prepare(self, rows: Any, label: str) -> Any:
        """Return the target's rows as a dataset of tokens. Those meant for the user's collator are left alone."""
        if rows is None:
            return None
        if isinstance(rows, Mapping) and label != "train_dataset":
            return {name: self.prepare(part, f'{label}["{name}"]') for name, part in rows.items()}
        source = _source(rows, label)
        if next(source.examples()).tokenised is not None and self.objective.user_collator and not source.is_path:
            return source.rows
        self.objective.check_collator_pads_labels()
        records = partial(self._records, source)
        if source.is_streamed:
            return datasets.IterableDataset.from_generator(records, _FEATURES)
        # On disk, so that memory does not grow with the target; in a new folder, so that no stale copy is read.
        folder = tempfile.mkdtemp(prefix="retention-trainer-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        try:
            return datasets.Dataset.from_generator(records, _FEATURES, cache_dir=folder, fingerprint="target")
        except DatasetGenerationError as error:
            raise error.__cause__ or error from None

    def _records(self, source: Source) -> Iterator[dict[str, list[int]]]:
        dropped, total = [], 0
        for example in source.examples():
            total += 1
            row = self._encode(example)
            report_unread(example, source.label, self.notes)
            if row is None:
                dropped.append(example.place)
            else:
                yield {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
        report_dropped("the target", dropped, total, self.objective, self.notes)

    def _sample(self, rows: Any, label: str, count: int) -> list[Item]:
        examples = sample(_bounded_examples(rows, label), count).get("", [])
        return [Item.of(example, row) for example in examples if (row := self._encode(example))]

    def _encode(self, example: Example) -> Row | None:
        with located(example.place):
            return self.objective.encode(example)

    def _leave_out_overlap(self, train: Any, target_held_out: list[Item]) -> list[Item]:
        """Take trained-on rows out of every held-out set, and warn of prompts that are given two answers."""
        protected = {item.input_key for task in self.tasks for item in task.repair + task.watch}
        wanted = protected | {item.input_key for task in self.tasks for item in task.eval}
        wanted |= {item.input_key for item in target_held_out}
        taught = defaultdict(set)
        for example in _bounded_examples(train, "train_dataset"):
            row = self._encode(example) if example.tokenised else None
            input_key = Item.of(example, row).input_key if row else example.input_key
            if input_key in wanted:
                taught[input_key].add(example.row_key)

        def unseen(items: list[Item], what: str, seen_groups: set[int]) -> list[Item]:
            kept = [
                item
                for item in items
                if item.input_key not in protected and item.input_key not in taught and item.group not in seen_groups
            ]
            if len(kept) < len(items):
                self.notes.warn(
                    f"{what}: {len(items) - len(kept)} of {len(items)} held-out rows are also trained on, and are "
                    "left out of the report. Remove them from one of the two."
                )
            return kept

        for task in self.tasks:
            conflicts = sum(
                item.input_key in taught and (task.own_answers or item.row_key not in taught[item.input_key])
                for item in task.repair + task.watch + task.eval
            )
            if conflicts:
                self.notes.warn(
                    f'task "{task.name}": {conflicts} of its prompts are also in the target, with another answer. '
                    "Training cannot satisfy both; remove them from one of the two."
                )
            task.eval = unseen(task.eval, f'task "{task.name}"', {item.group for item in task.repair + task.watch})
        return unseen(target_held_out, "the target", set())


def _source(rows: Any, label: str) -> Source:
    return rows if isinstance(rows, Source) else Source(rows, label)


def _bounded_examples(rows: Any, label: str) -> Iterator[Example]:
    """All the rows, or the first ones of a stream, which may have no end."""
    if rows is None:
        return iter(())
    source = _source(rows, label)
    return islice(source.examples(), TARGET_ROWS if source.is_streamed else None)
