"""Grouping protected rows into batches, and sharing those out among the processes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache

from ..errors import is_out_of_memory
from ..modeling.devices import pass_overhead
from ..modeling.distributed import is_sharded
from ..objectives.rows import ORDINARY_ROW, Row

T = TypeVar("T")
#: The most rows of a part, such as a task's held-out rows, that are read at once. Smaller parts are bundled to this.
BUNDLED_ROWS = 512
#: If more than `MANY_PARTS` have fewer rows than `SMALL_PART`, those share their batches.
SMALL_PART, MANY_PARTS = 64, 64


def token_batches(rows: Sequence[Row], budget: int, most_padding: int) -> list[list[int]]:
    """Group row numbers by length into batches of at most `budget` padded tokens, or of one longer row."""
    batches: list[list[int]] = []
    width = padding = 0
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        padding += width - len(rows[index])
        if not batches or width * (len(batches[-1]) + 1) > budget or padding > most_padding:
            batches.append([])
            width, padding = len(rows[index]), 0
        batches[-1].append(index)
    return batches


def process_batches(rows: Sequence[Row], budget: int, accelerator: Accelerator) -> list[list[int]]:
    """Return this process's share of the row numbers. Under sharding, empty batches even out the passes."""
    # Under sharding each pass gathers all the weights, which costs more than any padding.
    most_padding = budget if is_sharded(accelerator) else pass_overhead(accelerator.device)

    def batches_of(rank: int) -> list[list[int]]:
        share = range(rank, len(rows), accelerator.num_processes)
        batches = token_batches([rows[i] for i in share], budget, most_padding)
        return [[share[index] for index in batch] for batch in batches]

    own = batches_of(accelerator.process_index)
    most = max(map(len, map(batches_of, range(accelerator.num_processes)))) if is_sharded(accelerator) else len(own)
    return own + [[]] * (most - len(own))


def batches_by_length(lengths: list[int], kinds: Sequence[Any], size: int) -> list[list[int]]:
    """Return batches of row numbers, longest first, each of one kind. Long rows come fewer to a batch."""
    kinds = kinds or [0] * len(lengths)
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: (kinds[index], -lengths[index])):
        last = batches[-1] if batches and kinds[batches[-1][0]] == kinds[index] else None
        if last and (len(last) + 1) * max(lengths[last[0]], ORDINARY_ROW) <= size * ORDINARY_ROW:
            last.append(index)
        else:
            batches.append([index])
    return batches


def halving(run: Callable[[list[int]], list[T]]) -> Callable[[list[int]], list[T]]:
    """Return `run`, made to split a batch that does not fit in memory, and every later one that is as large."""
    most_rows = sys.maxsize

    def in_parts(batch: list[int]) -> list[T]:
        nonlocal most_rows
        results: list[T] = []
        while part := batch[len(results) :][:most_rows]:
            try:
                results += run(part)
                continue
            except RuntimeError as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
            most_rows = len(part) // 2
            clear_device_cache(garbage_collection=True)  # Only here has the error let go of the pass's tensors.
        return results

    return in_parts


def bundles(parts: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group small parts until each group has enough rows to fill batches, and to keep every process busy."""
    bundle: list[T] = []
    rows = 0
    for part in parts:
        bundle.append(part)
        if (rows := rows + size(part)) >= BUNDLED_ROWS:
            yield bundle
            bundle, rows = [], 0
    if bundle:
        yield bundle


def apart_and_joined(parts: Sequence[T], size: Callable[[T], int]) -> tuple[list[T], list[T]]:
    """Return the parts that get batches of their own, and those that share theirs."""
    small = [part for part in parts if size(part) < SMALL_PART]
    if len(small) <= MANY_PARTS:
        return list(parts), []
    return [part for part in parts if size(part) >= SMALL_PART], small


def chunks(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
