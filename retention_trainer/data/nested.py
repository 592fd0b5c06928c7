"""Numbers, lists and objects inside a row's cells, which a table holds as text and Arrow pads with nulls."""

import ast
import json
import math
import re
import warnings
from typing import Any

from ..errors import InputError, ignoring

#: The most levels of lists and objects within a turn or a list of tools.
MAX_ROW_DEPTH = 100
#: An item of a printed list and the gap after it, where NumPy has no comma; or what NumPy prints around the list.
_NUMPY = re.compile(
    r"""array\((?=\[)|(?<=\])(?:,\s*dtype=[\w'<]+)\)"""
    r"""|('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d.}])(\s+(?=['"\d{-]))?"""
)
_TRUTHS = {"false": 0, "no": 0, "true": 1, "yes": 1}


def parsed(value: Any, column: str) -> Any:
    """Return what a text spells in JSON, or as Python or NumPy print it, which is how pandas writes a table."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes, quoting the user's text.
                literal = ast.literal_eval(
                    _NUMPY.sub(lambda one: (one[1] or "") + ("," if one[2] else ""), value.strip())
                )
            return json.loads(json.dumps(literal, default=lambda one: sorted(set.copy(one), key=str)))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise InputError(f'"{column}" is text that is not JSON ({error.msg}). Give it as a JSON list.') from error
    except (RecursionError, ValueError) as error:
        raise InputError(f'"{column}" is JSON too deep or too large to read. Simplify it.') from error


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Remove null keys at any depth. Arrow adds those of all rows to each, and a chat template would print them."""
    if depth > MAX_ROW_DEPTH:
        raise InputError(f"the row is nested more than {MAX_ROW_DEPTH} levels deep. Simplify it.")
    if isinstance(value, dict):
        return {key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    return [without_nulls(item, depth + 1) for item in value] if isinstance(value, list) else value


def is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def as_number(value: Any) -> float:
    """Return the number that a cell holds or spells, with 1 for true or yes and 0 for false or no; or else NaN."""
    with ignoring(TypeError, ValueError, OverflowError, RuntimeError):  # torch raises the last for several numbers.
        return float(_TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    return math.nan
