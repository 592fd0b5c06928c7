"""The `cache` command: what the reference cache holds, and clearing it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from tqdm import tqdm

from ..checkpoint.lock import require_writable
from ..checkpoint.record import delete_under
from ..reference.cache import ScoredRows
from ..report.tables import count
from ..text import printable

_HASH = "[0-9a-f]{16}"
#: What runs write in the cache, by a pattern of its paths. The folder may hold the user's own files too.
_KINDS = {
    rf"(scores-{_HASH}|v1)-{_HASH}": "scored rows",
    rf"answers/v1-{_HASH}": "the old models' answers",
    rf"benchmarks/v1-{_HASH}": "results on benchmarks",
    rf"targets/v1-{_HASH}(/[\w-]+)?": "encoded rows of large targets",
}
_SUFFIX = r"\.(arrow|json|lock|[0-9a-f]{32}\.partial)"


def show_cache(folder: Path, clear: bool) -> None:
    """Print a line for each old model's rows and for each other kind of file. With `clear`, delete them."""
    files = defaultdict(list)
    for path, kind in _own_files(folder):
        files[kind].append(path)
    lines, total = [], 0
    for kind, paths in sorted(files.items()):
        total += (size := sum(path.stat().st_size for path in paths))
        written = date.fromtimestamp(max(path.stat().st_mtime for path in paths))
        lines.append(f"  {_size(size):>8}  last written {written}  {kind}")
    print(printable("\n".join([f"{folder} holds {_size(total) if files else 'nothing'}.", *lines])))
    if not files:
        return
    if not clear:
        print("These files contain your rows. Add --clear to delete them; a run computes again what it needs.")
        return
    require_writable(folder, "reference_cache_dir")
    paths = [path for own in files.values() for path in own]
    for path in paths:
        delete_under(folder, path)
    print(f"Deleted {count(len(paths), 'file')}.")


def _own_files(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in (path for pattern in ("*", "*/*", "targets/*/*") for path in folder.glob(pattern) if path.is_file()):
        for pattern, kind in _KINDS.items():
            if re.fullmatch(pattern + _SUFFIX, path.relative_to(folder).as_posix()):
                rows = ScoredRows.find(path) if path.parent == folder else None
                yield path, f"{kind} of {name}" if rows and (name := rows.metadata.get("model")) else kind


def _size(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
