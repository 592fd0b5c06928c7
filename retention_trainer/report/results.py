"""The report's contents, which are also the fields of `retention.json`."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..errors import require_format

FORMAT_VERSION = 1
REPORT_NAME = "retention.json"
#: From best to worst.
VERDICTS = ("kept", "unsure", "forgot")


@dataclass
class TargetResult:
    """The target's loss, on training rows if `held_out` is false."""

    before: float | None
    after: float | None
    rows: int
    held_out: bool


@dataclass
class Opening:
    """How the first tokens of a task's answers fared."""

    tokens: int
    #: The change in their mean loss, and its lower bound.
    change: float
    lower: float | None
    #: The share of rows where both models would begin with the same token.
    same_first_token: float


@dataclass
class AnswerPair:
    prompt: str
    old: str
    new: str
    #: "echo", "short" or `None`.
    collapse: str | None


@dataclass
class Answers:
    """Both models' answers to held-out prompts: the counts, and a few examples."""

    compared: int
    echoed: int
    shortened: int
    examples: list[AnswerPair]

    @property
    def collapsed(self) -> int:
        return self.echoed + self.shortened


@dataclass(kw_only=True)
class TaskResult:
    """One task's verdict. `lower` and `upper` bound `change`, and are compared with `allow + tolerance`."""

    name: str
    verdict: str = "unsure"
    #: Why the task is not kept.
    reason: str | None = None
    before: float | None = None
    after: float | None = None
    change: float | None = None
    lower: float | None = None
    upper: float | None = None
    kl: float | None = None
    allow: float
    tolerance: float
    rows: int
    #: Held-out rows that would settle an unsure verdict, if they looked like these.
    rows_needed: int | None = None
    multiplier: float | None = None
    #: The pooled group that the task is judged with.
    pool: str | None = None
    opening: Opening | None = None
    answers: Answers | None = None


@dataclass
class Report:
    """What was kept, on held-out rows. `print(report)` shows the table and the answers."""

    verdict: str
    target: TargetResult
    tasks: list[TaskResult]
    pooled: list[TaskResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, whole or not at all."""
        text = json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=2, allow_nan=False)
        partial = Path(f"{path}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        fields = json.loads(Path(path).read_text(encoding="utf-8"))
        require_format(fields.pop("format_version", None), FORMAT_VERSION, str(path))
        fields["target"] = TargetResult(**fields["target"])
        for name in ("tasks", "pooled"):
            fields[name] = [_task_from_json(task) for task in fields[name]]
        return cls(**fields)

    def __str__(self) -> str:
        from .terminal import render  # It imports this module.

        return render(self)


def _task_from_json(fields: dict) -> TaskResult:
    if fields["opening"]:
        fields["opening"] = Opening(**fields["opening"])
    if answers := fields["answers"]:
        fields["answers"] = Answers(**answers | {"examples": [AnswerPair(**pair) for pair in answers["examples"]]})
    return TaskResult(**fields)
