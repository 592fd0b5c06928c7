"""The new model's pass over held-out rows: its output on each, and the answers that it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ..objectives.base import Objective
from ..objectives.capabilities import AS_SHIPPED, WritesAnswers
from ..objectives.chat.answer import Answer, is_stuck
from ..objectives.rows import ROUNDING, Output, ScoredRow
from ..objectives.values import Compared, ValueOutput
from ..reference.answers import AnswerStore
from ..reference.batches import apart_and_joined, bundles
from ..reference.scorer import Scorer
from ..tasks.task import Item, distinct_prompts
from .metrics import Prediction

#: From a row and the new model's output on it to what is kept of that output, which may be large.
RowReader = Callable[[ScoredRow, Output, "HeldOutOutputs"], dict[str, Any]]


@dataclass
class ComparedAnswer:
    """What both models wrote for one prompt."""

    question: str
    #: The answer that is protected, then each model's own, as a user would read them.
    expected: str
    old: str
    new: str
    #: The same two with their special tokens, as checks read them.
    written: tuple[Answer, Answer]
    #: The held-out row, the most tokens that its answer could have, and each model's tokens.
    row: ScoredRow
    room: int
    ids: tuple[list[int], list[int]]


@dataclass
class HeldOutOutputs:
    """Some held-out rows under both models. `rows` has the old model's scores, and `run_held_out` fills the rest."""

    objective: Objective
    items: list[Item]
    rows: Sequence[ScoredRow]
    #: How many of the rows a model that writes is to answer.
    answer_count: int = 0
    #: Arguments of `WritesAnswers.generate` for those answers, if they are not greedy ones of the run's length.
    decoding: dict[str, Any] = field(default_factory=dict)
    #: The tokens at which the old model's protected answers stop.
    end_ids: list[int] = field(default_factory=list)
    #: The `generation_settings` that the old model ships with, and the new one.
    generation: tuple[dict[str, Any], dict[str, Any]] = field(default_factory=lambda: ({}, {}))
    #: A few of the rows whose answers are cut, with those answers followed to their end.
    whole: "HeldOutOutputs | None" = None
    #: Whether the generation settings differ, and the run has no written answer to show what they do.
    is_untried: bool = False
    readings: list[dict[str, Any]] = field(default_factory=list)
    #: For each row whose answer is the old model's, how many of its first tokens the new model would choose too.
    retraced: list[int] = field(default_factory=list)
    #: By row number, for the rows that both models have made a prediction on.
    predictions: dict[int, Prediction] = field(default_factory=dict)
    answers: list[ComparedAnswer] = field(default_factory=list)
    #: For a model that `PredictsValues`: the new one's on each row, and both models' predictions.
    values: list[np.ndarray] = field(default_factory=list)
    compared: list[Compared] = field(default_factory=list)
    #: For a model that picks one class: the new one's judged loss on each row, then all its log-probabilities.
    classified: list[np.ndarray] = field(default_factory=list)
    #: As in `Task`.
    class_name: str | None = None
    was_learnt: bool = False

    def on(self, items: list[Item], rows: Sequence[ScoredRow], count: int, **decoding: Any) -> "HeldOutOutputs":
        """Return outputs for other rows, to be read and answered in the same way."""
        settings = self.decoding | decoding
        return HeldOutOutputs(self.objective, items, rows, count, settings, self.end_ids, self.generation)

    @property
    def asked(self) -> list[int]:
        return distinct_prompts(self.items, self.answer_count)

    def judged_classes(self, row: ScoredRow) -> int | None:
        """Return on how many classes the new model is read, if the row is of an earlier stage's target."""
        classifier = self.objective.classifier
        return classifier.classes_of_its_time(row) if classifier and self.was_learnt else None

    def as_judged(self, row: ScoredRow, output: Output) -> Output:
        """Return the output without the classes that came after the row's stage."""
        count, log_probs = self.judged_classes(row), output.log_probs
        if count is None or log_probs is None or count >= log_probs.shape[1]:
            return output
        log_probs = log_probs.clone()
        log_probs[:, count:] = -torch.inf
        log_probs = log_probs.log_softmax(-1).clamp(min=-1e9)  # The KL needs them finite.
        return Output(-log_probs[:, row.labels[0]], log_probs)

    def compare(self, class_name: str | None) -> list[Compared]:
        predictor = self.objective.predictor
        return predictor.compare(self.rows, self.values, class_name) if predictor and self.values else []

    def compare_values(self) -> None:
        """Fill in both models' predictions from their values, if they have any."""
        if self.values:
            self.compared = self.compare(self.class_name)
            self.predictions = self.predicted(self.compared)

    def old_values(self, index: int) -> np.ndarray:
        """Return the old model's values on a row, or its log-probabilities of the classes that are stored."""
        if (row := self.rows[index]).old_values is not None:
            return row.old_values
        log_probs = np.full(len(self.new_values(index)), -np.inf, np.float32)
        log_probs[row.top_classes] = row.top_log_probs[:-1]
        return log_probs

    def new_values(self, index: int) -> np.ndarray:
        return self.values[index] if self.values else self.classified[index][1:]

    def correct(self, index: int, read: RowReader, old: Any = None, new: Any = None) -> None:
        """Replace a model's values on a row, and leave its loss as it is. Call `compare_values` after the last."""
        rows = self.rows = self.rows if isinstance(self.rows, list) else list(self.rows)
        if self.values:
            self.values[index] = self.values[index] if new is None else new
            rows[index] = rows[index] if old is None else replace(rows[index], old_values=old)
            return
        if new is not None:
            self.classified[index] = np.concatenate([self.classified[index][:1], new], dtype=np.float32)
        if old is not None:
            top = np.argsort(-old, kind="stable")[: len(rows[index].top_classes)].astype(np.int32)
            rest = np.logaddexp.reduce(np.delete(old, top))
            rows[index] = replace(rows[index], top_classes=top, top_log_probs=np.append(old[top], rest))
        loss, log_probs = torch.tensor(self.classified[index]).tensor_split([1])
        output = replace(self.as_judged(rows[index], Output(loss, log_probs[None])), losses=loss)
        self.readings[index] = read(rows[index], output, self)
        if predicted := self.objective.row_predictions(rows[index], output):
            self.predictions[index] = Prediction(self.items[index].group, *predicted)

    def predicted(self, compared: list[Compared]) -> dict[int, Prediction]:
        return {
            index: Prediction(self.items[index].group, one.reference, one.old, one.new)
            for index, one in enumerate(compared)
            if one.counts
        }


