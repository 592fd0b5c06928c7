"""What some kinds of model can do, beyond having a loss. See `Objective.writer` and `Objective.classifier`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch.nn import Linear

from ..data.examples import Example
from .chat.answer import Answer, ends_in_a_loop, has_known_calls, parsed_calls
from .chat.template import ChatTemplate
from .rows import Output, Row, ScoredRow

#: A key of `decoding` that asks for answers as the model's own `generate` writes them, by its generation config.
AS_SHIPPED = "as_shipped"
#: The value of `AS_SHIPPED`, in place of `True`, that asks for the model's generation config without its sampling.
UNSAMPLED = "unsampled"
#: A key of `decoding` that asks for a draw from the model's whole distribution, by each row's own `seed`.
BY_SEED = "by_seed"
#: A key of `decoding` that asks for each answer as a `ScoredAnswer`, if the model's own logits choose its tokens.
WITH_SCORES = "with_scores"


class WritesAnswers(ABC):
    """A model that answers prompts. Its own answers can be protected, and the new model's compared with them."""

    #: `None` for a model that has no chat template.
    chat: ChatTemplate | None = None

    @property
    def start_id(self) -> int | None:
        """The token from which a base model writes a text with no prompt, or `None` for any other model."""
        return None

    @property
    def has_starter_set(self) -> bool:
        """Whether the model can be protected with no rows of the user's: by built-in prompts, or its own samples."""
        return self.chat is not None or self.start_id is not None

    @abstractmethod
    def encode_prompt(self, example: Example) -> Row | None:
        """Return the prompt, ready to be answered, or `None` if `max_length` leaves no room for an answer."""

    @abstractmethod
    def encode_imported(self, example: Example) -> Row | None:
        """Return the prompt, then an answer that the model wrote elsewhere, just as it was written."""

    @abstractmethod
    def generate(self, model: Any, rows: Sequence[Row], decoding: dict[str, Any] | None = None) -> list[list[int]]:
        """Return the answer to each row's prompt, with its stop token if it has one.

        `decoding` holds arguments of `generate`, or the keys above. By default the answer is greedy.
        """

    @abstractmethod
    def answer_room(self, row: Row, max_new_tokens: int | None = None) -> int:
        """Return the most tokens that an answer to the row may have. `max_new_tokens` defaults to the run's."""

    def batch_room(self, row: Row, max_new_tokens: int | None = None) -> int:
        """Return how long a batch that has this row may go on writing. Its own answer is cut at `answer_room`."""
        return self.answer_room(row, max_new_tokens)

    @abstractmethod
    def stop_ids(self, model: Any, as_shipped: bool = False) -> list[int]:
        """Return the tokens that end an answer: the tokenizer's and the model's, or `as_shipped`, the model's."""

    @property
    @abstractmethod
    def end_ids(self) -> list[int]:
        """The tokens that end an answer, going by the tokenizer. The usual one is first."""

    @abstractmethod
    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str: ...

    def is_plain_greedy(self, model: Any, decoding: dict[str, Any] | None) -> bool:
        """Whether each token of an answer is simply the likeliest one, with no penalty or rule on top."""
        return False

    def can_continue(self, model: Any, decoding: dict[str, Any] | None) -> bool:
        """Whether a prompt that is followed by the start of its answer gets the rest of that answer."""
        return False

    def as_written(self, row: Row, ids: list[int], stops: list[int], question: str | None, tools: Any) -> Answer:
        """Return `ids`, an answer to the row's prompt, in the form that checks read."""
        has_stopped = ids[-1] in stops
        parts = ids[: len(ids) - has_stopped], row.prompt_ids
        text, prompt = (self.decode(part, skip_special_tokens=False) for part in parts)
        answer = Answer(text, has_stopped, question or self.decode(row.prompt_ids), prompt, tools, tokens=len(ids))
        answer.is_looping = not has_stopped and ends_in_a_loop(ids)
        if (chat := self.chat) is not None:
            answer.call_marks, answer.has_known_calls = chat.call_marks, has_known_calls(chat)
            answer.parsed_calls = parsed_calls(chat.tokenizer, ids, row.prompt_ids)
        return answer


class NamesClasses(ABC):
    """A model whose head has a row for each of some named classes, and can grow."""

    @property
    @abstractmethod
    def class_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def old_class_count(self) -> int: ...

    @abstractmethod
    def class_layers(self, model: Any) -> list[tuple[str, Any]]:
        """Return by name the layers that have a row for each class, with PEFT's copies of them."""


class HasClasses(ABC):
    """A model that picks classes. Its predictions come from the pass that computes its loss."""

    @property
    @abstractmethod
    def class_names(self) -> list[str]: ...

    @property
    def old_class_count(self) -> int:
        """How many of the classes the old model has. They come first."""
        return len(self.class_names)

    def classes_of_its_time(self, row: ScoredRow) -> int | None:
        """For a head that can grow, return how many classes the model had that scored the row. They come first."""
        return None

    def trainable_output_layer(self, model: Any) -> Linear | None:
        """Return the layer that turns a row's features into its logits, if there is one and it trains."""
        return None

    def predictions(self, row: ScoredRow, output: Output) -> tuple[Any, Any, Any]:
        """Return the row's own class, the old model's and the new model's, in the form that a metric takes."""
        return int(row.labels[0]), row.likeliest(0), output.likeliest(0)

    def prediction_name(self, prediction: Any) -> str:
        return self.class_names[prediction]
