"""The target: the rows to learn, as datasets for `Trainer`, and a sample of them for the report."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from ..config import ProtectedTask
from ..data.examples import Example
from ..data.sources import STREAM_ROWS, Source
from ..data.tally import Tally
from ..errors import InputError, UnusableRow, ignoring, located
from ..objectives.base import Objective
from ..objectives.rows import ORDINARY_ROW, Row
from ..run_warnings import RunWarnings
from .encoded_rows import EncodedRows, Encoding
from .overlap import Overlap
from .protected import chosen_metric
from .reading import given_answers, one_row, put_in_context, read
from .roles import sample
from .target_cache import TargetCache, encode_for_this_run
from .target_dataset import Observer, left_as_given, stored_dataset, streamed_dataset
from .task import Item, Task
from .trained import TrainedRows

logger = logging.getLogger("retention_trainer")
#: Rows that the target's loss is reported on, if they are held out and if they are not.
TARGET_ROWS = 1000
TARGET_TRAINING_ROWS = 100
#: The rows that are added to those for each class that has fewer among them.
CLASS_ROWS = 3


@dataclass
class StageTarget:
    """A target that later stages will protect. Its validation and held-out rows are set aside before it trains."""

    name: str
    spec: ProtectedTask


@dataclass
class HostTarget:
    """A target that another trainer reads. Here it is only searched for protected rows."""

    rows: Any


class _PassingTally(Tally):
    """Counts every row that is refused, and lets the pass go on."""

    first_refusal = ""

    @contextmanager
    def dropping(self, place: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.dropped, self.first_refusal = self.dropped + 1, self.first_refusal or f"{place}: {error}"

    def check(self) -> None:
        return


class Target:
    """Reads the rows to learn. The constructor shows them to the objective, which may find new classes there.

    Attributes:
        train, eval: The datasets, once they are loaded.
        items: The rows that the report measures the target on, which are training rows unless `is_held_out`.
    """

    def __init__(self, given: Any, objective: Objective, warnings: RunWarnings) -> None:
        self.objective, self.warnings, self._given = objective, warnings, given
        self.stage = given if isinstance(given, StageTarget) else None
        self.is_hosts = isinstance(given, HostTarget)
        if self.stage:
            given = Source(self.stage.spec.path, f'stage "{self.stage.name}"', self.stage.spec.columns)
        self._searched = _source(given.rows if self.is_hosts else given, "train_dataset")
        self._train = None if self.is_hosts else self._searched
        self._group_by = self.stage.spec.group_by if self.stage else None
        #: The groups and text keys of a stage's validation and held-out rows.
        self._set_aside: set[int] = set()
        #: The training rows that `_sample` takes, once they are known, so that it need not read them all again.
        self._sampled: list[Example] | None = None
        #: The keys of the training rows: of those that were read one by one, and of those that are stored.
        self._observed, self._stored = array("Q"), list[EncodedRows]()
        self.train: Any = None
        self.eval: Any = None
        self.items: list[Item] = []
        self.is_held_out = False
        #: The `row_key` of each training row, for the report's count and hash. A stream's are not known.
        self.row_keys: Any = []
        self._of_class: dict[Any, list[Example]] = defaultdict(list)
        for message in (
            objective.survey(self._noting(self._bounded_examples(self._train), self._of_class)) if self._train else ()
        ):
            warnings.warn(message)

    def load_held_out(self, evaluation: Any, learnt: list[Task]) -> list[Item]:
        """Make `eval`, and return the held-out rows. A stage's are those of its `learnt` tasks."""
        aside = [item for task in learnt for item in task.validation + task.held_out]
        self._set_aside = {item.group for item in aside}
        if not self._group_by:
            self._set_aside |= {key for item in aside for key in (item.input_key, item.text_key) if key is not None}
        self.eval = self.dataset(evaluation, "eval_dataset")
        if self.stage:
            items = (item for task in learnt if not task.whole for item in task.held_out)
            return sorted(items, key=lambda item: item.row_key)[:TARGET_ROWS]
        parts = evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]
        return [item for rows in parts for item in self._sample(_source(rows, "eval_dataset"), TARGET_ROWS)]

    def load_training_rows(self, overlap: Overlap, will_train: bool) -> None:
        """Make `train`, without the rows that are set aside, and show `overlap` the rows that may concern it.

        Unless it `will_train`, a large target that is not cached is only searched, and `train` stays `None`.
        """

        def observe(example: Example, rows: list[Row]) -> None:
            for row in rows or [Row.of()]:
                overlap.add_target_row(item := Item.of(example, row))
                self._observed.extend(overlap.clusters.keys(item))

        if (source := self._train) is None:
            return self._search(observe)
        encoding, clusters = self._encoding(source), overlap.clusters
        encoding.keys = clusters.keys
        if (given := left_as_given(source, encoding)) is not None:
            self.train = given
            return self._search(observe)
        if source.is_streamed:
            self.train = streamed_dataset(encoding, self.warnings, observe)
            return None
        if (rows := self._stored_rows(source, encoding, clusters.has_textless, will_train)) is None:
            return self._search(observe)
        self.train, self._stored = stored_dataset(rows, encoding, self.warnings), [rows]
        self.row_keys = rows.row_keys
        near, sampled = rows.with_keys(clusters.known_keys(rows.has_textless)), rows.sampled(TARGET_TRAINING_ROWS)
        self._sampled = []
        for example in self._examples(source, only=near | sampled):
            if example.number in near:
                observe(example, self._rows(example))
            self._sampled += [example] * (example.number in sampled)

    def trained_rows(self) -> TrainedRows:
        """Return the hashes of the training rows. Of a stream, those are the rows that this process has read."""
        trained = TrainedRows()
        trained.add(self._observed)
        for rows in self._stored:
            trained.add(rows.keys())
        return trained

    def _stored_rows(self, source: Source, encoding: Encoding, decodes: bool, will_train: bool) -> EncodedRows | None:
        if not self.objective.can_cache_encoding or self.objective.user_collator or self.stage:
            return encode_for_this_run(encoding)
        cache = TargetCache(source, encoding, decodes)
        return cache.find() if cache.is_large and not will_train else cache.find_or_encode()

    def _encoding(self, source: Source) -> Encoding:
        return Encoding(source.label, partial(self._examples, source), self.objective, training=source is self._train)

    def report_on(self, held_out: list[Item]) -> None:
        self.is_held_out = bool(held_out)
        self.items = held_out or self._sample(self._train, TARGET_TRAINING_ROWS)

    @property
    def metric(self) -> Any:
        return chosen_metric(self.stage and self.stage.spec.metric, self.objective.args, self.objective, self.items)

    @property
    def is_streamed(self) -> bool:
        return self._train is not None and self._train.is_streamed

    @property
    def is_users_dataset(self) -> bool:
        """Whether `train` is the very object that the user gave, for a collator of their own."""
        return self.train is self._given

    @property
    def answer_count(self) -> int:
        """How many of `items` a model that writes answers, for the metric."""
        return self.objective.args.compared_answers if self.is_held_out else 0

    def longest_row_length(self) -> int:
        """Return the length of the longest in a sample of the training rows."""
        return max(self._lengths(self._sample(self._train, TARGET_TRAINING_ROWS)))

    def training_items(self, count: int) -> list[Item]:
        """Return a sample of up to `count` training rows, in the order of their hashes."""
        return self._items(self._searched_examples(), count)

    def some_rows(self, count: int) -> list[Row]:
        """Return the rows of `training_items`, or none if another trainer reads rows that this objective does not."""
        if self.is_hosts and self.objective.name == "custom":  # A `row_loss` was written for the protected rows alone.
            return []
        with ignoring(InputError):
            return [item.row for item in self.training_items(count)]
        return []

    @property
    def mean_row_length(self) -> float:
        return fmean(self._lengths(self.items))

    def dataset(self, rows: Any, label: str) -> Any:
        """Return held-out rows of the target as a dataset for `Trainer`."""
        if isinstance(rows, Mapping):
            return {name: self.dataset(part, f'{label}["{name}"]') for name, part in rows.items()}
        if (source := _source(rows, label)) is None:
            return None
        if (given := left_as_given(source, encoding := self._encoding(source))) is not None:
            return given
        if source.is_streamed:
            return streamed_dataset(encoding, self.warnings, None)
        return stored_dataset(encode_for_this_run(encoding), encoding, self.warnings)

    def _search(self, observe: Observer) -> None:
        """Go through rows that another trainer, or the user, encodes. Only the first texts are tokenised again."""
        for number, example in enumerate(self._searched_examples()):
            rows: list[Row] = []
            try:
                if example.tokenised:
                    rows = self._rows(example)
                elif number < STREAM_ROWS and example.payload is None:
                    writer = self.objective.writer if example.prompt else None
                    rows = one_row(writer.encode_prompt, example) if writer else self._rows(example)
            except InputError as error:  # Its trainer may accept what this objective does not.
                if example.tokenised and not self.is_hosts:
                    raise
                logger.debug("%s is searched for by its text alone: %s", example.place, error)
            observe(example, rows)
            if self._searched and not self._searched.is_streamed:
                self.row_keys.append(example.row_key)

    def _searched_examples(self) -> Iterator[Example]:
        """Yield the training rows. Those of another trainer that cannot be read here are passed over, and counted."""
        if self._searched is None or not self.is_hosts:
            yield from self._bounded_examples(self._searched)
            return
        tally, source = _PassingTally(self._searched.label), self._searched
        try:
            yield from read(source, self.objective, (), tally, range(STREAM_ROWS) if source.is_streamed else None)
        except InputError as error:
            tally.dropped, tally.first_refusal = tally.rows, tally.first_refusal or str(error)
        if tally.dropped == tally.rows:
            logger.debug("The target cannot be read: %s", tally.first_refusal)
            self.warnings.warn("the target's layout is its trainer's own, so it was not searched for held-out rows.")
        elif tally.dropped:
            self.warnings.warn(
                f"{tally.dropped} of the target's {tally.rows} rows were not searched for held-out rows, such as "
                f"{tally.first_refusal}"
            )

    def trained_examples(self) -> Iterator[tuple[Example, Item]]:
        """Yield the training rows as they were read. Only a row that was given as tokens has those in its item."""
        return ((example, self._item(example)) for example in self._searched_examples())

    def _lengths(self, items: list[Item]) -> list[int]:
        """Return the lengths of rows of the target, as it trains. Those of another trainer's are not known."""
        if self.objective.args.packing:
            return [self.objective.max_length]
        unknown = min(self.objective.max_length, ORDINARY_ROW) if self.objective.writer else 1
        return [len(item.row) for item in items] or [unknown]

    def _examples(
        self, source: Source, tally: Tally | None = None, only: Collection[int] | None = None
    ) -> Iterator[Example]:
        """Yield the usable examples. The others are reported once, by the pass that makes the dataset."""
        if source is not self._train or not self._set_aside:
            return read(source, self.objective, tally=tally, only=only)
        examples = read(source, self.objective, [self._group_by] if self._group_by else [], tally, only)
        return (example for example in examples if not self._is_set_aside(example))

    def _bounded_examples(self, source: Source | None) -> Iterator[Example]:
        """Yield all the examples, or the first ones of a stream, which may have no end."""
        if source is not None:
            yield from islice(self._examples(source), STREAM_ROWS if source.is_streamed else None)

    def _sample(self, source: Source | None, count: int) -> list[Item]:
        """Return up to `count` rows, and a few of each class that so small a sample would miss."""
        of_class = self._of_class if source is self._train else defaultdict(list)
        if source is self._train and self._sampled is not None:
            candidates: Iterable[Example] = self._sampled
        else:
            candidates = self._bounded_examples(source)
            candidates = candidates if source is self._train else self._noting(candidates, of_class)
        examples = sample(candidates, count).get("", [])
        taken = {example.row_key for example in examples}
        counts = Counter(name for example in examples for name in self._classes(example))
        for name, own in of_class.items():
            for example in own:
                if counts[name] < CLASS_ROWS and example.row_key not in taken:
                    taken.add(example.row_key)
                    counts.update(self._classes(example))
                    examples.append(example)
        return self._items(examples, max(count, len(examples)))

    def _noting(self, examples: Iterable[Example], of_class: dict[Any, list[Example]]) -> Iterator[Example]:
        """Yield the examples, and put the first few of each class into `of_class`."""
        for example in examples:
            for name in self._classes(example):
                if len(of_class[name]) < CLASS_ROWS:
                    of_class[name].append(example)
            yield example

    def _classes(self, example: Example) -> list[str | int]:
        return [example.label] if self.objective.classifier and isinstance(example.label, str | int) else []

    def _items(self, candidates: Iterable[Example], count: int) -> list[Item]:
        examples = sample(candidates, count).get("", [])
        windows = count // max(len(examples), 1)
        items = [Item.of(example, row) for example in examples for row in self._rows(example)[:windows]]
        put_in_context(items, None, self._rows, self.objective)
        return items

    def _rows(self, example: Example) -> list[Row]:
        with ignoring(UnusableRow), located(example.place):
            return given_answers(self.objective, example)
        return []

    def _item(self, example: Example) -> Item:
        rows = self._rows(example) if example.tokenised else []  # Only these have to be encoded for their keys.
        return Item.of(example, rows[0] if rows else Row.of(), self._group_by)

    def _is_set_aside(self, example: Example) -> bool:
        item = self._item(example)
        return item.group in self._set_aside or item.text_key in self._set_aside


def _source(rows: Any, label: str) -> Source | None:
    return rows if rows is None or isinstance(rows, Source) else Source(rows, label)
