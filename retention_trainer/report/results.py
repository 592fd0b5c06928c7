"""The report's contents, which are also the fields of `retention.json`."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Self, get_args, get_origin, get_type_hints

from ..errors import require_format
from ..optim import Residuals

FORMAT_VERSION = 1
REPORT_NAME = "retention.json"
#: From best to worst.
VERDICTS = ("kept", "unsure", "forgot")
#: How the names of files of weights end.
WEIGHT_FILES = (".safetensors", ".bin", ".gguf")
#: Marks a field that the JSON has only where it differs from its default.
_OMITTED_BY_DEFAULT = {"omitted_by_default": True}


@dataclass
class MetricResult:
    """A metric under both models. The built-in ones run from 0 to 1."""

    name: str
    before: float
    after: float
    rows: int
    #: The fall that the user accepts, if any; and bounds on `after - before`, if there are rows enough.
    tolerance: float | None = None
    lower: float | None = None
    upper: float | None = None
    greater_is_better: bool = field(default=True, metadata=_OMITTED_BY_DEFAULT)


@dataclass
class ClassResult:
    """One of the target's classes: the rows that have it, and its score from 0 to 1 under both models."""

    name: str
    rows: int
    metric: str
    before: float
    after: float


@dataclass
class TargetResult:
    """The target's loss and metric, on training rows if `held_out` is false."""

    before: float | None
    after: float | None
    rows: int
    held_out: bool
    metric: MetricResult | None = None
    #: Worst first.
    classes: list[ClassResult] = field(default_factory=list, metadata=_OMITTED_BY_DEFAULT)


@dataclass(kw_only=True)
class FlippedRow:
    """A held-out row on which a prediction that the old model was sure of, or had right, has changed."""

    #: The prompt or the text, or where the image came from.
    input: str
    #: A small PNG of the image, in base64.
    image: str | None = None
    #: Each model's choice: a token, a class or an option.
    old: str
    new: str
    #: For a token, the old answer up to it and after it.
    before: str = ""
    after: str = ""
    #: What the old model gave its choice.
    probability: float | None = None


@dataclass(kw_only=True)
class Flips:
    """How many rows flipped: a prediction that the old model was sure of, or had right, has changed."""

    rows: int
    flipped: int
    #: Those of them where the old model was sure, and bounds on their share of the rows.
    sure: int | None = None
    lower: float | None = None
    upper: float | None = None
    #: Rows that only the old model gets right, and rows that only the new one does. A model's own answers have none.
    lost: int | None = None
    won: int | None = None
    #: Every row that flipped, surest first. A report of an earlier release has three.
    examples: list[FlippedRow] = field(default_factory=list)


@dataclass(kw_only=True)
class AmongAllClasses:
    """An earlier stage's target as users get it, with the later classes that its other figures leave out."""

    #: Rows that are right among the classes of their time, and that a later class wins.
    taken: int
    loss: float | None
    metric: float | None


@dataclass
class KlBounds:
    """Bounds on a task's `kl`, for a model's own answers. They are compared with `limit`."""

    lower: float | None
    upper: float | None
    limit: float


@dataclass(kw_only=True)
class CutAnswers:
    """Held-out answers of the old model that `max_new_tokens` cuts short, and those that were compared past it."""

    #: The answers that are cut, of the task's `rows`.
    cut: int
    #: The estimated share of the old answers' tokens that lie before the cut; at most this, unless all `ended`.
    covered: float | None
    #: The cut answers that were compared whole, those that the old model ended, and those that flipped.
    compared: int
    ended: int
    flipped: int


