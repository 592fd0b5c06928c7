"""Which split a file or a folder belongs to, by its name."""

import re
from collections.abc import Iterable
from pathlib import Path

from ...errors import InputError

SPLIT = re.compile(r"(?<![a-z])(?:(train|test)(?:ing)?|(val)(?:id|idation)?|(dev|eval))(?![a-z])")
_SYNONYMS = {"dev": "val", "eval": "test"}


def split_in(name: str) -> str | None:
    """Return the split that a name such as `Validation` or `seg_train` speaks of."""
    match = SPLIT.search(name.lower())
    word = match and next(filter(None, match.groups()))
    return word and _SYNONYMS.get(word, word)


def split_of(path: Path, folder: Path) -> str | None:
    """Return the split that the part of `path` below `folder` speaks of."""
    return split_in(path.relative_to(folder).as_posix()) if path.is_relative_to(folder) else None


def of_split(folder: Path, paths: Iterable[Path], split: str | None) -> list[Path]:
    """Return those of the paths under `folder` that are in a split. Unless named, that is `train` or the only one."""
    splits = {path: split_of(path, folder) for path in paths}
    found, wanted = set(splits.values()), split_in(split or "train")
    if split:
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        if named := [path for path in splits if word.search(path.relative_to(folder).as_posix().lower())]:
            return named
    if wanted == "train" and wanted not in found and None in found:
        return [path for path, own in splits.items() if own is None]
    if not split and len(found) == 1:
        return list(splits)
    if wanted is None or wanted not in found:
        names = ", ".join(path.relative_to(folder).as_posix() for path in list(splits)[:8])
        raise InputError(
            f'{folder}: no split "{split or "train"}" (found {names}). Name one that it has, as in {folder.name}@test.'
        )
    return [path for path, own in splits.items() if own == wanted]
