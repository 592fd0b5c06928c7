"""Having the old model label the batches of another trainer's target.

That trainer's collator may crop, pad or draw its rows anew each time, so a frozen copy of the old model reads each
batch, and its labels go where the trainer's own loss finds them.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset

from ..modeling.distributed import is_sharded
from ..modeling.loading import pretrained
from ..tasks.inputs import Inputs
from .scorer import Scorer
from .target_labels import SAMPLE_ROWS, spread_over, warn_of_strays

_CANNOT = "so the old model cannot label the classes that the target leaves out. Use RetentionTrainer, or label them."


class HostLabels:
    """Fills in the old classes that a sample of the target leaves out. Make it before the model trains."""

    def __init__(self, scorer: Scorer, inputs: Inputs, loader: DataLoader) -> None:
        assert scorer.objective.predictor is not None
        self._predictor, self._accelerator = scorer.objective.predictor, scorer.accelerator
        self._model: Any = None
        if is_sharded(scorer.accelerator):
            inputs.warnings.warn(f"the model is sharded and the target is another trainer's, {_CANNOT}")
            return
        first = next(_sample(loader))
        if not isinstance(first, Mapping) or "labels" not in first:
            inputs.warnings.warn(f'the target\'s batches have no "labels", {_CANNOT}')
            return
        self._model = copy.deepcopy(scorer.model).requires_grad_(False).eval()
        counts = self._predictor.count_labels(
            pair for batch in _sample(loader) for pair in self._predictor.batch_rows(batch["labels"], self._old(batch))
        )
        # The head may already have rows for new classes, which find anything at random. Those are not protected.
        items = (item for task in inputs.tasks for item in task.replay + task.validation + task.held_out)
        protected = {name for item in items for name in self._predictor.classes_in(item.row)}
        warn_of_strays(counts, counts.stray & protected, inputs.warnings)
        self._spoken_of = set(counts.given) - (counts.stray & protected)
        if self._spoken_of.issuperset(counts.missed):
            self._model = None

    @torch.no_grad()
    def _old(self, batch: Mapping[str, Any]) -> Any:
        names = inspect.signature(pretrained(self._model).forward).parameters.keys() - {"labels"}
        with self._accelerator.autocast():
            return self._model(**send_to_device({n: batch[n] for n in batch if n in names}, self._model.device))

    def filled(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._model is None:
            return batch
        return {**batch, "labels": self._predictor.batch_labels(batch["labels"], self._old(batch), self._spoken_of)}


def _sample(loader: DataLoader) -> Iterator[Any]:
    """Yield batches without the loader's sampler, which keeps its order and gives each process other rows."""
    rows: Any = loader.dataset
    is_stream = isinstance(rows, IterableDataset)
    chosen = islice(rows, SAMPLE_ROWS) if is_stream else map(rows.__getitem__, spread_over(len(rows)))
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
    while some := list(islice(chosen, size)):
        yield loader.collate_fn(some)
