"""Model-written prompts for what a chat model should keep, in one file for each topic."""

import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from ...errors import InputError, ignoring, suggest
from ..examples import Message
from ..files.lines import Record

TOPICS = ("chat", "instructions", "reasoning", "code", "tools", "languages", "refusals", "multi_turn", "long_answers")


def named_topics(path: Any) -> list[str]:
    """Return the topics that `starter` or `starter:code,tools` names. Any other path, or one on disk, names none."""
    if isinstance(path, list | tuple) and any(isinstance(one, str) and named_topics(one) for one in path):
        raise InputError("the starter set cannot be one of a list of paths. Give it a task of its own.")
    if not isinstance(path, str) or path.partition(":")[0] != "starter" or Path(path).exists():
        return []
    topics = [topic.strip() for topic in path.partition(":")[2].split(",") if topic.strip()]
    for topic in topics:
        if topic not in TOPICS:
            raise InputError(f'the starter set has no topic "{topic}". {suggest(topic, TOPICS)}')
    return list(dict.fromkeys(topics or TOPICS))


def starter_rows(topics: list[str]) -> list[Record]:
    return [
        json.loads(line) | {"topic": topic}
        for topic in topics
        for line in (files(__package__) / f"{topic}.jsonl").read_bytes().splitlines()
    ]


def fitted_to_template(row: Record, render: Callable[[list[Message]], str]) -> Record:
    """Move the row's system prompt into its first user turn, if the chat template refuses it or leaves it out."""
    turns = row["prompt"]
    if isinstance(turns, str) or turns[0]["role"] != "system":
        return row
    system, first, *later = turns
    with ignoring(InputError):
        if system["content"] in render(turns):
            return row
    return row | {"prompt": [first | {"content": f"{system['content']}\n\n{first['content']}"}, *later]}
