"""The pieces of a turn, and the forms in which they can be handed to a chat template."""

import json
from dataclasses import dataclass
from typing import Any

from ...data.examples import Example, Message
from ...errors import InputError, UnusableRow, ignoring

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
#: What opens and closes a thought within a turn's text, for Qwen and DeepSeek, Magistral, and Gemma.
INLINE_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


def thought_fields(turn: Message) -> list[str]:
    return [name for name in THOUGHT_FIELDS if isinstance(turn.get(name), str) and turn[name].strip()]


def split_thought(content: str) -> tuple[str, str, str, str]:
    """Cut a text into the opening tag, the thought, the closing tag and the rest. The first three may be empty."""
    for opening, closing in INLINE_TAGS.items():
        thought, found, rest = content.partition(closing)
        if found:  # Where the prompt opens the thought, the answer only closes it.
            start = thought.index(opening) + len(opening) if thought.lstrip().startswith(opening) else 0
            return thought[:start], thought[start:], closing, rest
    return "", "", "", content


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a call that has its name and arguments."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | (changes if function is call else {"function": function | changes})


def turns_to_learn(example: Example) -> list[int]:
    """Return the indices of the assistant turns that carry a loss."""
    turns = list(enumerate(example.messages))[example.first_supervised :]
    wanted = [(index, turn) for index, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    if not wanted:
        raise UnusableRow("every answer has a weight of 0, so there is nothing to learn. Remove the row.")
    filled = [index for index, turn in wanted if not _is_empty(turn)]
    if not filled:
        raise UnusableRow("the answer is empty, so there is nothing to learn. Fill it in, or remove the row.")
    if len(filled) < len(wanted):
        example.remarks.add("an assistant turn is empty, and carries no loss")
    return filled


def _is_empty(turn: Message) -> bool:
    _, thought, _, rest = split_thought(turn["content"])
    return not (thought.strip() or rest.strip() or turn.get("tool_calls") or thought_fields(turn))


@dataclass
class Forms:
    """How one template takes thoughts and the arguments of calls. What it already takes is left as it was written."""

    #: The fields in which it looks for a thought.
    thought_fields: list[str]
    #: The opening tags of the thoughts that it takes within the text.
    inline_tags: list[str]
    takes_object: bool
    takes_string: bool

    def adapt(self, turn: Message) -> Message:
        turn = self._with_thought(turn)
        if calls := turn.get("tool_calls"):
            turn = turn | {"tool_calls": list(map(self._with_arguments, calls))}
        return turn

    def _with_thought(self, turn: Message) -> Message:
        has_parts = isinstance(turn["content"], list)  # As a vision-language template takes its text.
        text = "".join(part.get("text", "") for part in turn["content"]) if has_parts else turn["content"]
        given, (opening, thought, _, rest) = thought_fields(turn), split_thought(text)
        if given and self.thought_fields:
            return turn if set(given) & set(self.thought_fields) else turn | {self.thought_fields[0]: turn[given[0]]}
        if given and self.inline_tags and not opening:
            opening = self.inline_tags[0]
            text = f"{opening}\n{turn[given[0]].strip()}\n{INLINE_TAGS[opening]}\n\n{text}"
        elif opening and self.thought_fields and opening.strip() not in self.inline_tags:
            turn, text = turn | ({self.thought_fields[0]: thought.strip()} if thought.strip() else {}), rest.lstrip()
        else:
            return turn
        return turn | {"content": [{"type": "text", "text": text}] if has_parts else text}

    def _with_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call).get("arguments")
        if isinstance(arguments, str) and self.takes_object and not self.takes_string:
            if (parsed := as_object(arguments)) is None:
                raise InputError(
                    'a call\'s "arguments" are not a JSON object, which the chat template needs. Write them as in '
                    '{"city": "Oslo"}.'
                )
            return with_function(call, arguments=parsed)
        if isinstance(arguments, dict) and self.takes_string and not self.takes_object:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
        return call


def as_object(arguments: str) -> dict[str, Any] | None:
    with ignoring(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments.strip() or "{}"), dict):
            return parsed
    return None
