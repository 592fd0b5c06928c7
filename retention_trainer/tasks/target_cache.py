"""Keeping a large target's encoded rows between runs, under a hash of all that shaped them."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import transformers
import xxhash
from datasets.fingerprint import Hasher
from filelock import FileLock

from ..data.examples import digest
from ..data.sources import Source
from ..data.tally import Tally
from ..errors import InputError, ignoring
from .encoded_rows import FORMAT_VERSION, EncodedRows, Encoding
from .reading import given_answers

#: A target with fewer rows is encoded in seconds, and is not kept.
LARGE_TARGET = 10_000
_PACKAGE = Path(__file__).parents[1]


class TargetCache:
    """The place of one source's encoded rows. The constructor reads the source, to count and hash it.

    Args:
        decodes: Whether the encoding's `keys` include that of a row's decoded tokens.
    """

    def __init__(self, source: Source, encoding: Encoding, decodes: bool) -> None:
        self.encoding, self.count, hasher = encoding, 0, xxhash.xxh3_128()
        as_json = json.JSONEncoder(skipkeys=True, default=lambda cell: getattr(cell, "tolist", cell.__repr__)()).encode
        for _, place, record in source.records():
            self.count += 1
            hasher.update(as_json([place, record]).encode())
        self.is_large = self.count >= LARGE_TARGET
        key = [hasher.hexdigest(), source.columns, decodes, _rules(encoding) if self.is_large else None]
        self.folder = encoding.objective.args.cache_folder / "targets" / f"v{FORMAT_VERSION}-{digest(key):016x}"

    def find(self) -> EncodedRows | None:
        with ignoring(OSError, ValueError, KeyError, pa.ArrowException):  # Anything else can be encoded again.
            return EncodedRows(self.folder)
        return None

    def find_or_encode(self) -> EncodedRows:
        if self.is_large and (found := self.find()):
            return found
        if self.is_large:
            with ignoring(OSError):
                self.folder.parent.mkdir(parents=True, exist_ok=True)
        if not self.is_large or not os.access(self.folder.parent, os.W_OK):
            return encode_for_this_run(self.encoding, self.count)
        with FileLock(self.folder.with_suffix(".lock")):  # The other processes of a launch wait, and then find it.
            if not (found := self.find()):
                shutil.rmtree(self.folder, ignore_errors=True)
                self.folder.mkdir()
                self.encoding.write(self.folder, self.count)  # Its summary comes last, so half a folder is not found.
        return found or EncodedRows(self.folder)


def encode_for_this_run(encoding: Encoding, count: int | None = None) -> EncodedRows:
    encoding.write(folder := temporary_folder(), count)
    return EncodedRows(folder)


def temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="retention-trainer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _rules(encoding: Encoding) -> list[object]:
    """Return what turns rows into tokens. The first row's own tokens cover a template that writes today's date."""
    objective, args = encoding.objective, encoding.objective.args
    first = []
    with ignoring(InputError):  # The pass over all the rows reports that.
        first = given_answers(objective, next(encoding.examples(Tally(encoding.label), None)))
    return [
        [xxhash.xxh3_64_intdigest(path.read_bytes()) for path in sorted(_PACKAGE.rglob("*.py"))],
        transformers.__version__,
        Hasher.hash(objective.processor),
        [objective.name, objective.max_length, encoding.label],
        [args.apply_chat_template, args.chat_template_kwargs],
        [row.input_ids.tolist() for row in first],
    ]
