"""The columns of a row that the user has tokenised, in a ninth of the memory that Python's numbers take."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import ignoring


class TokenColumns(Mapping[str, Any]):
    """Holds lists of whole numbers as arrays, and gives every column back as it came."""

    __slots__ = ("_columns",)

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = dict(columns)
        for name, values in columns.items():
            if isinstance(values, list) and set(map(type, values)) == {int}:
                with ignoring(OverflowError):
                    self._columns[name] = array("i", values)

    def __getitem__(self, name: str) -> Any:
        values = self._columns[name]
        return values.tolist() if isinstance(values, array) else values

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
