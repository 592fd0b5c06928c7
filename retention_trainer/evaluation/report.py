"""`Report`: the results of a check, with the columns that the criteria give them."""

from html import escape

import pandas as pd

from ..errors import suggest
from ..report import html, tables, terminal
from ..report.results import Column, Results, TaskResult, to_json
from .criteria import CRITERIA


class Report(Results):
    """What was kept, on held-out rows. `trainer.check()` returns one, and `retention.json` stores it.

    Attributes:
        verdict: `"kept"`, `"forgot"` or `"unsure"`: the worst of the tasks' verdicts.
        target: The target's loss and metric, under the old model and the new one.
        tasks: Each protected task's and benchmark's verdict, its reason and its figures.
        pooled: The same for each group of tasks that is judged as one.
        warnings: What the run warned of.
        differences: How the new model's tokenizer, template, processor and generation settings differ.
        provenance: Both models with their hashes, the data, the settings, the versions and the date.

    Example:
        >>> report = Report.load("runs/bash/retention.json")
        >>> print(report)  # The summary, the rows that flipped, and the tables.
        >>> report.task("maths").verdict
        >>> report.to_pandas().query("verdict == 'forgot'")
    """

    def task(self, name: str) -> TaskResult:
        """Return the result of the task, benchmark or pooled group with this name."""
        known = {task.name: task for task in self.pooled + self.tasks}
        if name not in known:
            raise KeyError(f"the report has no task {name!r}. {suggest(str(name), known)}")
        return known[name]

    def to_pandas(self) -> pd.DataFrame:
        """Return a row for each pooled group, task and benchmark, by name. Nested figures are as in `flips.upper`."""
        records = [to_json(task) | {"is_pool": True} for task in self.pooled]
        records += [to_json(task) | {"is_pool": False, "is_benchmark": task.is_benchmark} for task in self.tasks]
        for record in records:
            record.setdefault("is_benchmark", False)
            record["checks"] = {check.pop("name"): check for check in record["checks"]}
        frame = pd.json_normalize(records).dropna(axis="columns", how="all")
        figures = [name for name, column in frame.items() if not any(isinstance(one, list) for one in column)]
        return frame[figures].set_index("name") if records else frame

    def columns(self) -> list[Column]:
        return [column for criterion in CRITERIA for column in criterion.columns(self)]

    def legend(self, about_answers: bool) -> list[str]:
        return [
            line
            for criterion in CRITERIA
            if any(column.is_about_answers for column in criterion.columns(self)) == about_answers
            for line in criterion.legend(self)
        ]

    def __str__(self) -> str:
        return terminal.render(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {tables.tally(self.tasks) or 'no tasks'}>"

    def _repr_html_(self) -> str:
        """Show the page in a notebook. The frame keeps the page's styles and the notebook's apart."""
        page, style = escape(html.render(self)), "width: 100%; height: 40em; border: 0; resize: vertical"
        return f'<iframe title="Retention report" sandbox srcdoc="{page}" style="{style}"></iframe>'