def run_held_out(scorer: Scorer, groups: list[list[HeldOutOutputs]], read: RowReader, description: str) -> None:
    """Fill in the new model's side. The parts of a group have the same `decoding`, and so have their `whole` answers.

    A group's batches are those in which the old model read it, so that rounding is not taken for a change.
    """
    groups = groups + [[part.whole for part in parts if part.whole] for parts in groups]
    work = sum(len(part.rows) + len(part.asked) for parts in groups for part in parts)
    with scorer.progress(description, work if description else 0) as bar:
        for parts in groups:
            for share_batches, alike in zip((False, True), apart_and_joined(parts, _size), strict=True):
                for together in bundles(alike, _size):
                    owners = [0 if share_batches else number for number in range(len(together))]
                    _score(scorer, together, owners, read, bar)
                    if (writer := scorer.objective.writer) is not None:
                        _answer(scorer, writer, together, owners, bar)


def _size(part: HeldOutOutputs) -> int:
    return len(part.items)


def answered_rows(
    scorer: Scorer,
    items: list[Item],
    rows: Sequence[ScoredRow],
    count: int,
    decoding: dict[str, Any],
    store: AnswerStore | None = None,
) -> list[ScoredRow]:
    """Return `rows`, with the scorer's model's answer as the `old_answer` of those that the report compares."""
    answered, asked = list(rows), distinct_prompts(items, count)
    answers = scorer.answer([rows[index] for index in asked], scorer.progress("", 0), decoding=decoding, store=store)
    for index, ids in zip(asked, answers, strict=True):
        answered[index] = replace(rows[index], old_answer=np.array(ids, dtype=np.int32))
    return answered


