"""Labels that are given as a column for each class, with 1 where it applies, as in Jigsaw and GoEmotions."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

from ...errors import InputError
from ..examples import WEIGHT_COLUMNS, Cells, as_class_name, is_bookkeeping, is_filled, normalised
from ..files.lines import Record

_WORDS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
#: Columns of zeros and ones that say how far to trust a row's labels. The last is GoEmotions'.
_NO_CLASSES = (*WEIGHT_COLUMNS, "example_very_unclear")


class Flag(NamedTuple):
    """Whether a class applies to a row."""

    name: str
    applies: bool


def as_flag(value: Any) -> bool | None:
    """Return what a cell says, or `None` if it is neither a yes nor a no."""
    if getattr(value, "shape", None) == ():  # A scalar of NumPy or torch.
        value = value.item()
    if isinstance(value, str):
        return _WORDS.get(as_class_name(value).lower())
    return bool(value) if isinstance(value, Real) and value in (0, 1) else None


def binary_columns(records: Iterable[Record]) -> dict[str, bool]:
    """Return the columns that hold only zeros and ones, each with whether it has a zero."""
    has_zero: dict[str, bool] = {}
    others: set[str] = set()
    for record in records:
        for column, value in record.items():
            if (name := normalised(column)) not in others and is_filled(value):
                if (flag := as_flag(value)) is None:
                    others.add(name)
                has_zero[name] = has_zero.get(name, False) or flag is False
    return {name: found for name, found in has_zero.items() if name not in others}


def read_flags(cells: Cells, inputs: Iterable[str], least: int) -> list[Flag] | None:
    """Return the labels in the columns that are mapped to `label` or else, given `least` of them, the binary ones.

    An empty cell is a zero in a column that has no zeros. In any other, it leaves the class unknown.
    """
    if not (names := cells.label_columns):
        taken = {*inputs, *_NO_CLASSES, *map(normalised, cells.columns.values())}
        others = [
            str(name) for name in cells.record if (key := normalised(name)) not in taken and not is_bookkeeping(key)
        ]
        names = [name for name in others if normalised(name) in cells.binary_columns()]
        if len(names) < least:
            return None
        cells.values.asked.update(map(normalised, names))
    flags = []
    for name in names:
        if is_filled(value := cells.column(name)):
            if (flag := as_flag(value)) is None:
                raise InputError(f'"{name}" is {value}, and is a column of labels. Give 0 or 1.')
            flags.append(Flag(as_class_name(name), flag))
        elif not cells.binary_columns().get(normalised(name)):
            flags.append(Flag(as_class_name(name), False))
    if not flags:
        raise cells.lacking(map(normalised, names), "every column of labels is empty. Fill one in, or remove the row.")
    return flags
