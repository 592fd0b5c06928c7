"""Anything that holds rows (a file, a folder, a hub id, a dataset) as one stream of examples."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch

from ..errors import InputError, located
from .columns import Example, check_column_map, to_example
from .files import READERS, Placed, read_text_file

FILE_SUFFIXES = (*READERS, ".parquet")
_HUB_ID = re.compile(r"(?P<path>.+?)(?::(?P<name>[\w.-]+))?(?:@(?P<split>[^@/]+))?")


@dataclass
class Source:
    """Rows as the user gave them.

    Args:
        rows: A path, a hub id (`org/name:config@split`), a dataset or a list of dicts.
        label: What errors call rows that have no path.
        columns: The data's own column names, by ours.
    """

    rows: Any
    label: str
    columns: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if self.is_path:
            self.label = str(self.rows)
        elif isinstance(self.rows, Mapping) or not (isinstance(self.rows, Iterable) or hasattr(self.rows, "__len__")):
            raise InputError(
                f"{self.label}: a {type(self.rows).__name__} is not a set of rows. Give a path, a hub id, a list of "
                'dicts or one split of a dataset, such as dataset["train"].'
            )
        with located(self.label):
            check_column_map(self.columns or {})

    @property
    def is_path(self) -> bool:
        return isinstance(self.rows, str | os.PathLike)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.rows, datasets.IterableDataset | torch.utils.data.IterableDataset)

    def examples(self, keep: Iterable[str] = ()) -> Iterator[Example]:
        """Yield the rows, with the values of the `keep` columns. There is at least one."""
        empty = True
        for place, record in self._records():
            if any(value is not None and not (isinstance(value, str) and value == "") for value in record.values()):
                empty = False
                with located(place):
                    example = to_example(record, place, self.columns or {}, keep)
                yield example
        if empty:
            raise InputError(f"{self.label}: no rows. Add some, or give other data.")

    def _records(self) -> Iterator[Placed]:
        rows = self.rows
        if self.is_path:
            path = Path(rows).expanduser()
            if path.suffix.lower() in READERS and path.is_file():
                yield from read_text_file(path)
                return
            rows = _load_dataset(path, str(rows))
        if not isinstance(rows, Iterable):
            rows = map(rows.__getitem__, range(len(rows)))
        for number, record in enumerate(rows, 1):
            if not isinstance(record, Mapping):
                raise InputError(f'{self.label}, row {number}: not a dict. Give rows such as {{"prompt": "..."}}.')
            yield f"{self.label}, row {number}", dict(record)


def is_local(name: str, folder: Path) -> bool:
    """Whether `name`, seen from `folder`, means something on disk and not a hub id."""
    return (
        Path(name).suffix.lower() in FILE_SUFFIXES
        or name.startswith((".", "~", "/"))
        or (folder / _hub_parts(name)["path"]).exists()
    )


def _hub_parts(name: str) -> dict[str, Any]:
    match = _HUB_ID.fullmatch(name)
    return match.groupdict() if match else {"path": name, "name": None, "split": None}


def _load_dataset(path: Path, name: str) -> datasets.Dataset:
    parts: dict[str, Any] = {"path": str(path), "name": None, "split": None} if path.exists() else _hub_parts(name)
    path, split = Path(parts["path"]).expanduser(), parts["split"] or "train"
    if is_local(name, Path()) and not path.exists():
        raise InputError(
            f"{name}: no such file or folder. Correct the path; in a recipe it is relative to the recipe."
        )
    if path.is_file() and path.suffix.lower() != ".parquet":
        raise InputError(f"{name}: unknown kind of file. Save it as one of: {', '.join(FILE_SUFFIXES)}.")
    try:
        if path.is_file():
            return datasets.Dataset.from_parquet(glob.escape(str(path)))
        if (path / datasets.config.DATASET_STATE_JSON_FILENAME).exists():
            return datasets.load_from_disk(path)
        if (path / datasets.config.DATASETDICT_JSON_FILENAME).exists():
            return datasets.load_from_disk(path / split)
        return datasets.load_dataset(str(path) if path.exists() else parts["path"], parts["name"], split=split)
    except Exception as error:  # `datasets`, Arrow and the hub's client share no narrower base.
        what = "cannot be loaded" if path.exists() else "no such file, and it cannot be loaded from the hub"
        raise InputError(
            f"{name}: {what} ({error.__cause__ or error}). Give a sound file, or a hub id as org/name:config@split."
        ) from error
