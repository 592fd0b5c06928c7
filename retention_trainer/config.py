"""The settings of a run, and of each protected task."""

import math
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from transformers import TrainingArguments, is_torch_xla_available
from transformers.trainer_utils import HubStrategy

from .errors import InputError, located, suggest
from .optim.methods import METHODS
from .optim.methods.auto import Auto
from .optim.methods.base import Method
from .optim.penalties import SLOPES, default_rho
from .secrets import HIDDEN, map_secrets, mark_secrets

#: What `generation_kwargs` may set. The rest of generation is fixed, or has a setting of its own.
DECODING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
#: The default of `max_length`; and that of `max_new_tokens`, for most models and for one that thinks.
ROW_TOKENS, ANSWER_TOKENS, THOUGHT_TOKENS = 1024, 64, 2048
AUGMENTATIONS = ("crop", "flip", "color")
#: What begins a benchmark that is a task of lm-evaluation-harness.
HARNESS_PREFIX = "lm_eval:"
#: Settings of TRL's configs that mean what ours of the same name do. Others, such as `generation_kwargs`, do not.
_SAME_IN_TRL = ("max_length", "packing", "model_init_kwargs", "chat_template_kwargs", "dataset_num_proc")
#: Values of TRL's settings that match what `RetentionTrainer` always does, and so need no warning.
_ALWAYS_SO = {"assistant_only_loss": True, "completion_only_loss": True, "eval_packing": False}


@dataclass
class ProtectedTask:
    """Something the model can do and must keep.

    Args:
        path: The rows: a file, a folder, a glob or a list of those; a hub id (`org/name:config@split`); a `Dataset`, a
            `DataFrame` or a list of dicts. `"starter"` is the package's prompts for chat models, and
            `"starter:code,tools"` some of their topics.
        watch: Rows that measure the task during training, and give no gradients. Cut from `path` if not given.
        eval: Held-out rows, for the verdict alone. Cut from `path` if not given.
        split_by: A column. Each of its values becomes a task of its own, named `<name>/<value>`.
        group_by: A column. Rows that share its value get the same role, and count as one in the verdict's bounds.
        columns: The data's own column names, by ours: `{"prompt": "question"}`. `{"notes": None}` leaves one out.
        max_rows: The most rows to take for each task from each of `path`, `watch` and `eval`; more are sampled.
        tolerance: The rise in loss, in nats a token, that still counts as kept. Defaults to the run's.
        allow: A rise in loss that training need not resist. A negative value demands a gain.
        judge: `"pooled"` judges a `split_by` group as one, which needs fewer rows. It is the default for a
            classifier's classes and the starter set, and `"each"` otherwise.
        answers: `"given"` protects the rows' answers and `"model"` the old model's own. By default, rows with
            answers are taken as given, and the old model answers or labels the others. `"imported"` says that the
            old model wrote the rows' answers elsewhere.
        metric: How answers are scored for the verdict: a name as in `RetentionConfig.metric`, an `evaluate` metric, or
            a function of `predictions` and `references` that returns a number. Higher is better, unless the function
            has an attribute `greater_is_better = False`.
        metric_tolerance: The fall in the metric that still counts as kept: 0.01 is one point of accuracy. Without
            it, no fall beyond chance is called kept.
        flip_tolerance: The share of held-out rows on which a prediction that the old model was sure of may change.
            Defaults to the run's.
        classes: For a CLIP-style model and images with no labels: the names that the old model picks among.
        modes: For Whisper: which of `"translation"` and `"timestamps"` are also kept, on the same recordings. By
            default, those that the model has.
        checks: What the new model's answers have to do as often as the old one's: `"stops"`, `"thinks"`,
            `"valid_call"`, `"no_loop"`, or a function of `prompt` and `answer` that returns a bool. By default, each
            built-in one that some old answer passes.

    Example:
        >>> ProtectedTask("data/maths.jsonl", tolerance=0.1)
        >>> ProtectedTask(dataset, split_by="label", metric_tolerance=0.01)  # A constraint for each class.
    """

    path: Any
    _: KW_ONLY
    watch: Any = None
    eval: Any = None
    split_by: str | None = None
    group_by: str | None = None
    columns: Mapping[str, str | list[str] | None] | None = None
    max_rows: int = 10_000
    tolerance: float | None = None
    allow: float = 0.0
    judge: str | None = None
    answers: str | None = None
    metric: Any = None
    metric_tolerance: float | None = None
    checks: list[Any] | None = None
    flip_tolerance: float | None = None
    classes: list[str] | None = None
    modes: list[str] | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "max_rows", "tolerance", "metric_tolerance")
        require(self, "flip_tolerance", 0 <= (self.flip_tolerance or 0) <= 1, "a share from 0 to 1")
        require(self, "allow", math.isfinite(self.allow), "a finite number")
        _require_choice(self, "judge", ("each", "pooled"))
        _require_choice(self, "answers", ("given", "model", "imported"))
        require(self, "checks", isinstance(self.checks, list | tuple | None), "a list, such as [stops, thinks]")
        require(self, "classes", isinstance(self.classes, list | tuple | None), "a list, such as [cat, dog]")
        require(self, "modes", isinstance(self.modes, list | tuple | None), "a list, such as [timestamps]")
        is_starter = isinstance(self.path, str) and self.path.partition(":")[0] == "starter"
        if self.judge == "pooled" and self.split_by is None and not is_starter:
            raise InputError("judge: pooled needs a group of tasks. Add split_by, or remove judge.")


