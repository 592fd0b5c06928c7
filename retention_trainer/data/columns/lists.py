"""A cell that holds a list or a mapping, also where a table has stored that as text."""

import ast
import json
import re
from typing import Any

from ...errors import InputError, ignoring

#: NumPy prints no commas between the items of a list.
_NUMPY_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\de]+""")
_NUMPY_LIST = re.compile(rf"\[\s*((?:{_NUMPY_ITEM.pattern})\s+)+(?:{_NUMPY_ITEM.pattern})?\]")


def parsed(value: Any) -> Any:
    """Return the list or mapping that a text spells as JSON, Python or NumPy would. Any other text stays as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "(", "{")):
        return value
    if _NUMPY_LIST.fullmatch(text):
        text = f"[{', '.join(_NUMPY_ITEM.findall(text))}]"
    for parse in (json.loads, ast.literal_eval):
        with ignoring(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = parse(text)
            return (
                sorted(found, key=str)
                if isinstance(found, set)
                else list(found)
                if isinstance(found, tuple)
                else found
            )
    return value


def as_list(value: Any, column: str) -> list[Any]:
    """A text that spells no list is split at its spaces."""
    if isinstance(value := parsed(value), str):
        return value.split()
    if not isinstance(value, list):
        raise InputError(f'"{column}" holds a {type(value).__name__}. Give a list.')
    return value
