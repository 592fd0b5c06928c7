"""A place for the old model's scores when the reference cache is read-only."""

import atexit
import shutil
import tempfile
from pathlib import Path

from accelerate.utils import gather_object

from ..config import RetentionConfig
from .lock import is_writable


def scratch_for_read_only_cache(args: RetentionConfig) -> Path | None:
    """Return a temporary folder for new scores if the cache is read-only, else `None`. Every process calls this."""
    folder = None
    if args.local_process_index == 0 and not is_writable(args.cache_folder):
        folder = Path(tempfile.mkdtemp(prefix="retention-trainer-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # One process on each machine writes, and the others there read its files.
    return gather_object([folder])[args.process_index - args.local_process_index]
