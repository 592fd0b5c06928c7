"""A row before it is encoded, and the cells that it is made from."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..errors import InputError, UnusableRow, suggest
from .files.lines import MAX_ROW_CHARACTERS, Record
from .files.stored import NO_LABEL
from .folding import folded

Message = dict[str, Any]
#: The data's own column names, by ours. `label` may have several, and a column that has `None` is left out.
ColumnMap = Mapping[str, str | list[str] | None]

COLUMNS = (
    *("messages", "prompt", "completion", "text", "instruction", "input", "output", "conversations", "tools"),
    *("text_pair", "image", "label", "caption", "images", "chat_template_kwargs", "finish_reason"),
    *("tokens", "tags", "objects", "anchor", "positive", "negative", "chosen", "rejected", "audio", "language"),
    *("spans", "offset", "duration", "score", "context"),
)
WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight")
#: The prompt of a row that is a recording.
AUDIO = "<audio>"
#: Names of columns that only tell rows apart, or say when they were made.
_BOOKKEEPING = re.compile(r"(.*[_ .-])?(id|idx|uuid|guid)|index|unnamed: \d+|__index_level_\d+__|timestamp|created_at")
_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


def digest(value: Any) -> int:
    """Hash JSON-like data, with the same result in every process and on every machine."""
    return xxhash.xxh3_64_intdigest(_ENCODER.encode(value).encode())


@dataclass
class Example:
    """A conversation, a text, a labelled text or image, or a row that the user has encoded."""

    place: str
    messages: list[Message] = field(default_factory=list)
    #: Assistant turns before this one belong to the prompt.
    first_supervised: int = 0
    #: Whether the conversation was a prompt and a completion given as strings.
    from_strings: bool = False
    tools: list[Any] | None = None
    #: The row's own `chat_template_kwargs`.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    #: Whether the answer was cut off by a length limit: `finish_reason` is `length`.
    is_cut_off: bool = False
    text: str | None = None
    text_pair: str | None = None
    #: An input that is not text: an image file or several, a tensor, or a row for the user's own function.
    payload: bytes | None = None
    #: A class's name, or in an encoded row its number. A list has the row's tags, classes or objects.
    label: str | int | list[Any] | None = None
    #: Whether the row has an input and no label, so that only the old model can say what is right.
    is_unlabelled: bool = False
    #: The input, where it has several parts: words, or the two sides of a preference.
    parts: list[Any] = field(default_factory=list)
    #: What encoding needs to know of the other rows. See `PredictsValues.add_context`.
    context: Any = None
    #: What is said of an image.
    caption: str | None = None
    tokenised: Mapping[str, Any] | None = None
    #: Whether the row was given as the model's inputs, such as `input_ids` or `pixel_values`.
    is_encoded: bool = False
    #: The values of the `split_by` and `group_by` columns.
    kept: dict[str, str] = field(default_factory=dict)
    #: Why the row's answer must not be learnt, if so. The row may still serve as a prompt.
    flaw: str | None = None
    #: What reading or encoding left out of the row. Rows with the same remark are counted, and warned of once.
    remarks: set[str] = field(default_factory=set)
    #: Why each of the boxes that `label` leaves out cannot be used. `None` in a row that is not a detector's.
    bad_boxes: list[str] | None = None
    #: Which of its source's records it is, from 0.
    number: int = field(default=0, compare=False)

    @property
    def is_unanswered(self) -> bool:
        if not self.messages:
            return self.is_unlabelled
        return self.messages[-1]["role"] != "assistant" or self.first_supervised == len(self.messages)

    @property
    def prompt(self) -> list[Message]:
        """The turns before the last answer."""
        return self.messages if self.is_unanswered else self.messages[:-1]

    @cached_property
    def input_key(self) -> int:
        """A hash of the input, equal for rows that ask the same thing."""
        seen = [] if self.payload is None else [xxhash.xxh3_64_intdigest(self.payload)]
        if seen and not self.messages:
            return seen[0]
        if self.tokenised:
            return digest(self.tokenised["input_ids"])
        if self.text_pair is not None:
            return digest([self.text, self.text_pair])
        if not self.messages:
            return digest(self.text)
        return digest([self.prompt, self.tools, *seen])

    @cached_property
    def text_key(self) -> int | None:
        """A hash of the input that ignores spaces, letter case and end punctuation. A tokenised row has none."""
        if self.tokenised:
            return None
        texts = [folded(text) for text in (self.text, self.text_pair) if text is not None]
        turns = [[turn["role"], folded(turn["content"]), turn.get("tool_calls") or None] for turn in self.prompt]
        if not texts and not turns:
            return self.input_key
        return digest([texts, turns, self.tools or None, self.payload and xxhash.xxh3_64_intdigest(self.payload)])

    @property
    def template_inputs(self) -> dict[str, Any]:
        """What the chat template gets besides the turns."""
        return self.template_kwargs | ({"tools": self.tools} if self.tools else {})

    @cached_property
    def row_key(self) -> int:
        """A hash of the input and the answer."""
        return digest([self.input_key, self.messages[len(self.prompt) :] if self.label is None else self.label])


class Unlabelled(UnusableRow):
    """The dataset itself marks a row as having no label. Any share of these is dropped and counted."""

    def __init__(self, message: str = "its label is -1, which marks a row that has none.") -> None:
        super().__init__(message)


class Values(dict[str, Any]):
    """A row's values by column. Those that are in `asked` have been read, by `[name]` or `get`."""

    __slots__ = ("asked",)
    asked: set[str]

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return dict.get(self, name, default)

    def peek(self, name: str) -> Any:
        """Return a column's value without counting it as read."""
        return dict.get(self, name)


