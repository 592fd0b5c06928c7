"""A place for the old model's scores when the reference cache is read-only."""

import atexit
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate.utils import gather_object

from ..config import RetentionConfig
from .lock import is_writable


@contextmanager
def shared_temporary_folder(args: RetentionConfig) -> Iterator[Path]:
    """Yield a folder that one process on each machine makes, and the others there read. Every process calls this."""
    with tempfile.TemporaryDirectory(prefix="retention-trainer-") as own:
        yield Path(gather_object([own])[args.process_index - args.local_process_index])


def scratch_for_read_only_cache(args: RetentionConfig) -> Path | None:
    """Return a folder that lasts until the process ends if the cache is read-only, and otherwise `None`."""
    if all(gather_object([is_writable(args.cache_folder)])):
        return None
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(shared_temporary_folder(args))
