"""A chat template, and what small trial conversations show of it: the forms that it takes, and how it ends a turn."""

import json
import re
from copy import copy
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ...data.examples import Message, is_filled
from ...errors import InputError, ignoring
from .turns import INLINE_TAGS, THOUGHT_FIELDS, Forms

PLACEHOLDER = "\ue000answer\ue000"
PLACEHOLDER_TURN = {"role": "assistant", "content": PLACEHOLDER}
_CALL_KEYS = ("tool_calls", "function_call", "tool_call_id", "name")
OTHER_TEMPLATE = "give another template with chat_template_kwargs: {chat_template: ...}"
_NEXT, _THOUGHT = "\ue000next\ue000", "\ue000thought\ue000"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_QUESTION = {"role": "user", "content": "?"}
_TOOL = {"name": "placeholder_tool", "description": "?", "parameters": {"type": "object", "properties": {}}}
_ARGUMENTS = {"placeholder_key": "placeholder_value"}
_CALL_ID = "123456789"  # Mistral's templates want a call's id to have nine characters.


def _calling(arguments: Any) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": _TOOL["name"], "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Ending(NamedTuple):
    """The token at which a model should stop, and whether the template writes it when no turn follows."""

    token: str
    is_written: bool


class ChatTemplate:
    """The template of `owner`, a tokenizer or a processor. It gets `kwargs` for every row."""

    def __init__(self, owner: Any, tokenizer: Any, kwargs: dict[str, Any]) -> None:
        self.owner, self.tokenizer, self.kwargs = owner, tokenizer, kwargs
        #: Whether the turns and the rendered text are left just as they are.
        self.is_verbatim = False
        self._frames: dict[tuple[str, ...], list[str]] = {}
        #: What the template gets as the time, if it is fixed.
        self.date: datetime | None = None

    @property
    def prints_date(self) -> bool:
        # A tokenizer with several templates has a dict of them.
        return not isinstance(self.owner.chat_template, dict) and _NOW.search(self.source) is not None

    def set_date(self, date: datetime) -> None:
        """Stop the template's clock, so that a row has the same tokens all through a run, and when it is resumed."""
        source = _NOW.sub(lambda call: json.dumps(date.strftime(call["format"])), self.source)
        self.date, self.kwargs, self._frames = date, self.kwargs | {"chat_template": source}, {}

    def render(self, messages: list[Message], inputs: dict[str, Any] | None = None, *, open_turn: bool = False) -> str:
        """Return the conversation as text. A last answer always gets a stop token.

        `inputs` are the row's tools and template arguments. `open_turn` is `add_generation_prompt`.
        """
        if not self.is_verbatim:
            messages = [self.forms.adapt(turn) if turn["role"] == "assistant" else turn for turn in messages]
        # Many templates ask only whether a turn has these keys, which logs and Arrow put on every turn.
        messages = [
            {key: value for key, value in turn.items() if key not in _CALL_KEYS or is_filled(value)}
            for turn in messages
        ]
        kwargs = self.kwargs | (inputs or {})
        try:
            text = self.owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn, **kwargs)
        except (TemplateError, TypeError, ValueError) as error:
            has_system = any(message["role"] == "system" for message in messages)
            fix = "Move the system prompt into the first user turn" if has_system else "Mend the row's turns"
            raise InputError(f"the chat template rejects this row ({error}). {fix}, or {OTHER_TEMPLATE}.") from error
        if self.is_verbatim or open_turn or messages[-1]["role"] != "assistant":
            return text
        ending = self.call_ending if messages[-1].get("tool_calls") else self.text_ending
        return text if ending.is_written else text + ending.token

    def frames(self, roles: tuple[str, ...]) -> list[str]:
        """Return what the template writes before, between and after turns of these roles, or [] if it refuses them."""
        if roles not in self._frames:
            self._frames[roles] = []
            with ignoring(InputError):
                turns = [{"role": role, "content": PLACEHOLDER} for role in roles]
                self._frames[roles] = self.render(turns).split(PLACEHOLDER)
        return self._frames[roles]

    def _trial(self, *turns: Message) -> str:
        """Render these turns after a question, just as they are. If the template raises, return ""."""
        verbatim = copy(self)
        verbatim.is_verbatim = True
        # Some templates insist on a system prompt.
        for opening in ([_QUESTION], [{"role": "system", "content": "?"}, _QUESTION]):
            with ignoring(InputError):
                return verbatim.render([*opening, *turns])
        return ""

    @cached_property
    def source(self) -> str:
        return str(self.kwargs.get("chat_template") or self.owner.chat_template)

    @cached_property
    def forms(self) -> Forms:
        def unspaced(turn: Message) -> str:
            return "".join(self._trial(PLACEHOLDER_TURN | turn).split())

        by_field = {name: text for name in THOUGHT_FIELDS if _THOUGHT in (text := unspaced({name: _THOUGHT}))}
        inline_tags = [
            opening
            for opening, closing in INLINE_TAGS.items()
            if unspaced({"content": opening + _THOUGHT + closing + PLACEHOLDER}) in by_field.values()
            or (not by_field and (opening in self.source or closing in self.source))
        ]
        as_json = json.dumps(_ARGUMENTS)
        from_object, from_string = self._trial(_calling(_ARGUMENTS)), self._trial(_calling(as_json))
        # A template that expects a string prints an object as Python would, and one that expects an object either
        # quotes a string or wraps it in its own syntax.
        takes_object = "placeholder_value" in from_object and str(_ARGUMENTS) not in from_object
        takes_string = from_string == from_object if takes_object else as_json in from_string
        return Forms(list(by_field), inline_tags, takes_object, takes_string)

    @cached_property
    def thinks(self) -> bool:
        """Whether the model thinks under `kwargs`: the template has a place for a thought, and leaves it open."""

        def prompt(**switch: bool) -> str:
            with ignoring(InputError):
                return self.render([_QUESTION | {"content": PLACEHOLDER}], switch, open_turn=True)
            return ""

        opening = prompt().partition(PLACEHOLDER)[2]
        is_closed = any(closing in opening for closing in INLINE_TAGS.values())
        is_switched_off = prompt() == prompt(enable_thinking=False) != prompt(enable_thinking=True)
        return bool(self.forms.thought_fields or self.forms.inline_tags) and not is_closed and not is_switched_off

    def added_tokens(self, text: str) -> list[str]:
        """Return the tokenizer's added tokens that the text has, in its order."""
        present = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []

    @cached_property
    def _added(self) -> dict[str, int]:
        return {token: id_ for token, id_ in self.tokenizer.get_added_vocab().items() if token.strip()}

    def _closings(self, turn: Message, last_words: str, following: Message) -> tuple[str, str]:
        """Return what comes after a turn's last words: when it is the last turn, and up to the next one's words."""
        alone, followed = self._trial(turn), self._trial(turn, following | {"content": _NEXT})
        return alone.partition(last_words)[2], followed.partition(last_words)[2].partition(_NEXT)[0]

    @cached_property
    def text_ending(self) -> Ending:
        alone, followed = self._closings(PLACEHOLDER_TURN, PLACEHOLDER, _QUESTION)
        eos = self.tokenizer.eos_token or ""
        if eos in self.added_tokens(commonprefix([alone, followed])):
            return Ending(eos, True)
        if closing := self.added_tokens(alone):
            return Ending(closing[0], True)
        # GLM's turns have no end of their own: the model stops by opening the next one.
        return Ending(next(iter(self.added_tokens(followed)), eos), False)

    @cached_property
    def call_ending(self) -> Ending:
        result = {"role": "tool", "name": _TOOL["name"], "tool_call_id": _CALL_ID}
        alone, followed = self._closings(self.forms.adapt(_calling(_ARGUMENTS)), "placeholder_value", result)
        usual = self.text_ending
        if usual.token in alone or not (alone or followed):
            return Ending(usual.token, usual.is_written or bool(alone))
        shared = commonprefix([alone, followed])
        if usual.is_written and usual.token not in followed and (closing := self.added_tokens(shared or alone)):
            return Ending(closing[-1], True)
        if usual.is_written or usual.token in followed:
            return Ending(usual.token, False)
        return Ending(next(iter(self.added_tokens(followed[len(shared) :])), usual.token), False)

    @cached_property
    def stops(self) -> dict[str, int]:
        """The tokens that end a turn, with their ids. The one that ends a plain text answer is first."""
        tokens = [self.text_ending.token, self.call_ending.token]
        # OLMo 3 closes an earlier turn with another token. So does gpt-oss, but with one that also closes a thought.
        followed = self._closings(PLACEHOLDER_TURN, PLACEHOLDER, _QUESTION)[1]
        thinking = self._trial(self.forms.adapt(PLACEHOLDER_TURN | {THOUGHT_FIELDS[0]: _THOUGHT}))
        within = thinking.partition(_THOUGHT)[2].partition(PLACEHOLDER)[0]
        if tokens[0] not in followed:
            tokens += [token for token in self.added_tokens(followed)[:1] if token not in within]
        return {token: self._added[token] for token in tokens if token in self._added}

    @cached_property
    def sample_call(self) -> str:
        """A conversation that ends in a call, as the template writes it."""
        return self._trial(self.forms.adapt(_calling(_ARGUMENTS)))

    @cached_property
    def turn_end(self) -> str:
        """What the template writes after a last answer, up to its first special token."""
        closing = self._trial(PLACEHOLDER_TURN).partition(PLACEHOLDER)[2]
        specials = self.added_tokens(closing)
        return closing[: min((closing.index(token) + len(token) for token in specials), default=len(closing))]

    @cached_property
    def call_marks(self) -> list[str]:
        """The added tokens that the template writes only in a turn with a tool call, before its stop token."""
        plain, calling = self._trial(PLACEHOLDER_TURN), self._trial(self.forms.adapt(_calling({})))
        if (stop := self.call_ending.token) and stop not in plain:
            calling = calling.partition(stop)[0]
        source = f"{self.source} {self.turn_end}"
        return [token for token in self._added if token in source and token in calling and token not in plain]

    @cached_property
    def reads_tools(self) -> bool:
        with ignoring(InputError):
            return str(_TOOL["name"]) in self.render([_QUESTION], {"tools": [{"type": "function", "function": _TOOL}]})
        return True  # The template raised an error about the tools, so it does read them.
