"""Anything that holds rows (a file, a folder, a hub id, a dataset) as one stream of examples."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import torch

from ..errors import InputError, located
from .columns.flags import binary_columns
from .conversations import conversation_or_text
from .examples import Cells, ColumnMap, Example, check_column_map, is_missing
from .files.lines import Record
from .files.locations import is_path, open_parts
from .files.stored import read_rows
from .tally import Tally

ColumnReader = Callable[[Cells], Example]
#: A stream may have no end, so its share of unusable rows is checked after this many, and from then on as it is read.
STREAM_ROWS = 1000


@dataclass
class Source:
    """Rows as the user gave them.

    Args:
        rows: One or more paths, a hub id (`org/name:config@split`), a dataset, a `DataFrame` or a list of dicts.
        label: What errors call rows that have no path.
        columns: As `ColumnMap`.
    """

    rows: Any
    label: str
    columns: ColumnMap | None = None

    def __post_init__(self) -> None:
        if isinstance(self.rows, pd.DataFrame):
            self.rows = self.rows.rename(columns=str).to_dict("records")
        if self.is_path:
            paths = self.rows if isinstance(self.rows, list | tuple) else [self.rows]
            self.label = ", ".join(map(str, paths)) if len(paths) < 3 else f"{paths[0]} and {len(paths) - 1} more"
        elif isinstance(self.rows, Mapping) or not (isinstance(self.rows, Iterable) or hasattr(self.rows, "__len__")):
            raise InputError(
                f"{self.label}: a {type(self.rows).__name__} is not a set of rows. Give a path, a hub id, a list of "
                'dicts or one split of a dataset, such as dataset["train"].'
            )

    def check_columns(self) -> None:
        with located(self.label):
            check_column_map(self.columns or {})

    @property
    def is_path(self) -> bool:
        return is_path(self.rows)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.rows, datasets.IterableDataset | torch.utils.data.IterableDataset)

    @cached_property
    def binary_columns(self) -> dict[str, bool]:
        """The columns of zeros and ones, each with whether it has a zero. A stream's first rows decide."""
        records = islice(self.records(needs_labels=False), STREAM_ROWS if self.is_streamed else None)
        return binary_columns(record for _, _, record in records)

    def examples(
        self,
        read_columns: ColumnReader = conversation_or_text,
        keep: Iterable[str] = (),
        tally: Tally | None = None,
        only: Collection[int] | None = None,
        needs_labels: bool = True,
    ) -> Iterator[Example]:
        """Yield at least one row, with the values of the `keep` columns. `tally` counts the unusable ones.

        With `only`, just the records of those numbers are read, and judging the tally is left to the caller. Unless it
        `needs_labels`, a folder's images may be in no class's folder.
        """
        tally, end = tally or Tally(self.label), None if only is None else max(only, default=-1) + 1
        for number, (folder, place, record) in enumerate(islice(self.records(needs_labels), end)):
            if only is not None and number not in only:
                continue
            if all(is_missing(value) or (isinstance(value, str) and not value) for value in record.values()):
                continue
            tally.rows += 1
            example = None
            with tally.dropping(place):
                cells = Cells(record, place, self.columns or {}, keep, folder, lambda: self.binary_columns)
                example = read_columns(cells)
                tally.note_unread(cells)
            if example is not None:
                example.number = number
                yield example
            elif self.is_streamed and tally.rows >= STREAM_ROWS:
                tally.check()
        if only is not None:
            return
        if not tally.rows:
            raise InputError(f"{self.label}: no rows. Add some, or give other data.")
        tally.check()

    def example(self, read_columns: ColumnReader, index: int) -> Example:
        """Return one row of a dataset in memory, as its transform gives it this time."""
        place = f"{self.label}, row {index + 1}"
        with located(place):
            row, columns = dict(self.rows[index]), self.columns or {}
            return read_columns(Cells(row, place, columns, (), Path(), binary_columns=lambda: self.binary_columns))

    def records(self, needs_labels: bool = True) -> Iterator[tuple[Path, str, Record]]:
        """Yield each row with the folder that its own paths start from, and its place."""
        parts = open_parts(self.rows, needs_labels) if self.is_path else [(Path(), read_rows(self.rows, self.label))]
        return ((folder, place, record) for folder, records in parts for place, record in records)
