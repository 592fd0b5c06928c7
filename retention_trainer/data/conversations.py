"""Conversations, prompts and plain texts, in the dataset formats that people use."""

from typing import Any

from ..errors import InputError, UnusableRow, suggest
from . import dialects
from .examples import Cells, Example, Message, as_text, is_filled
from .nested import is_list_of, parsed, without_nulls
from .token_columns import TokenColumns

IMAGE_COLUMNS = ("images", "image")
#: Arguments of `apply_chat_template` itself, and not of the template.
_RENDERING = (
    *("conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
)
_FORMAT_COLUMNS = ("messages", "conversations", "prompt", "instruction", "text")


def conversation_or_text(cells: Cells) -> Example:
    """Recognise a row's format from its columns, and return its example."""
    row = cells.values
    # The format that the user mapped wins over another that the data happens to have too.
    if cells.columns.keys() & {"prompt", "instruction", "text"}:
        for name in {"messages", "conversations", "input_ids", "prompt", "instruction"} - cells.columns.keys():
            row.pop(name, None)

    if "input_ids" in row:
        return cells.example(tokenised=TokenColumns(cells.as_lists()), is_encoded=True)
    dialects.standardise_columns(row, cells.columns)
    example = cells.example(
        tools=_tools(row.pop("tools", None)),
        template_kwargs=_template_kwargs(row.get("chat_template_kwargs")),
        is_cut_off=row.get("finish_reason") == "length",
    )
    if "messages" in row or "conversations" in row:
        example.messages = _messages(cells.first("messages", "conversations"), "messages")
    elif "prompt" in row and ("completion" in row or "instruction" not in row):
        _set_exchange(example, row["prompt"], row.get("completion"))
    elif "instruction" in row:
        parts = (as_text(row.pop(name, None), name) for name in ("instruction", "input"))
        _set_exchange(example, "\n\n".join(part for part in parts if part.strip()), row.pop("output", None))
    elif "text" in row:
        example.text = as_text(row["text"], "text")
        if not example.text.strip():
            raise UnusableRow('"text" is empty. Fill it in, or remove the row.')
    elif "chosen" in row:
        raise cells.lacking(
            _FORMAT_COLUMNS,
            "the row is a preference pair with no prompt. To learn the preferred conversation, add columns: "
            "{messages: chosen}; to train on both, use RetentionMixin with TRL's DPOTrainer.",
        )
    else:
        raise cells.lacking(
            _FORMAT_COLUMNS,
            f"no known column has a value (found {cells.found}). Accepted: messages; prompt and completion; "
            "prompt alone; text; instruction, input and output; conversations. Rename the columns, or map them, as "
            "in columns: {prompt: question, completion: answer}.",
        )
    if example.messages:
        dialects.add_context(example, cells)
        dialects.flag_unusable_answers(example, cells)
        dialects.pass_over_repeats(example, cells)
    _refuse_the_rest(example, cells)
    if example.is_unanswered:
        cells.lacks = "output" if cells.has_column("instruction") and "prompt" not in row else "completion"
    return example


def _refuse_the_rest(example: Example, cells: Cells) -> None:
    """Refuse the columns that would change the meaning of this row, and for which its format has no place."""
    cells.refuse_weights()
    cells.refuse(cells.left_out(IMAGE_COLUMNS), "To show it to the model, set objective: image_text_to_text.")
    if example.text is not None:
        names = ("completion", "text_pair", *dialects.SYSTEM_COLUMNS, *dialects.passage_columns(cells))
        cells.refuse(cells.left_out(names, example.text), 'Put it in "text", or give a prompt and a completion.')


def _tools(value: Any) -> list[Any] | None:
    tools = without_nulls(parsed(value or None, "tools"))
    if tools and not isinstance(tools, list):
        raise InputError('"tools" is not a list. Write it as [{"type": "function", "function": {"name": ...}}].')
    return tools and [parsed(tool, "tools") for tool in tools]


def _template_kwargs(value: Any) -> dict[str, Any]:
    kwargs = without_nulls(parsed(value or {}, "chat_template_kwargs"))
    if not isinstance(kwargs, dict):
        raise InputError('"chat_template_kwargs" is not an object. Write it as in {"enable_thinking": false}.')
    for name in kwargs:
        if name in _RENDERING or str(name).startswith("return_"):
            raise InputError(f'"chat_template_kwargs" sets "{name}", which is not for one row to set. Remove it.')
    return kwargs


def _set_exchange(example: Example, prompt: Any, completion: Any) -> None:
    example.from_strings = not isinstance(prompt, list) and not isinstance(completion, list)
    if isinstance(prompt, list):
        example.messages = _messages(prompt, "prompt")
    elif (text := as_text(prompt, "prompt")).strip():
        example.messages = [{"role": "user", "content": text}]
    else:
        raise UnusableRow("the prompt is empty. Fill it in, or remove the row.")
    example.first_supervised = len(example.messages)
    if isinstance(completion, list):
        turns = _messages(completion, "completion")
        # The preferred answer of a pair often repeats its prompt.
        repeats = turns[: len(example.messages)] == example.messages
        example.messages = turns if repeats else example.messages + turns
    elif (text := as_text(completion, "completion")).strip():
        example.messages.append({"role": "assistant", "content": text})


def _messages(value: Any, column: str) -> list[Message]:
    turns = [] if isinstance(value, str) and not value.strip() else parsed(value, column)
    if not is_list_of(turns, dict):
        raise InputError(
            f'"{column}" is not a list of turns. Write it as [{{"role": "user", "content": "..."}}, ...].'
        )
    if not turns:
        raise UnusableRow(f'"{column}" has no turns. Add some, or remove the row.')
    turns = dialects.standard_turns(list(map(without_nulls, turns)), is_prompt=column == "prompt")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: Message, number: int) -> Message:
    role, content = turn.pop("role"), turn.pop("content", None)
    if role not in dialects.ROLES:
        raise InputError(f'turn {number} has the role "{role}". {suggest(role, dialects.ROLES)}')
    for key in turn.keys() & {"reasoning_content", "thinking"}:
        turn[key] = as_text(turn[key], key)
    if calls := turn.get("tool_calls"):
        turn["tool_calls"] = calls = (is_filled(calls) and parsed(calls, "tool_calls")) or []
        if not is_list_of(calls, dict):
            raise InputError(
                f'turn {number} has "tool_calls" that are not a list of calls. Write them as '
                '[{"type": "function", "function": {"name": "...", "arguments": {...}}}].'
            )
    if content is None and not calls:
        raise UnusableRow(f'turn {number} has no "content". Add it, or remove the turn.')
    if isinstance(content, list):
        raise InputError(
            f'turn {number} has "content" that is not text. Remove that part; or, for images, use a vision-language '
            "model with objective: image_text_to_text."
        )
    return {"role": role, "content": as_text(content, "content"), **turn}


def join_prompt(example: Example) -> None:
    """Make one text of a prompt with a system prompt or a history, for a model that reads no turns."""
    if len(prompt := example.messages[: example.first_supervised]) > 1:
        example.messages[: len(prompt)] = [{"role": "user", "content": "\n\n".join(t["content"] for t in prompt)}]
        example.first_supervised = 1
