"""What a model wrote, taken apart into its thought and its calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import ignoring
from .calls import Call, read_calls
from .template import ChatTemplate
from .turns import INLINE_TAGS, function_of

#: What opens and closes a thought. gpt-oss gives it a message of its own.
THOUGHT_TAGS = INLINE_TAGS | {"<|channel|>analysis<|message|>": "<|end|>"}
#: An answer loops if it is cut off in a stretch of at least this many tokens that is this many copies of one phrase.
LOOP_TOKENS, LOOP_COPIES = 16, 3
#: After a loop of this many tokens, a greedy answer is taken never to end, and is written no further.
STUCK_TOKENS = 96
CUT_THOUGHTS = (
    "most of the old model's answers are cut off within their thought, so what follows it is neither protected nor "
    "judged. Raise max_new_tokens, and max_length with it"
)


@dataclass
class Answer:
    """What a model wrote, with its special tokens but for the one that ends it."""

    text: str
    has_stopped: bool
    #: The last thing that was asked, and all that the model read.
    question: str
    prompt: str
    tools: list[Any] | None = None
    #: What the template puts around a call. A server finds no call without it.
    call_marks: Sequence[str] = ()
    tokens: int = 0
    #: The calls that the tokenizer's own parser finds, if it has one.
    parsed_calls: list[Call] | None = None
    #: Whether calls can be read back as the chat template writes them.
    has_known_calls: bool = True
    is_looping: bool = False

    @property
    def parts(self) -> tuple[str, str]:
        """The thought, which the prompt may have opened, and what follows it."""
        for opening, closing in THOUGHT_TAGS.items():
            if self.text.lstrip().startswith(opening) or self.prompt.rstrip().endswith(opening):
                thought, _, rest = self.text.lstrip().removeprefix(opening).partition(closing)
                return thought.strip(), rest
        return "", self.text

    @property
    def is_cut_in_thought(self) -> bool:
        thought, rest = self.parts
        return bool(thought) and not rest and not self.has_stopped


def ends_in_a_loop(ids: list[int], least_tokens: int = LOOP_TOKENS) -> bool:
    for period in range(1, len(ids) // LOOP_COPIES + 1):
        stretch = max(LOOP_COPIES * period, least_tokens)
        if stretch <= len(ids) and ids[-1] == ids[-1 - period] and ids[-stretch:-period] == ids[period - stretch :]:
            return True
    return False


def is_stuck(ids: list[int]) -> bool:
    return ends_in_a_loop(ids, STUCK_TOKENS)


def has_known_calls(chat: ChatTemplate) -> bool:
    return bool(getattr(chat.tokenizer, "response_template", None) or read_calls(chat.sample_call))


def parsed_calls(tokenizer: Any, ids: list[int], prompt_ids: list[int]) -> list[Call] | None:
    """Return the calls that a server would find, or `None` if the tokenizer does not say how to parse an answer."""
    if not getattr(tokenizer, "response_template", None):
        return None
    message = {}
    with ignoring(ValueError, KeyError, TypeError, RecursionError):  # A broken call.
        message = tokenizer.parse_response(tokenizer.decode(ids), prefix=tokenizer.decode(prompt_ids))
    functions = (function_of(call) if isinstance(call, dict) else {} for call in message.get("tool_calls") or ())
    return [(str(function.get("name")), function.get("arguments")) for function in functions]


def are_cut_in_thought(answers: Iterable[Answer]) -> bool:
    cut = [answer.is_cut_in_thought for answer in answers]
    return 2 * sum(cut) > len(cut)