@dataclass
class BenchmarkSettings:
    """A value of `benchmarks`, which the user gives as a dict of these or as `path` alone. See docs/benchmarks.md."""

    path: Any
    _: KW_ONLY
    metric: Any = None
    metric_tolerance: float | None = None
    columns: Mapping[str, str | list[str] | None] | None = None
    max_rows: int | None = None
    max_new_tokens: int | None = None
    answer_is: str | None = None
    num_fewshot: int | None = None
    include_path: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_rows", "max_new_tokens", "num_fewshot"):
            require(self, name, isinstance(getattr(self, name), int | None), "a whole number")
        require(self, "metric_tolerance", isinstance(self.metric_tolerance, int | float | None), "a number above 0")
        _require_positive(self, "metric_tolerance", "max_rows", "max_new_tokens")
        require(self, "num_fewshot", (self.num_fewshot or 0) >= 0, "0 or more")
        require(self, "columns", isinstance(self.columns, Mapping | None), "a mapping, such as {question: goal}")
        _require_choice(self, "answer_is", ("index", "letter", "text"))
        for name in ("columns", "answer_is") if self.harness_task is not None else ("num_fewshot", "include_path"):
            if getattr(self, name) is not None:
                kind = "rows of your own" if self.harness_task is not None else f"{HARNESS_PREFIX}TASK"
                raise InputError(f"{name} is for {kind}. Remove it.")

    @property
    def harness_task(self) -> str | None:
        """The name or file of a task of lm-evaluation-harness, if that is what `path` gives."""
        is_task = isinstance(self.path, str) and self.path.startswith(HARNESS_PREFIX)
        return self.path.removeprefix(HARNESS_PREFIX) if is_task else None


def benchmark_settings(given: Mapping[str, Any] | None) -> dict[str, BenchmarkSettings]:
    if not isinstance(given, Mapping | None):
        raise InputError('benchmarks: each needs a name. Give a dict, as in {"science": "arc_easy.jsonl"}.')
    known, settings = [item.name for item in fields(BenchmarkSettings)], {}
    for name, value in (given or {}).items():
        with located(f'benchmark "{name}"'):
            value = vars(value) if isinstance(value, BenchmarkSettings) else value
            own = value if isinstance(value, Mapping) else {"path": value}
            if own.get("path") is None:
                raise InputError('it has no rows. Give a file, a list of dicts or one split of a dataset as "path".')
            for key in own.keys() - known:
                raise InputError(f'unknown key "{key}". {suggest(str(key), known)}')
            settings[str(name)] = BenchmarkSettings(**own)
    return settings


