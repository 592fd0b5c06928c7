"""Rows as OpenAI, LLaMA-Factory, ShareGPT and others write them, rewritten as Transformers does.

What is already in Transformers' form is left untouched, since a hash of its turns decides whether a row is held out.
"""

import json
import re
from typing import Any

from ..errors import InputError, ignoring, located
from .columns import lists
from .examples import Cells, Example, Message, Values, as_text, is_filled
from .nested import as_number, is_list_of, parsed, without_nulls

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot", "chatbot", "ai", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "ipython", "function", "function_response", "tool_response"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THOUGHT_PARTS = ("reasoning", "thinking")
#: The role of a turn, or the type of a part, whose text is one call or a list of them.
CALLS = ("function_call", "tool_call")
PREFERRED_COLUMNS = ("chosen", "preferred_output")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
#: Columns of the text that a question is about.
PASSAGE_COLUMNS = ("context", "contexts", "passage", "passages", "document", "documents")
#: Keys that say whether to train on a turn. torchtune's `masked` says the opposite.
_TRAINING_MARKS = ("weight", "loss_weight", "train", "training", "loss")
_SPELT_TURNS = re.compile(r"""\[\s*\{\s*['"](role|content|from)['"]""")
_REFERENCE = re.compile(r"\d+|[\w-]*[_-]\d+|[\w./\\-]+\.(pdf|txt|md|html?|docx?|json)|https?://\S+", re.ASCII)
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def standardise_columns(row: Values, mapped: dict[str, str]) -> None:
    """Put the row's turns and tools under the usual names. `mapped` are the user's `columns`."""
    if isinstance(request := row.peek("input"), dict) and "messages" in request:  # OpenAI's preference pairs.
        row.update(without_nulls(row.pop("input")) | row)
    if isinstance(prompt := row.peek("prompt"), str) and _SPELT_TURNS.match(prompt):
        with ignoring(InputError):  # A prompt may merely start like a list of turns.
            row["prompt"] = parsed(row["prompt"], "prompt")
            if isinstance(row.get("completion"), str) and _SPELT_TURNS.match(row["completion"]):
                row["completion"] = parsed(row["completion"], "completion")

    if not row.keys() & {"messages", "conversations", "prompt", "instruction", "text"} and "conversation" in row:
        row["messages"] = row.pop("conversation")
    has_bare_tools = "conversations" in row
    if not row.get("tools"):
        with ignoring(InputError):  # Another column may have this name, such as one of source code.
            if is_list_of(functions := parsed(row.peek("functions"), "functions"), dict):
                row["tools"], has_bare_tools = functions, True
                del row["functions"]
    if has_bare_tools and isinstance(tools := parsed(row.get("tools") or None, "tools"), list):
        row["tools"] = [_as_function(without_nulls(parsed(tool, "tools"))) for tool in tools]

    if "completion" in mapped:  # As in `columns: {completion: chosen}`, for a preference pair.
        if "instruction" in row and "prompt" not in row:
            row["output"] = row.pop("completion", None)
        for name in row.keys() & {"messages", "conversations"}:
            turns = parsed(row[name], name)
            if turns and is_list_of(turns, dict) and ROLES.get(role_of(turns[-1])) != "assistant":
                del row[name]
                row["prompt"] = turns
        if isinstance(turn := row.peek("completion"), dict) and role_of(turn):
            row["completion"] = [turn]
        row.asked.update(("rejected", "non_preferred_output"))


def role_of(turn: Message) -> str:
    return str(turn.get("role") or turn.get("from") or "").strip().lower()


def standard_turns(turns: list[Message], is_prompt: bool) -> list[Message]:
    """Return the turns with their parts joined, their calls in `tool_calls`, and a `weight` of 0 if not trained."""
    result: list[Message] = []
    awaited: list[Any] = []  # The names of the calls that have no result yet.
    for number, turn in enumerate(turns, 1):
        role = role_of(turn)
        with located(f"turn {number}"):
            turn = _standard_turn(turn, role)
        if turn["role"] == "assistant" and not is_prompt and _is_masked(turn):
            turn["weight"] = 0
        if role in CALLS:
            awaited += [call["function"]["name"] for call in turn.get("tool_calls", ())]
        elif turn["role"] != "tool":
            awaited = []
        elif awaited:  # Some templates print the name of the tool with its result.
            turn.setdefault("name", awaited.pop(0))
        before = result[-1] if result else {}
        if role in CALLS and before.get("role") == "assistant" and _is_masked(before) == _is_masked(turn):
            # Words and the calls that follow them are one turn to a chat template.
            calls = [*(parsed(before.get("tool_calls") or [], "tool_calls")), *turn.get("tool_calls", ())]
            result[-1] = turn | before | {"tool_calls": calls}
        else:
            result.append(turn)
    return result


