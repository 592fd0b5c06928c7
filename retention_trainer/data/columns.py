"""One row, in any of the layouts people use, as an `Example`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from ..errors import InputError, suggest
from .files import Record

Message = dict[str, Any]

COLUMNS = ("messages", "prompt", "completion", "text", "instruction", "input", "output", "conversations", "tools")
#: Names that data sets often give to a part of the prompt, and to the answer, in layouts that are not recognised.
CONTEXT_COLUMNS = ("system", "system_prompt", "context", "history", "input")
ANSWER_COLUMNS = ("response", "answer", "output", "target", "solution", "chosen")
_ROLES = {"human": "user", "gpt": "assistant"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool")
}


def digest(value: Any) -> int:
    """A hash of JSON-like data that is the same in every process and on every machine."""
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True, default=str).encode())


@dataclass
class Example:
    """A row before tokenising. It is a conversation, a text, or tokens that the user made."""

    place: str
    messages: list[Message] = field(default_factory=list)
    #: Assistant turns before this one belong to the prompt.
    first_supervised: int = 0
    #: Whether the conversation was a prompt and a completion given as strings.
    from_strings: bool = False
    tools: list[Any] | None = None
    text: str | None = None
    tokenised: Record | None = None
    #: The values of the `split_by` and `group_by` columns.
    kept: dict[str, str] = field(default_factory=dict)
    #: The columns of `CONTEXT_COLUMNS` and `ANSWER_COLUMNS` that have a value which the layout leaves out.
    unread: list[str] = field(default_factory=list)

    @property
    def is_unanswered(self) -> bool:
        return bool(self.messages) and (
            self.messages[-1]["role"] != "assistant" or self.first_supervised == len(self.messages)
        )

    @property
    def prompt(self) -> list[Message]:
        """The turns before the last answer."""
        return self.messages if self.is_unanswered else self.messages[:-1]

    @cached_property
    def input_key(self) -> int:
        """Equal for rows that ask the same thing."""
        if self.tokenised:
            return digest(self.tokenised["input_ids"])
        return digest([self.prompt, self.tools] if self.messages else self.text)

    @cached_property
    def row_key(self) -> int:
        """Equal for rows that also have the same answer."""
        return digest([self.input_key, self.messages[len(self.prompt) :]])


def check_column_map(columns: dict[str, str]) -> None:
    for ours in columns:
        if ours not in COLUMNS:
            raise InputError(
                f'columns cannot map "{ours}". Our name goes first, as in {{prompt: question}}. '
                + suggest(ours, COLUMNS)
            )


def to_example(record: Record, place: str, columns: dict[str, str], keep: Iterable[str]) -> Example:
    """Recognise a row's layout from its columns, whatever their letter case."""
    row = {str(name).strip().lower(): value for name, value in record.items()}
    found = ", ".join(f'"{name}"' for name in record)

    def column(name: str) -> Any:
        if name.strip().lower() not in row:
            raise InputError(f'no "{name}" column (found {found}). Add it, or name a column that the data has.')
        return row[name.strip().lower()]

    kept = {name: _text(column(name), name).strip() for name in keep}
    for name, value in kept.items():
        if not value:
            raise InputError(f'"{name}" is empty, and rows are split or grouped by it. Fill it in.')

    mapped = {ours: column(theirs) for ours, theirs in columns.items()}
    for theirs in columns.values():
        row.pop(theirs.strip().lower(), None)
    # The layout that the user mapped wins over another that the data happens to have too.
    if mapped.keys() & {"prompt", "instruction", "text"}:
        rivals = {"messages", "conversations", "input_ids", "prompt", "instruction"}
        row = {name: value for name, value in row.items() if name not in rivals}
    row = {name: value for name, value in (row | mapped).items() if value is not None}

    if "input_ids" in row:
        tokens = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
        return Example(place, tokenised=tokens, kept=kept)
    example = Example(place, kept=kept, tools=_without_nulls(_parsed(row.get("tools") or None, "tools")))
    if "messages" in row or "conversations" in row:
        example.messages = _messages(row.get("messages", row.get("conversations")), "messages")
    elif "prompt" in row and ("completion" in row or "instruction" not in row):
        _set_exchange(example, row["prompt"], row.get("completion"))
    elif "instruction" in row:
        parts = (_text(row.pop(name, None), name) for name in ("instruction", "input"))
        _set_exchange(example, "\n\n".join(part for part in parts if part.strip()), row.get("output"))
    elif "text" in row:
        example.text = _text(row["text"], "text")
        if not example.text.strip():
            raise InputError('"text" is empty. Fill it in, or remove the row.')
    else:
        raise InputError(
            f"no known column has a value (found {found}). Accepted: messages; prompt and completion; prompt alone; "
            "text; instruction, input and output; conversations. Rename the columns, or map them, as in "
            "columns: {prompt: question, completion: answer}."
        )
    if example.messages:
        in_use = {name.strip().lower() for name in kept}
        example.unread = [name for name in CONTEXT_COLUMNS + ANSWER_COLUMNS if row.get(name) and name not in in_use]
    return example


def _set_exchange(example: Example, prompt: Any, completion: Any) -> None:
    example.from_strings = not isinstance(prompt, list) and not isinstance(completion, list)
    if isinstance(prompt, list):
        example.messages = _messages(prompt, "prompt")
    elif (text := _text(prompt, "prompt")).strip():
        example.messages = [{"role": "user", "content": text}]
    else:
        raise InputError("the prompt is empty. Fill it in, or remove the row.")
    example.first_supervised = len(example.messages)
    if isinstance(completion, list):
        example.messages += _messages(completion, "completion")
    elif (text := _text(completion, "completion")).strip():
        example.messages.append({"role": "assistant", "content": text})


def _messages(value: Any, column: str) -> list[Message]:
    turns = _parsed(value, column)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f'"{column}" is not a list of turns. Write it as [{{"role": "user", "content": "..."}}, ...].'
        )
    return [_message(_without_nulls(turn), number) for number, turn in enumerate(turns, 1)]


def _message(turn: Message, number: int) -> Message:
    role = str(turn.pop("role", None) or turn.pop("from", "")).lower()
    if role not in _ROLES:
        raise InputError(f'turn {number} has the role "{role}". {suggest(role, _ROLES)}')
    content = turn.pop("content") if "content" in turn else turn.pop("value", None)
    if content is None and not turn.get("tool_calls"):
        raise InputError(f'turn {number} has no "content". Add it, or remove the turn.')
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), "text") for part in content)
    return {"role": _ROLES[role], "content": _text(content, "content"), **turn}


def _parsed(value: Any, column: str) -> Any:
    """A table's cell can hold a list only as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f'"{column}" is text that is not JSON ({error.msg}). Give it as a JSON list.') from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, with null for those it lacks, and templates would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _text(value: Any, column: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise InputError(f'"{column}" holds a {type(value).__name__}, not text. Write it as a string.')
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f'"{column}" holds half of a character, such as a cut emoji. Remove it.') from error
    return text