@dataclass
class CheckResult:
    """How many of each model's answers passed a check."""

    name: str
    prompts: int
    before: int
    after: int
    #: The lower bound on the fall in the share that passes.
    lower: float | None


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
class WorstRow:
    """A held-out row whose loss rose."""

    #: The row's text, or where its image came from.
    input: str
    #: A small PNG of the image, in base64.
    image: str | None = None
    #: The row's class or answer, then each model's.
    expected: str | None = None
    old: str | None = None
    new: str | None = None
    before: float
    after: float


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
    answers: Answers | None = None
    metric: MetricResult | None = None
    worst_rows: list[WorstRow] = field(default_factory=list)
    #: The multiplier's mean over training: the weight that this task had, against 1 for the target.
    mean_multiplier: float | None = None
    #: The estimate of `g` and the multiplier at each of the report's `steps`. `replay` has no estimates.
    estimates: list[float] = field(default_factory=list)
    multipliers: list[float] = field(default_factory=list)
    #: What to do about a task that is not kept.
    advice: list[str] = field(default_factory=list)
    checks: list[CheckResult] = field(default_factory=list)
    flips: Flips | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    among_all_classes: AmongAllClasses | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    distance: KlBounds | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    cut_answers: CutAnswers | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    #: A benchmark is judged on its `metric` alone, and has no loss.
    is_benchmark: bool = field(default=False, metadata=_OMITTED_BY_DEFAULT)
    #: Figures that are no longer measured, and that a stored report may hold.
    opening: dict[str, Any] | None = None
    deciding: dict[str, Any] | None = None
    #: The figures of criteria that have no field of their own, as JSON values.
    details: dict[str, Any] = field(default_factory=dict, metadata=_OMITTED_BY_DEFAULT)

    @classmethod
    def of(cls, **figures: Any) -> Self:
        own = {item.name for item in fields(cls)}
        details = {name: figures.pop(name) for name in list(figures) if name not in own}
        return cls(**figures, details=details)

    @property
    def limit(self) -> float:
        """The change in loss that still counts as kept."""
        return self.allow + self.tolerance


@dataclass
class Column:
    """A column of the tasks' table. `cell` gives `None` for a task with no such figure."""

    heading: str
    cell: Callable[[TaskResult], str | None]
    #: Whether it is shown even if no task has a figure in it.
    always: bool = False
    #: Whether it belongs to the table of answers, which comes first, or to the table of losses.
    is_about_answers: bool = False


@dataclass
class StageTable:
    """Each task after each stage. A cell is `None` before the task was learnt, and after it was retired."""

    stages: list[str]
    tasks: list[str]
    #: One row for each stage, with one cell for each task.
    losses: list[list[float | None]]
    metrics: list[list[float | None]]
    #: Means over the earlier stages' targets, under "loss" and "metric". Forgetting is how far a task now is from
    #: its best, so lower is better. Backward transfer is how much better it is than when just learnt.
    forgetting: dict[str, float | None]
    backward_transfer: dict[str, float | None]


@dataclass
class Precision:
    """What each model's losses were computed in, such as "float32" or "nf4 with bf16 mixed precision"."""

    old: str
    new: str


@dataclass
class Diagnostics:
    """How near the weights are to a solution, on the rows that they were trained on."""

    kkt: Residuals
    nearly_kkt: Residuals
    #: `None` if no task is violated or on its bound.
    regularity: float | None


@dataclass
class BeforeRepair:
    """The tuned model's results against the old one's, and what the repair then took."""

    verdict: str
    target: TargetResult
    tasks: list[TaskResult]
    pooled: list[TaskResult]
    steps: int
    learning_rate: float

    @classmethod
    def of(cls, report: "Results", steps: int, learning_rate: float) -> Self:
        return cls(report.verdict, report.target, report.tasks, report.pooled, steps, learning_rate)


@dataclass(kw_only=True)
class Candidate:
    """Weights that a run tried after its last step, on the validation rows."""

    #: Their share of the change that training made, and whether the classes' biases were fitted.
    share: float
    biases: bool
    #: Whether linear layers gave up only the part of their change that protected rows meet.
    is_projected: bool = False
    #: The most of any limit that a task used, with a margin for noise; and that task. Up to 1, the weights hold.
    strain: float | None
    task: str
    #: On some of the target's training rows. The metric is a classifier's accuracy.
    target_loss: float | None = None
    target_metric: float | None = None
    is_saved: bool = False

    @property
    def holds(self) -> bool:
        return self.strain is not None and self.strain <= 1


@dataclass
class ModelRecord:
    """A model's name, and the hashes that tell it from any other."""

    name: str
    #: Whether `name` is a path, and not an id on the hub or a server.
    is_local: bool = False
    #: The SHA-256 of each file that loading it reads.
    files: dict[str, str] = field(default_factory=dict)
    #: For a model that was read in memory, a hash of its weights and config.
    fingerprint: str | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    #: The model under an adapter.
    base: "ModelRecord | None" = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    #: The bytes of its files of weights.
    size: int | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)


