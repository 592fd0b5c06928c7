"""The count of a source's rows, and the rule for those that cannot be used."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError, UnusableRow, located
from .examples import Cells, Example, Unlabelled, is_bookkeeping, normalised

MOST_DROPPED_PERCENT = 1
NAMED_ROWS = 20
NAMED_COLUMNS = 20
#: Names that datasets often give to what a row teaches, in formats that are not recognised.
ANSWER_COLUMNS = ("response", "answer", "output", "target", "solution", "chosen", "preferred_output")
NAMED_BOXES = 5


class Tally:
    """What became of the rows of the source that `label` names, in one pass over it.

    Unless it `wants_answers`, a column of answers that is not read gets no warning.
    """

    def __init__(self, label: str, rows: int = 0, wants_answers: bool = True) -> None:
        self.label, self.rows, self.dropped = label, rows, 0
        self._places_by_cause: dict[str, list[str]] = defaultdict(list)
        self._remarks: Counter[str] = Counter()
        self._first_remarked: dict[str, str] = {}
        self._unlabelled = 0
        #: The columns that no reader asked for, as the data spells them, each with the `Cells.lacks` of its first row.
        self.unread: dict[str, str | None] = {}
        self._passed_over = set() if wants_answers else {*ANSWER_COLUMNS, "rejected", "non_preferred_output"}
        self._boxes = 0
        self._bad_boxes: list[str] = []

    @contextmanager
    def dropping(self, place: str) -> Iterator[None]:
        """Count the row at `place` if the block finds it unusable. Any other `InputError` gets the place."""
        with located(place):
            try:
                yield
            except UnusableRow as error:
                self.dropped += 1
                self._unlabelled += isinstance(error, Unlabelled)
                if self.dropped <= NAMED_ROWS:
                    self._places_by_cause[str(error)].append(place)

    def note_unread(self, cells: Cells) -> None:
        if len(self.unread) <= NAMED_COLUMNS and cells.values.keys() - cells.values.asked - self._passed_over:
            self._passed_over.update(filter(is_bookkeeping, cells.values))
            for name in cells.left_out(name for name in cells.values if name not in self._passed_over):
                self._passed_over.add(name)
                self.unread[cells.spelling(name)] = cells.lacks

    def count_remarks(self, example: Example) -> None:
        if example.bad_boxes is not None and isinstance(example.label, list):
            self._boxes += len(example.label) + len(example.bad_boxes)
            self._bad_boxes += [f"{example.place}: {cause}" for cause in example.bad_boxes]
        for remark in sorted(example.remarks):
            self._remarks[remark] += 1
            self._first_remarked.setdefault(remark, example.place)

    def add(self, later: "Tally") -> None:
        """Take in the count of the rows that follow."""
        named = [(cause, place) for cause, places in later._places_by_cause.items() for place in places]
        for cause, place in named[: max(NAMED_ROWS - self.dropped, 0)]:
            self._places_by_cause[cause].append(place)
        self.rows, self.dropped = self.rows + later.rows, self.dropped + later.dropped
        self._unlabelled += later._unlabelled
        self.unread |= {name: lacks for name, lacks in later.unread.items() if name not in self.unread}
        self._boxes, self._bad_boxes = self._boxes + later._boxes, self._bad_boxes + later._bad_boxes
        self._remarks.update(later._remarks)
        self._first_remarked = later._first_remarked | self._first_remarked

    def check(self) -> None:
        """Refuse a source that has lost all its rows, or too many for that to be an accident."""
        if self.dropped and self.dropped == self.rows:
            raise self.refusal("which leaves none")
        if self.dropped - self._unlabelled > max(1, self.rows * MOST_DROPPED_PERCENT / 100):
            raise self.refusal(f"which is more than {MOST_DROPPED_PERCENT}%")
        if (bad := len(self._bad_boxes)) and (
            bad == self._boxes or bad > max(1, self._boxes * MOST_DROPPED_PERCENT / 100)
        ):
            raise InputError(
                f"{self.label}: {bad} of {self._boxes} boxes cannot be used, which is more than "
                f"{MOST_DROPPED_PERCENT}%. {' '.join(self._bad_boxes[:NAMED_BOXES])} Correct or remove them. A box is "
                "[x, y, width, height] in pixels, and in a YOLO label its centre and size in shares of the image."
            )

    def refusal(self, why: str) -> InputError:
        return InputError(f"{self.label}: {self.dropped} of {self.rows} rows cannot be used, {why}. {self._causes()}")

    def warnings(self) -> Iterator[str]:
        if self.dropped:
            yield f"{self.label}: dropped {self.dropped} of {self.rows} rows that cannot be used. {self._causes()}"
        if bad := self._bad_boxes:
            yield f"{self.label}: dropped {len(bad)} of {self._boxes} boxes. {' '.join(bad[:NAMED_BOXES])}"
        for remark, count in self._remarks.items():
            yield f"{self.label}: {count} of {self.rows} rows (such as {self._first_remarked[remark]}): {remark}"
        if self.unread:
            yield f"{self.label}: {self._unread_columns()}"

    def _unread_columns(self) -> str:
        names = sorted(self.unread, key=lambda name: normalised(name) not in ANSWER_COLUMNS)
        listed = ", ".join(f'"{name}"' for name in names[:NAMED_COLUMNS])
        listed += " and more" if len(names) > NAMED_COLUMNS else ""
        found = f"the {listed} column is not read" if len(names) == 1 else f"the columns {listed} are not read"
        if lacks := self.unread[names[0]]:
            fix = (
                f'With no "{lacks}", a protected row keeps the old model\'s own output. If a column holds the right '
                f"one, map it, as in columns: {{{lacks}: {names[0]}}}."
            )
        else:
            fix = "If the model needs a column, map it with columns, or put it in the row's text."
        return f"{found}. {fix} To leave one out with no warning, add columns: {{{names[0]}: null}}."

    def _causes(self) -> str:
        sentences = []
        for cause, (first, *others) in self._places_by_cause.items():
            sentences.append(f"{first}: {cause}")
            if others:
                sentences.append(f"Also {', '.join(place.removeprefix(f'{self.label}, ') for place in others)}.")
        if self.dropped > NAMED_ROWS:
            sentences.append(f"And {self.dropped - NAMED_ROWS} more.")
        return " ".join(sentences)
