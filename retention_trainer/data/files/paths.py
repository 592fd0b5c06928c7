"""The files under a folder, and the one that a row's path means, on whatever machine that was written."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from ...errors import InputError

#: Hidden files, and what archivers leave.
_STRAY = (".", "__MACOSX", "@eaDir")
#: What Label Studio puts before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's own files and its folders, in order."""
    try:
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if not entry.name.startswith(_STRAY))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give a folder that can be read.") from error
    files = [folder / name for name, is_folder in found if not is_folder]
    return files, [folder / name for name, is_folder in found if is_folder]


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back to a folder that is being read.
        return
    files, folders = listing(folder)
    yield from files
    for inner in folders:
        yield from files_under(inner, (*above, real))


def exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path's raises on a name that is too long)


def place_of(path: Path) -> str:
    return str(path).encode(errors="replace").decode()  # The report must be able to write it.


def tails(folder: Path, name: str) -> list[Path]:
    """Return `name` under `folder`: whole, then without its first part, and so on."""
    parts = [part for part in re.split(r"[\\/]", name) if part]
    return [folder.joinpath(*parts[start:]) for start in range(len(parts))]


def listed_path(folder: Path, name: str | os.PathLike[str]) -> Path:
    """Return the file that a row in `folder` names. Of another machine's absolute path, only the end has to fit."""
    if exists(path := folder / name):
        return path
    candidates = tails(folder, str(name))
    if not PureWindowsPath(name).anchor:  # In a repository, a path may also start from the folder of its card.
        top = next((one for one in folder.absolute().parents if exists(one / "README.md")), folder)
        candidates = candidates[:1] + tails(top, str(name))[:1]
    return next(filter(exists, candidates), path)


class FilesByName:
    """Finds the files that an annotation tool has listed under paths, and even names, of its own."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._without_prefix: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            self._by_name[name := _comparable(file.name)].append(file)
            self._without_prefix[_UPLOAD_PREFIX.sub("", name)].append(file)

    def find(self, listed: str) -> Path | None:
        """Return the file of that name. Of several, it is the one whose folders agree furthest with those listed."""
        for spelling in (listed, unquote(listed.rpartition("?d=")[2].partition("?")[0])):
            name, *folders = re.split(r"[\\/]", _comparable(spelling))[::-1]
            found = self._by_name.get(name) or self._by_name.get(_UPLOAD_PREFIX.sub("", name))
            if found := found or self._without_prefix.get(name):
                fits = {file: _shared_folders(file, folders) for file in found}
                most = max(fits.values())
                best, *others = (file for file in found if fits[file] == most)
                if others:
                    raise InputError(f'"{listed}" may be {best} or {others[0]}. List it with its folder.')
                return best
        return None


def _comparable(name: str) -> str:
    """Return a name with no letter case, which Windows and macOS ignore, and with its accents composed."""
    return unicodedata.normalize("NFC", name).casefold()


def _shared_folders(file: Path, innermost_first: list[str]) -> int:
    own = [_comparable(part) for part in file.parent.parts[::-1]]
    return len(os.path.commonprefix([own, innermost_first]))
