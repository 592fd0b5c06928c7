"""A model's name: a folder, or a hub id with its subfolder and revision, as in `org/name:subfolder@revision`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers.utils import cached_file

from ..errors import InputError

_HUB_ID = re.compile(r"(?P<path>\w[\w.-]+(?:/[\w.-]+)?)(?::(?P<subfolder>[^@\\]+))?(?:@(?P<revision>.+))?")
#: The arguments of `from_pretrained` that say which model is meant, and those that say how to reach any model.
_OF_ONE_MODEL, _ACCESS = ("subfolder", "revision"), ("token", "cache_dir", "local_files_only")
_IF_PRESENT = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


@dataclass(frozen=True)
class ModelName:
    """Where a model is. A folder has no revision, and its subfolder is part of `path`."""

    path: str
    subfolder: str | None = None
    revision: str | None = None

    @classmethod
    def of(cls, name: str, init_kwargs: dict[str, Any] | None = None) -> Self:
        """Read a name. What it leaves out is taken from `init_kwargs`."""
        match = None if _is_folder(name) else _HUB_ID.fullmatch(name)
        parts = match.groupdict() if match else {"path": name}
        subfolder, revision = (parts.get(key) or (init_kwargs or {}).get(key) or None for key in _OF_ONE_MODEL)
        if match is None or _is_folder(parts["path"]):
            folder = parts["path"] if not parts.get("revision") else name
            return cls(str(Path(folder, subfolder)) if subfolder else folder)
        return cls(parts["path"], subfolder and str(subfolder), revision and str(revision))

    def __str__(self) -> str:
        subfolder = f":{self.subfolder}" if self.subfolder else ""
        return self.path + subfolder + (f"@{self.revision}" if self.revision else "")

    @property
    def is_local(self) -> bool:
        return _is_folder(self.path) or not _HUB_ID.fullmatch(str(self))

    def hub_kwargs(self, init_kwargs: dict[str, Any] | None) -> dict[str, Any]:
        """Return the arguments with which `from_pretrained(self.path)` finds this model."""
        access = {key: value for key, value in (init_kwargs or {}).items() if key in _ACCESS}
        return access | {key: part for key in _OF_ONE_MODEL if (part := getattr(self, key))}

    def file(self, name: str, init_kwargs: dict[str, Any] | None) -> Path | None:
        """Return one of the model's files, which is downloaded if need be, or `None` if it has no such file."""
        if self.is_local:
            return path if (path := Path(self.path, name)).is_file() else None
        found = cached_file(self.path, name, **self.hub_kwargs(init_kwargs), **_IF_PRESENT)
        return Path(found) if found else None


def _is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112 (Path's raises on a name that is too long)


def for_any_model(init_kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Return `init_kwargs` without the revision and the subfolder, which belong to one model."""
    return {key: value for key, value in (init_kwargs or {}).items() if key not in _OF_ONE_MODEL}


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not _is_folder(name)


def locate_model(name: str, folder: Path) -> str:
    """Return a hub id as it is, and a path from `folder` as an absolute one, which an adapter can record."""
    if is_url(name):  # The message leaves it out, since it may hold a password.
        raise InputError("a URL can only be the --new of check, beside an --old that is a folder or a hub id.")
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's may raise)
    return str(path.resolve()) if not _HUB_ID.fullmatch(name) or path.exists() else name
