"""Parquet files, saved datasets and dataset repositories, on disk or on the hub."""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet as pq

from ...errors import InputError
from .lines import Part, Placed, Record
from .text_files import READERS, format_of, read_text_file

#: How many rows are read from Parquet at once. They are few, because a row may hold a photograph.
_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
#: Defaults that a dataset's card may change. Only `datasets` can then read its text files.
_LOADER_DEFAULTS = {"field": None, "names": None, "skiprows": None, "header": "infer", "sample_by": "line"}


class NamedLabel(int):
    """A `ClassLabel`'s value: its number to a row that is encoded, and its name as text."""

    name: str

    def __str__(self) -> str:
        return self.name


#: What a `ClassLabel` has in a row that nobody has labelled.
NO_LABEL = NamedLabel(-1)
NO_LABEL.name = ""


def read_rows(rows: Any, label: str, features: Any = None) -> Iterator[Placed]:
    """Yield the rows of a dataset or a list, with their numbers and the names of their classes."""
    features = features or getattr(rows, "features", None) or {}
    with_classes = {column for column, kind in features.items() if _has_classes(kind)}
    if isinstance(rows, datasets.Dataset) and rows.format["type"] is None:
        # Images and sounds are decoded later: only those of sampled rows, and where an error can name the row.
        for column, kind in features.items():
            if isinstance(kind, datasets.Image | datasets.Audio):
                rows = rows.cast_column(column, type(kind)(decode=False))
    if not hasattr(rows, "__iter__"):
        rows = map(rows.__getitem__, range(len(rows)))
    for number, record in enumerate(rows, 1):
        if not isinstance(record, Mapping):
            raise InputError(f'{label}, row {number}: not a dict. Give rows such as {{"prompt": "..."}}.')
        record = {name: _as_list(value) if _is_list_like(value) else value for name, value in record.items()}
        record |= {column: _named(record[column], features[column]) for column in with_classes & record.keys()}
        yield f"{label}, row {number}", record


def _has_classes(kind: Any) -> bool:
    inner = kind.values() if isinstance(kind, dict) else [kind.feature] if hasattr(kind, "feature") else []
    return isinstance(kind, datasets.ClassLabel) or any(map(_has_classes, inner))


def _named(value: Any, kind: Any) -> Any:
    """Return a cell with a `NamedLabel` for each value of a `ClassLabel`, at any depth."""
    if isinstance(value, dict) and isinstance(kind, dict):
        return {key: _named(own, kind.get(key)) for key, own in value.items()}
    if isinstance(value, list) and hasattr(kind, "feature"):
        return [own if own == -1 else _named(own, kind.feature) for own in value]
    if not isinstance(kind, datasets.ClassLabel) or value is None or not -1 <= value < len(kind.names):
        return value
    if value == -1:
        return NO_LABEL
    named = NamedLabel(value)
    named.name = kind.names[named]
    return named


def _is_list_like(value: Any) -> bool:
    """Whether a cell is a tuple or an array of objects, which is how pandas holds a list of turns."""
    return isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU")


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _as_list(item) for key, item in value.items()}
    return list(map(_as_list, value)) if isinstance(value, list | tuple) else value


def read_parquet(path: Path) -> Iterator[Placed]:
    """Stream a Parquet file. `datasets` would hold a row group, which can be the whole file, and cache a copy."""

    def records() -> Iterator[Record]:
        with _loading(str(path)), file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                for record in batch.to_pylist():
                    yield record | as_json.decode_example({name: record[name] for name in as_json})

    with _loading(str(path)):
        file = pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
    # `datasets` stores values of mixed types as JSON text, in which a string has quotes and escapes.
    as_json = datasets.Features({name: kind for name, kind in features.items() if "Json(" in repr(kind)})
    return read_rows(records(), str(path), features)


