"""Saving a model so that sentence-transformers loads it as it was trained."""

from pathlib import Path
from typing import Any

from ...modeling.sentence_transformers import is_sentence_transformer, stored_files, write_files
from ..base import Objective


class KeepsSentenceFiles(Objective):
    #: The old model's `stored_files`.
    sentence_files: dict[str, bytes]

    def meet(self, model: Any) -> None:
        self.sentence_files = stored_files(model, self.args.model_init_kwargs) if model is not None else {}

    def save(self, model: Any, folder: Path) -> None:
        write_files(self.sentence_files, folder)

    def finish_saving(self, model: Any, folder: Path) -> None:
        if is_sentence_transformer(model):  # `Trainer` has saved only its weights, under names that it cannot load.
            model.save_pretrained(str(folder), create_model_card=False)
