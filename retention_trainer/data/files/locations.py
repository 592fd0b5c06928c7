"""From a path, a glob, a hub id or a list of them to the rows that are stored there."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError
from .decoding import COMPRESSIONS
from .folders import FORMATS, folder_files, glob_files, matches
from .lines import Part, Placed
from .media_folders import open_media_folder
from .paths import exists
from .stored import describes_itself, read_dataset, read_parquet, sliced
from .text_files import READERS, format_of, read_text_file
from .workbooks import read_workbook
from .yolo import YAML, read_yolo_config

_HUB_ID = re.compile(r"(?P<path>.+?)(?::(?P<name>[\w.-]+))?(?:@(?P<split>[^@/]+))?")


def is_path(rows: Any) -> bool:
    """Whether `rows` says where rows are, as one name or a list of names, and is not the rows themselves."""
    names = rows if isinstance(rows, list | tuple) and rows else [rows]
    return all(isinstance(name, str | os.PathLike) for name in names)


def _names(rows: Any) -> list[str]:
    names = rows if isinstance(rows, list | tuple) else [rows]
    return [os.path.expanduser(name) for name in names]  # noqa: PTH111 (Path's raises on an unknown user)


def local_files(rows: Any) -> list[Path]:
    """Return the files and folders on disk that `rows` names: none for a hub id, or for rows in memory."""
    found = []
    for name in filter(None, _names(rows)) if is_path(rows) else ():
        if exists(path := _parts(name)["path"]):
            found.append(Path(path))
        elif "\0" not in name:
            found += matches(Path(name))
    return found


def open_parts(rows: Any, needs_labels: bool = True) -> Iterator[Part]:
    """Return a part for each file or folder that is named. A wrong name is refused before any row is read."""
    return chain(*(_open(name, needs_labels) for name in _names(rows)))


def _open(name: str, needs_labels: bool) -> Iterable[Part]:
    parts = _parts(name)
    path = Path(parts["path"])
    if not exists(path):
        if not is_local(name, Path()):
            if re.search(r"\s", re.split("[:@]", name)[0]):  # No hub id has a space.
                raise InputError(f'{name}: no such file. If it is a row, give dicts, as in [{{"prompt": "..."}}].')
            return read_dataset(name, parts["path"], parts["name"], parts["split"] or "train")
        if glob.escape(name) != name and ("*" in name or "?" in name or matches(Path(name))):
            return [part for found in glob_files(Path(name)) for part in _open(str(found), needs_labels)]
    elif path.is_dir():
        return sliced(name, parts["split"], partial(_open_folder, name, path, parts["name"], needs_labels))
    elif format_of(path) == ".xlsx":
        return [(path.parent, read_workbook(path, parts["split"]))]
    elif path.suffix.lower() in YAML:
        return sliced(name, parts["split"], lambda split: [(path.parent, read_yolo_config(path, split))])
    elif parts["path"] == name and path.is_file():
        return [(path.parent, _read_file(path))]
    raise InputError(f"{name}: no such file or folder. Correct the path; in a recipe it is relative to the recipe.")


def _read_file(path: Path) -> Iterator[Placed]:
    if (kind := format_of(path)) not in FORMATS:
        raise InputError(
            f"{path}: unknown kind of file. Save it as one of: {', '.join(FORMATS)}. Text may be compressed, as in "
            "rows.jsonl.gz."
        )
    return _rows_of(path, kind)


def _rows_of(path: Path, kind: str) -> Iterator[Placed]:
    """Yield a file's rows. It is opened only once they are asked for, since a folder may have thousands of files."""
    if kind in READERS:
        yield from read_text_file(path)
    else:
        yield from read_workbook(path) if kind == ".xlsx" else read_parquet(path)


def _open_folder(name: str, path: Path, config: str | None, needs_labels: bool, split: str | None) -> Iterable[Part]:
    for_datasets = bool(config or describes_itself(path))
    if parts := open_media_folder(path, split, needs_labels, for_datasets, _read_file):
        return parts
    if not for_datasets and (files := folder_files(path, split)):
        return [(file.parent, _read_file(file)) for file in files]
    return read_dataset(name, str(path.absolute()), config, split or "train")


def is_local(name: str, folder: Path) -> bool:
    """Whether `name`, seen from `folder`, means something on disk and not a hub id."""
    path = _hub_parts(name)["path"]
    return (
        any(Path(one).suffix.lower() in (*FORMATS, *COMPRESSIONS, *YAML, ".xls") for one in (name, path))
        or name.startswith((".", "~", "/"))
        or bool(set("*?[") & set(path))
        or exists(folder / name)
        or exists(folder / path)
    )


def _parts(name: str) -> dict[str, Any]:
    return _hub_parts(name, is_whole=exists(name))


def _hub_parts(name: str, is_whole: bool = False) -> dict[str, Any]:
    match = None if is_whole else _HUB_ID.fullmatch(name)
    return match.groupdict() if match else {"path": name, "name": None, "split": None}
