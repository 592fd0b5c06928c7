"""What differs between the files that two models ship with. It is for the reader, and has no part in a verdict."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

#: Keys that tell how a file was saved or last used, and classes, which a report has a table of.
_NOT_SHOWN = {
    *("transformers_version", "use_cache", "is_local", "local_files_only", "truncation", "padding"),
    *("architectures", "id2label", "label2id"),
}
#: A value with more entries than this, such as a vocabulary, is named as a whole.
_MOST_ENTRIES = 200
_VALUE_CHARACTERS = 60


def processor_files(processor: Any) -> dict[str, Any]:
    """Return the JSON files and templates of a tokenizer or processor, as this version of Transformers saves them."""
    if not hasattr(processor, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".json", ".jinja"))
        texts = {path.name: path.read_text(encoding="utf-8") for path in paths}
    return {name: json.loads(text) if name.endswith(".json") else text for name, text in texts.items()}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Name each change between two models' files, which are given by name."""
    return [
        f"{name}: {'.'.join(keys)} {change}" if keys else f"{name}: {change}"
        for name in old | new
        for keys, change in _changes(old.get(name), new.get(name), ())
    ]


def _changes(old: Any, new: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if keys[-1:] == ("pad_token_id",) and old is None:  # `Trainer` fills it in, from the tokenizer.
        return
    if old == new or (old in (None, [], {}) and new in (None, [], {})):
        return
    if isinstance(old, dict) and isinstance(new, dict) and len(old | new) <= _MOST_ENTRIES:
        for key in old | new:
            if key not in _NOT_SHOWN and not str(key).startswith("_"):
                yield from _changes(old.get(key), new.get(key), (*keys, str(key)))
    elif keys and max(len(str(old)), len(str(new))) <= _VALUE_CHARACTERS:
        yield keys, "from {} to {}".format(*("unset" if one in (None, []) else one for one in (old, new)))
    else:
        yield keys, "added" if old is None else "removed" if new is None else "changed"
