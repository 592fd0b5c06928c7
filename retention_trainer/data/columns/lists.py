"""A cell that holds a list or a mapping, also where a table has stored that as text."""

from typing import Any

from ...errors import InputError, ignoring
from .. import nested


def parsed(value: Any) -> Any:
    """Return the list or mapping that a text spells as JSON, Python or NumPy would. Any other text stays as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str) and value.lstrip().startswith(("[", "(", "{")):
        with ignoring(InputError):
            return nested.parsed(value, "cell")
    return value


def as_list(value: Any, column: str) -> list[Any]:
    """Return a cell as a list. A text that spells none is split at its spaces."""
    if isinstance(value := parsed(value), str):
        return value.split()
    if not isinstance(value, list):
        raise InputError(f'"{column}" holds a {type(value).__name__}. Give a list.')
    return value
