"""A GGUF file as a model to judge, read by Transformers' own loaders."""

import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from ..errors import InputError, require_extra
from .generation import generation_settings
from .loading import ModelSource
from .names import ModelName


class GgufSource(ModelSource):
    """A GGUF file, with the config, tokenizer and chat template that it holds. `old` is the model to compare with."""

    # The format has no place for most settings of a config or a tokenizer, so their absence is no change.
    compared_files = ("chat_template.jinja", "generation_config.json")

    def __init__(self, path: str, old: ModelSource) -> None:
        require_extra("gguf", "gguf")
        if not Path(path).is_file():
            raise InputError(f"{path}: no such file. Give the path of a GGUF file on this machine.")
        self.name = self.base = path
        self._own = self._base = self._configured = ModelName(path)
        self._old, self._homes = old, []
        self.is_adapter, self.mending, self.has_given_dtype = False, None, old.has_given_dtype
        self.init_kwargs = {name: value for name, value in old.init_kwargs.items() if name != "quantization_config"}
        self.notes = [
            f"{path} was read by Transformers, with the old model's generation settings. llama.cpp's own kernels and "
            "tokenizer may differ: to include those, judge the running server."
        ]
        self._tokenizers: dict[str, Any] = {}
        self.config = self.base_config = self._read(AutoConfig, "the model's config")
        self.config.dtype = old.config.dtype  # Both models then compute in the same type.

    def _read(self, loader: Any, what: str, **arguments: Any) -> Any:
        # Given the file's own folder, Transformers would prefer a tokenizer there, and add an adapter from there.
        with self.reading(what), tempfile.TemporaryDirectory() as empty:
            return loader.from_pretrained(empty, gguf_file=self.name, **arguments)

    def load_in(self, keeps_dtype: bool) -> None:
        if not self.has_given_dtype:
            self.init_kwargs = self.init_kwargs | {"dtype": self.config.dtype if keeps_dtype else torch.float32}

    def processor(self, processor_class: Any, **settings: Any) -> Any:
        if (key := repr(settings)) not in self._tokenizers:  # Parsing a vocabulary takes seconds.
            self._tokenizers[key] = self._read(processor_class, "the tokenizer", **settings)
        return self._tokenizers[key]

    def generation_config(self) -> GenerationConfig:
        """Return the old model's config, since a file has none, with the file's stop token if that is another."""
        config = self._old.generation_config()
        stop = self.config.eos_token_id
        if stop not in generation_settings(config)["eos_token_id"]:
            config.eos_token_id = stop
        return config

    def load_base(self, model_class: Any) -> Any:
        arguments = self.init_kwargs | {"config": deepcopy(self.config), "output_loading_info": True}
        model, found = self._read(model_class, "the weights", **arguments)
        if found["missing_keys"]:
            raise self._lacks(model, found["missing_keys"])
        model.generation_config = self.generation_config()
        return model
