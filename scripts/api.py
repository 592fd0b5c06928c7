"""Write docs/api.md from the package's docstrings, and from the `help` of its settings."""

import inspect
import re
import textwrap
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

import retention_trainer
from retention_trainer import Report, RetentionConfig, RetentionTrainer

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
ORDER = ("RetentionTrainer", "RetentionMixin", "ProtectedTask", "RetentionConfig", "check", "repair", "Report")
METHODS = {
    RetentionTrainer: ("train", "check", "save_model", "push_to_hub"),
    Report: ("load", "save", "task", "to_pandas"),
}


def described(value: Any) -> list[str]:
    """Return a docstring's paragraphs, and an item for each of its arguments. The guides have the examples."""
    text = (inspect.getdoc(value) or "").partition("Example:")[0]
    prose, _, named = (*re.split(r"(Args:|Attributes:)\n", text, maxsplit=1), "", "")[:3]
    items = re.findall(r"^(\w+): (.*?)(?=^\S|\Z)", textwrap.dedent(named.partition("\n\n")[0]), re.M | re.S)
    listed = "\n".join(f"- `{name}`: {_one_line(about)}" for name, about in items)
    return [*map(_one_line, prose.strip().split("\n\n")), settings() if value is RetentionConfig else listed]


def settings() -> str:
    inherited = {item.name for item in fields(TrainingArguments)}
    own = sorted((item for item in fields(RetentionConfig) if item.name not in inherited), key=lambda item: item.name)
    return "\n".join(
        f"- `{item.name}{'' if item.default is None else f'={item.default!r}'}`: {item.metadata['help']}"
        for item in own
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())


def page() -> str:
    parts = ["# API and settings", "<!-- Written by `python -m scripts.api`. Edit the docstrings instead. -->"]
    parts.append("A [recipe](recipes.md) and the flags take the names of `RetentionConfig` and `ProtectedTask`.")
    for name in sorted(retention_trainer.__all__, key=lambda name: (*ORDER, name).index(name)):
        value = getattr(retention_trainer, name)
        parts += [f"## `{name}`", *described(value)]
        parts += [f"**`{one}()`**: {described(getattr(value, one))[0]}" for one in METHODS.get(value, ())]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
