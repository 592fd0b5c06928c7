"""The record of the files that runs wrote in a folder. All else there is the user's, and is never lost."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import xxhash
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError, ignoring, require_format
from ..report.results import REPORT_NAME
from ..text import printable
from .contents import INDEX_NAME
from .folders import is_checkpoint, is_complete

logger = logging.getLogger("retention_trainer")
FORMAT_VERSION = 1
RECORD_NAME, DRAFTS_NAME = "_retention_files.json", "_retention_partial"
#: A file of up to this many blocks is hashed whole, and a larger one on this many evenly spaced blocks.
HASHED_BLOCKS, BLOCK_BYTES = 1024, 1 << 16
# These files mark a checkpoint, a run or a stage as complete. So they are written last, and removed first.
_SEALS = (TRAINER_STATE_NAME, REPORT_NAME, INDEX_NAME)


def signature(path: Path) -> str:
    """Return a file's size and a hash of its contents. Its times would not survive a copy of the folder."""
    size, hasher = path.stat().st_size, xxhash.xxh3_128()
    with path.open("rb") as file:
        for start in range(0, size, max(BLOCK_BYTES, size // HASHED_BLOCKS)):
            file.seek(start)
            hasher.update(file.read(BLOCK_BYTES))
    return f"{size}:{hasher.hexdigest()}"


def delete_under(folder: Path, path: Path) -> None:
    """Delete a file, and each folder between it and `folder` that is then empty."""
    path.unlink(missing_ok=True)
    with ignoring(OSError):
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


class FileRecord:
    """The files that runs wrote in a folder. Each is recorded before it is written, in case the job is killed.

    Attributes:
        files: Each file's signature, by its path in the folder. While a file is being replaced it has two.
        expected: Globs of the files that `Trainer` is writing itself, whose signatures are not known yet.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / RECORD_NAME
        self.files: dict[str, list[str]] = {}
        self.expected: list[str] = []
        if not self.path.exists():
            return
        try:
            stored = json.loads(self.path.read_bytes())
            require_format(stored.get("format_version"), FORMAT_VERSION, str(self.path))
            self.files = {name: known for name, known in stored["files"].items() if not Path(name).is_absolute()}
            self._enter(path for pattern in stored["expected"] for path in folder.glob(pattern))
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{self.path}: damaged. Copy it again, or delete it.") from error

    def owns(self, path: Path) -> bool:
        """Whether a run wrote the file, and nobody has edited it since."""
        if not (known := self.files.get(self._name(path))) or not self._is_plain_file(path):
            return False
        if signature(path) in known:
            return True
        is_shorter = path.stat().st_size < int(known[-1].partition(":")[0])
        # A truncated file in an incomplete checkpoint comes from a broken copy, not from the user's edit.
        return is_shorter and is_checkpoint(path.parent) and not is_complete(path.parent)

    def is_users(self, path: Path) -> bool:
        return os.path.lexists(path) and not self.owns(path)

    def owned(self, under: Path | None = None) -> list[Path]:
        paths = (self.folder / name for name in sorted(self.files))
        return [path for path in paths if path.is_relative_to(under or self.folder) and self.owns(path)]

    def stages(self) -> list["FileRecord"]:
        """Return the records of the stages' folders. Each has its own, so that it can be moved or deleted alone."""
        folders = (path for path in sorted(self.folder.glob("stage-*")) if re.fullmatch(r"stage-\d+", path.name))
        return [FileRecord(path) for path in folders if path.is_dir() and not path.is_symlink()]

    def remove(self, paths: Iterable[Path]) -> None:
        """Remove those of the files that a run wrote, and the folders that this empties."""
        if not (owned := sorted(filter(self.owns, paths), key=lambda path: path.name not in _SEALS)):
            return
        self.save()  # Files that were only expected get their signatures before any is removed.
        for path in owned:
            delete_under(self.folder, path)
            self.files.pop(self._name(path))
        self.save()

    def adopt(self, paths: Iterable[Path]) -> None:
        """Record files that another library has written for a run."""
        self._enter(paths)
        self.save()

    @contextmanager
    def drafting(self, destination: Path) -> Iterator[Path]:
        """Yield an empty folder, with the name of `destination`, for files that `publish` will move there."""
        shutil.rmtree(drafts := self.folder / DRAFTS_NAME, ignore_errors=True)
        (draft := drafts / destination.resolve().name).mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def publish(self, draft: Path, destination: Path) -> None:
        written = sorted(filter(Path.is_file, draft.rglob("*")))
        written.sort(key=lambda path: _SEALS.index(path.name) if path.name in _SEALS else -1)
        moves = {path: destination / path.relative_to(draft) for path in written}
        self.set_aside(moves.values())
        signatures = {self._name(target): [signature(path)] for path, target in moves.items()}
        self.files |= {name: self.files.get(name, []) + new for name, new in signatures.items()}
        self.save()
        for path, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        self.files |= signatures
        self.save()

    def set_aside(self, paths: Iterable[Path]) -> None:
        """Rename the user's files that have appeared at `paths`. To refuse them now would lose the training."""
        for path in paths:
            parts = [self.folder / part for part in reversed(path.relative_to(self.folder).parents[:-1])]
            blocking = next((part for part in parts if part.is_symlink() or not part.is_dir()), path)
            if self.is_users(blocking):
                names = (blocking.with_name(f"yours-{number}-{blocking.name}") for number in count(1))
                renamed = blocking.rename(next(name for name in names if not os.path.lexists(name)))
                logger.warning("Warning: %s", printable(f"no run wrote {blocking}, so it is kept as {renamed.name}."))

    @contextmanager
    def editing(self, path: Path) -> Iterator[Path]:
        """Yield a copy of a file to change, which then takes its place. The user's file stays the user's."""
        with self.drafting(path.parent) as draft:
            if path.exists():
                shutil.copy(path, draft)
            yield draft / path.name
            if self.is_users(path):
                (draft / path.name).replace(path)
            else:
                self.publish(draft, path.parent)

    def save(self) -> None:
        stored = {"format_version": FORMAT_VERSION, "files": self.files, "expected": self.expected}
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
        partial.replace(self.path)

    def _enter(self, paths: Iterable[Path]) -> None:
        self.files |= {self._name(path): [signature(path)] for path in paths if self._is_plain_file(path)}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _is_plain_file(self, path: Path) -> bool:
        """Whether `path` is a file that is reached through no link. A run makes no links, so any is the user's."""
        return path.is_file() and path.resolve() == self.folder.resolve() / self._name(path)