def describes_itself(folder: Path) -> bool:
    """Whether a folder is a saved dataset, or a repository whose card says which files it has or what they hold."""
    names = (datasets.config.DATASET_STATE_JSON_FILENAME, datasets.config.DATASETDICT_JSON_FILENAME)
    cards = [folder / name for name in (datasets.config.REPOCARD_FILENAME, datasets.config.REPOYAML_FILENAME)]
    with _loading(str(folder)):
        return any((folder / name).exists() for name in (*names, datasets.config.DATASETDICT_INFOS_FILENAME)) or any(
            re.search(rb"(?m)^(configs|dataset_info):", card.read_bytes()) for card in cards if card.is_file()
        )


def sliced(label: str, splits: str | None, open_split: Callable[[Any], Iterable[Part]]) -> Iterable[Part]:
    """Return the rows that `datasets` takes for `splits`, such as `train[:10%]+test`, given whole splits."""

    def taken(spec: str) -> Iterable[Part]:
        name, _, bounds = spec.strip().partition("[")
        rows = ((folder, row) for folder, part in open_split(name) for row in part)
        if bounds:
            count = sum(1 for _, part in open_split(name) for _ in part) if {"%", "-"} & set(bounds) else sys.maxsize
            with _loading(label):
                (span,) = datasets.ReadInstruction.from_spec(spec.strip()).to_absolute({name: count})
        for folder, row in islice(rows, span.from_, span.to) if bounds else rows:
            yield folder, iter([row])

    if splits and {"[", "+"} & set(splits):
        return chain.from_iterable(map(taken, splits.split("+")))
    return open_split(splits)


def read_dataset(label: str, path: str, config: str | None, split: str) -> Iterator[Part]:
    """Yield a split of a dataset's folder, or a split or a slice of a repository on the hub."""
    folder = Path(path)
    files: dict[str, list[Path]] = {spec.partition("[")[0].strip(): [] for spec in split.split("+")}
    with _loading(label, "cannot be loaded" if folder.exists() else "no such file, and the hub cannot give it"):
        if (folder / datasets.config.DATASET_STATE_JSON_FILENAME).exists():
            rows = datasets.load_from_disk(folder)
            if split not in ("train", str(rows.split)):
                raise ValueError(f'it holds one set of rows, and no split "{split}"')
        elif (folder / datasets.config.DATASETDICT_JSON_FILENAME).exists():
            rows = datasets.load_from_disk(folder / split)
        else:
            with _without_wildcards(path) as plain:
                builder = datasets.load_dataset_builder(plain, config)
                for name in files:
                    files[name] = [file if plain == path else file.resolve() for file in _text_files(builder, name)]
                if not all(files.values()):
                    rows = datasets.load_dataset(plain, config, split=split)

    def parts(name: str) -> list[Part]:
        return [(file.parent if folder.exists() else Path(), read_text_file(file)) for file in files[name]]

    if all(files.values()):
        yield from sliced(label, split, parts)
    else:
        yield folder if folder.exists() else Path(), read_rows(rows, label)


@contextmanager
def _without_wildcards(path: str) -> Iterator[str]:
    """Yield a path of links to a folder such as `set [v2]`, whose own path `datasets` would take for a glob."""
    if glob.escape(path) == path or not Path(path).is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as links:
        yield shutil.copytree(path, f"{links}/rows", copy_function=os.symlink, ignore=shutil.ignore_patterns(".git"))


def _text_files(builder: Any, split: str) -> list[Path]:
    """Return a split's files if they can be read as any text file is, with no types guessed."""
    files = [file for name, own in (builder.config.data_files or {}).items() if split in (name, "all") for file in own]
    has_classes = _has_classes(builder.info.features or {})
    is_plain = all(getattr(builder.config, name, value) == value for name, value in _LOADER_DEFAULTS.items())
    if has_classes or not is_plain or not all(format_of(Path(file)) in READERS for file in files):
        return []
    return [Path(file) for file in datasets.DownloadManager().download(files)]


@contextmanager
def _loading(label: str, what: str = "cannot be loaded") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets`, Arrow and the hub's client share no narrower base.
        raise InputError(
            f"{label}: {what} ({error.__cause__ or error}). Give a sound file, or a hub id as org/name:config@split."
        ) from error
