"""A classifier's classes, one by one. The loss of one class in a hundred hardly shows in the whole task's figures."""

from collections import defaultdict

import numpy as np

from ...report.results import VERDICTS, Column, Results, TaskResult
from ...tasks.roles import flip_limit
from ...tasks.task import Task
from ...text import listed
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding
from .falls import Fall, judge_fall
from .flips import FlipCount, RowFlip, judge_flips, row_flips


class EachClass(Criterion):
    """Judges each class as a member of a pool is judged: it may not be forgot, nor fall beyond chance."""

    name = "classes"

    def measure(self, task: Task, outputs: HeldOutOutputs) -> list[tuple[str, RowFlip]]:
        """Return each row's flip with its class: its label, or the old model's prediction if that is protected."""
        if (classifier := outputs.objective.classifier) is None:
            return []
        flips = row_flips(task, outputs)
        named = [
            (classifier.prediction_name(one.old if flip.is_lost is None else one.reference), flip)
            for index, one in outputs.predictions.items()
            if (flip := flips[index])
        ]
        return named if len({name for name, _ in named}) > 1 else []  # A task of one class is judged as it is.

    def judge(self, measured: list[tuple[str, RowFlip]], evidence: Evidence, alpha: float) -> Finding:
        by_class = defaultdict(list)
        for name, flip in measured:
            by_class[name].append(flip)
        if not by_class:
            return Finding()
        findings = {name: _judge_class(rows, evidence, alpha, len(by_class)) for name, rows in by_class.items()}
        fallen = [
            {
                "name": name,
                "verdict": finding.verdict,
                "rows": len(by_class[name]),
                "flipped": sum(row.has_flipped for row in by_class[name]),
            }
            for name, finding in sorted(findings.items(), key=lambda pair: -VERDICTS.index(pair[1].verdict))
            if finding.shows_fall
        ]
        figures = {self.name: {"judged": len(by_class), "fallen": fallen}}
        if not fallen:
            return Finding(figures=figures)
        worst = [one for one in fallen if one["verdict"] == fallen[0]["verdict"]]
        names = listed(["{name} ({flipped} of {rows} rows flipped)".format(**one) for one in worst])
        if worst[0]["verdict"] == "forgot":
            return Finding("forgot", f"classes forgot: {names}", figures, shows_fall=True)
        return Finding("unsure", f"classes fell beyond chance: {names}", figures, [f"{evidence.more_rows}."], True)

    def columns(self, results: Results) -> list[Column]:
        def cell(task: TaskResult) -> str | None:
            return f"{len(own['fallen'])}/{own['judged']}" if (own := task.details.get(self.name)) else None

        return [Column(self.name, cell, is_about_answers=True)]

    def legend(self, results: Results) -> list[str]:
        line = "classes: those that fell beyond chance, of those that have a held-out row."
        return [line] if any(self.name in task.details for task in results.pooled + results.tasks) else []


def _judge_class(rows: list[RowFlip], evidence: Evidence, alpha: float, classes: int) -> Finding:
    """Judge a class's flips and its accuracy, at its share of the task's error rates."""
    findings, task = [], evidence.task
    if FlipCount.of(rows).lower() > flip_limit(task):
        findings.append(judge_flips(rows, evidence, alpha / classes, ""))
    falls = np.array([bool(row.is_lost) - bool(row.is_won) for row in rows])
    fall = Fall.of(falls, np.array([row.group for row in rows], dtype=np.uint64))
    if (fall.lower() or 0) > (task.metric_tolerance or 0):
        findings.append(judge_fall(fall, alpha / classes, "", "", "", evidence.doubt_alpha / classes))
    return Finding.worst(findings)
