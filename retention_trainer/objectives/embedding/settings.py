"""What a sentence-transformers model does to a text besides running its modules: prompts, limits and similarity."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ...text import excerpt

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass
class Settings:
    """The settings that `encode_query`, `encode_document` and `similarity` read, under their own names."""

    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    similarity_fn_name: str = "cosine"
    do_lower_case: bool = False
    max_seq_length: int | None = None
    query_length: int | None = None
    document_length: int | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Settings":
        settings = cls(**{one.name: stored[one.name] for one in fields(cls) if stored.get(one.name)})
        settings.prompts = {name: prompt for name, prompt in settings.prompts.items() if prompt}
        return settings

    @classmethod
    def of_model(cls, model: Any) -> "Settings":
        """Read a loaded model's settings, but for `do_lower_case`, which its tokenizer applies itself."""
        names = {one.name for one in fields(cls)} - {"do_lower_case"}
        return cls.of({name: getattr(model, name, getattr(model[0], name, None)) for name in names})

    def prompt(self, is_document: bool) -> str:
        """Return a document's or a query's prompt. A model that has neither gets its default one, as in `encode`."""
        name = ("document" if is_document else "query") if self.has_roles else self.default_prompt_name
        return self.prompts.get(name or "", "")

    @property
    def has_roles(self) -> bool:
        return bool(self.prompts.keys() & {"query", "document"})

    @property
    def hidden_prompt(self) -> str | None:
        """The name of a prompt for documents that `encode_document` never reaches.

        It takes the first of three names that the model has, and loading always adds an empty `document`.
        """
        name = next((name for name in _DOCUMENT_PROMPTS if name in self.prompts), None)
        return name if name and self.prompts[name] != self.prompt(is_document=True) else None

    def differences(self, new: "Settings") -> list[str]:
        def named(settings: Settings) -> dict[str, Any]:
            others = {name: value for name, value in vars(settings).items() if name != "prompts"}
            return {f"{name} prompt": prompt for name, prompt in settings.prompts.items()} | others

        def shown(value: Any) -> str:
            return "unset" if value is None else excerpt(repr(value), 60)

        before, after = named(self), named(new)
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        return [f"another {name}, from {shown(before.get(name))} to {shown(after.get(name))}" for name in changed]


def give_prompts(trainer: Any, settings: Settings) -> None:
    """Have a `SentenceTransformerTrainer` that was given no `prompts` train with its model's own.

    Its first column of text is the query. A column whose first text has the prompt typed in gets no second one.
    """
    collator, rows = trainer.data_collator, trainer.train_dataset
    if not settings.prompts or rows is None or getattr(collator, "prompts", True):
        return
    collator.prompts = {}
    for part in rows.values() if isinstance(rows, Mapping) else [rows]:
        first: dict[str, Any] = next(iter(part), {})
        columns = [name for name, value in first.items() if isinstance(value, str) and name != "dataset_name"]
        for place, name in enumerate(columns):
            if not first[name].startswith(prompt := settings.prompt(is_document=place > 0)):
                collator.prompts[name] = prompt