@dataclass
class DataRecord:
    """The rows that a task, a benchmark or the target took from one source."""

    name: str
    #: Paths, hub ids or URLs. Rows that were given in memory have none.
    source: list[str]
    is_local: bool
    #: How many rows got each role, and a hash of them all. A streamed target has neither.
    rows: dict[str, int]
    hash: str | None
    #: Whether the rows were handed on by an earlier stage.
    is_inherited: bool = field(default=False, metadata=_OMITTED_BY_DEFAULT)
    #: Whether held-out rows were cut from labelled rows that the old model may have been trained on.
    may_be_seen: bool = field(default=False, metadata=_OMITTED_BY_DEFAULT)


@dataclass(kw_only=True)
class Provenance:
    """What was judged, on what, how and when."""

    old: ModelRecord
    new: ModelRecord
    data: list[DataRecord]
    #: The main settings, and those that are not at their defaults.
    settings: dict[str, Any]
    versions: dict[str, str]
    #: In ISO 8601, and UTC.
    date: str
    #: The model that a repair started from.
    tuned: ModelRecord | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)


@dataclass(repr=False)
class Results(ABC):
    """All that a report holds. `Report` adds the columns that the verdict's criteria give it."""

    verdict: str
    #: Where the models are not simply those that were named: a base that stood in, a checkpoint, a borrowed config.
    loaded: list[str] = field(default_factory=list, kw_only=True, metadata=_OMITTED_BY_DEFAULT)
    target: TargetResult
    tasks: list[TaskResult]
    pooled: list[TaskResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The optimizer steps at which the tasks' estimates and multipliers were recorded.
    steps: list[int] = field(default_factory=list)
    stages: StageTable | None = None
    precision: Precision | None = None
    diagnostics: Diagnostics | None = None
    #: How the new model's tokenizer, template, processor and generation settings differ from the old one's.
    differences: list[str] = field(default_factory=list, metadata=_OMITTED_BY_DEFAULT)
    #: For a server: what is wrong in how it serves the model, and what its answers cannot show.
    faults: list[str] = field(default_factory=list, kw_only=True, metadata=_OMITTED_BY_DEFAULT)
    unmeasured: list[str] = field(default_factory=list, kw_only=True, metadata=_OMITTED_BY_DEFAULT)
    before_repair: BeforeRepair | None = field(default=None, metadata=_OMITTED_BY_DEFAULT)
    #: The weights that were tried after the last step, if those that it left did not hold.
    finish: list[Candidate] = field(default_factory=list, metadata=_OMITTED_BY_DEFAULT)
    #: It has the date and the folders' names, so two equal runs are equal whatever it says.
    provenance: Provenance | None = field(default=None, compare=False, metadata=_OMITTED_BY_DEFAULT)

    @abstractmethod
    def columns(self) -> list[Column]: ...

    @abstractmethod
    def legend(self, about_answers: bool) -> list[str]:
        """Return the lines that explain the columns of the table of answers, or those of the table of losses."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, whole or not at all."""
        text = json.dumps({"format_version": FORMAT_VERSION} | to_json(self), indent=2, allow_nan=False)
        partial = Path(f"{path}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `retention.json`, of this release or of an earlier one."""
        stored = json.loads(Path(path).read_text(encoding="utf-8"))
        require_format(stored.pop("format_version", None), FORMAT_VERSION, str(path))
        return from_json(cls, stored)


def to_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(to_json, value))
    if not is_dataclass(value):
        return value
    return {
        item.name: to_json(own)
        for item in fields(value)
        for own in [getattr(value, item.name)]
        if not item.metadata or own != (item.default if item.default_factory is MISSING else item.default_factory())
    }


def from_json(kind: Any, value: Any) -> Any:
    """Undo `to_json`, for a value of the type `kind`."""
    if isinstance(value, list) and get_origin(kind) is list:
        return [from_json(get_args(kind)[0], item) for item in value]
    cls: Any = next(filter(is_dataclass, (kind, *get_args(kind))), None)
    if cls is None or value is None:
        return value
    hints = get_type_hints(cls)
    return cls(**{name: from_json(hints[name], item) for name, item in value.items()})
