"""A protected task, and its encoded rows."""

from dataclasses import dataclass, field
from typing import Any

import xxhash

from ..config import RetentionConfig
from ..data.examples import AUDIO, Example, digest
from ..objectives.rows import Row, ScoredRow

ROLES = ("replay", "validation", "held_out")


class OwnLabels(list[Any]):
    """As an example's `context`: the old model's `labels` for each of its rows."""


@dataclass(slots=True)
class Item:
    """An encoded row, with what is needed to find its repeats and to show it."""

    row: Row
    input_key: int
    row_key: int
    #: Rows of one group get one role, and count as one in the verdict.
    group: int
    #: How the report shows the row: the last thing asked, a text to classify, or where an image is.
    question: str | None
    #: What a call in its answer may name.
    tools: list[Any] | None = None
    #: The row's own answer, for a metric, where it is the old model's answer that is protected.
    given_answer: str | None = None
    #: As in `Example`. `None` in a stage that was stored without it.
    text_key: int | None = None
    #: What a held-out row was encoded from, so that the new model's tokenizer can encode it too. It is not stored.
    example: Example | None = field(default=None, repr=False, compare=False, kw_only=True)
    #: Whether its label is the old model's prediction, which `label_protected_rows` fills in. It is not stored.
    has_own_label: bool = field(default=False, kw_only=True)

    @property
    def is_scored(self) -> bool:
        """Whether the row already has the old model's scores, as one from an earlier stage does."""
        return isinstance(self.row, ScoredRow)

    @classmethod
    def of(cls, example: Example, row: Row, group_by: str | None = None) -> "Item":
        question = example.prompt[-1]["content"] if example.prompt else None
        if (example.label is not None or example.is_unlabelled) and not example.tokenised:
            question = "\n".join(filter(None, [example.text, example.text_pair])) or example.place
        question = example.place if question == AUDIO else question
        # Only the labels tell where a tokenised row's prompt ends.
        input_key = digest(row.prompt_ids) if example.tokenised and row.has_prompt else example.input_key
        group = digest(example.kept[group_by]) if group_by else input_key
        return cls(
            row, input_key, example.row_key, group, question, example.tools, text_key=example.text_key, example=example
        )


@dataclass
class Task:
    """Something to keep. Its rows give gradients (`replay`), steer training (`validation`), or are `held_out`."""

    name: str
    tolerance: float = RetentionConfig.tolerance
    allow: float = 0.0
    #: Whether the rows are prompts, for the old model to answer.
    own_answers: bool = False
    pool: str | None = None
    #: The name that the user gave, which the tasks of a `split_by` share.
    family: str = ""
    #: Whether the task was an earlier stage's target.
    was_learnt: bool = False
    #: The metric as the user gave it, or else the name of the objective's default.
    metric: Any = None
    metric_tolerance: float | None = None
    #: Whether the rows' answers are the old model's own, written elsewhere.
    is_imported: bool = False
    #: The checks on generated answers, as the user gave them. `None` asks for the default ones.
    checks: list[Any] | None = None
    flip_tolerance: float = RetentionConfig.flip_tolerance
    #: Whether the old model's own answers are protected, although the rows have answers to score them against.
    has_given_answers: bool = False
    replay: list[Item] = field(default_factory=list)
    validation: list[Item] = field(default_factory=list)
    held_out: list[Item] = field(default_factory=list)
    #: In a run of stages, what `Reference.whole_answers` gave when the task was first scored.
    whole_answers: list[Item] = field(default_factory=list)
    #: Where a row can have several classes: the one that this task stands for. Its rows are among `whole`'s.
    class_name: str | None = None
    whole: str | None = None
    #: Whether the held-out rows were cut from the user's `path`, and not given as `eval`.
    is_cut: bool = False
    #: Whether its rows are the package's own prompts. It is not stored.
    is_starter: bool = False

    @property
    def are_own_words(self) -> bool:
        return self.own_answers or self.is_imported

    @property
    def scored_rows(self) -> list[ScoredRow]:
        """The rows of every role that a stage has scored."""
        return [item.row for role in ROLES for item in getattr(self, role) if item.is_scored]

    @property
    def is_sampled(self) -> bool:
        """Whether the rows are texts that the old model samples with no prompt."""
        return are_samples(self.held_out or self.replay)


def are_samples(items: list[Item]) -> bool:
    """Return whether these rows of one task are texts that the old model samples with no prompt."""
    return bool(items) and items[0].row.seed is not None


def judged_together(tasks: list[Task]) -> dict[str, list[Item]]:
    """Return the held-out rows of each pool, and of each task that is in none."""
    items: dict[str, list[Item]] = {}
    for task in tasks:
        if not (task.pool and task.whole):  # Its rows are there already.
            items.setdefault(task.pool or task.name, []).extend(task.held_out)
    return items


def rows_digest(items: list[Item]) -> str:
    hasher = xxhash.xxh3_128()
    for item in items:
        labels = b"" if item.has_own_label else item.row.labels.tobytes()  # Another device may round them otherwise.
        hasher.update(len(item.row).to_bytes(8) + item.row.input_ids.tobytes() + labels)
        hasher.update(item.row.payload)
    return hasher.hexdigest()


def distinct_prompts(items: list[Item], limit: int) -> list[int]:
    """Return the numbers of up to `limit` rows that have a prompt, no two of one group."""
    first: dict[int, int] = {}
    for index, item in enumerate(items):
        if item.row.has_prompt:
            first.setdefault(item.group, index)
    return list(first.values())[:limit]
