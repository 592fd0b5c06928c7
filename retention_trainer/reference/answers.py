"""The old model's answers: kept on disk a batch at a time, so that a kill loses one batch, and counted."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from ..data.examples import digest
from ..errors import ignoring
from ..objectives.chat.answer import ends_in_a_loop
from ..objectives.rows import Row
from .cache import atomic_write

FORMAT_VERSION = 1


@dataclass
class AnswerStore:
    """Stores answers in files named by a batch's prompts and by `key`, which is all else that shaped them."""

    folder: Path
    write_folder: Path
    key: object

    def _name(self, rows: Sequence[Row]) -> str:
        prompts = [(row.prompt_ids, xxhash.xxh3_64_intdigest(row.payload)) for row in rows]
        return f"answers/v{FORMAT_VERSION}-{digest([self.key, prompts]):016x}.json"

    def find(self, rows: Sequence[Row]) -> list[list[int]] | None:
        with ignoring(OSError, ValueError, KeyError, TypeError):  # A missing or damaged batch is simply written again.
            stored = json.loads((self.folder / self._name(rows)).read_bytes())
            if stored["format_version"] == FORMAT_VERSION and len(stored["answers"]) == len(rows):
                return stored["answers"]
        return None

    def write(self, rows: Sequence[Row], answers: list[list[int]]) -> None:
        (path := self.write_folder / self._name(rows)).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "answers": answers}), encoding="utf-8")


def is_cut(ids: list[int], room: int, stops: Container[int], settings: Mapping[str, Any]) -> bool:
    """Whether an answer was cut short. Under `generation_settings` like BART's, one that is cut gets an end token."""
    return ids[-1] not in stops or (len(ids) >= room and settings.get("forced_eos_token_id") is not None)


def describe_answers(rows: Iterable[Row], stop_ids: list[int]) -> str:
    total = cut_off = looping = 0
    for row in rows:
        total += 1
        if (answer := row.answer_ids)[-1] not in stop_ids:
            cut_off += 1
            looping += ends_in_a_loop(answer)
    return f"{total:,} answers, {cut_off:,} cut off, {looping:,} of those looping"