def _score(scorer: Scorer, parts: list[HeldOutOutputs], owners: list[int], read: RowReader, bar: tqdm) -> None:
    places = [(owner, index) for owner, part in enumerate(parts) for index in range(len(part.rows))]
    rows, objective = [row for part in parts for row in part.rows], scorer.objective

    def keep(position: int, output: Output) -> tuple[dict[str, Any], tuple | None, int, bytes | None]:
        row, (owner, _) = rows[position], places[position]
        retraced = _retraced(row, output) if objective.writer else 0
        values = output.values.float().cpu().numpy().tobytes() if isinstance(output, ValueOutput) else None
        if objective.classifier and (log_probs := output.log_probs) is not None:
            output = parts[owner].as_judged(row, output)
            values = torch.cat([output.losses[:1], log_probs[0]]).float().cpu().numpy().tobytes()
        return read(row, output, parts[owner]), objective.row_predictions(row, output), retraced, values

    results = scorer.score(rows, keep, bar, owners=[owners[owner] for owner, _ in places])
    for (owner, index), (reading, predicted, retraced, values) in zip(places, results, strict=True):
        parts[owner].readings.append(reading)
        parts[owner].retraced.append(retraced)
        if predicted is not None:
            parts[owner].predictions[index] = Prediction(parts[owner].items[index].group, *predicted)
        if values is not None:
            kept = parts[owner].classified if objective.classifier else parts[owner].values
            kept.append(np.frombuffer(values, np.float32))
    for part in parts:
        part.compare_values()


def _retraced(row: ScoredRow, output: Output) -> int:
    if row.old_answer is not None or output.log_probs is None:
        return 0
    ids = row.answer_ids
    # Equal losses also cover two tokens that tie, where `generate` may have chosen the other.
    if np.allclose(output.losses.float().cpu(), row.token_losses, rtol=0, atol=ROUNDING):
        return len(ids)
    return int(np.cumprod(output.first_choices()[-len(ids) :].cpu().numpy() == ids).sum())


def _new_answers(
    scorer: Scorer, writer: WritesAnswers, parts: list[HeldOutOutputs], owners: list[int], bar: tqdm
) -> dict[tuple[int, int], list[int]]:
    """Return the new model's answers, by their part and row. What scoring has shown unchanged is not written."""
    decoding, stops = parts[0].decoding, writer.stop_ids(scorer.model)
    is_greedy = writer.is_plain_greedy(scorer.model, decoding)
    answers: dict[tuple[int, int], list[int]] = {}
    # As for the old model, only its own greedy answers share their batches with other tasks'.
    to_write: dict[bool, dict[tuple[int, int], ScoredRow]] = {False: {}, True: {}}
    for number, part in enumerate(parts):
        for index in part.asked:
            row = part.rows[index]
            ids, room = row.answer_ids, writer.answer_room(row, decoding.get("max_new_tokens"))
            end = next((position for position, token in enumerate(ids, 1) if token in stops), room)
            answers[number, index] = known = ids[: min(end, room, part.retraced[index] * is_greedy)]
            if len(known) < min(end, room) and not (known == ids and is_stuck(ids)):
                to_write[is_greedy and row.old_answer is None][number, index] = row
    bar.total -= len(answers) - sum(map(len, to_write.values()))
    for share_batches, rows in to_write.items():
        own = () if share_batches else [owners[number] for number, _ in rows]
        written = scorer.answer(list(rows.values()), bar, own, decoding or None, starts=[answers[one] for one in rows])
        answers.update(zip(rows, written, strict=True))
    return answers


def _answer(scorer: Scorer, writer: WritesAnswers, parts: list[HeldOutOutputs], owners: list[int], bar: tqdm) -> None:
    decoding = parts[0].decoding
    stops = writer.stop_ids(scorer.model, AS_SHIPPED in decoding)
    for (owner, index), new_ids in sorted(_new_answers(scorer, writer, parts, owners, bar).items()):
        part = parts[owner]
        item, row = part.items[index], part.rows[index]
        room = writer.answer_room(row, decoding.get("max_new_tokens"))
        expected_ids = row.answer_ids[:room]
        old_ids = expected_ids if row.old_answer is None else row.old_answer.tolist()
        expected, old, new = map(writer.decode, (expected_ids, old_ids, new_ids))
        before = writer.as_written(row, old_ids, part.end_ids, item.question, item.tools)
        after = writer.as_written(row, new_ids, stops, item.question, item.tools)
        if new == old and part.generation[1].get("stop_strings"):  # It ends the same answer, with no end token.
            new_ids, after = old_ids, before
        part.predictions[index] = Prediction(item.group, item.given_answer or expected, old, new)
        part.answers.append(
            ComparedAnswer(before.question, expected, old, new, (before, after), row, room, (old_ids, new_ids))
        )
