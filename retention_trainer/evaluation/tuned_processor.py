"""The tokenizer that a repair trains with and saves: the tuned model's, if it reads the protected rows alike."""

from typing import Any

import numpy as np

from ..errors import InputError
from ..modeling.differences import only_extends, tokenizer_differences
from ..modeling.loading import ModelSource
from ..objectives.base import Objective
from ..tasks.inputs import Inputs
from .reencoding import Reencoder


class TunedProcessor:
    """The constructor refuses a tuned model that splits text in another way than `old`, the old model's objective.

    Attributes:
        own: The tuned model's tokenizer or processor, if it has added tokens or another template.
    """

    def __init__(self, tuned: ModelSource, old: Objective, old_name: str) -> None:
        self._names, self._old = (tuned.name, old_name), old
        old.compare_with(tuned, old_name)
        shipped = tuned.processor(old.processor_class, **old.args.processor_kwargs or {})
        self._changes = [] if shipped is None else tokenizer_differences(old.processor, shipped)
        self.own: Any = shipped if shipped is not None and only_extends(old.processor, shipped) else None
        if old.new_differences or (self._changes and self.own is None):
            raise self._refusal([*self._changes, *old.new_differences])

    def require_same_rows(self, inputs: Inputs) -> None:
        """Refuse if a protected row, as `own` has encoded it, is not what the old model would read."""
        for task in inputs.tasks if self.own is not None else ():
            items = task.replay + task.validation + task.held_out
            for item, row in zip(items, Reencoder(inputs, self._old).encoded(task, items), strict=True):
                if not np.array_equal(row.input_ids, item.row.input_ids) or row.payload != item.row.payload:
                    place = item.example.place if item.example else task.name
                    raise self._refusal([*self._changes, f"{place} gets other tokens"])

    def _refusal(self, changes: list[str]) -> InputError:
        tuned, old = self._names
        return InputError(
            f"{tuned}: it reads text in another way than {old} ({'; '.join(changes)}), which training cannot repair. "
            "Save it with the old model's tokenizer and chat template."
        )