class Unset(int):
    """A size that the user has not set, and that a run may fit to its model or device. `None` would mean no limit."""


def _setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class RetentionConfig(TrainingArguments):
    """`TrainingArguments` and the settings of retention.

    Two inherited defaults differ: `hub_strategy` is `"end"`, and `use_cpu` is on where there is no accelerator.

    Args:
        method: How tasks are protected. `"auto"` needs no tuning, and `"none"` is plain fine-tuning.
        tolerance: The rise in a task's loss, in nats a token, that still counts as kept.
        flip_tolerance: The share of held-out rows on which a prediction that the old model was sure of may change.
        max_length: Rows are cut to this many tokens.
        max_new_tokens: How much of the old model's answer to a prompt is protected.
        compared_answers: Held-out prompts of each task that both models answer for the report.
        reference_cache_dir: Where the old model's answers and scores are kept between runs.
        overwrite_output_dir: Whether to replace what an earlier run wrote in `output_dir`.

    Each field below, these and the rarer ones, has its full description in its `help`.

    Example:
        >>> args = RetentionConfig(output_dir="runs/bash", learning_rate=1e-3, tolerance=0.02)
    """

    method: str = _setting(Auto.name, f"How tasks are protected: {', '.join(METHODS)}.")
    tolerance: float = _setting(
        0.05,
        "Rise in a task's loss, in nats a token, that still counts as kept; 0.05 is about 5% in perplexity. It is "
        "also the smoothed hinge's width. Lower it to accept less forgetting, at the price of more held-out rows.",
    )
    anchor_weight: float = _setting(
        0.5,
        "auto: share of a replay row's loss that is KL(old || new) rather than its label's. Classes and a model's own "
        "answers get more. 0 turns it off.",
    )
    preconditioner: str = _setting(
        "auto", "auto: whether linear layers' steps avoid the directions that protected rows use. auto or none."
    )
    finish: bool = _setting(
        True,
        "auto: if the last weights do not hold on the validation rows, save the best that do, such as a smaller share "
        "of the change; a repair tries that before its steps too. Turn it off to save the last weights whatever they "
        "break.",
    )
    one_pass: bool = _setting(
        True, "Whether a few replayed rows may ride in the target's pass. It adds up to a quarter to a batch's tokens."
    )
    replay_weight: float = _setting(1.0, "replay: weight of the protected tasks' mean loss, against 1 for the target.")
    rho: float | None = _setting(
        None,
        "Published methods: the fixed penalty; 10, or 200 under the squared hinge. Raise it to hold harder.",
    )
    tasks_per_step: int = _setting(4, "Tasks whose loss is measured at each step. More react faster and cost more.")
    gamma: float = _setting(0.3, "Weight of a new probe in a task's estimate. Lower it to smooth more.")
    gamma_prime: float | None = _setting(
        0.1, "Weight of MSVR's correction. None takes the formula (m - B) / (B (1 - gamma)) + 1 - gamma."
    )

    objective: str | None = _setting(
        None, "The kind of model, such as causal_lm or image_classification. By default it is read from the model."
    )
    metric: str | None = _setting(
        None,
        "How answers are scored for the verdict: accuracy, exact_match, final_number, rougeL, file.py:function, or "
        "what evaluate.load takes, with :KEY to pick one of its results. "
        "By default, accuracy for classifiers and rougeL for models that write.",
    )
    augment: list[str] | None = _setting(
        None, f"Random changes to the target's images: {', '.join(AUGMENTATIONS)}. Protected images never get them."
    )
    class_prompt: str = _setting("a photo of a {}", "contrastive: the text of a class, with {} where its name goes.")
    class_head_rank: int | None = _setting(
        None,
        "contrastive: gives each class a text head of its own, W + A_k B_k, of this rank. The heads are saved beside "
        "the model, and a model that has some keeps their rank.",
    )
    model_init_kwargs: dict[str, Any] | None = _setting(
        None,
        "Passed to from_pretrained when the model is given by name. Without dtype, weights load in float32, and on an "
        "accelerator those that do not train keep their own type.",
    )
    max_length: int | None = _setting(
        Unset(ROW_TOKENS),
        "Rows are cut to this many tokens, and to what the model can read. By default, it grows with the room that "
        "a model gets for its thought.",
    )
    apply_chat_template: bool = _setting(
        True,
        "Whether a prompt and completion given as strings become a user and an assistant turn, if the tokenizer has "
        "a chat template. Turn it off to join them as they are.",
    )
    chat_template_kwargs: dict[str, Any] | None = _setting(None, "Passed to the tokenizer's apply_chat_template.")

    max_new_tokens: int = _setting(
        Unset(ANSWER_TOKENS),
        "Length of the answers that the models write. Raise it to protect more of each answer, and more slowly. "
        f"A model that thinks gets {THOUGHT_TOKENS} by default.",
    )
    per_device_eval_batch_size: int = _setting(
        Unset(8), "Rows that a device reads at once without gradients. By default, 32 for a classifier of short rows."
    )
    generation_batch_size: int = _setting(
        Unset(32),
        "Prompts that a device answers at once. By default, that many for each 8 GB of a GPU, up to 256. A batch "
        "that does not fit is halved.",
    )
    compared_answers: int = _setting(
        100, "Held-out prompts of each task that both models answer, for metrics and checks. 0 turns it off."
    )
    reference_cache_dir: str | None = _setting(
        None, "Where the old model's answers and scores are kept. Defaults to a folder in Hugging Face's asset cache."
    )
    overwrite_output_dir: bool = _setting(False, "Replace the model, checkpoints and report in output_dir.")

    penalty: str | None = _setting(None, f"Published methods: {', '.join(SLOPES)}. By default, the method's own.")
    step_size: float = _setting(0.1, "sonx, alexr2: the size of a plain gradient step.")
    rows_per_probe: int | None = _setting(None, "Rows in each task's probe. By default, an eighth of a step's.")
    class_temperature: float | None = _setting(None, "contrastive: zero-shot temperature. By default, the model's.")
    diagnostics: bool = _setting(False, "Add the KKT residuals and the regularity constant to the report.")

    packing: bool = _setting(False, "causal_lm: join the target's rows into sequences of up to max_length tokens.")
    generation_kwargs: dict[str, Any] | None = _setting(
        None, f"How the old model writes the answers that are protected: {', '.join(DECODING)}. By default, greedily."
    )
    processor_kwargs: dict[str, Any] | None = _setting(
        None, "Passed to from_pretrained when the tokenizer or processor is loaded."
    )

    flip_tolerance: float = _setting(
        0.01,
        "Share of a task's held-out rows on which a prediction that the old model was sure of may change. Raise it "
        "to accept more changed answers.",
    )
    max_whole_answer_tokens: int | None = _setting(
        None,
        "How far the verdict follows some of the old model's answers that max_new_tokens cuts. By default "
        "512, or twice max_new_tokens if that is more. 0 turns it off.",
    )
    dataset_num_proc: int | None = _setting(None, "Processes that encode the target of a model that writes text.")
    forgetting_patience: int | None = _setting(
        None, "Stop the run once a task's estimate has been over its tolerance for this many steps in a row."
    )

    max_checked_rows: int | None = _setting(
        None,
        "check: the most rows of each task that are judged. By default 1,000 for a model that writes, and otherwise "
        "the task's max_rows.",
    )
    stop_check_early: bool = _setting(
        True,
        "check: stop if a first part of the rows shows that the model forgot, or that the starter set is plainly "
        "kept. Turn it off for figures on all.",
    )
    served_model_name: str | None = _setting(None, "check: which of a server's models to judge, if it has several.")
    max_concurrent_requests: int = _setting(
        8, "check: the most requests that a server gets at once. Raise it for one that answers large batches."
    )
    request_timeout: float = _setting(600.0, "check: seconds to wait for a server's answer, before asking again.")

    hub_strategy: HubStrategy | str = _setting(
        "end", "As in TrainingArguments. Any other value pushes weights during training, before they are judged."
    )

    def __post_init__(self) -> None:
        self._check_retention()
        # Without this, processes launched on a CPU would each train alone and write over one another.
        if not _has_accelerator():
            self.use_cpu = True
            self.dataloader_pin_memory = False
        if self.use_cpu and (engine := sharding(self)):
            raise InputError(f"{engine} needs GPUs, and this run is on the CPU. Use one process, or DDP.")
        super().__post_init__()
        mark_secrets(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as loggers get them, with no secret."""
        return map_secrets(super().to_dict(), lambda _: HIDDEN)

    @property
    def method_class(self) -> type[Method]:
        return METHODS[self.method]

    @property
    def uses_kl(self) -> bool:
        return "anchor_weight" in self.method_class.settings and self.anchor_weight > 0

    @property
    def cache_folder(self) -> Path:
        return Path(self.reference_cache_dir or Path(constants.HF_ASSETS_CACHE) / "retention-trainer").expanduser()

    @property
    def whole_answer_tokens(self) -> int:
        given = self.max_whole_answer_tokens
        return max(512, 2 * self.max_new_tokens) if given is None else given

    def fit_lengths(self, answer_tokens: int) -> None:
        """Make this the default of `max_new_tokens`, with room for it in `max_length`. A value that was set stays."""
        is_unset = isinstance(self.max_new_tokens, Unset)
        if is_unset:
            self.max_new_tokens = Unset(answer_tokens)
        if isinstance(self.max_length, Unset):
            # Under packing, it would also multiply the tokens of every batch of the target.
            grows = is_unset and answer_tokens > ANSWER_TOKENS and not self.packing
            self.max_length = Unset(ROW_TOKENS + answer_tokens * grows)

    def _check_retention(self) -> None:
        _require_choice(self, "method", tuple(METHODS), optional=False)
        _require_choice(self, "preconditioner", ("auto", "none"), optional=False)
        _require_choice(self, "penalty", tuple(SLOPES))
        _require_positive(self, "step_size", "rows_per_probe", "class_temperature", "dataset_num_proc")
        _require_positive(
            self, "forgetting_patience", "max_checked_rows", "max_concurrent_requests", "request_timeout"
        )
        require(self, "rows_per_probe", (self.rows_per_probe or 0) % 1 == 0, "a whole number")
        if self.rho is None:
            self.rho = default_rho(self.penalty or self.method_class.default_penalty)
        for name in set(self.augment or ()).difference(AUGMENTATIONS):
            raise InputError(f'augment cannot be "{name}". {suggest(str(name), AUGMENTATIONS)}')
        _require_positive(self, "tolerance", "replay_weight", "rho", "tasks_per_step", "max_length", "max_new_tokens")
        _require_positive(self, "generation_batch_size", "gradient_accumulation_steps", "class_head_rank")
        require(
            self, "class_prompt", "{}" in self.class_prompt, 'a text with {} for the name, as in "a photo of a {}"'
        )
        _require_positive(self, "per_device_train_batch_size", "per_device_eval_batch_size")
        require(self, "anchor_weight", 0 <= self.anchor_weight <= 1, "a number from 0 to 1")
        require(self, "gamma", 0 < self.gamma < 1, "a number above 0 and below 1")
        require(self, "flip_tolerance", 0 <= self.flip_tolerance <= 1, "a share from 0 to 1")
        for name in ("gamma_prime", "compared_answers", "learning_rate", "max_whole_answer_tokens"):
            require(self, name, 0 <= (getattr(self, name) or 0) < math.inf, "0 or more")
        require(self, "max_length", bool(self.max_length) or not self.packing, "the length to pack to")
        for name, value in (self.generation_kwargs or {}).items():
            if name not in DECODING:
                raise InputError(f'generation_kwargs cannot set "{name}". {suggest(str(name), DECODING)}')
            if not isinstance(value, int | float) or not 0 <= value <= (1 if name.endswith("_p") else math.inf):
                raise InputError(f"generation_kwargs has {value!r} for {name}. Give a number in its range.")
        if self.parallelism_config or os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true":
            raise InputError("parallelism_config is not supported. Use DDP, FSDP or DeepSpeed without it.")
        if self.ddp_static_graph:
            raise InputError("ddp_static_graph cannot follow the protected passes, which vary by step. Turn it off.")

    @classmethod
    def from_arguments(cls, args: TrainingArguments | None) -> "RetentionConfig":
        """Return `args` as a `RetentionConfig`. Of a TRL config, only settings that mean the same here are taken."""
        if isinstance(args, cls):
            return args
        shared = [*(item.name for item in fields(TrainingArguments) if item.init), *_SAME_IN_TRL]
        settings = {name: getattr(args, name) for name in shared if hasattr(args, name)}
        if getattr(args, "trust_remote_code", False):
            settings["model_init_kwargs"] = {"trust_remote_code": True} | (settings.get("model_init_kwargs") or {})
        return cls(**settings)

    @classmethod
    def from_host_args(cls, args: TrainingArguments, settings: Mapping[str, Any]) -> "RetentionConfig":
        """Return another trainer's `args` with retention's `settings`. Its own `gamma`, say, is not taken for ours."""
        inherited = {item.name for item in fields(TrainingArguments)}
        own = {item.name: item.default for item in fields(cls) if item.name not in inherited}
        for name in settings.keys() - own.keys():
            raise InputError(f'retention_kwargs cannot set "{name}". {suggest(str(name), own)}')
        shared = own if isinstance(args, cls) else ("max_length", "chat_template_kwargs", "model_init_kwargs")
        # Skip the constructor, which would set the devices up again under a running trainer.
        config = object.__new__(cls)
        config.__dict__ = vars(args) | own | {name: getattr(args, name, own[name]) for name in shared} | dict(settings)
        config.packing = False  # The target is the other trainer's to pack.
        config._check_retention()
        if config.method_class.optimizer_class is not None or config.diagnostics:
            what = "diagnostics" if config.diagnostics else f"method {config.method}"
            raise InputError(f"retention_kwargs: {what} needs RetentionTrainer. Use that, or remove the setting.")
        return config


def unused_settings(args: TrainingArguments | None) -> list[str]:
    """Name the settings of another trainer's `args` that the user has set and that `from_arguments` drops."""
    if args is None or isinstance(args, RetentionConfig):
        return []
    taken = {*(item.name for item in fields(TrainingArguments)), *_SAME_IN_TRL, "trust_remote_code"}
    unused = []
    for item in fields(args):
        if item.init and item.name not in taken:
            default = item.default if item.default_factory is MISSING else item.default_factory()
            if getattr(args, item.name) not in (None, default, _ALWAYS_SO.get(item.name)):
                unused.append(item.name)
    return unused


def sharding(args: TrainingArguments) -> str | None:
    """Return the engine that the settings or the launcher ask for, if it is one that shards."""
    for engine, setting in (("FSDP", args.fsdp), ("DeepSpeed", args.deepspeed)):
        if setting or os.environ.get(f"ACCELERATE_USE_{engine.upper()}", "").lower() == "true":
            return engine
    return None


def _has_accelerator() -> bool:
    return torch.accelerator.is_available() or is_torch_xla_available()


def require(settings: object, name: str, holds: bool, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} is {getattr(settings, name)!r}. Set it to {wanted}.")


def _require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(settings, name, value is None or 0 < value < math.inf, "a number above 0")


def _require_choice(settings: object, name: str, choices: tuple[str, ...], optional: bool = True) -> None:
    value = getattr(settings, name)
    if value not in choices and not (optional and value is None):
        raise InputError(f'{name} cannot be "{value}". {suggest(str(value), choices)}')
