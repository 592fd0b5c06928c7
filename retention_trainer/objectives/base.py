"""What a kind of model has to supply."""

from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from copy import copy
from typing import Any, ClassVar, Self

from torch import Tensor
from transformers import ProcessorMixin

from ..config import RetentionConfig
from ..data.examples import Cells, Example
from ..errors import InputError
from .capabilities import HasClasses, NamesClasses, WritesAnswers
from .model_hooks import ModelHooks
from .rows import Output, Row, ScoredRow
from .target_hooks import TargetHooks
from .values import PredictsValues


class Objective(ModelHooks, TargetHooks):
    """Encodes rows for one kind of model, and reads the model's loss on them.

    A new kind supplies `name`, `model_class`, `model_types` and the abstract methods, and is listed in `OBJECTIVES`.
    It also subclasses what it can do from `capabilities`.

    Args:
        processor: The tokenizer or image processor. May be `None` if all the data is encoded.
        model_config: The old model's config.
        args: The run's settings.
        collator: The user's `data_collator`, if any.
    """

    #: Its value of `RetentionConfig.objective`.
    name: ClassVar[str]
    #: The values of `config.model_type` that it can load.
    model_types: ClassVar[Container[str]] = ()
    #: The part of a name in `config.architectures` that marks this kind, such as `ForImageClassification`.
    architecture: ClassVar[str | None] = None
    #: Whether it is chosen only by `objective`, since its checkpoints look like any backbone.
    needs_naming: ClassVar[bool] = False
    #: What messages call such models, if `name` would not tell a newcomer.
    description: ClassVar[str | None] = None
    #: The settings of `RetentionConfig` that it takes, among those that only some kinds do.
    settings: ClassVar[tuple[str, ...]] = ()
    default_metric: ClassVar[str | None] = None
    #: Metrics of this kind's own, by name: functions of `predictions` and `references`. One that is better when
    #: lower has an attribute `greater_is_better = False`.
    metrics: ClassVar[dict[str, Callable[..., float]]] = {}
    is_encoder_decoder: ClassVar[bool] = False
    #: Whether `forward` is one call of the model, and touches no weight outside it.
    can_be_sharded: ClassVar[bool] = True
    #: Whether the loss is the user's own function, whose rows may have any columns and whose losses have to be tried.
    has_users_loss: ClassVar[bool] = False
    #: Whether the model takes numbers, such as an image's, that it does not convert to its own type.
    has_float_inputs: ClassVar[bool] = False
    #: Whether `decoded` does work that is worth giving to other threads.
    can_decode_ahead: ClassVar[bool] = False
    #: The KL's temperature. A classifier is so sure of most rows that at 1 the KL has no gradient until a row is lost.
    kl_temperature: ClassVar[float] = 2.0

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        self.processor, self.args, self.user_collator = processor, args, collator
        text_config = model_config and model_config.get_text_config()
        self._positions = getattr(text_config, "max_position_embeddings", None)
        self.read_max_length()

    def read_max_length(self) -> None:
        """Set `max_length` from the run's setting and from what the model can read."""
        limits = (self.args.max_length, self._positions)
        # XLNet gives -1 for no limit.
        self.max_length = min((int(limit) for limit in limits if limit and limit > 0), default=2**31)

    @classmethod
    def accepts(cls, config: Any, model: Any) -> bool:
        """Whether a model is of this kind, given that its `model_type` fits or that it has remote code."""
        return True

    @property
    def scoring_batch_size(self) -> int:
        """The rows that a device reads at once without gradients."""
        return self.args.per_device_eval_batch_size

    @property
    def writer(self) -> WritesAnswers | None:
        return self if isinstance(self, WritesAnswers) else None

    @property
    def classifier(self) -> HasClasses | None:
        return self if isinstance(self, HasClasses) else None

    @property
    def head(self) -> NamesClasses | None:
        return self if isinstance(self, NamesClasses) else None

    @property
    def predictor(self) -> PredictsValues | None:
        return self if isinstance(self, PredictsValues) else None

    @property
    def tokenizer(self) -> Any:
        is_bundle = isinstance(self.processor, ProcessorMixin)
        return getattr(self.processor, "tokenizer", None) if is_bundle else self.processor

    @abstractmethod
    def read_columns(self, cells: Cells) -> Example:
        """Recognise a row's columns."""

    @abstractmethod
    def encode(self, example: Example) -> Row | None:
        """Return the row, or `None` if `max_length` leaves nothing to supervise."""

    @abstractmethod
    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        """Return each row's output. With `as_old`, leave out what `adapt` added to the model, such as new classes."""

    @abstractmethod
    def show(self, row: Row) -> str:
        """Return the row as text, with what is supervised between « and »."""

    def backbone_inputs(self, rows: Sequence[Row]) -> dict[str, Tensor] | None:
        """Return what `forward` has the model's backbone read, if the rows can join a batch of the target there."""
        return None

    def survey(self, target: Iterable[Example]) -> list[str]:
        """Look through the target before anything is encoded, and return what the user should know."""
        return []

    def windows(self, example: Example) -> list[Row]:
        """Return the rows that an example becomes. A plain text that is longer than `max_length` gives several."""
        return [] if (row := self.encode(example)) is None else [row]

    def encode_protected(self, example: Example) -> Row | None:
        """Return the row as `encode` does, in a form that the old model can score."""
        return self.encode(example)

    def metric_for(self, row: Row) -> str | None:
        """Return the name of the default metric for rows like this one."""
        return self.predictor.default_metric_for(row) if self.predictor else self.default_metric

    def own_metric(self, name: str) -> Callable[..., float] | None:
        return (self.predictor or self).metrics.get(name)

    def row_predictions(self, row: ScoredRow, output: Output) -> tuple[Any, Any, Any] | None:
        """Return the row's own class, the old model's and the new model's, if one pass tells them."""
        return self.classifier.predictions(row, output) if self.classifier and row.has_distribution else None

    def trial_predictions(self, rows: Sequence[Row]) -> list[Any]:
        """Return predictions to try a metric on, for `rows` like these."""
        if self.classifier:  # Some metrics take two classes and no more, so the trial has every class.
            return list(range(max(len(self.classifier.class_names), 2)))
        return self.predictor.example_predictions() if self.predictor else ["a b", "c"]

    def with_processor(self, processor: Any) -> Self:
        """Return a copy that encodes rows with another model's tokenizer or processor."""
        other = copy(self)
        other.processor = processor
        return other

    def temperature(self, log_probs: Tensor) -> float:
        """Return the KL's temperature for a row with these predictions."""
        return self.kl_temperature

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        """Return what the cache's key needs besides the rows and the weights, such as a processor's settings."""
        return None

    def decoded(self, payload: bytes) -> bytes:
        """Return a row's payload in a form that `forward` reads faster, with the same result."""
        return payload

    def image(self, row: Row) -> bytes | None:
        return None

    def require_tokenizer(self) -> Any:
        if self.processor is None:
            raise InputError("the row is text, and there is no tokenizer. Pass one as processing_class.")
        return self.tokenizer
