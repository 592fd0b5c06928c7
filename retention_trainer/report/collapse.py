"""Whether a generated answer has collapsed: it echoes the prompt, or is a fraction of its old length."""

import re
from collections.abc import Sequence

ECHO = 0.8
NOT_ECHO = 0.5
SHORT = 1 / 3
# Below this, an answer that shrinks has only changed its wording: "(B) two" to "B".
LEAST_CHARACTERS = 20
_RUN = 3
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


def copied_share(answer: str, prompt: str) -> float:
    """The share of the answer's words that lie in a run of three or more words copied from the prompt."""
    words, source = _WORD.findall(answer.lower()), _WORD.findall(prompt.lower())
    runs = {tuple(source[i : i + _RUN]) for i in range(len(source) - _RUN + 1)}
    starts = (i for i in range(len(words) - _RUN + 1) if tuple(words[i : i + _RUN]) in runs)
    return len({i + offset for i in starts for offset in range(_RUN)}) / max(len(words), 1)


def collapse(prompt: str, new: str, sound: Sequence[str]) -> str | None:
    """Return "echo", "short" or `None`.

    `sound` holds the old model's answer, and the row's own if it has one. What one of them does is no collapse: some
    tasks ask for a copy, or for one word.
    """
    if copied_share(new, prompt) >= ECHO and all(copied_share(answer, prompt) < NOT_ECHO for answer in sound):
        return "echo"
    shortest = min(map(len, sound))
    if (shortest >= LEAST_CHARACTERS and len(new) < SHORT * shortest) or (shortest and not new):
        return "short"
    return None
