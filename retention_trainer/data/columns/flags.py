"""Labels that are given as a column for each class, with 1 where it applies, as in Jigsaw and GoEmotions."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ...errors import InputError
from ..examples import WEIGHT_COLUMNS, Cells, as_class_name, is_bookkeeping, is_filled, normalised
from ..files.lines import Record
from ..nested import as_number

#: Columns of zeros and ones that say how far to trust a row's labels. The last is GoEmotions'.
_NO_CLASSES = (*WEIGHT_COLUMNS, "example_very_unclear")
_CLASS_COLUMN = re.compile(r"(.*[_ ])?(labels?|class|category|intent|sentiment|target)([_ ](name|text))?")


class Flag(NamedTuple):
    """Whether a class applies to a row."""

    name: str
    applies: bool


def binary_columns(records: Iterable[Record]) -> dict[str, bool]:
    """Return the columns that hold mostly zeros and ones and no other number, each with whether it has a zero.

    A stray cell such as `#N/A` is then refused by its row, where it would otherwise hide its whole column.
    """
    majority: Counter[str] = Counter()
    with_zeros, with_others = set(), set()
    for record in records:
        for column, value in record.items():
            if is_filled(value):
                name, number = normalised(column), as_number(value)
                majority[name] += 1 if number in (0, 1) else -1
                if number == 0:
                    with_zeros.add(name)
                elif number != 1 and math.isfinite(number):
                    with_others.add(name)
    return {name: name in with_zeros for name in +majority if name not in with_others}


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
        # Beside a column of classes under another name, zeros and ones only describe the row.
        if len(names) < least or any(_CLASS_COLUMN.fullmatch(normalised(one)) for one in {*others} - {*names}):
            return None
        cells.values.asked.update(map(normalised, names))
    flags = []
    for name in names:
        if is_filled(value := cells.column(name)):
            if (number := as_number(value)) not in (0, 1):
                raise InputError(f'"{name}" is {value}, and is a column of labels. Give 0 or 1.')
            flags.append(Flag(as_class_name(name), number == 1))
        elif not cells.binary_columns().get(normalised(name)):
            flags.append(Flag(as_class_name(name), False))
    if not flags:
        raise cells.lacking(map(normalised, names), "every column of labels is empty. Fill one in, or remove the row.")
    return sorted(flags)
