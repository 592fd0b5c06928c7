"""What sentence-transformers stores beside a model: its pooling, any later layers, and its longest input."""

import json
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import InputError
from .loading import ModelSource, files_of

MODULES_NAME, INPUT_SETTINGS_NAME = "modules.json", "sentence_bert_config.json"
MODEL_SETTINGS_NAME = "config_sentence_transformers.json"
_IN_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


def is_sentence_transformer(model: Any) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def stored_files(model: Any, init_kwargs: dict[str, Any] | None) -> dict[str, bytes]:
    """Return those files of a `ModelSource`, or of where a model was loaded from, by their paths."""

    def read(names: list[str]) -> dict[str, bytes]:
        if isinstance(model, ModelSource):
            return {name: file.read_bytes() for name in names if (file := model.file(name))}
        return files_of(model, names, init_kwargs) if getattr(model, "name_or_path", None) else {}

    if is_sentence_transformer(model) or not (files := read([MODULES_NAME])):
        return {}
    folders = [PurePosixPath(module["path"]) for module in json.loads(files[MODULES_NAME])]
    if folders[0].parts or any(len(folder.parts) != 1 or folder.name in ("", "..") for folder in folders[1:]):
        raise InputError(
            f"{MODULES_NAME}: its layout is not the usual one. Save the model again with sentence-transformers."
        )
    inner = [f"{folder}/{name}" for folder in folders[1:] for name in _IN_A_MODULE]
    return files | read([INPUT_SETTINGS_NAME, MODEL_SETTINGS_NAME, *inner])


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def settings_in(files: dict[str, bytes]) -> dict[str, Any]:
    return json.loads(files.get(INPUT_SETTINGS_NAME, "{}")) | json.loads(files.get(MODEL_SETTINGS_NAME, "{}"))


def later_modules(files: dict[str, bytes], width: int) -> list[Any]:
    """Return the modules that follow the backbone. With no files, sentence-transformers takes the mean."""
    from sentence_transformers.sentence_transformer import modules

    if not files:
        return [modules.Pooling(width)]
    loaded = []
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        for module in json.loads(files[MODULES_NAME])[1:]:
            library, *_, name = module["type"].split(".")
            if library != "sentence_transformers" or name not in ("Pooling", "Dense", "Normalize"):
                raise InputError(
                    f"its module {module['type']} is not supported. Use SentenceTransformerTrainer's mixin."
                )
            loaded.append(getattr(modules, name).load(folder, subfolder=module["path"]).requires_grad_(False))
    return loaded
