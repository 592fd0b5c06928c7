"""What a benchmark asks of a model. The old model's results are kept in the reference cache."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from ...data.examples import digest
from ...errors import InputError, ignoring
from ...modeling.distributed import engine_name, is_sharded
from ...modeling.weights import fingerprint
from ...objectives.capabilities import AS_SHIPPED
from ...objectives.rows import Output, Row, ScoredRow
from ...reference.cache import atomic_write
from ...reference.scorer import Scorer
from ...reference.scores import Reference
from .likelihoods import Likelihood, Pair, context_limit, likelihoods, truncated

FORMAT_VERSION = 1


@dataclass
class Runner:
    """Runs one model for the benchmark `name`. Only the old model has a `reference`."""

    scorer: Scorer
    name: str
    reference: Reference | None = None
    #: The value of `AS_SHIPPED`, if the model writes by its own generation settings in place of the benchmark's.
    as_shipped: bool | str = False

    def likelihoods(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        limit, is_encoder_decoder = context_limit(self.scorer), self.scorer.objective.is_encoder_decoder
        pairs = [truncated(pair, limit, is_encoder_decoder) for pair in pairs]
        return self._results(["likelihoods", pairs], len(pairs), lambda bar: likelihoods(self.scorer, pairs, bar))

    def answers(self, rows: Sequence[Row], decoding: dict[str, Any]) -> list[list[int]]:
        model, writer = self.scorer.model, self.scorer.objective.writer
        assert writer is not None
        decoding = decoding | {AS_SHIPPED: self.as_shipped} if self.as_shipped else decoding
        settings = model.generation_config.to_diff_dict() | {"transformers_version": None}
        rooms = [writer.answer_room(row, decoding.get("max_new_tokens")) for row in rows]
        key = ["answers", _digests(rows), rooms, decoding, settings, writer.stop_ids(model)]
        return self._results(key, len(rows), lambda bar: self.scorer.answer(rows, bar, decoding=decoding))

    def classes(self, rows: Sequence[Row]) -> list[Any]:
        """Return each row's own class and the model's. The old model cannot pick a class that was added since."""
        classifier, as_old = self.scorer.objective.classifier, self.reference is not None
        assert classifier is not None

        def predict(index: int, output: Output) -> Any:
            row, tops = rows[index], (values.flatten().cpu().numpy() for values in output.top())
            scored = ScoredRow(row.input_ids, row.labels, output.losses.cpu().numpy(), 0.0, *tops, payload=row.payload)
            expected, _, predicted = classifier.predictions(scored, output)
            return [np.asarray(expected).tolist(), np.asarray(predicted).tolist()]

        key = ["classes", _digests(rows), classifier.class_names]
        return self._results(key, len(rows), lambda bar: self.scorer.score(rows, predict, bar, as_old))

    def _results(self, key: object, count: int, compute: Callable[[tqdm], list[Any]]) -> list[Any]:
        scorer, reference, accelerator = self.scorer, self.reference, self.scorer.accelerator

        def run() -> list[Any]:
            with scorer.progress(f"{'Old' if reference else 'New'} model, benchmark {self.name!r}", count) as bar:
                return compute(bar)

        if reference is None:
            return run()
        device = [
            accelerator.mixed_precision,
            accelerator.device.type,
            is_sharded(accelerator) and engine_name(accelerator),
        ]
        key = [reference.old_model, scorer.objective.cache_key(list), device, key]
        name = f"benchmarks/v{FORMAT_VERSION}-{digest(key):016x}.json"
        found = read_results(reference.folder / name)
        if all(gather_object([isinstance(found, list) and len(found) == count])):
            return found
        if fingerprint(scorer.model) != reference.old_model:
            raise InputError("the old model's results are needed, and its weights have changed. Make a new trainer.")
        results = run()
        if accelerator.is_local_main_process:
            write_results(reference.write_folder / name, results)
        return results


def _digests(rows: Sequence[Row]) -> list[Any]:
    return [[row.input_ids.tolist(), row.labels.tolist(), xxhash.xxh3_64_intdigest(row.payload)] for row in rows]


def read_results(path: Path) -> Any:
    """Return a file's stored results, or `None` if it is missing, damaged or of another format."""
    with ignoring(OSError, ValueError, KeyError, TypeError):
        if (stored := json.loads(path.read_bytes()))["format_version"] == FORMAT_VERSION:
            return stored["results"]
    return None


def write_results(path: Path, results: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "results": results}), encoding="utf-8")


@contextmanager
def own_random_numbers() -> Iterator[None]:
    """Draw the same numbers at every call, and none of training's. The seeds are lm-evaluation-harness's."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(1234)
        torch.default_generator.manual_seed(1234)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
