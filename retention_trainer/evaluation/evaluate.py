"""Measuring a model on the held-out rows, and building its report."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from ..errors import InputError, located
from ..modeling.generation import generation_settings
from ..objectives.capabilities import AS_SHIPPED
from ..objectives.rows import Output, ScoredRow
from ..reference.scorer import Scorer
from ..reference.scores import HeldOut
from ..report.results import Diagnostics, Precision, TargetResult, TaskResult
from ..report.tables import number
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task, distinct_prompts
from ..text import printable
from ..training.step import AT_CAP, ProtectedStep
from .answer_checks import load_checks
from .benchmarks.suite import Benchmarks
from .bounds import finite_mean
from .confirming import CannotRun
from .criteria import CRITERIA
from .criteria.base import Evidence
from .criteria.loss import row_losses
from .criteria.metric import TaskMetric, measure_metric
from .examples import WORST_ROWS, flipped_rows, tasks_to_show, worst_rows
from .metrics import Metric, load_metric
from .outputs import HeldOutOutputs, run_held_out
from .report import Report
from .shipping import Shipment
from .target import class_results
from .verdict import judge_task, judge_tasks, run_verdict, shared_alpha

#: The most rows whose labels a metric is tried on.
TRIAL_ROWS = 100


class Evaluator:
    """Builds reports. The constructor loads and tries the metrics and checks, so mistakes show before training."""

    def __init__(self, inputs: Inputs, benchmarks: Mapping[str, Any] | None = None) -> None:
        self.inputs, self.objective = inputs, inputs.objective
        self._metrics: dict[int | str, Metric] = {}
        for task in inputs.tasks + inputs.learnt:
            with located(f'task "{task.family}"'):
                self._metric(task.metric, task.replay)
                self._check_settings(task)
        self.target_metric = self._metric(inputs.target.metric, inputs.target.items)
        self.benchmarks = Benchmarks(benchmarks, inputs)

    def _metric(self, given: Any, items: Sequence[Item] = ()) -> Metric | None:
        if not given:
            return None
        if (key := given if isinstance(given, str) else id(given)) not in self._metrics:
            example = self.objective.trial_predictions([item.row for item in items[:TRIAL_ROWS]])
            self._metrics[key] = load_metric(given, self.objective, example)
        return self._metrics[key]

    def _check_settings(self, task: Task) -> None:
        writes = self.objective.writer is not None
        if load_checks(task.checks or ()) and not (writes and self.objective.args.compared_answers):
            raise InputError(
                "checks need a model that writes, and compared_answers above 0. Set that, or remove them."
            )
        if task.metric_tolerance is not None and (
            not task.metric or (writes and not self.objective.args.compared_answers)
        ):
            raise InputError("metric_tolerance needs predictions. Raise compared_answers, or remove it.")

    def report(
        self,
        scorer: Scorer,
        old: HeldOut,
        step: ProtectedStep | None = None,
        diagnostics: Diagnostics | None = None,
        shipment: Shipment | None = None,
    ) -> Report:
        """Judge the scorer's model against `old`, the old model's scores.

        `step` adds the course of training, and `shipment` what the model is saved with, unless it is in memory.
        """
        blank = self._blank_outputs(scorer, old.generation, shipment)
        outputs, target = self.old_side(blank, old)
        run_held_out(scorer, [outputs, [target]], _read_row, "New model, held-out rows")
        benchmarks = self.benchmarks.judge(
            scorer, self.alpha, blank.decoding.get(AS_SHIPPED, False), shipment.stock if shipment else None
        )
        if shipment is not None:
            shipment.stock.confirm(scorer, outputs, target, _read_row)
        has_written = any(one.answers for one in outputs) or any(one.is_written for one in self.benchmarks.all)
        for one in outputs:
            one.is_untried = blank.decoding.get(AS_SHIPPED) is True and not has_written
        return replace(
            self.verdict(outputs, target, benchmarks, step),
            precision=Precision(old.precision, scorer.precision),
            diagnostics=diagnostics,
            differences=shipment.differences if shipment else [],
        )

    @property
    def alpha(self) -> float:
        """The chance of a false "forgot" that each task, pool and benchmark may spend."""
        return shared_alpha(self.inputs.tasks, len(self.benchmarks)) * self.inputs.alpha_share

    def old_side(self, blank: HeldOutOutputs, old: HeldOut) -> tuple[list[HeldOutOutputs], HeldOutOutputs]:
        """Return each task's outputs and the target's, like `blank`, with the new model's side still to fill in."""
        tasks = zip(self.inputs.tasks, old.tasks, old.whole_answers, strict=True)
        outputs, target = [self._outputs(blank, *task) for task in tasks], self.inputs.target
        return outputs, blank.on(target.items, old.target, target.answer_count)

    def verdict(
        self,
        outputs: list[HeldOutOutputs],
        target: HeldOutOutputs,
        benchmarks: list[TaskResult],
        step: ProtectedStep | None = None,
    ) -> Report:
        """Judge outputs that have both models' sides, wherever the new model's came from."""
        inputs, target_result = self.inputs, self._target_result(target)
        tasks, pooled = judge_tasks(self._all_evidence(inputs.tasks, outputs), self.alpha)
        self._warn_of_gaps(tasks)

        shown = tasks_to_show(tasks)
        tasks = [
            replace(
                result,
                **_course(step, index),
                **_examples(result, inputs.tasks[index], outputs[index], index in shown),
            )
            for index, result in enumerate(tasks)
        ]
        return Report(
            verdict=run_verdict(tasks + pooled + benchmarks),
            target=target_result,
            tasks=list(map(self._advised, tasks)) + benchmarks,
            pooled=list(map(self._advised, pooled)),
            warnings=list(inputs.warnings.messages),
            steps=step.history.steps if step else [],
        )

    def evidence(
        self, scorer: Scorer, tasks: list[Task], scores: Sequence[Sequence[ScoredRow]], writes: bool = True
    ) -> list[Evidence]:
        """Measure the tasks' held-out rows, with no progress bar. Unless it `writes` answers, that takes one pass."""
        blank = self._blank_outputs(scorer, None)
        outputs = [self._outputs(blank, task, rows, []) for task, rows in zip(tasks, scores, strict=True)]
        for one in outputs:
            one.answer_count *= writes
        run_held_out(scorer, [outputs], _read_row, "")
        return self._all_evidence(tasks, outputs)

    def results(
        self, scorer: Scorer, tasks: list[Task], scores: Sequence[Sequence[ScoredRow]], writes: bool = True
    ) -> list[TaskResult]:
        """Judge each task alone."""
        return list(map(judge_task, self.evidence(scorer, tasks, scores, writes)))

    def still_in_doubt(self, scorer: Scorer, old: HeldOut) -> HeldOut:
        """Return `old` without the whole answers of tasks that one pass shows to be lost. Those take longest."""
        if not any(old.whole_answers):
            return old
        evidence = self.evidence(scorer, self.inputs.tasks, old.tasks, writes=False)
        pairs = zip(old.whole_answers, judge_tasks(evidence, self.alpha)[0], strict=True)
        return replace(old, whole_answers=[[] if result.verdict == "forgot" else own for own, result in pairs])

    def show_finding(self, scorer: Scorer, task: Task, rows: Sequence[ScoredRow]) -> None:
        """Print a task's flips ahead of the report. That takes one pass, and no answer of the new model."""
        (result,) = self.results(scorer, [task], [rows], writes=False)
        if scorer.accelerator.is_main_process and result.flips:
            flips = f"{result.flips.flipped} of {result.flips.rows} answers flipped"
            print(printable(f"So far, {task.name}: {flips}, and the KL is {number(result.kl)}."), file=sys.stderr)

    def _blank_outputs(
        self, scorer: Scorer, old: dict[str, Any] | None, shipment: Shipment | None = None
    ) -> HeldOutOutputs:
        """Return how the new model is to answer, with no rows yet. `old` is the old model's `generation_settings`."""
        blank = HeldOutOutputs(self.objective, [], [])
        if (writer := self.objective.writer) is None:
            return blank
        if old is None:
            return replace(blank, end_ids=writer.stop_ids(scorer.model))
        blank.generation = (
            shipment.generation if shipment else (old, generation_settings(scorer.model.generation_config))
        )
        decoding = {AS_SHIPPED: shipment.as_shipped} if shipment and shipment.as_shipped else {}
        return replace(blank, decoding=decoding, end_ids=[*writer.end_ids, *old["eos_token_id"]])

    def _outputs(
        self, blank: HeldOutOutputs, task: Task, rows: Sequence[ScoredRow], whole: list[Item]
    ) -> HeldOutOutputs:
        args, count = self.objective.args, self.objective.args.compared_answers
        if not task.own_answers:  # An earlier stage may have stored fewer of the old model's answers than that.
            answered = {
                item.group for item, row in zip(task.held_out, rows, strict=True) if row.old_answer is not None
            }
            count = min(count, len(answered))
        outputs = replace(blank.on(task.held_out, rows, count), class_name=task.class_name, was_learnt=task.was_learnt)
        if whole_rows := [item.row for item in whole if isinstance(item.row, ScoredRow)]:
            outputs.whole = blank.on(whole, whole_rows, count, max_new_tokens=args.whole_answer_tokens)
        return outputs

    def _all_evidence(self, tasks: list[Task], outputs: list[HeldOutOutputs]) -> list[Evidence]:
        """Return each task's evidence. A class's metric is read on its `whole`, so that false positives count."""
        evidence = list(map(self._evidence, tasks, outputs))
        by_name = {task.name: own for task, own in zip(tasks, outputs, strict=True)}
        for task, one in zip(tasks, evidence, strict=True):
            if task.whole and (whole := by_name.get(task.whole)):
                one.measured[TaskMetric.name] = list(whole.predicted(whole.compare(task.class_name)).values())
        return evidence

    def _evidence(self, task: Task, outputs: HeldOutOutputs) -> Evidence:
        measured = {criterion.name: criterion.measure(task, outputs) for criterion in CRITERIA}
        identical_rows = len({item.group for item in task.held_out}) if _are_identical(outputs) else None
        is_capped = self.objective.writer and len(outputs.asked) < len(
            distinct_prompts(task.held_out, len(task.held_out))
        )
        cap = self.objective.args.compared_answers if is_capped else None
        return Evidence(task, len(outputs.rows), measured, self._metric(task.metric), identical_rows, cap)

    def _target_result(self, outputs: HeldOutOutputs) -> TargetResult:
        before, after = row_losses(outputs).T
        metric, _ = measure_metric(self.target_metric, list(outputs.predictions.values()))
        is_held_out, classes = self.inputs.target.is_held_out, class_results(outputs)
        return TargetResult(finite_mean(before), finite_mean(after), len(before), is_held_out, metric, classes)

    def _warn_of_gaps(self, results: list[TaskResult]) -> None:
        warnings = self.inputs.warnings
        for task, result in zip(self.inputs.tasks, results, strict=True):
            if idle := [one.name for one in result.checks if not one.before and task.checks]:
                cause = (
                    f"no old answer passes {', '.join(idle)}, so nothing is shown there. Is max_new_tokens too low?"
                )
                warnings.warn_about([task.name], cause)
            if self.objective.has_users_loss and task.metric and result.rows and result.kl is None:
                warnings.warn_about([task.name], "row_loss returns no logits, so the metric has no predictions.")
        for metric in self._metrics.values():
            if metric.failure:
                warnings.warn(f"the metric {metric.name} is left out where it failed ({metric.failure}).")

    def _advised(self, result: TaskResult) -> TaskResult:
        known = self.inputs.warnings.advice.get(result.name, ())
        # A penalty that was at its cap for a while is no trouble, if the task was kept in the end.
        result = replace(
            result, advice=[one for one in known if one != AT_CAP or result.verdict != "kept"] + result.advice
        )
        return replace(
            result, advice=result.advice + [one for criterion in CRITERIA for one in criterion.advice(result)]
        )


