"""Anything that holds rows (a file, a folder, a hub id, a dataset) as one stream of examples."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch

from ..errors import InputError, located
from .conversations import conversation_or_text
from .examples import Cells, Example, check_column_map
from .files import READERS, Placed, read_text_file
from .images import image_files, read_image_folder, split_folder

FILE_SUFFIXES = (*READERS, ".parquet")
_HUB_ID = re.compile(r"(?P<path>.+?)(?::(?P<name>[\w.-]+))?(?:@(?P<split>[^@/]+))?")


Layout = Callable[[Cells], Example]


class NamedLabel(int):
    """A `ClassLabel`'s value: its number to a row that is encoded, and its name as text."""

    name: str

    def __str__(self) -> str:
        return self.name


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

    def examples(self, layout: Layout = conversation_or_text, keep: Iterable[str] = ()) -> Iterator[Example]:
        """Yield the rows, with the values of the `keep` columns. There is at least one."""
        empty = True
        folder, records = self._open()
        for place, record in records:
            if any(value is not None and not (isinstance(value, str) and value == "") for value in record.values()):
                empty = False
                with located(place):
                    example = layout(Cells(record, place, self.columns or {}, keep, folder))
                yield example
        if empty:
            raise InputError(f"{self.label}: no rows. Add some, or give other data.")

    def example(self, layout: Layout, index: int) -> Example:
        """Return one row of a dataset in memory, as its transform gives it this time."""
        place = f"{self.label}, row {index + 1}"
        with located(place):
            return layout(Cells(dict(self.rows[index]), place, self.columns or {}, (), Path()))

    def _open(self) -> tuple[Path, Iterator[Placed]]:
        """Return the folder that the rows' own paths start from, and the rows."""
        if not self.is_path:
            return Path(), self._numbered(self.rows)
        name, path = str(self.rows), Path(self.rows).expanduser()
        if path.suffix.lower() in READERS and path.is_file():
            return path.parent, read_text_file(path)
        parts: dict[str, Any] = {"path": name, "name": None, "split": None} if path.exists() else _hub_parts(name)
        path = Path(parts["path"]).expanduser()
        if path.is_dir() and _holds_images(path):
            folder = split_folder(path, parts["split"])
            listed = [file for suffix in (".csv", ".jsonl") if (file := folder / f"metadata{suffix}").is_file()]
            return folder, read_text_file(listed[0]) if listed else read_image_folder(folder)
        return path.parent if path.is_file() else Path(), self._numbered(_load_dataset(path, parts, name))

    def _numbered(self, rows: Any) -> Iterator[Placed]:
        features = getattr(rows, "features", None) or {}
        names = {column: kind.names for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        if isinstance(rows, datasets.Dataset) and rows.format["type"] is None:
            # Decoded here, a broken image could not be named, and every row that is not sampled would cost time.
            for column in [column for column, kind in features.items() if isinstance(kind, datasets.Image)]:
                rows = rows.cast_column(column, datasets.Image(decode=False))
        if not isinstance(rows, Iterable):
            rows = map(rows.__getitem__, range(len(rows)))
        for number, record in enumerate(rows, 1):
            if not isinstance(record, Mapping):
                raise InputError(f'{self.label}, row {number}: not a dict. Give rows such as {{"prompt": "..."}}.')
            record = dict(record)
            for column in names.keys() & record.keys():
                if record[column] is not None and record[column] >= 0:
                    record[column] = label = NamedLabel(record[column])
                    label.name = names[column][label]
            yield f"{self.label}, row {number}", record


def _holds_images(folder: Path) -> bool:
    """Whether the rows are the images themselves. A dataset's folder may have a picture for its README."""
    has_tables = any(any(folder.glob(pattern)) for pattern in ("*.parquet", "*/*.parquet", "*.arrow", "*/*.arrow"))
    return not has_tables and any(image_files(folder))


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


def _load_dataset(path: Path, parts: dict[str, Any], name: str) -> datasets.Dataset:
    split = parts["split"] or "train"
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
