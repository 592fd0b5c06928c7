"""The old model's scores on disk: one Arrow file for each set of rows, named by a hash of all that shaped it."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

import pyarrow as pa

from ..objectives.rows import ScoredRow
from .batches import chunks

FORMAT_VERSION = 1
#: A task has three files, and Linux lets a process map about 65,000.
MOST_MAPPED_FILES = 4096
#: Arrow takes several times the rows' own memory to write them.
_ROWS_PER_WRITE = 64
_SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "payload": pa.large_binary(),
        "token_losses": pa.list_(pa.float32()),
        "entropy": pa.float32(),
        "top_classes": pa.large_list(pa.int32()),
        "top_log_probs": pa.large_list(pa.float32()),
        "old_answer": pa.list_(pa.int32()),
        "old_values": pa.large_list(pa.float32()),
    },
    metadata={"format_version": str(FORMAT_VERSION)},
)
_NAMES = _SCHEMA.names
#: A file may lack the last column.
_SCHEMAS = (_SCHEMA, _SCHEMA.remove(len(_NAMES) - 1))


class ScoredRows(Sequence[ScoredRow]):
    """A cache file, mapped and not loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not any(_mapped(self).schema.equals(schema, check_metadata=True) for schema in _SCHEMAS):
            raise pa.ArrowInvalid(f"{path} is not a reference cache of format {FORMAT_VERSION}")

    @classmethod
    def find(cls, path: Path) -> "ScoredRows | None":
        """Open a file if it is there and whole. Anything else can be computed again."""
        try:
            return cls(path)
        except (OSError, pa.ArrowInvalid):
            return None

    def __len__(self) -> int:
        return _mapped(self).num_rows

    def __iter__(self) -> Iterator[ScoredRow]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        cells = {name: column[index] for name, column in zip(_NAMES, _mapped(self).columns, strict=False)}
        entropy, payload = (cells.pop(name).as_py() for name in ("entropy", "payload"))
        arrays = {name: cell.values.to_numpy() for name, cell in cells.items() if cell.is_valid}
        return ScoredRow(entropy=entropy, payload=payload, **arrays)


@dataclass
class Span(Sequence[ScoredRow]):
    """One task's rows in a file that several share."""

    rows: Sequence[ScoredRow]
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        return self.rows[self.indices[index]]


@dataclass
class Joined(Sequence[ScoredRow]):
    """Several files' rows. All but the last file have `size` rows."""

    parts: list[Sequence[ScoredRow]]
    size: int

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        return self.parts[index // self.size][index % self.size]


@lru_cache(MOST_MAPPED_FILES)
def _mapped(rows: ScoredRows) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(rows.path))).read_all()


def write(path: Path, parts: Iterable[list[ScoredRow]]) -> None:
    with atomic_write(path) as partial, pa.ipc.new_file(str(partial), _SCHEMA) as writer:
        for rows in chain.from_iterable(chunks(part, _ROWS_PER_WRITE) for part in parts):
            columns = {name: [getattr(row, name) for row in rows] for name in _NAMES}
            writer.write_table(pa.table(columns, schema=_SCHEMA))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write under another name first, so that no reader, and no run that shares the cache, meets half a file."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