class Cells:
    """A row's cells by name, whatever the letter case.

    Args:
        record: The row as it was read.
        place: Its file and line, for errors.
        columns: As `ColumnMap`.
        keep: The columns that the example keeps as text.
        folder: Where relative paths in it start.
        binary_columns: Returns `Source.binary_columns`, which takes a pass over the source.

    Attributes:
        values: The cells that have a value, under our names.
        label_columns: The columns that `label` is mapped to, if it is mapped to a list.
        lacks: Our name for what the row would teach, if it has no such column. An unread one may hold it.
    """

    def __init__(
        self,
        record: Record,
        place: str,
        columns: ColumnMap,
        keep: Iterable[str],
        folder: Path,
        binary_columns: Callable[[], Mapping[str, bool]] = dict,
    ) -> None:
        self.place, self.folder, self.binary_columns = place, folder, binary_columns
        self.columns: dict[str, str] = {}
        self.label_columns: list[str] = []
        self.lacks: str | None = None
        for ours, theirs in columns.items():
            if theirs is None:
                record = {name: value for name, value in record.items() if normalised(name) != normalised(ours)}
            elif isinstance(theirs, str):
                self.columns[ours] = theirs
            else:
                self.label_columns = theirs
        self.record = record
        self._row = {normalised(name): value for name, value in record.items()}
        if len(self._row) < len(record):
            _refuse_twins(record, [*COLUMNS, *self.columns.values(), *self.label_columns, *keep])
        mapped = {ours: self.column(theirs) for ours, theirs in self.columns.items()}
        renamed = set(map(normalised, self.columns.values()))
        others = {name: value for name, value in self._row.items() if name not in renamed}
        self.values = Values({name: value for name, value in (others | mapped).items() if not is_missing(value)})
        self.values.asked = {*map(normalised, keep), *map(normalised, self.label_columns)}
        self._row |= mapped
        self.kept = {name: as_name(as_text(self.column(name), name)) for name in keep}
        for name, value in self.kept.items():
            if self.column(name) is NO_LABEL:
                raise Unlabelled
            if not value:
                raise InputError(f'"{name}" is empty, and rows are split or grouped by it. Fill it in.')

    @property
    def found(self) -> str:
        names = ", ".join(f'"{name}"' + " with no value" * is_missing(value) for name, value in self.record.items())
        may_be_title = re.search(r"(?i)\.[ct]sv, line \d+$", self.place) and not self._row.keys() & COLUMNS
        return f"{names}; if that is a title above the column names, remove it" if may_be_title else names

    def lacking(self, names: Iterable[str], message: str) -> InputError:
        """Return the error for a row with no value in `names`: `UnusableRow` if such a column is there, but empty."""
        return UnusableRow(message) if self.has_column(*names) else InputError(message)

    def refuse(self, names: Iterable[str], fix: str) -> None:
        """Raise if one of these columns, which would change what the row means, has a value."""
        for name in names:
            if name in self.values and is_filled(self.values[name]):
                name = self.spelling(name)
                raise InputError(
                    f'"{name}" changes what the row means, and is not read. {fix.replace("NAME", name)} If it means '
                    f"something else, leave it out with columns: {{{name}: null}}."
                )

    def refuse_weights(self) -> None:
        """Raise if the row has a weight of its own, other than 1."""
        for name in self.left_out(WEIGHT_COLUMNS):
            if as_class_name(str(self.values[name])) != "1":
                self.refuse([name], "All rows count alike: remove those of weight 0, and repeat the heavy ones.")

    def left_out(self, names: Iterable[str], text: str = "") -> list[str]:
        """Return those of these columns that have a value and are unread. One that `text` repeats counts as read."""
        found = []
        for name in names:
            if name in self.values and name not in self.values.asked and is_filled(value := self.values.peek(name)):
                if isinstance(value, str) and value.strip() in text:
                    self.values.asked.add(name)
                else:
                    found.append(name)
        return found

    def spelling(self, name: str) -> str:
        """Return what the data calls a column of `values`."""
        return self.columns.get(name) or next((str(own) for own in self.record if normalised(own) == name), name)

    def has_column(self, *names: str) -> bool:
        return bool(self._row.keys() & names)

    def first(self, *names: str) -> Any:
        """Return the value of the first of these columns that has one."""
        for name in names:
            if name in self.values:
                return self.values[name]
        raise self.lacking(
            names,
            f'no "{names[0]}" (found {self.found}; accepted: {", ".join(names)}). Add it, or map the column that '
            f"holds it, as in columns: {{{names[0]}: NAME}}.",
        )

    def column(self, name: str) -> Any:
        """Return the cell, empty or not, of a column that the user has named."""
        if normalised(name) not in self._row:
            raise InputError(f'no "{name}" column (found {self.found}). Add it, or name a column that the data has.')
        return self._row[normalised(name)]

    def example(self, **parts: Any) -> Example:
        return Example(self.place, kept=self.kept, **parts)

    def unlabelled(self, label: str, inputs: Iterable[str], **parts: Any) -> Example:
        """Return a row that has no `label` column. Any column besides its `inputs` may be that one, misnamed."""
        example = self.example(is_unlabelled=True, **parts)
        example.flaw = (
            f'no "{label}" to learn. Add it, or map the column that holds it, as in columns: {{{label}: NAME}}.'
        )
        self.values.asked.update(inputs)
        self.lacks = label
        return example

    def as_lists(self) -> Record:
        """Return the whole row, which then counts as read."""
        self.values.asked.update(self.values)
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in self.record.items()}


