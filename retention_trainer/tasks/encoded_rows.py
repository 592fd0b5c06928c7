"""The target's rows, encoded into a folder by one process or several. On disk, memory does not grow with them."""

import json
import multiprocessing
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm

from ..data.examples import Example
from ..data.files.lines import Record
from ..data.tally import Tally
from ..objectives.base import Objective
from ..objectives.rows import Row
from ..run_warnings import RunWarnings
from .reading import LengthCounts, encoded_rows, given_answers, report_tally
from .task import Item

FORMAT_VERSION = 1
SUMMARY_NAME = "summary.json"
#: Starts a pass over a source's rows, or over those with the given numbers, and counts them in the tally.
Examples = Callable[[Tally, Collection[int] | None], Iterator[Example]]
#: A line for each example: its number in the source, its `row_key`, and the keys by which its duplicates are found.
_INDEX = pa.schema({"number": pa.int64(), "row_key": pa.uint64(), "keys": pa.list_(pa.uint64())})
_ROWS_PER_WRITE = 100


@dataclass
class _Account:
    """What became of one process's rows."""

    tally: Tally
    lengths: LengthCounts = field(default_factory=LengthCounts)
    warnings: RunWarnings = field(default_factory=lambda: RunWarnings(is_main_process=False))
    has_textless: bool = False


@dataclass
class Encoding:
    """How to encode the rows of the source that `label` names. `keys` is as `Clusters.keys`."""

    label: str
    examples: Examples
    objective: Objective
    training: bool
    keys: Callable[[Item], list[int]] = lambda _: []

    def write(self, folder: Path, count: int | None = None) -> None:
        """Fill `folder`. Given the `count` of the source's rows, `dataset_num_proc` processes share them."""
        processes = min(self.objective.args.dataset_num_proc or 1, count or 1)
        if count is None or processes == 1:
            accounts = [self.write_shard(folder, 0, None if count is None else range(count))]
        else:
            spans = [range(*span) for span in pairwise(count * shard // processes for shard in range(processes + 1))]
            # A fork inherits the rows and the tokenizer, and does not run the user's script again.
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
            with ProcessPoolExecutor(processes, context, _in_worker.append, (self,)) as pool:
                accounts = list(pool.map(_write_shard, [folder] * processes, range(processes), spans))
        whole = _Account(Tally(self.label))
        for account in accounts:
            whole.tally.add(account.tally)
            whole.lengths.add(account.lengths)
            for message in account.warnings.messages:
                whole.warnings.warn(message)
        whole.tally.check()
        whole.lengths.report("the target", whole.tally, self.objective, whole.warnings)
        report_tally(whole.tally, whole.warnings)
        summary = {"format_version": FORMAT_VERSION, "shards": processes, "warnings": whole.warnings.messages}
        summary["has_textless"] = any(account.has_textless for account in accounts)
        (folder / SUMMARY_NAME).write_text(json.dumps(summary), encoding="utf-8")

    def write_shard(self, folder: Path, shard: int, numbers: range | None) -> _Account:
        account, objective = _Account(Tally(self.label)), self.objective
        index: list[Record] = []

        def encode(example: Example) -> list[Row]:
            account.has_textless |= example.text_key is None
            rows = []
            try:
                rows = given_answers(objective, example)
            finally:
                keys = [key for row in rows or [Row.of()] for key in self.keys(Item.of(example, row))]
                index.append({"number": example.number, "row_key": example.row_key, "keys": keys})
            return rows

        is_quiet = objective.args.disable_tqdm or shard > 0 or objective.args.process_index > 0
        examples = self.examples(account.tally, numbers)
        shown = tqdm(examples, "Encoding the target", numbers and len(numbers), unit="row", disable=is_quiet, delay=2)
        pairs = encoded_rows(shown, encode, account.tally, account.lengths)
        with pa.ipc.new_stream(folder / f"index-{shard}.arrow", _INDEX) as writer:

            def records() -> Iterator[Record]:
                for _, row in pairs:
                    yield objective.record(row, self.training)
                    if len(index) >= _ROWS_PER_WRITE:
                        writer.write_table(pa.Table.from_pylist(index, _INDEX))
                        index.clear()

            write_records(folder / f"rows-{shard}.arrow", records(), objective.features)
            writer.write_table(pa.Table.from_pylist(index, _INDEX))
        return account


#: In a worker process, the `Encoding` that it serves.
_in_worker: list[Encoding] = []


def _write_shard(folder: Path, shard: int, numbers: range) -> _Account:
    return _in_worker[0].write_shard(folder, shard, numbers)


def write_records(path: Path, records: Iterable[Record], features: dict[str, object]) -> None:
    schema, remaining = datasets.Features(features).arrow_schema, iter(records)
    with pa.ipc.new_stream(path, schema) as writer:
        while batch := list(islice(remaining, _ROWS_PER_WRITE)):
            writer.write_table(pa.Table.from_pylist(batch, schema))


class EncodedRows:
    """A folder that `Encoding.write` has filled.

    Attributes:
        warnings: What the user should know about the rows.
        has_textless: Whether some were given as tokens.
    """

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / SUMMARY_NAME).read_bytes())
        self.warnings, self.has_textless, shards = (
            summary["warnings"],
            summary["has_textless"],
            range(summary["shards"]),
        )
        parts = [datasets.Dataset.from_file(str(folder / f"rows-{shard}.arrow")) for shard in shards]
        self.dataset = datasets.concatenate_datasets(parts)
        files = (pa.memory_map(str(folder / f"index-{shard}.arrow")) for shard in shards)
        self._index = pa.concat_tables(pa.ipc.open_stream(file).read_all() for file in files)

    @property
    def row_keys(self) -> np.ndarray:
        return self._index["row_key"].to_numpy()

    def keys(self) -> np.ndarray:
        return pc.list_flatten(self._index["keys"]).to_numpy()

    def with_keys(self, known: Collection[int]) -> set[int]:
        """Return the numbers of the examples that have any of these keys."""
        keys = self._index["keys"]
        is_known = pc.is_in(pc.list_flatten(keys), pa.array(known, pa.uint64()))
        return set(self._index["number"].take(pc.list_parent_indices(keys).filter(is_known)).to_pylist())

    def sampled(self, count: int) -> set[int]:
        """Return the numbers of the examples that `roles.sample` would take."""
        first = np.argsort(self.row_keys, kind="stable")[:count]
        return set(self._index["number"].take(first).to_pylist())
