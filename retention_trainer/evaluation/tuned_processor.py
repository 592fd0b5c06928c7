"""The tokenizer that a repair trains with and saves: the tuned model's, if it reads the protected rows alike."""

import json
from typing import Any

import numpy as np

from ..errors import InputError
from ..modeling.loading import ModelSource
from ..objectives.base import Objective
from ..tasks.inputs import Inputs
from .reencoding import Reencoder

#: The parts of a tokenizer that decide how ordinary text is split.
_PIPELINE = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


class TunedProcessor:
    """The tuned model's tokenizer. The constructor refuses one that splits text unlike the objective `old`.

    Attributes:
        own: The tuned model's tokenizer or processor, if it has added tokens or another template.
    """

    def __init__(self, tuned: ModelSource, old: Objective, old_name: str) -> None:
        self._names, self._old = (tuned.name, old_name), old
        old.compare_with(tuned, old_name)
        shipped = tuned.processor(old.processor_class, **old.args.processor_kwargs or {})
        before, after = _parts(old.processor), _parts(old.processor if shipped is None else shipped)
        self._changes = [f"another {name}" for name in before if before[name] != after[name]]
        splits_alike = all(before[name] == after[name] for name in _PIPELINE)
        self.own: Any = shipped if self._changes else None
        if old.new_differences or not splits_alike:
            raise self._refusal([*self._changes, *old.new_differences])

    def require_same_rows(self, inputs: Inputs) -> None:
        """Refuse if a protected row, as `own` has encoded it, is not what the old model would read."""
        if self._old.writer:  # The run may have made room for a thought since.
            self._old.max_length = inputs.objective.max_length
        for task in inputs.tasks if self.own is not None else ():
            items = task.replay + task.validation + task.held_out
            for item, row in zip(items, Reencoder(inputs, self._old).encoded(task, items), strict=True):
                if not np.array_equal(row.input_ids, item.row.input_ids) or row.payload != item.row.payload:
                    place = item.example.place if item.example else task.name
                    raise self._refusal([*self._changes, f"{place} gets other tokens"])

    def _refusal(self, changes: list[str]) -> InputError:
        tuned, old = self._names
        return InputError(
            f"{tuned}: it reads text in another way than {old} ({'; '.join(changes)}), which training cannot undo. "
            "Save it with the old model's tokenizer and chat template."
        )


def _parts(processor: Any) -> dict[str, Any]:
    """Return by name what decides the tokens of a text."""
    tokenizer = getattr(processor, "tokenizer", processor)
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    return {name: backend.get(name) for name in _PIPELINE} | {
        "chat template": getattr(processor, "chat_template", None),
        "vocabulary size": len(tokenizer) if hasattr(tokenizer, "get_vocab") else 0,
    }
