"""Asking an OpenAI-compatible server for greedy answers. A request that fails raises, and never gives an answer."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from accelerate.utils import clear_environment
from tqdm.auto import tqdm

from ..config import RetentionConfig
from ..errors import InputError, ignoring, located, require_extra
from ..secrets import HIDDEN
from ..text import excerpt, listed
from .prompts import Prompt

T = TypeVar("T")
KEY_VARIABLE = "RETENTION_API_KEY"
#: How many of its likeliest tokens a server is asked for at each position. Most allow no more.
TOP_TOKENS = 20
#: What to do about an HTTP status, by its number or by its first digit.
_FIXES = {
    3: "Redirects are not followed: give the server's final URL",
    4: "Check served_model_name, and that the server's context holds this prompt and max_new_tokens more",
    401: f"Put the server's key in {KEY_VARIABLE}",
    403: f"Put the server's key in {KEY_VARIABLE}",
    404: "Check served_model_name, and that the URL ends as the server's API does, usually in /v1",
    429: "Lower max_concurrent_requests",
    5: "Read the server's log, and check again once it is ready",
}


class Refused(InputError):
    """The server has read a request, and does not accept what it says."""


@dataclass
class Reply:
    """What a server wrote. It may have parsed a thought and calls out of the text."""

    text: str
    thought: str
    calls: list[dict[str, Any]]
    has_stopped: bool
    #: The server's own counts, if it gives them.
    prompt_tokens: int | None
    answer_tokens: int | None
    #: If it gives log-probabilities: each token's text, and those of the likeliest in its place, likeliest last.
    tokens: list[tuple[str, dict[str, float]]]

    @classmethod
    def of(cls, response: dict[str, Any]) -> "Reply":
        choice, usage = response["choices"][0], response.get("usage") or {}
        if (reason := choice["finish_reason"]) in (None, "abort", "error"):
            raise ValueError(f"its finish_reason is {reason}")
        message = choice.get("message") or {"content": choice["text"]}
        return cls(
            text=message.get("content") or "",
            thought=message.get("reasoning_content") or message.get("reasoning") or "",
            calls=[call["function"] for call in message.get("tool_calls") or ()],
            has_stopped=reason != "length",
            prompt_tokens=usage.get("prompt_tokens") or None,
            answer_tokens=usage.get("completion_tokens") or None,
            tokens=_tokens(choice.get("logprobs") or {}),
        )


def _tokens(given: dict[str, Any]) -> list[tuple[str, dict[str, float]]]:
    """Read log-probabilities in the layout of chat completions, or in the older one of plain completions."""

    def text(entry: dict[str, Any]) -> str:
        # `token` leaves out a part of a character, and would then look like a special token.
        return bytes(entry["bytes"]).decode(errors="replace") if entry.get("bytes") else entry["token"]

    def possible(pairs: Iterable[tuple[str, float | None]]) -> dict[str, float]:
        """Leave out null and -9999, which stand for minus infinity. Of tokens with one text, keep the likeliest."""
        known = sorted((value, token) for token, value in pairs if value is not None and value > -9999)
        return {token: value for value, token in known}

    if given.get("top_logprobs"):
        return list(zip(given["tokens"], (possible(one.items()) for one in given["top_logprobs"]), strict=True))
    return [
        (text(entry), possible((text(one), one["logprob"]) for one in entry.get("top_logprobs") or ()))
        for entry in given.get("content") or ()
    ]


class Server:
    """The server at `url`. The constructor sends nothing."""

    def __init__(self, url: str, args: RetentionConfig) -> None:
        require_extra("serving", "openai")
        if any(mark in url for mark in "@?#"):  # The message leaves the URL out, since it may hold a secret.
            raise InputError(
                f"--new: the URL has a password or a query. Remove it, and put any key in {KEY_VARIABLE}."
            )
        self.url, self._args, self._key = url, args, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has a character that HTTP cannot send. Set it again.")
        self._asks_log_probs = True
        #: The replies of this run, by request. A check that looks twice asks once.
        self._replies: dict[str, Reply] = {}

    @cached_property
    def _client(self) -> Any:
        import openai

        with clear_environment():  # The client would send what it finds in its own variables, such as headers.
            http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=False)
            timeout = self._args.request_timeout
            return openai.OpenAI(base_url=self.url, api_key=self._key or "none", timeout=timeout, http_client=http)

    @cached_property
    def model(self) -> str:
        """The name of the model to judge: the user's choice, or the only one that the server lists."""
        if self._args.served_model_name:
            return self._args.served_model_name
        names = self._call("get", "/models", lambda listing: [str(one["id"]) for one in listing["data"]])
        if len(names) != 1:
            raise InputError(f"it lists {len(names)} models ({listed(names)}). Choose one with --served_model_name.")
        return names[0]

    def first_reply(self, prompt: Prompt) -> Reply:
        """Ask for one token. If the server refuses to give log-probabilities, they are never asked for again."""
        with ignoring(Refused):
            return self.reply(prompt, 1)
        self._asks_log_probs = False
        return self.reply(prompt, 1)

    def replies(self, prompts: Sequence[Prompt], rooms: Sequence[int], bar: tqdm) -> list[Reply]:
        """Ask side by side. The first failure ends it."""
        replies = []
        # Unlike an executor's, these threads do not keep an interrupted process waiting for a slow server.
        with ThreadPool(self._args.max_concurrent_requests) as pool:
            for reply in pool.imap(lambda pair: self.reply(*pair), zip(prompts, rooms, strict=True)):
                replies.append(reply)
                bar.update()
        return replies

    def reply(self, prompt: Prompt, room: int) -> Reply:
        body = prompt.body | {"model": self.model, "temperature": 0, "max_tokens": room}
        if self._asks_log_probs:
            body |= {"logprobs": True, "top_logprobs": TOP_TOKENS} if prompt.is_chat else {"logprobs": TOP_TOKENS}
        if (key := json.dumps(body)) not in self._replies:
            with located(prompt.place):
                path = "/chat/completions" if prompt.is_chat else "/completions"
                self._replies[key] = self._call("post", path, Reply.of, body=body)
        return self._replies[key]

    def _call(self, method: str, path: str, read: Callable[[Any], T], **arguments: Any) -> T:
        """Make a request, which the client tries three times, and return what `read` makes of its JSON."""
        import openai

        kind = InputError
        try:
            return read(getattr(self._client, method)(path, cast_to=object, **arguments))
        except openai.APIStatusError as error:
            status, said = error.status_code, error.response.text
            cause, fix = f"the server answers {status}", _FIXES.get(status) or _FIXES.get(status // 100, _FIXES[5])
            kind = Refused if status in (400, 422, 500, 501) else kind
        except openai.APITimeoutError as error:
            cause, said = f"no answer in {self._args.request_timeout:g} s", str(error)
            fix = "Raise request_timeout, or lower max_concurrent_requests"
        except openai.APIConnectionError as error:
            cause, said, fix = "no connection", str(error.__cause__), "Start the server, and check its address"
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause, said, fix = "the reply is no answer", repr(error), "Check the URL, and read the server's log"
        said = said.replace(self._key, HIDDEN) if self._key else said  # A server may quote the key that it refuses.
        raise kind(f"{cause} ({excerpt(' '.join(said.split()))}). {fix}.")
