"""A held-out row's prompt, as a server is asked it."""

import json
from dataclasses import dataclass
from typing import Any, Self

from ..data.examples import Example, Message, is_filled
from ..errors import InputError
from ..objectives.base import Objective
from ..objectives.chat.turns import function_of
from ..objectives.rows import Row


@dataclass
class Prompt:
    place: str
    #: The prompt by the old model's template and tokenizer, which is what the server should make of `body`.
    row: Row
    #: The request's messages, tools and template arguments, or its plain `prompt`.
    body: dict[str, Any]
    example: Example | None = None

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body

    @classmethod
    def of(cls, example: Example, objective: Objective) -> Self:
        """Give the server turns wherever the old model gets them, so that its own template is judged too."""
        writer, args = objective.writer, objective.args
        assert writer is not None
        if (row := writer.encode_prompt(example)) is None:
            raise InputError(f"{example.place}: max_length leaves no room for an answer. Raise it.")
        if writer.chat is None or (example.from_strings and not args.apply_chat_template):
            return cls(example.place, row, {"prompt": example.prompt[0]["content"]}, example)
        settings = (args.chat_template_kwargs or {}) | example.template_kwargs
        settings.pop("chat_template", None)
        body = {"messages": list(map(_turn, example.prompt)), "tools": example.tools, "chat_template_kwargs": settings}
        return cls(example.place, row, {name: value for name, value in body.items() if value}, example)


def can_be_asked(example: Example | None) -> bool:
    """Whether a row has a prompt that is text alone."""
    return example is not None and bool(example.prompt) and example.payload is None


def _turn(turn: Message) -> Message:
    """Return a turn in the API's form, where a call has an id, and its arguments are a string."""
    sent = {key: value for key, value in turn.items() if key == "content" or (key != "weight" and is_filled(value))}
    for_api = [
        {"id": call.get("id") or f"{number:09}", "type": "function", "function": _function(function_of(call))}
        for number, call in enumerate(turn.get("tool_calls") or ())
    ]
    return sent | {"tool_calls": for_api} if for_api else sent


def _function(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": function.get("name"), "arguments": text}
