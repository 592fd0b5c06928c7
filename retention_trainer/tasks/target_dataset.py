"""The target's rows as a dataset for `Trainer`."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import datasets
import torch

from ..data.examples import Example
from ..data.files.lines import Record
from ..data.sources import STREAM_ROWS, Source
from ..data.tally import Tally
from ..errors import InputError, located
from ..objectives.base import Objective
from ..objectives.own_labels import LabelsItsRows
from ..objectives.rows import Row
from ..objectives.target_hooks import TOKENS
from ..run_warnings import RunWarnings
from .encoded_rows import EncodedRows, Encoding, write_records
from .packing import packed
from .reading import encoded, given_answers, one_row, read, report_tally
from .target_cache import temporary_folder

#: Is shown each example and the rows that it became, which may be none.
Observer = Callable[[Example, list[Row]], None]


def left_as_given(source: Source, encoding: Encoding) -> Any:
    """Return a dataset of rows that the user has encoded and that are not to be encoded again, or else `None`."""
    objective = encoding.objective
    if (first := next(encoding.examples(Tally(source.label), None), None)) is None:
        raise InputError(f"{source.label}: every row is also a validation or held-out row. Give those in other files.")
    if first.is_encoded and not source.is_path:
        if objective.user_collator:
            return source.rows
        if first.payload is not None and not source.is_streamed:
            return _Transformed(source, objective)
    objective.check_collator()
    return None


def stored_dataset(rows: EncodedRows, encoding: Encoding, warnings: RunWarnings) -> datasets.Dataset:
    for message in rows.warnings:
        warnings.warn(message)
    if not (encoding.training and encoding.objective.args.packing):
        return rows.dataset
    path = temporary_folder() / "packed.arrow"
    sequences = packed(rows.dataset.__iter__, encoding.objective.max_length)
    write_records(path, sequences, _packed_features(encoding.objective))
    return datasets.Dataset.from_file(str(path))


def streamed_dataset(encoding: Encoding, warnings: RunWarnings, observe: Observer | None) -> datasets.IterableDataset:
    """Return a stream that is encoded as it is read. Its first rows are tried now, so that their faults show early."""
    objective, records = encoding.objective, partial(_records, encoding, warnings)
    deque(records(observe, STREAM_ROWS), maxlen=0)
    if not (encoding.training and objective.args.packing):
        return datasets.IterableDataset.from_generator(records, datasets.Features(objective.features))
    sequences = partial(packed, records, objective.max_length)
    return datasets.IterableDataset.from_generator(sequences, datasets.Features(_packed_features(objective)))


def unlabelled_records(source: Source, objective: Objective) -> list[Record] | None:
    """Return the records of rows to predict, if the first has no label and the model can do without."""
    if objective.user_collator or objective.is_encoder_decoder or not objective.has_labels:
        return None
    examples = read(source, objective, tally=(tally := Tally(source.label)), needs_labels=False)
    if not (first := next(examples)).is_unanswered:
        return None
    records = []
    for example in chain([first], examples):
        with located(example.place):
            if objective.writer:
                rows = one_row(objective.writer.encode_prompt, example)
            elif isinstance(objective, LabelsItsRows):
                rows = objective.encode_unlabelled(example)
            else:
                rows = one_row(objective.encode, replace(example, is_unlabelled=True))
            if not rows:
                raise InputError("it is longer than max_length. Raise that, or shorten the row.")
        records += [objective.record(row, training=False) for row in rows]
    if tally.dropped:  # The predictions would no longer line up with the rows.
        raise tally.refusal("and each row needs a prediction")
    return records


def collate_unlabelled(objective: Objective, records: list[Record]) -> dict[str, Any]:
    return {name: values for name, values in objective.collate(records).items() if name != "labels"}


def _packed_features(objective: Objective) -> dict[str, Any]:
    return objective.features | {"position_ids": TOKENS}


def _records(
    encoding: Encoding, warnings: RunWarnings, observe: Observer | None = None, limit: int | None = None
) -> Iterator[Record]:
    objective, tally = encoding.objective, Tally(encoding.label)

    def watched() -> Iterator[Example]:
        next_report = STREAM_ROWS
        for example in islice(encoding.examples(tally, None), limit):
            yield example
            if tally.rows >= next_report:
                report_tally(tally, warnings)
                next_report *= 2

    def encode(example: Example) -> list[Row]:
        rows = []
        try:
            rows = given_answers(objective, example)
        finally:
            if observe:
                observe(example, rows)
        return rows

    for _, row in encoded("the target", watched(), encode, tally, objective, warnings):
        yield objective.record(row, encoding.training)
    report_tally(tally, warnings)


class _Transformed(torch.utils.data.Dataset):
    """A dataset that makes its own pixels, read anew each time, so that a random transform stays random."""

    def __init__(self, source: Source, objective: Objective) -> None:
        self.source, self.objective = source, objective

    def __len__(self) -> int:
        return len(self.source.rows)

    def __getitem__(self, index: int) -> Record:
        example = self.source.example(self.objective.read_columns, index)
        with located(example.place):
            row = self.objective.encode(example)
        assert row is not None
        return self.objective.record(row, training=False)
