"""The held-out rows that a report shows."""

import base64
from dataclasses import replace
from os.path import commonprefix

import numpy as np

from ..data.files.images import open_image, to_png
from ..objectives.values import PredictsValues
from ..report.results import VERDICTS, FlippedRow, TaskResult, WorstRow
from ..tasks.task import Task
from .criteria.flips import Change, row_flips
from .criteria.loss import row_losses
from .outputs import HeldOutOutputs

#: The report shows this many rows of each of this many tasks, with their images. It holds the other flips without.
WORST_ROWS, WORST_TASKS = 3, 20
THUMBNAIL = (96, 96)
#: The tokens of an answer that are shown before a flipped one, and after it.
TOKENS_BEFORE, TOKENS_AFTER = 24, 8


def tasks_to_show(results: list[TaskResult]) -> set[int]:
    """Return the numbers of the worst tasks."""

    def badness(number: int) -> tuple[int, float, float]:
        task = results[number]
        return (
            VERDICTS.index(task.verdict),
            task.flips.flipped / task.flips.rows if task.flips else 0,
            task.change or 0,
        )

    ranked = sorted(range(len(results)), key=badness)
    return set(ranked[-WORST_TASKS:])


def worst_rows(outputs: HeldOutOutputs) -> list[WorstRow]:
    """Return the rows whose loss rose most, among those with both models' predictions if any has them."""
    losses = row_losses(outputs).tolist()
    rises = [after - before for before, after in losses]
    candidates = [index for index in outputs.predictions or range(len(rises)) if 0 < rises[index] < np.inf]
    chosen = sorted(candidates, key=rises.__getitem__, reverse=True)[:WORST_ROWS]
    return [_shown(outputs, index, *losses[index]) for index in chosen]


def _shown(outputs: HeldOutOutputs, index: int, before: float, after: float) -> WorstRow:
    objective, row = outputs.objective, outputs.rows[index]
    expected = old = new = None
    if (prediction := outputs.predictions.get(index)) is not None:
        name = owner.prediction_name if (owner := objective.classifier or objective.predictor) else str
        expected, old, new = map(name, (prediction.reference, prediction.old, prediction.new))
    text, image = outputs.items[index].question or objective.show(row), _thumbnail(outputs, index)
    return WorstRow(input=text, image=image, expected=expected, old=old, new=new, before=before, after=after)


def flipped_rows(task: Task, outputs: HeldOutOutputs, images: int) -> list[FlippedRow]:
    """Return every flip, those that the old model was surest of first. Only that many have their `images`."""
    if (predictor := outputs.objective.predictor) is not None:
        found = _lost_findings(predictor, task, outputs)
    else:
        found = [(_flipped(change, part, index), part, index) for change, part, index in _changes(task, outputs)]
    return [
        replace(row, image=_thumbnail(part, index)) if number < images else row
        for number, (row, part, index) in enumerate(found)
    ]


def _changes(task: Task, outputs: HeldOutOutputs) -> list[tuple[Change, HeldOutOutputs, int]]:
    """Return one for each prompt that flipped. Some may lie past `max_new_tokens`."""
    found = [
        (flip.change, part, index)
        for part in filter(None, [outputs, outputs.whole])
        for index, flip in enumerate(row_flips(task, part))
        if flip and flip.has_flipped and flip.change
    ]
    surest = {
        part.items[index].group: (change, part, index) for change, part, index in sorted(found, key=_probability)
    }
    return sorted(surest.values(), key=_probability, reverse=True)


def _lost_findings(
    predictor: PredictsValues, task: Task, outputs: HeldOutOutputs
) -> list[tuple[FlippedRow, HeldOutOutputs, int]]:
    flips = zip(outputs.compared, row_flips(task, outputs), strict=True)
    lost = [(index, one) for index, (one, flip) in enumerate(flips) if flip and flip.has_flipped]
    return [
        (
            FlippedRow(
                input=outputs.items[index].question or outputs.objective.show(outputs.rows[index]),
                old=predictor.prediction_name(one.old),
                new=predictor.prediction_name(one.new),
                probability=one.probability,
            ),
            outputs,
            index,
        )
        for index, one in sorted(lost, key=lambda pair: -(pair[1].probability or 0))
    ]


def _probability(found: tuple[Change, HeldOutOutputs, int]) -> float:
    return found[0].probability


def _flipped(change: Change, outputs: HeldOutOutputs, index: int) -> FlippedRow:
    objective, row = outputs.objective, outputs.rows[index]
    shown = FlippedRow(
        input=outputs.items[index].question or objective.show(row),
        old=str(change.old),
        new=str(change.new),
        probability=change.probability,
    )
    if (classifier := objective.classifier) is not None:
        return replace(shown, old=classifier.prediction_name(change.old), new=classifier.prediction_name(change.new))
    if objective.writer is None or objective.tokenizer is None:
        return shown
    answer, at = row.labels[row.supervised].tolist(), change.position
    opening = answer[max(at - TOKENS_BEFORE, 0) : at]

    def added(ids: list[int], by: list[int]) -> str:
        """Return the text that `by` adds after `ids`. Decoded alone, a token may lose its leading space."""
        start, text = objective.tokenizer.decode(ids), objective.tokenizer.decode(ids + by)
        return text[len(commonprefix([start, text])) :]

    if answer[at] != change.old:  # Another token was sampled there, so the text that follows is not this one's.
        answer = answer[: at + 1]
    return replace(
        shown,
        before="..." * (at > TOKENS_BEFORE) + objective.tokenizer.decode(opening),
        old=added(opening, [change.old]),
        new=added(opening, [change.new]),
        after=added(answer[: at + 1][-TOKENS_BEFORE:], answer[at + 1 :][:TOKENS_AFTER])
        + "..." * (len(answer) > at + 1 + TOKENS_AFTER),
    )


def _thumbnail(outputs: HeldOutOutputs, index: int) -> str | None:
    if not (file := outputs.objective.image(outputs.rows[index])):
        return None
    predictor = outputs.objective.predictor
    (image := open_image(file)).thumbnail(THUMBNAIL)
    if predictor is not None:
        predictor.draw_lost(image, outputs.compared[index])
    return base64.b64encode(to_png(image)).decode()
