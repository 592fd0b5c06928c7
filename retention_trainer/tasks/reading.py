"""A source's rows as an objective reads and encodes them, and the warnings about what is left out."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from ..data.conversations import join_prompt
from ..data.examples import Example
from ..data.sources import Source
from ..data.tally import Tally
from ..errors import InputError, UnusableRow
from ..objectives.base import Objective
from ..objectives.rows import Row
from ..run_warnings import RunWarnings
from .task import Item

#: Returns the rows that an example becomes: none if `max_length` leaves nothing to supervise.
Encoder = Callable[[Example], list[Row]]


def read(
    source: Source,
    objective: Objective,
    keep: Iterable[str] = (),
    tally: Tally | None = None,
    only: Collection[int] | None = None,
    needs_labels: bool = True,
) -> Iterator[Example]:
    """Yield the rows that can be read. The others are counted in `tally`. The rest is as for `Source.examples`."""
    if not objective.has_users_loss:
        source.check_columns()
    has_turns = objective.writer and objective.writer.chat and objective.args.apply_chat_template
    for example in source.examples(
        objective.read_columns, keep, tally, only, needs_labels and not objective.predictor
    ):
        if example.from_strings and not has_turns:
            join_prompt(example)
        if example.tools and (writer := objective.writer) and not (writer.chat and writer.chat.reads_tools):
            example.remarks.add('"tools" is not read, as no chat template has a place for it. Put them in the prompt.')
        yield example


def given_answers(objective: Objective, example: Example, is_protected: bool = False) -> list[Row]:
    """The `Encoder` of an example whose own answer carries the loss."""
    if example.flaw:
        raise UnusableRow(example.flaw)
    if objective.writer:
        return objective.windows(example)
    return one_row(objective.encode_protected if is_protected else objective.encode, example)


def one_row(encode: Callable[[Example], Row | None], example: Example) -> list[Row]:
    return [] if (row := encode(example)) is None else [row]


def put_in_context(items: list[Item], source: list[Example] | None, encode: Encoder, objective: Objective) -> None:
    """Encode again the rows that depend on the others. `source` is as in `PredictsValues.add_context`."""
    if (predictor := objective.predictor) is not None:
        predictor.add_context([item.example for item in items if item.example], source)
        for item in items:
            if item.example and item.example.context is not None:
                (item.row,) = encode(item.example)


@dataclass
class LengthCounts:
    """How many examples were usable, and how many of those had no answer token within `max_length`."""

    usable: int = 0
    too_long: int = 0
    first_too_long: str = ""

    def add(self, later: "LengthCounts") -> None:
        self.usable, self.too_long = self.usable + later.usable, self.too_long + later.too_long
        self.first_too_long = self.first_too_long or later.first_too_long

    def report(self, what: str, tally: Tally, objective: Objective, warnings: RunWarnings) -> None:
        """Warn of the examples that are too long, and refuse if none is left. Messages call their owner `what`."""
        if not self.usable:
            raise tally.refusal(f"which leaves {what} empty")
        cause = f"no answer token within the first {objective.max_length} tokens. Raise max_length, or shorten them."
        if self.too_long == self.usable:
            raise InputError(f"{self.first_too_long}: {what} is empty, as all its {self.usable} rows have {cause}")
        if self.too_long:
            warnings.warn(
                f"{what}: dropped {self.too_long} of {self.usable} rows (such as {self.first_too_long}) that have "
                f"{cause}"
            )


def encoded_rows(
    examples: Iterable[Example], encode: Encoder, tally: Tally, lengths: LengthCounts
) -> Iterator[tuple[Example, Row]]:
    """Yield each example's rows, and count those that give none."""
    for example in examples:
        rows = None
        with tally.dropping(example.place):
            rows = encode(example)
        lengths.usable += rows is not None
        if rows:
            tally.count_remarks(example)
            yield from ((example, row) for row in rows)
        elif rows is not None:
            lengths.add(LengthCounts(0, 1, example.place))


def encoded(
    what: str, examples: Iterable[Example], encode: Encoder, tally: Tally, objective: Objective, warnings: RunWarnings
) -> Iterator[tuple[Example, Row]]:
    """Yield the rows of the target or of a task, which messages call `what`. There is at least one."""
    yield from encoded_rows(examples, encode, tally, lengths := LengthCounts())
    lengths.report(what, tally, objective, warnings)


def report_tally(tally: Tally, warnings: RunWarnings) -> None:
    tally.check()
    for warning in tally.warnings():
        warnings.warn(warning)
