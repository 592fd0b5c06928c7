"""Hashes of the rows that a model was trained on. They are saved beside it, so that `check` can leave those out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.feather

from ..data.examples import Example
from ..errors import InputError, require_format

FORMAT_VERSION = 1
#: `Trainer` uploads no file whose name begins with an underscore.
TRAINED_ROWS_NAME = "_retention_trained.arrow"


@dataclass
class TrainedRows:
    """A set of the hashes by which a row and its near-duplicates are known, as `Clusters.keys` gives them."""

    _keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    #: The texts of those among a check's protected rows. A benchmark's question may stand inside one.
    texts: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, keys: Iterable[int] | np.ndarray | Self) -> None:
        if not isinstance(keys, np.ndarray):
            keys = keys._keys if isinstance(keys, TrainedRows) else np.fromiter(keys, np.uint64)
        self._keys = np.union1d(self._keys, keys)

    def has_any(self, keys: Iterable[int | None]) -> bool:
        wanted = np.array([key for key in keys if key is not None], np.uint64)
        return bool(len(self) and (self._keys.take(self._keys.searchsorted(wanted), mode="clip") == wanted).any())

    def has(self, example: Example) -> bool:
        """Whether a row is known by its text or its file. Once it is encoded, its tokens may find it too."""
        return bool(len(self)) and self.has_any([example.input_key, example.text_key])

    def save(self, folder: Path) -> None:
        table = pa.table({"key": self._keys}, metadata={"format_version": str(FORMAT_VERSION)})
        pyarrow.feather.write_feather(table, folder / TRAINED_ROWS_NAME, "uncompressed")

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Return the hashes of the model in `folder`. A checkpoint's are in the folder of its run."""
        folder = folder.absolute().parent if folder.absolute().name.startswith("checkpoint-") else folder
        if not (path := folder / TRAINED_ROWS_NAME).is_file():
            return None
        try:
            table = pyarrow.feather.read_table(path, memory_map=False)
            require_format(int((table.schema.metadata or {})[b"format_version"]), FORMAT_VERSION, str(path))
            return cls(np.unique(table["key"].to_numpy()))
        except (pa.ArrowException, KeyError, OSError) as error:
            raise InputError(f"{path}: damaged. Copy it again, or delete it.") from error
