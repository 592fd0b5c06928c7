"""A server's reply as tokens of the old model. A server returns text, which it may have trimmed and taken apart."""

from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix
from typing import Any

from ..errors import InputError
from ..objectives.base import Objective
from ..objectives.chat.turns import as_object
from .client import Reply
from .prompts import Prompt

#: Goes before a text that is encoded alone. No tokenizer joins it to that text, or then adds a leading space.
_SEPARATOR = "\0"


@dataclass
class Transcript:
    """One prompt, with the server's answer."""

    prompt: Prompt
    reply: Reply
    #: The most tokens that were asked for, and the old model's answer, or else the given one. A benchmark has none.
    room: int
    old: list[int]
    #: The server's answer. One that ended, by a stop token or because it `is_cut_short`, has a stop token last.
    ids: list[int]
    has_stopped: bool

    @property
    def is_parsed(self) -> bool:
        return bool(self.reply.thought or self.reply.calls)

    @property
    def is_cut_short(self) -> bool:
        """Whether the server ran out of room before the length that it was asked for."""
        return not self.reply.has_stopped and (self.reply.answer_tokens or self.room) < self.room


class Transcriber:
    """Turns replies into tokens. `stops` are the tokens that end an answer, the usual one first."""

    def __init__(self, objective: Objective, stops: list[int]) -> None:
        self.writer, self.tokenizer, self.stops = objective.writer, objective.require_tokenizer(), stops
        self._separator = self.tokenizer.encode(_SEPARATOR, add_special_tokens=False)
        self._pieces: dict[int, str] = {}

    def text(self, ids: list[int]) -> str:
        """Return the text that tokens add, as a server shows it: with any leading space, and no special token."""
        start, whole = (self.tokenizer.decode(self._separator + own, skip_special_tokens=True) for own in ([], ids))
        return whole[len(start) :]

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.text([token])
        return self._pieces[token]

    def transcript(self, prompt: Prompt, reply: Reply, room: int, old: list[int]) -> Transcript:
        found = Transcript(prompt, reply, room, old, old, reply.has_stopped)
        text = self._as_written(prompt, reply) if found.is_parsed else reply.text
        text = text if reply.has_stopped else text.rstrip("\ufffd")  # The cut may fall within a character.
        before, old_has_stopped = self.text(old), bool(old) and old[-1] in self.stops
        if text == text.lstrip():  # Many servers trim an answer.
            text = before.removesuffix(before.lstrip()) + text
        ids = [token for token in self._encode(text) if token not in self.stops]
        # Some servers say "length" of an answer whose stop token was the last that fitted.
        ends_alike = reply.has_stopped == old_has_stopped or len(old) >= room
        after = self.text(ids)
        is_same = squeezed(after) == squeezed(before) if found.is_parsed else after.rstrip() == before.rstrip()
        if old and is_same and ends_alike:
            found.has_stopped = old_has_stopped
            return found
        found.ids = respelt(ids, old, self.tokenizer)[:room]
        if len(found.ids) < room and (reply.has_stopped or found.is_cut_short or not found.ids):
            found.ids.append(old[-1] if old_has_stopped else self.stops[0])
        return found

    def _encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(_SEPARATOR + text, add_special_tokens=False, verbose=False)
        return ids[len(self._separator) :]

    def _as_written(self, prompt: Prompt, reply: Reply) -> str:
        """Put a thought and calls back into the text, as the old model's template writes them."""
        assert self.writer and self.writer.chat and prompt.example
        chat, turns, inputs = self.writer.chat, prompt.example.prompt, prompt.example.template_inputs
        calls = [
            {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": arguments or {}}}
            for number, (name, arguments) in enumerate(calls_of(reply))
        ]
        turn = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        whole = chat.render([*turns, turn | ({"reasoning_content": reply.thought} if reply.thought else {})], inputs)
        text = whole[len(commonprefix([chat.render(turns, inputs, open_turn=True), whole])) :]
        if reply.thought.strip() not in text:
            raise InputError(
                f"{prompt.place}: the server parses out a thought, which the chat template cannot write back. Start "
                "it with no reasoning parser, as in llama-server --reasoning-format none."
            )
        if reply.has_stopped:
            ending = chat.call_ending if calls else chat.text_ending
            return text.rpartition(ending.token)[0] or text
        # The template has closed what the server left open.
        last = reply.calls[-1]["name"] if calls else reply.text.strip() or reply.thought.strip()
        return text[: text.rfind(last) + len(last)]


def calls_of(reply: Reply) -> list[tuple[str, Any]]:
    """Return each call's name and arguments, which are `None` unless they are a JSON object."""
    given = ((call["name"], call.get("arguments")) for call in reply.calls)
    return [(name, as_object(arguments) if isinstance(arguments, str) else arguments) for name, arguments in given]


def respelt(ids: list[int], like: list[int], tokenizer: Any) -> list[int]:
    """Return the same text as `ids`, in the tokens of `like` for as long as the two agree.

    A model need not split a text as its tokenizer does, and that must not be taken for a change.
    """
    both = [tokenizer.convert_ids_to_tokens(one) for one in (ids, like)]
    shared = len(commonprefix(["".join(tokens) for tokens in both]))
    ours, theirs = ({end: n for n, end in enumerate(accumulate(map(len, one), initial=0))} for one in both)
    end = max(end for end in ours.keys() & theirs.keys() if end <= shared)
    return like[: theirs[end]] + ids[ours[end] :]


def squeezed(text: str) -> str:
    return "".join(text.split())
