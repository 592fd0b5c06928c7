"""The old model's scores on disk: Arrow files, in which each row stands under a hash of all that shaped it."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, chain, compress, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.examples import digest
from ..errors import InputError, ignoring
from ..objectives.joined_rows import JoinedRows
from ..objectives.rows import ScoredRow
from .batches import chunks

FORMAT_VERSION = 1
#: The most files that stay mapped. Linux allows a process about 65,000.
MOST_MAPPED_FILES = 4096
#: The most rows that are written at once, since Arrow takes several times their own memory to write them.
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
        "key": pa.uint64(),
    }
)
_ROW_FIELDS = _SCHEMA.names[:-1]


class ScoredRows(Sequence[ScoredRow]):
    """A file of scored rows, mapped and not loaded. Its last two columns are optional."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if self.metadata.get("format_version") != str(FORMAT_VERSION):
            raise pa.ArrowInvalid(f"{path} is not a reference cache of format {FORMAT_VERSION}")

    @classmethod
    def find(cls, path: Path) -> "ScoredRows | None":
        """Open a file if it is there and whole. Anything else can be computed again."""
        with ignoring(OSError, pa.ArrowInvalid):
            return cls(path)
        return None

    @property
    def metadata(self) -> dict[str, str]:
        return {name.decode(): value.decode() for name, value in (_mapped(self).schema.metadata or {}).items()}

    def __len__(self) -> int:
        return _mapped(self).num_rows

    def __iter__(self) -> Iterator[ScoredRow]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        cells = {name: column[index] for name, column in zip(_ROW_FIELDS, _mapped(self).columns, strict=False)}
        entropy, payload = (cells.pop(name).as_py() for name in ("entropy", "payload"))
        arrays = {name: cell.values.to_numpy() for name, cell in cells.items() if cell.is_valid}
        return ScoredRow(entropy=entropy, payload=payload, **arrays)


class RowCache:
    """One model's scores, by the keys of their rows. A row is stored once, however many runs ask for it.

    Args:
        folders: Where to look. New rows go to the last.
        key: All that shapes the scores besides the rows: the weights, the precision, the kind of device.
        model_name: What the `cache` command calls the model.
    """

    def __init__(self, folders: Sequence[Path], key: object, model_name: str) -> None:
        self.folders, self.prefix, self.model_name = folders, f"scores-{digest(key):016x}", model_name
        self._files: dict[Path, ScoredRows] = {}
        #: The keys of each of those files, in arrays, since other runs may have left millions.
        self._keys: list[np.ndarray] = []
        self.refresh()

    def refresh(self) -> None:
        """Take in the files that have been written since, by any process."""
        paths = (path for folder in self.folders for path in sorted(folder.glob(f"{self.prefix}-*.arrow")))
        for path in paths:
            if path not in self._files and (rows := ScoredRows.find(path)) is not None:
                self._files[path] = rows
                self._keys.append(_mapped(rows)["key"].to_numpy().copy())

    def lacks(self, keys: list[int]) -> list[int]:
        return list(compress(keys, self._positions(keys) < 0))

    def rows(self, keys: list[list[int]]) -> list[Sequence[ScoredRow]]:
        """Return the rows of each list of keys."""
        if ((positions := self._positions(list(chain(*keys)))) < 0).any():
            raise InputError(f"{self.folders[-1]}: scores were deleted as the run wrote them. Start it again.")
        stored = JoinedRows(list(self._files.values()), sizes=map(len, self._keys))
        return [stored.select(positions[start:end]) for start, end in pairwise(accumulate(map(len, keys), initial=0))]

    def _positions(self, keys: list[int]) -> np.ndarray:
        """Return where each key first stands among all the files' rows, or -1."""
        wanted, known = pa.array(keys, pa.uint64()), pa.chunked_array(self._keys, pa.uint64())
        return pc.index_in(wanted, known).fill_null(-1).to_numpy()

    def add(self, keys: list[int], rows: list[ScoredRow]) -> None:
        self.folders[-1].mkdir(parents=True, exist_ok=True)
        write(self.folders[-1] / f"{self.prefix}-{digest(keys):016x}.arrow", [rows], keys, model=self.model_name)


@lru_cache(MOST_MAPPED_FILES)
def _mapped(rows: ScoredRows) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(rows.path))).read_all()


def write(path: Path, parts: Iterable[list[ScoredRow]], keys: Iterable[int] = (), **metadata: str) -> None:
    schema, remaining = _SCHEMA.with_metadata({"format_version": str(FORMAT_VERSION), **metadata}), iter(keys)
    with atomic_write(path) as partial, pa.ipc.new_file(str(partial), schema) as writer:
        for rows in chain.from_iterable(chunks(part, _ROWS_PER_WRITE) for part in parts):
            columns = {name: [getattr(row, name) for row in rows] for name in _ROW_FIELDS}
            writer.write_table(pa.table(columns | {"key": [next(remaining, None) for _ in rows]}, schema=schema))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write under another name first, so that no reader, and no run that shares the cache, meets half a file."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
