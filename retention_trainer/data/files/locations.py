"""From a path, a glob, a hub id or a list of them to the rows that are stored there."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError
from .decoding import COMPRESSIONS
from .folders import FORMATS, folder_files, glob_files, matches
from .images import image_files, read_image_folder, split_folder
from .lines import Placed
from .stored import describes_itself, read_dataset, read_parquet
from .text_files import READERS, format_of, read_text_file
from .workbooks import read_workbook

#: Rows, with the folder that their own paths start from.
Part = tuple[Path, Iterator[Placed]]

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
    for name in _names(rows) if is_path(rows) else ():
        if _exists(path := _parts(name)["path"]):
            found.append(Path(path))
        elif "\0" not in name:
            found += matches(Path(name))
    return found


def open_parts(rows: Any, needs_labels: bool = True) -> list[Part]:
    """Return a part for each file or folder that is named. A wrong name is refused before any row is read."""
    return [part for name in _names(rows) for part in _open(name, needs_labels)]


def _open(name: str, needs_labels: bool) -> list[Part]:
    parts = _parts(name)
    path = Path(parts["path"])
    if not _exists(path):
        if not is_local(name, Path()):
            return [(Path(), read_dataset(name, parts["path"], parts["name"], parts["split"] or "train"))]
        if glob.escape(name) != name and ("*" in name or "?" in name or matches(Path(name))):
            return [part for found in glob_files(Path(name)) for part in _open(str(found), needs_labels)]
    elif path.is_dir():
        return [_open_folder(name, path, parts["name"], parts["split"], needs_labels)]
    elif format_of(path) == ".xlsx":
        return [(path.parent, read_workbook(path, parts["split"]))]
    elif parts["path"] == name and path.is_file():
        return [(path.parent, _read_file(path))]
    raise InputError(f"{name}: no such file or folder. Correct the path; in a recipe it is relative to the recipe.")


def _read_file(path: Path) -> Iterator[Placed]:
    if (kind := format_of(path)) not in FORMATS:
        raise InputError(
            f"{path}: unknown kind of file. Save it as one of: {', '.join(FORMATS)}. Text may be compressed, as in "
            "rows.jsonl.gz."
        )
    return read_text_file(path) if kind in READERS else read_workbook(path) if kind == ".xlsx" else read_parquet(path)


def _open_folder(name: str, path: Path, config: str | None, split: str | None, needs_labels: bool) -> Part:
    if _holds_images(path):
        folder = split_folder(path, split)
        listed = [file for suffix in (".csv", ".jsonl") if (file := folder / f"metadata{suffix}").is_file()]
        listed += sorted(folder.glob("*.coco.json"))
        return folder, read_text_file(listed[0]) if listed else read_image_folder(folder, needs_labels)
    is_sliced = split and not re.fullmatch(r"[\w.]+", split)
    if not (config or is_sliced or describes_itself(path)) and (files := folder_files(path, split)):
        return path, chain.from_iterable(map(_read_file, files))
    return path, read_dataset(name, str(path.absolute()), config, split or "train")


def _holds_images(folder: Path) -> bool:
    """Whether the rows are the images themselves. A dataset's folder may have a picture for its README."""
    has_tables = any(any(folder.glob(pattern)) for pattern in ("*.parquet", "*/*.parquet", "*.arrow", "*/*.arrow"))
    return not has_tables and any(image_files(folder))


def is_local(name: str, folder: Path) -> bool:
    """Whether `name`, seen from `folder`, means something on disk and not a hub id."""
    path = _hub_parts(name)["path"]
    return (
        any(Path(one).suffix.lower() in (*FORMATS, *COMPRESSIONS, ".xls") for one in (name, path))
        or name.startswith((".", "~", "/"))
        or bool(set("*?[") & set(path))
        or _exists(folder / name)
        or _exists(folder / path)
    )


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path's raises on a name that is too long)


def _parts(name: str) -> dict[str, Any]:
    return {"path": name, "name": None, "split": None} if _exists(name) else _hub_parts(name)


def _hub_parts(name: str) -> dict[str, Any]:
    match = _HUB_ID.fullmatch(name)
    return match.groupdict() if match else {"path": name, "name": None, "split": None}
