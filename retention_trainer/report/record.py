"""The report's last part: the models, the data, the settings, the versions and the date."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from .results import REPORT_NAME, WEIGHT_FILES, DataRecord, ModelRecord, Provenance
from .tables import clipped, count, listed

TITLE = "What was judged"
HASH_DIGITS = 16
MOST_SOURCES, MOST_SETTINGS = 20, 40
_INHERITED = "A task of an earlier stage is compared with the model of that time, which that stage's report names."
#: A path that begins at a root, a drive, a home folder or `./`.
_ROOTED_PATH = re.compile(r"""(?<![^\s"'(=])(?:[A-Za-z]:[\\/]|\\\\|(?:~|\.\.?)?/)[^\s"',;»]+""")
#: Settings whose value may be a relative path, even if it is one word.
_PLACES = re.compile(r"(dir|folder|path|file|deepspeed)$")


def points(provenance: Provenance, is_public: bool = False) -> dict[str, list[str]]:
    """Return a few lines under each heading. If they are public, a local file or folder has only its last name."""
    data = [_data(one, is_public) for one in provenance.data[:MOST_SOURCES]]
    if rest := provenance.data[MOST_SOURCES:]:
        data.append(f"And {count(len(rest), 'more source')}. {REPORT_NAME} has all.")
    settings = [
        f"{name}={clipped(str(value))}"
        for name, value in provenance.settings.items()
        if not is_public or _may_be_published(name, value)
    ]
    old = [_model(provenance.old, is_public)]
    if any(one.is_inherited for one in provenance.data):
        old = [_INHERITED] if provenance.old == provenance.new else [*old, _INHERITED]
    return {
        "Old model": old,
        **({"Tuned model": [_model(provenance.tuned, is_public)]} if provenance.tuned else {}),
        "New model": [_model(provenance.new, is_public)],
        "Data": data,
        "Settings": [listed(settings, MOST_SETTINGS)],
        "Versions": [", ".join(f"{name} {version}" for name, version in provenance.versions.items())],
        "Date": [provenance.date.replace("T", " ").replace("+00:00", " UTC")],
    }


def without_paths(text: str, provenance: Provenance | None) -> str:
    """Cut each local path in a text down to its last name."""
    named = [provenance.old, provenance.tuned, provenance.new] if provenance else []
    models = [one for model in named if model for one in (model, model.base)]
    known = [model.name for model in models if model and model.is_local]  # These may be relative, or have spaces.
    for name in sorted(known, key=len, reverse=True):
        for path in (name, str(PureWindowsPath(name).parent).replace("\\", "/")):  # A checkpoint's run is named too.
            if "/" in path.strip("/") or "\\" in path:
                text = text.replace(path, _last_name(path))
    return _ROOTED_PATH.sub(lambda match: _last_name(match[0]), text)


def _last_name(path: str) -> str:
    return PureWindowsPath(path).name or "."  # It splits at both kinds of slash.


def _may_be_published(name: str, value: Any) -> bool:
    """Whether a setting is a number or a plain word, and so neither a path nor a user's own text."""
    if isinstance(value, list):
        return all(_may_be_published(name, one) for one in value)
    return not isinstance(value, str) or bool(re.fullmatch(r"(torch\.)?[\w@-]+", value) and not _PLACES.search(name))


def _model(model: ModelRecord, is_public: bool) -> str:
    line = _last_name(model.name) if is_public and model.is_local else model.name
    weights = {name: digest for name, digest in model.files.items() if name.lower().endswith(WEIGHT_FILES)}
    if weights:
        line += f" (SHA-256 of its weights {_short(weights)}, of all its files {_short(model.files)})"
    elif model.fingerprint:
        line += f" (read in memory, fingerprint {model.fingerprint[:HASH_DIGITS]})"
    return f"{line}, an adapter on {_model(model.base, is_public)}" if model.base else line


def _short(files: Mapping[str, str]) -> str:
    """Return the start of a file's hash or, for several files, of the hash of what `sha256sum` prints for them."""
    listing = "".join(f"{digest}  {name}\n" for name, digest in sorted(files.items()))
    digest = min(files.values()) if len(files) == 1 else hashlib.sha256(listing.encode()).hexdigest()
    return digest[:HASH_DIGITS]


def _data(data: DataRecord, is_public: bool) -> str:
    names = [_last_name(name) if is_public and data.is_local else name for name in data.source]
    source = listed(names, 3) or ("rows of an earlier stage" if data.is_inherited else "rows in memory")
    if data.hash is None:
        return f"{data.name}: {source} (not counted)"
    counts = ", ".join(f"{rows:,} {role.replace('_', '-')}" for role, rows in data.rows.items())
    return f"{data.name}: {source} ({counts} rows; hash {data.hash[:HASH_DIGITS]})"