def never_kept(report: Report, error: InputError) -> Report:
    """Return the report of a model that fails as it is saved. If the stock call loads it, its users have lost it."""
    verdict = "forgot" if isinstance(error, CannotRun) and error.has_loaded else "unsure"
    cause = str(error).rstrip(".")
    advice = ["correct the saved files, so that the stock loader runs the model. Then run check again."]

    def capped(result: TaskResult) -> TaskResult:
        return result if result.verdict == "forgot" else replace(result, verdict=verdict, reason=cause, advice=advice)

    tasks, pooled = list(map(capped, report.tasks)), list(map(capped, report.pooled))
    note = f"The figures are not those of the stock call, so the model is not kept: {cause}."
    verdict = "forgot" if report.verdict == "forgot" else verdict
    return replace(report, verdict=verdict, tasks=tasks, pooled=pooled, loaded=[*report.loaded, note])


def _read_row(row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> dict[str, Any]:
    return {criterion.name: criterion.read_row(row, output, outputs) for criterion in CRITERIA}


def _are_identical(outputs: HeldOutOutputs) -> bool:
    """Whether both models gave every row the same loss and the same answer."""
    before, after = row_losses(outputs).T
    return (
        not outputs.is_untried
        and np.array_equal(before, after)
        and all(old == new for old, new in (answer.ids for answer in outputs.answers))
        and all(one.old == one.new for one in outputs.predictions.values())
        and (outputs.whole is None or _are_identical(outputs.whole))
    )


def _examples(result: TaskResult, task: Task, outputs: HeldOutOutputs, is_shown: bool) -> dict[str, Any]:
    flips = result.flips and replace(result.flips, examples=flipped_rows(task, outputs, WORST_ROWS * is_shown))
    return {"worst_rows": worst_rows(outputs) if is_shown else [], "flips": flips}


def _course(step: ProtectedStep | None, index: int) -> dict[str, Any]:
    """Return the fields of a task's result that tell how its training went."""
    if step is None:
        return {}
    estimates, multipliers = step.history.of_task(index)
    return {
        "multiplier": step.method.multipliers[index].item(),
        "mean_multiplier": fmean(multipliers) if multipliers else None,
        "estimates": estimates,
        "multipliers": multipliers,
    }
