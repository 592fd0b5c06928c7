"""The count of a source's rows, and the rule for those that cannot be used."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError, UnusableRow, located
from .examples import Example

MOST_DROPPED_PERCENT = 1
NAMED_ROWS = 20


class Tally:
    """What became of the rows of the source that `label` names, in one pass over it."""

    def __init__(self, label: str, rows: int = 0) -> None:
        self.label, self.rows, self.dropped = label, rows, 0
        self._places_by_cause: dict[str, list[str]] = defaultdict(list)
        self._remarks: Counter[str] = Counter()
        self._first_remarked: dict[str, str] = {}

    @contextmanager
    def dropping(self, place: str) -> Iterator[None]:
        """Count the row at `place` if the block finds it unusable. Any other `InputError` gets the place."""
        with located(place):
            try:
                yield
            except UnusableRow as error:
                self.dropped += 1
                if self.dropped <= NAMED_ROWS:
                    self._places_by_cause[str(error)].append(place)

    def count_remarks(self, example: Example) -> None:
        for remark in sorted(example.remarks):
            self._remarks[remark] += 1
            self._first_remarked.setdefault(remark, example.place)

    def add(self, later: "Tally") -> None:
        """Take in the count of the rows that follow."""
        named = [(cause, place) for cause, places in later._places_by_cause.items() for place in places]
        for cause, place in named[: max(NAMED_ROWS - self.dropped, 0)]:
            self._places_by_cause[cause].append(place)
        self.rows, self.dropped = self.rows + later.rows, self.dropped + later.dropped
        self._remarks.update(later._remarks)
        self._first_remarked = later._first_remarked | self._first_remarked

    def check(self) -> None:
        """Refuse a source that has lost all its rows, or too many for that to be an accident."""
        if self.dropped and self.dropped == self.rows:
            raise self.refusal("which leaves none")
        if self.dropped > max(1, self.rows * MOST_DROPPED_PERCENT / 100):
            raise self.refusal(f"which is more than {MOST_DROPPED_PERCENT}%")

    def refusal(self, why: str) -> InputError:
        return InputError(f"{self.label}: {self.dropped} of {self.rows} rows cannot be used, {why}. {self._causes()}")

    def warnings(self) -> Iterator[str]:
        if self.dropped:
            yield f"{self.label}: dropped {self.dropped} of {self.rows} rows that cannot be used. {self._causes()}"
        for remark, count in self._remarks.items():
            yield f"{self.label}: {count} of {self.rows} rows (such as {self._first_remarked[remark]}): {remark}"

    def _causes(self) -> str:
        sentences = []
        for cause, (first, *others) in self._places_by_cause.items():
            sentences.append(f"{first}: {cause}")
            if others:
                sentences.append(f"Also {', '.join(place.removeprefix(f'{self.label}, ') for place in others)}.")
        if self.dropped > NAMED_ROWS:
            sentences.append(f"And {self.dropped - NAMED_ROWS} more.")
        return " ".join(sentences)
