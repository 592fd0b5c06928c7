"""One run at a time in a folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from ..errors import InputError, ignoring

LOCK_NAME = "_retention.lock"


class FolderLock:
    """A re-entrant lock on a folder. The operating system releases it if the process is killed.

    Args:
        setting: What errors call the folder.
        writes: Whether this process is one that writes there. The others take no lock.
    """

    def __init__(self, setting: str, writes: bool) -> None:
        self.setting, self.writes = setting, writes
        self._held: set[Path] = set()

    @contextmanager
    def alone(self, folder: Path) -> Iterator[None]:
        """Hold the folder, whatever the other processes of the run are doing."""
        if not self.writes or (place := folder.resolve()) in self._held:
            yield
            return
        require_writable(folder, self.setting)
        is_new, lock = not place.exists(), FileLock(place / LOCK_NAME, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{folder}: another run is using {self.setting}. Wait for it to end, or choose another."
            ) from None
        self._held.add(place)
        try:
            yield
        finally:
            self._held.remove(place)
            with ignoring(OSError):
                (place / LOCK_NAME).unlink()  # Before the release, or this could delete the next run's lock file.
                if is_new:
                    place.rmdir()  # This succeeds only if nothing was written there.
            lock.release()

    @contextmanager
    def together(self, folder: Path) -> Iterator[None]:
        """Hold the folder. Every process calls this, and all are refused if one is."""
        with ExitStack() as stack:
            with shared_refusal():
                stack.enter_context(self.alone(folder))
            yield


@contextmanager
def shared_refusal() -> Iterator[None]:
    """Raise on every process an `InputError` that one of them meets, so that none is left waiting."""
    try:
        yield
    except InputError as error:
        gather_object([str(error)])
        raise
    for message in gather_object([]):
        raise InputError(message)


def is_writable(folder: Path) -> bool:
    existing = _nearest_existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK)


def require_writable(folder: Path, setting: str) -> None:
    if not is_writable(folder):
        raise InputError(
            f"{folder}: cannot write there, as {_nearest_existing(folder)} is not a writable folder. Change {setting}."
        )


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