def normalised(column: Any) -> str:
    return str(column).strip().lower()


@lru_cache(maxsize=1024)
def is_bookkeeping(column: str) -> bool:
    return _BOOKKEEPING.fullmatch(column) is not None


def as_name(text: str) -> str:
    """Make names that look alike equal: macOS stores accents apart, and pasted text has no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def as_class_name(text: str) -> str:
    """Return `as_name` of a class, with 1 for the 1.0 that pandas makes of a whole number."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", as_name(text))


def is_missing(value: Any) -> bool:
    """Whether a cell is empty: `None`, or NaN as pandas writes it."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_filled(value: Any) -> bool:
    """Whether a cell holds something: more than spaces, or an empty list."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    return bool(value) if isinstance(value, list | dict) else not is_missing(value)


def _refuse_twins(record: Record, in_use: list[str]) -> None:
    for column in map(normalised, in_use):
        if len(twins := [name for name in record if normalised(name) == column]) > 1:
            raise InputError(f'"{twins[0]}" and "{twins[1]}" name the same column. Rename or remove one.')


def check_column_map(columns: ColumnMap) -> None:
    for ours, theirs in columns.items():
        are_names = isinstance(theirs, list) and all(isinstance(name, str) for name in theirs)
        if not isinstance(theirs, str | None) and not (ours == "label" and are_names and theirs):
            raise InputError(f'columns maps "{ours}" to {theirs!r}. Give one name; only "label" takes a list of them.')
        if ours not in COLUMNS and theirs is not None:
            raise InputError(
                f'columns cannot map "{ours}". Our name goes first, as in {{prompt: question}}. '
                + suggest(ours, COLUMNS)
            )


def as_text(value: Any, column: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise InputError(f'"{column}" holds a {type(value).__name__}, not text. Write it as a string.')
    text = "" if is_missing(value) else json.dumps(value) if isinstance(value, bool) else str(value)
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(f'"{column}" has more than {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f'"{column}" holds half of a character, such as a cut emoji. Remove it.') from error
    return text
