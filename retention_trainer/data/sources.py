"""Anything that holds rows (a file, a folder, a hub id, a dataset) as one stream of examples."""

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
from .examples import Cells, Example, check_column_map, is_missing
from .files import READERS, Placed, read_text_file
from .images import image_files, read_image_folder, split_folder
from .stored import read_dataset, read_parquet, read_rows

FILE_SUFFIXES = (*READERS, ".parquet")
_HUB_ID = re.compile(r"(?P<path>.+?)(?::(?P<name>[\w.-]+))?(?:@(?P<split>[^@/]+))?")


Layout = Callable[[Cells], Example]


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
            if not all(is_missing(value) or (isinstance(value, str) and not value) for value in record.values()):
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
            return Path(), read_rows(self.rows, self.label)
        name, path = str(self.rows), Path(self.rows).expanduser()
        if path.is_file():
            if path.suffix.lower() not in FILE_SUFFIXES:
                raise InputError(f"{name}: unknown kind of file. Save it as one of: {', '.join(FILE_SUFFIXES)}.")
            return path.parent, read_text_file(path) if path.suffix.lower() in READERS else read_parquet(path)
        parts: dict[str, Any] = {"path": name, "name": None, "split": None} if path.exists() else _hub_parts(name)
        path = Path(parts["path"]).expanduser()
        if not path.is_dir():
            if is_local(name, Path()):
                raise InputError(
                    f"{name}: no such file or folder. Correct the path; in a recipe it is relative to the recipe."
                )
            return Path(), read_dataset(name, parts["path"], parts["name"], parts["split"] or "train")
        if not _holds_images(path):
            return path, read_dataset(name, str(path.absolute()), parts["name"], parts["split"] or "train")
        folder = split_folder(path, parts["split"])
        listed = [file for suffix in (".csv", ".jsonl") if (file := folder / f"metadata{suffix}").is_file()]
        return folder, read_text_file(listed[0]) if listed else read_image_folder(folder)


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