def _standard_turn(turn: Message, role: str) -> Message:
    turn.pop("role" if turn.get("role") else "from", None)
    turn["role"] = "assistant" if role in CALLS else ROLES.get(role, role)
    content = turn.pop("content") if "content" in turn else turn.pop("value", None)
    calls = _calls(turn.pop("function_call")) if is_filled(turn.get("function_call") or None) else []
    thought = ""
    if is_list_of(content, dict):  # Bedrock's parts have no type.
        content = [{"type": "text"} | one if [*one] == ["text"] and turn["role"] != "tool" else one for one in content]
    is_parts = is_list_of(content, dict | str) and all(map(_is_known_part, content))
    if turn["role"] == "tool" and isinstance(content, dict | list) and not (is_parts and is_list_of(content, dict)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif is_parts:
        parts = [(part.get("type") if isinstance(part, dict) else "text", part) for part in content]
        thought = "".join(words_of(part) for kind, part in parts if kind in THOUGHT_PARTS)
        calls += [call for kind, part in parts if kind in CALLS for call in _calls(_held_by(part) or part)]
        content = "".join(words_of(part) for kind, part in parts if kind in TEXT_PARTS)
    if role in CALLS and content:
        if isinstance(content, str) and (match := _THOUGHT.match(content)):
            thought, content = match[1].strip(), content[match.end() :]
        calls, content = calls + _calls(content), ""
    if calls and not turn.get("tool_calls"):
        turn["tool_calls"] = calls
    if thought:
        turn.setdefault("reasoning_content", thought)
    if content is None and turn["role"] == "assistant":
        content = turn.pop("refusal", "")
    return turn if content is None else turn | {"content": content}


def _is_known_part(part: Any) -> bool:
    return isinstance(part, str) or part.get("type") in (*TEXT_PARTS, *THOUGHT_PARTS, *CALLS)


def _held_by(part: Message) -> Any:
    keys = ("text", "value", "content", part["type"])
    return next((part[key] for key in keys if part.get(key) not in (None, "")), None)


def words_of(part: Message | str) -> str:
    """Return the text of one part of a turn's content."""
    if isinstance(part, str):
        return part
    others = [key for key, value in part.items() if key != "type" and isinstance(value, str) and value]
    if (words := _held_by(part)) is None and part.get("text") is None and others:
        raise InputError(f'a "{part["type"]}" part has no "text" (found "{others[0]}"). Rename that key.')
    return as_text(words, "text")


def _calls(value: Any) -> list[Message]:
    value = parsed(value, "function_call")
    calls = [_as_function(call) for call in (value if isinstance(value, list) else [value]) if call is not None]
    for call in calls:
        if not (isinstance(call, dict) and isinstance(call.get("function"), dict) and call["function"].get("name")):
            raise InputError('a call has no "name". Write it as {"name": "...", "arguments": {...}}.')
        function = call["function"]
        function.setdefault("arguments", function.pop("parameters", {}))
    return calls


def _as_function(item: Any) -> Any:
    """Wrap a bare tool or call, as chat templates expect it."""
    if not isinstance(item, dict) or "function" in item:
        return item
    return {"type": "function", "function": {key: value for key, value in item.items() if key != "type"}}


def _is_off(mark: Any) -> bool:
    return as_number(mark) == 0


def _is_masked(turn: Message) -> bool:
    return any(_is_off(turn.get(key)) for key in _TRAINING_MARKS) or not _is_off(turn.get("masked", False))


def add_context(example: Example, cells: Cells) -> None:
    """Put the row's passage, `input`, `history` and system prompt in the example's prompt."""
    row = cells.values
    _add_passages(example, cells)
    has_system = example.messages[0]["role"] in ("system", "developer")
    if cells.left_out(["history"]) and example.first_supervised and (earlier := _history(row.peek("history"))):
        row.asked.add("history")
        example.messages[has_system:has_system] = earlier
        example.first_supervised += len(earlier)
    for name in cells.left_out(SYSTEM_COLUMNS, example.messages[0]["content"] if has_system else ""):
        if not has_system:
            parts = row[name] if is_list_of(row[name], dict) and all("text" in one for one in row[name]) else None
            text = "".join(as_text(one["text"], name) for one in parts) if parts else as_text(row[name], name)
            example.messages.insert(0, {"role": "system", "content": text})
            example.first_supervised += bool(example.first_supervised)
            has_system = True


def passage_columns(cells: Cells) -> list[str]:
    """Return the columns that hold a passage, and not only its number, file name or address."""
    return [
        name
        for name in PASSAGE_COLUMNS
        if name in cells.values and (name in cells.columns or not _REFERENCE.fullmatch(str(cells.values.peek(name))))
    ]


def pass_over_repeats(example: Example, cells: Cells) -> None:
    """Count as read a `prompt` or a `text` that only repeats the turns, as in UltraChat and Alpaca."""
    texts = [turn["content"] for turn in example.messages]
    cells.left_out(["prompt"], "\n".join(texts))
    if isinstance(text := cells.values.peek("text"), str) and all(
        part.strip() in text for one in texts for part in one.split("\n\n")
    ):
        cells.values.asked.add("text")


def _add_passages(example: Example, cells: Cells) -> None:
    """Put each passage before a prompt that is a string, and `input` after it, unless the prompt has them already."""
    turn, fix = example.messages[0], "Put it in the prompt, as text."
    for name in reversed(passage_columns(cells)):
        if is_filled(value := cells.values[name]):
            if name.endswith("s") and is_list_of(listed := lists.parsed(value), str):
                value = listed
            asked = "\n".join(one["content"] for one in example.prompt)
            passages = value if is_list_of(value, str) else [value]
            missing = [one for one in passages if not isinstance(one, str) or one.strip() not in asked]
            if missing and not (example.from_strings and is_list_of(missing, str)):
                cells.refuse([name], fix)
            turn["content"] = as_text("\n\n".join([*missing, turn["content"]]), name)
    if example.from_strings and cells.left_out(["input"], turn["content"]):
        turn["content"] += "\n\n" + as_text(cells.values["input"], "input")


def _history(cell: Any) -> list[Message] | None:
    """Return the turns of a list of turns or of [question, answer] pairs, or `None` for anything else."""
    with ignoring(InputError):
        pairs = parsed(cell, "history")
        roles = [ROLES.get(role_of(one)) for one in pairs] if is_list_of(pairs, dict) else []
        if roles and roles == ["user", "assistant"] * (len(roles) // 2):
            texts = [one.get("content", one.get("value")) for one in pairs]
            pairs = list(zip(texts[::2], texts[1::2], strict=True))
        if is_list_of(pairs, list | tuple) and all(len(pair) == 2 for pair in pairs):
            return [
                {"role": role, "content": as_text(text, "history")}
                for pair in pairs
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
    return None


def flag_unusable_answers(example: Example, cells: Cells) -> None:
    """Set `example.flaw` if its answers must not be learnt: they are empty or marked as bad."""
    answers = [turn for turn in example.messages[example.first_supervised :] if turn["role"] == "assistant"]
    preferred = next((name for name in PREFERRED_COLUMNS if name in cells.values), None)
    if preferred and example.is_unanswered:
        example.flaw = (
            f"no answer to learn, as the row is a preference pair. To learn the preferred answer, add columns: "
            f"{{completion: {preferred}}}; to train on both, use RetentionMixin with TRL's DPOTrainer."
        )
    elif answers and (mark := _bad_mark(cells)):
        example.flaw = (
            f'"{mark}" is false, which marks the answer as bad. Remove such rows, or use RetentionMixin with TRL\'s '
            f"KTOTrainer. If the column means something else, leave it out with columns: {{{mark}: null}}."
        )
    elif answers and all(map(_is_empty, answers)):
        example.flaw = "the answer is empty. Fill it in, or remove the row."
    weights = [turn[key] for turn in answers for key in ("weight", "loss_weight") if key in turn]
    if any(isinstance(weight, int | float) and weight not in (0, 1) for weight in weights):
        example.remarks.add("a turn's weight is neither 0 nor 1, and counts as 1")


def _bad_mark(cells: Cells) -> str | None:
    """Return the column, if any, in which KTO's data marks the row's answer as bad."""
    # Beside other columns than KTO's own, a label of 0 is more often a class than a verdict on the answer.
    has_kto_columns = "completion" in cells.values and "completion" not in cells.columns
    for name in cells.left_out(["kto_tag", "label"]):
        mark = str(cells.values.peek(name)).strip().lower()
        is_verdict = mark in ("true", "false") or (has_kto_columns and re.fullmatch(r"[01](\.0*)?", mark))
        if (name == "kto_tag" or is_verdict) and _is_off(cells.values[name]):
            return name
    return None


def _is_empty(turn: Message) -> bool:
    return not turn["content"].strip() and not any(map(turn.get, ("tool_calls", "reasoning_content", *THOUGHT_PARTS)))
