"""All that opens what an earlier release stored. No other module knows of those releases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from .data.examples import digest
from .modeling.distributed import is_sharded
from .objectives.rows import ScoredRow
from .tasks.task import rows_digest

Rows = Sequence[ScoredRow]


@dataclass
class _Span(Rows):
    """One request's rows in a file that several share."""

    rows: Rows
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> ScoredRow:  # type: ignore[override]
        return self.rows[self.indices[index]]


def cached_by_set(
    reference: Any,
    requests: Mapping[int, Any],
    view: object,
    generation: list[object],
    find: Callable[[Path], Rows | None],
) -> dict[int, Rows]:
    """Return the requests' scores that every process finds in the cache's `v1-*.arrow` files.

    Such a file has no keys. Its name is a hash of one request's rows and settings or, if more than 64 requests had
    fewer than 64 rows each, of all their names.
    """
    if not all(gather_object([any(reference.folder.glob("v1-*.arrow"))])):
        return {}
    accelerator, sampling = reference.scorer.accelerator, reference.args.generation_kwargs

    def name_of(request: Any) -> str:
        answered = len(request.items) if request.own_answers else sorted(request.to_answer)
        key = [reference.old_model, view, request.as_old, accelerator.mixed_precision, accelerator.device.type]
        key += [rows_digest(request.items), request.own_answers, request.distributions]
        key.append([answered, *generation] if answered else None)
        key += [accelerator.distributed_type.value] if is_sharded(accelerator) else []
        key += [[sampling, sorted(request.to_answer)]] if request.own_answers and sampling else []
        if request.max_new_tokens:
            key += [request.max_new_tokens, *(["by generation_kwargs"] if sampling and not request.greedy else [])]
        return f"v1-{digest(key):016x}.arrow"

    names = {number: name_of(request) for number, request in requests.items()}
    found = {number: rows for number, name in names.items() if (rows := find(reference.folder / name))}
    small = [number for number, request in requests.items() if number not in found and len(request.items) < 64]
    if shared := find(reference.folder / f"v1-{digest([names[number] for number in small]):016x}.arrow"):
        ends = accumulate((len(requests[number].items) for number in small), initial=0)
        found |= {number: _Span(shared, range(*span)) for number, span in zip(small, pairwise(ends), strict=True)}
    everywhere = set(found).intersection(*gather_object([set(found)]))
    return {number: found[number] for number in everywhere}
