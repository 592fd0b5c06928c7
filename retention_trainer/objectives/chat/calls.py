"""The tool calls in a model's answer, in each family's own syntax."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from ...errors import ignoring

#: A name and its arguments, which are `None` if they cannot be read. Only their keys are sure to be right.
Call = tuple[str, Any]

#: Calls written in tags: a pattern for the name and body, and one for the keys in the body. In order: Qwen3.5 and
#: Nemotron; GLM; Muse and DeepSeek V4.
_TAGGED = (
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>"),
    (r"<tool_call>\s*([\w.-]+)\s*((?:<arg_key>.*?)?)</tool_call>", r"<arg_key>(.*?)</arg_key>"),
    (r'<[^<>]*invoke name="([^"]+)">(.*?)</[^<>]*invoke>', r'<[^<>]*parameter name="([^"]+)"'),
)
#: Calls written as a header, which these match, and then JSON arguments. In order: gpt-oss; Mistral; DeepSeek V3.
_HEADED = (
    r"to=functions\.([\w.-]+)(?:(?!<\|message\|>).){0,80}<\|message\|>",
    r"\[TOOL_CALLS\]\s*([\w.-]+)\s*(?:\[CALL_ID\]\s*\w+\s*)?\[ARGS\]",
    r"<.tool▁call▁begin.>(?:function<.tool▁sep.>)?([\w.-]+)(?:<.tool▁sep.>|\s*```json)",
)
_GEMMA = r"<\|tool_call>call:([\w.-]+)(.*?)<tool_call\|>"
#: Calls written in Python's syntax. In order: OLMo 3; LFM2.
_PYTHONIC = (r"<function_calls>(.*?)</function_calls>", r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>")


def read_calls(text: str) -> list[Call]:
    """Return the calls in the first syntax that has any. Plain JSON is last, since arguments may hold some."""
    readers = (_tagged, _headed, _gemma, _pythonic, _json)
    return next((calls for read in readers if (calls := list(read(text)))), [])


def _tagged(text: str) -> Iterator[Call]:
    for call, key in _TAGGED:
        for name, body in re.findall(call, text, re.DOTALL):
            yield name, dict.fromkeys(re.findall(key, body))


def _headed(text: str) -> Iterator[Call]:
    for head in _HEADED:
        for match in re.finditer(head + r"\s*", text):
            yield match[1], _json_at(text, match.end())[0]


def _gemma(text: str) -> Iterator[Call]:
    """Yield Gemma's calls, whose arguments are JSON with bare keys, and a token in place of quotes."""
    for name, body in re.findall(_GEMMA, text, re.DOTALL):
        without_strings = re.sub(r'<\|"\|>.*?<\|"\|>', '""', body, flags=re.DOTALL)
        yield name, _json_at(re.sub(r'([{,])\s*([^{}\[\],:"]+):', r'\1"\2":', without_strings.strip()), 0)[0]


def _pythonic(text: str) -> Iterator[Call]:
    for body in (body for block in _PYTHONIC for body in re.findall(block, text, re.DOTALL)):
        lines = None
        with ignoring(SyntaxError, ValueError, RecursionError, MemoryError):
            lines = [getattr(line, "value", None) for line in ast.parse(body.strip()).body]
        if lines is None:
            yield "", None
            continue
        for call in (one for line in lines for one in (line.elts if isinstance(line, ast.List) else [line])):
            if isinstance(call, ast.Call):
                yield ast.unparse(call.func), None if call.args else {word.arg: None for word in call.keywords}


def _json(text: str) -> Iterator[Call]:
    position = 0
    while (start := text.find("{", position)) >= 0:
        value, position = _json_at(text, start)
        if (
            value
            and isinstance(value.get("name"), str)
            and (key := value.keys() & {"arguments", "parameters", "args"})
        ):
            yield value["name"], value[min(key)]


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins here, or `None`, and where to read on."""
    with ignoring(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, start)
    return None, start + 1
