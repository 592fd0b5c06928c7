"""Checks on a generated answer: whether it stops, loops, thinks or makes a valid call; and the user's own."""

import inspect
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..errors import InputError, quoted, suggest
from ..objectives.chat.answer import Answer
from ..objectives.chat.calls import read_calls


def valid_call(answer: Answer) -> bool:
    """Whether there are calls, and each names one of the row's tools, with its required arguments and no others."""
    text = answer.parts[1]
    schemas = dict(map(_signature, answer.tools or ()))

    def fits(name: str, arguments: Any) -> bool:
        if not isinstance(arguments, dict) or (schemas and name not in schemas):
            return False
        required, known = schemas.get(name, ([], None))
        return set(map(str, required)) <= arguments.keys() and (known is None or arguments.keys() <= known.keys())

    calls = read_calls(text) if answer.parsed_calls is None else answer.parsed_calls
    # A call that cannot be parsed has still been opened.
    opened = [text.count(mark) for mark in answer.call_marks]
    return bool(calls) and all(0 < count <= len(calls) for count in opened) and all(fits(*call) for call in calls)


def _signature(tool: Any) -> tuple[str, tuple[list[Any], dict[str, Any] | None]]:
    """Return a tool's name, and its required and known arguments, as far as it gives them in JSON Schema."""

    def part(owner: Any, key: str, kind: type) -> Any:
        return owner[key] if isinstance(owner, dict) and isinstance(owner.get(key), kind) else None

    function = part(tool, "function", dict) or tool
    schema = part(function, "parameters", dict)
    return part(function, "name", str), (part(schema, "required", list) or [], part(schema, "properties", dict))


BUILT_IN_CHECKS: dict[str, Callable[[Answer], bool]] = {
    "stops": lambda answer: answer.has_stopped,
    "no_loop": lambda answer: not answer.is_looping,
    "thinks": lambda answer: bool(answer.parts[0]),
    "valid_call": valid_call,
}


def load_checks(given: Sequence[Any]) -> dict[str, Callable[[Answer], bool]]:
    """Return checks by name. Each is given as a built-in's name, a function, or `file.py:function`."""
    checks = {}
    for check in given:
        if isinstance(check, str) and check in BUILT_IN_CHECKS:
            name, run = check, BUILT_IN_CHECKS[check]
        else:
            function = check if callable(check) else _function(str(check))
            name, run = getattr(function, "__name__", type(function).__name__), OwnCheck(function)
        if name in checks:
            raise InputError(f'checks has two named "{name}". Rename or remove one.')
        checks[name] = run
    return checks


@dataclass
class OwnCheck:
    function: Callable[[str, str], Any]
    #: The first error that the check raised.
    failure: str | None = None

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind("prompt", "answer")
        except (TypeError, ValueError) as error:
            raise InputError(f"checks: a function has to take a prompt and an answer ({error}). Change it.") from error

    def __call__(self, answer: Answer) -> bool:
        try:
            return bool(self.function(answer.question, answer.text))
        except Exception as error:  # A check that parses an answer raises on a broken one.
            self.failure = self.failure or quoted(error)
            return False


@cache
def _function(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    if not file:
        raise InputError(
            f'checks cannot have "{name}". {suggest(name, BUILT_IN_CHECKS)} Or name a function: file.py:check'
        )
    try:
        return runpy.run_path(file)[function]
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"checks: {name} cannot be loaded ({error!r}). Correct the file or the name.") from error
