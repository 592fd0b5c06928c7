"""Where the assistant speaks in a rendered conversation, for any chat template.

Few templates mark it, and some render a turn differently once another follows, so comparing prefixes is not enough.
Instead each assistant turn is swapped for a placeholder: what differs between the two renderings is that turn.
"""

from collections.abc import Iterator
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from ..data.examples import Message
from ..errors import InputError

_PLACEHOLDER = "\ue000answer\ue000"
_PLACEHOLDER_TURN = {"role": "assistant", "content": _PLACEHOLDER}


class ChatTemplate:
    def __init__(self, tokenizer: Any, kwargs: dict[str, Any] | None) -> None:
        self.tokenizer = tokenizer
        self.kwargs = kwargs or {}

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, open_turn: bool = False) -> str:
        kwargs = self.kwargs | ({"tools": tools} if tools else {})
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=open_turn, **kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            has_system = any(message["role"] == "system" for message in messages)
            fix = "Move the system prompt into the first user turn" if has_system else "Mend the row's turns"
            raise InputError(
                f"the chat template rejects this row ({error}). {fix}, or give another template with "
                "chat_template_kwargs: {chat_template: ...}."
            ) from error

    @cached_property
    def turn_end(self) -> str:
        """What closes an assistant turn, up to its first special token. The model has to learn to write it."""
        closing = self.render([{"role": "user", "content": "?"}, _PLACEHOLDER_TURN]).partition(_PLACEHOLDER)[2]
        specials = (token for token in self.tokenizer.get_added_vocab() if token.strip() and token in closing)
        return closing[: min((closing.index(token) + len(token) for token in specials), default=len(closing))]

    def assistant_spans(
        self, text: str, messages: list[Message], tools: list[Any] | None, first: int
    ) -> Iterator[tuple[int, int]]:
        """Yield where each assistant turn from `messages[first]` on lies in `text`, the rendered conversation."""
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            swapped = self.render([*messages[:index], _PLACEHOLDER_TURN, *messages[index + 1 :]], tools)
            before, found, after = swapped.partition(_PLACEHOLDER)
            if not found:
                raise InputError(f"the chat template leaves out turn {index + 1}. Remove it, or use another template.")
            start = len(commonprefix([before, text]))
            if start < len(before) and index > 0:
                # The placeholder got an empty thinking block where the real turn thinks; the tags are the model's.
                prompt = self.render(messages[:index], tools, open_turn=True)
                start = min(start, len(prompt)) if text.startswith(prompt) else start
            tail = after.removeprefix(self.turn_end)
            yield start, len(text) - len(commonprefix([tail[::-1], text[::-1]]))
