"""Which files a glob or a folder stands for."""

import glob
import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS, DataFilesDict, get_data_patterns

from ...errors import InputError
from .decoding import warn_once
from .paths import files_under
from .text_files import READERS, format_of

FORMATS = (*READERS, ".parquet", ".xlsx")
#: Formats that `datasets` reads and we do not.
_PACKED = (".arrow", ".zip", ".tar", ".zst", ".lz4")
#: Names of the temporary files of Python and of an open workbook.
_STRAY = re.compile(r"(^|/)(__|~\$)")
_HELD_OUT_WORDS = "|".join(word for split, words in SPLIT_KEYWORDS.items() if split != "train" for word in words)
#: Matches a split's file, such as `train_01.csv`, `test/a.csv` and `sft-00000-of-00002.parquet`; but not
#: `train-tickets.csv` or `training_2025.csv`.
_NAMED_AS_SPLIT = re.compile(
    rf"(^|/)(train[-_ ]?0*\d{{0,3}}[./]|training/|({_HELD_OUT_WORDS})[-_ \d]*[./])|-\d{{5}}-of-\d{{5}}"
)


def matches(pattern: Path) -> list[Path]:
    """Return what a glob matches, in order. Folders that exist are taken as spelt, brackets and all."""
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())  # noqa: PTH112 (never raises)
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    return [root / name for name in sorted(set(found)) if not Path(name).name.startswith("~$")]


def glob_files(pattern: Path) -> list[Path]:
    """Return the data files that a glob matches; or, if it matches none, the folders."""
    found = matches(pattern)
    chosen = [path for path in found if format_of(path) in FORMATS and path.is_file()]
    chosen = chosen or [path for path in found if path.is_dir()]
    if not chosen:
        raise InputError(
            f"{pattern}: it matches no file of a known kind ({', '.join(FORMATS)}). Correct the pattern; in a recipe "
            "it is relative to the recipe."
        )
    read = {*chosen, *(parent for path in chosen for parent in path.parents)}
    _name_left_out(pattern, [path for path in found if path not in read])
    return chosen


def folder_files(folder: Path, split: str | None) -> list[Path]:
    """Return all of a folder's data files or, if it is divided into splits, those of one: `train` unless named.

    An empty list means that only `datasets` can read the folder.
    """
    base = glob.escape(str(folder.absolute()))
    everything = [path for path in _walk(folder) if path.name not in FILES_TO_IGNORE]
    files = _without_strays([path for path in everything if format_of(path) in (*FORMATS, *_PACKED)])
    if not files or 2 * sum(format_of(path) in _PACKED for path in files) > len(files):
        return []
    by_name = {str(path.absolute()): path for path in files}
    splits = {
        str(name): [by_name[found] for found in dict.fromkeys(map(os.path.normpath, names)) if found in by_name]
        for name, names in DataFilesDict.from_patterns(get_data_patterns(base), base_path=base).items()
    }
    in_a_split = {path for paths in splits.values() for path in paths}
    named = {path for path in in_a_split if _NAMED_AS_SPLIT.search(path.relative_to(folder).as_posix())}
    is_certain = split not in (None, "train") or len(in_a_split) == len(files)
    is_divided = is_certain or named or sum(map(bool, splits.values())) > 1
    chosen = splits.get(split or "train") if is_divided else files
    if not chosen:
        raise InputError(
            f'{folder}: no split "{split or "train"}" (found {", ".join(splits)}, by the names of its files). Name '
            f"one, as in {folder.name}@{next(iter(splits))}, or give the files in a list or a glob."
        )
    known = (in_a_split if is_certain else named).union(chosen)
    tables = [path for path in everything if format_of(path) in (*FORMATS, *_PACKED, ".xls", ".ods")]
    _name_left_out(folder, [path for path in tables if path not in known] + [p for p in chosen if p.suffix in _PACKED])
    return [path for path in chosen if format_of(path) in FORMATS]


def _walk(folder: Path) -> list[Path]:
    """Return the files under a folder in order, each once although links may lead to its folder again."""
    files = (file for file in files_under(folder) if not _STRAY.search(file.relative_to(folder).as_posix()))
    real = cache(Path.resolve)
    return sorted({real(file.parent) / file.name: file for file in files}.values(), key=str)


def _without_strays(files: list[Path]) -> list[Path]:
    """Leave out .txt and .json files among files of another kind: they are likely a licence or statistics."""
    kinds = Counter(map(format_of, files))
    kinds[".json"] += kinds.pop(".jsonl", 0) + kinds.pop(".ndjson", 0)
    strays = {
        kind
        for kind, others in ((".txt", kinds.keys() - {".txt"}), (".json", kinds.keys() - {".txt", ".json"}))
        if any(kinds[other] >= kinds[kind] for other in others)
    }
    return [path for path in files if format_of(path) not in strays]


def _name_left_out(source: Path, paths: list[Path]) -> None:
    if paths:
        names = ", ".join(repr(path.name) for path in paths[:20]) + f" and {len(paths) - 20} more" * (len(paths) > 20)
        warn_once(f"{source}: not read: {names}. To choose the files yourself, give a list or a glob.")
