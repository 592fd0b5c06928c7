"""Loading models, adapters and processors."""

import json
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, find_adapter_config_file

from ..errors import InputError, require_format
from .weights import is_offloaded, place_adapter

#: Beside a classifier's adapter: the names of its head's classes.
CLASSES_NAME = "classes.json"
_ADAPTER_HEAD = "AdapterForClassification"
_HEADS_WITH_CLASSES = ("Classification", "ForObjectDetection")
_IF_PRESENT = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
# What peft puts between an embedding's name and its saved weight.
_EMBEDDING_WRAPPERS = ("", "base_layer.", "token_adapter.base_layer.")
# How an adapter's weights begin on a text-only class. A multimodal class has its language model one level deeper.
_TEXT_ONLY_KEYS = ("base_model.model.model.layers.", "base_model.model.model.embed_tokens.")
# Part of the warning that torch gives when it skips loading a weight that is on the meta device.
_NO_STORAGE = "to a meta parameter"
_HUB_KEYS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


class ModelSource:
    """A model or adapter by name or path. The constructor reads no weights.

    Args:
        moved_base: Where to find an adapter's base model, if the folder that the adapter records is gone.

    Attributes:
        base_config: The config of the model, or of the one under the adapter.
        config: The same, with an adapter's own classes.
    """

    def __init__(self, name: str, init_kwargs: dict[str, Any] | None = None, moved_base: str | None = None) -> None:
        self.name = self.base = name
        self.init_kwargs = dict(init_kwargs or {})
        if "torch_dtype" not in self.init_kwargs:
            self.init_kwargs.setdefault("dtype", torch.float32)
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise InputError(f"{name}: no such folder. Give a model's folder, or its id on the hub.")
        self._hub = hub = {key: self.init_kwargs[key] for key in _HUB_KEYS if key in self.init_kwargs}
        self._file_kwargs = hub | {"trust_remote_code": self.init_kwargs.get("trust_remote_code", False)}
        with self._loading("the model's config"):
            self.is_adapter = find_adapter_config_file(name, **hub) is not None
            if self.is_adapter:
                self.base = PeftConfig.from_pretrained(name, **hub).base_model_name_or_path
                if moved_base and Path(self.base).is_absolute() and not Path(self.base).exists():
                    self.base = ModelSource(moved_base, init_kwargs).base
            self.config = self.base_config = AutoConfig.from_pretrained(self.base, **self._file_kwargs)
            if not self.config.architectures and self.config.id2label == {0: "LABEL_0", 1: "LABEL_1"}:
                # Every config has these two default labels, so they are no sign of a head.
                self.config.architectures = [self.config.model_type]
            if self.is_adapter and (file := cached_file(name, CLASSES_NAME, **hub, **_IF_PRESENT)):
                saved = json.loads(Path(file).read_text(encoding="utf-8"))
                require_format(saved.get("format_version"), 1, file)
                self.config = deepcopy(self.config)
                self.config.id2label = dict(enumerate(saved["classes"]))
                self.config.problem_type = saved.get("problem_type", self.config.problem_type)
                self.config.architectures = [*(self.config.architectures or ()), _ADAPTER_HEAD]

    def processor(self, processor_class: Any, **settings: Any) -> Any:
        # An adapter has a tokenizer only if someone saved one with it.
        name = self.name if _has_processor(self.name) or self._adapter_has_tokenizer() else self.base
        if Path(name).is_dir() and not _has_processor(name):
            return None
        with self._loading("the tokenizer or processor"), _needing_torchvision(self.name):
            return processor_class.from_pretrained(name, **self._file_kwargs | settings)

    def file(self, name: str) -> Path | None:
        """Return a file that is stored with the model, or else with the one under the adapter."""
        files = (cached_file(owner, name, **self._file_kwargs, **_IF_PRESENT) for owner in (self.name, self.base))
        with self._loading(name):
            return next((Path(file) for file in files if file), None)

    def generation_config(self) -> GenerationConfig:
        with self._loading("the generation config"):
            file = self.file(GENERATION_CONFIG_NAME)
            return (
                GenerationConfig.from_pretrained(file.parent)
                if file
                else GenerationConfig.from_model_config(self.config)
            )

    def causal_class(self) -> Any:
        """Return the class that the checkpoint was saved as, or the text-only one that its adapter was trained on.

        `AutoModelForCausalLM` takes only the language model out of Qwen3.5 and its like, and renames its weights.
        """
        config = self.base_config
        saved_as, by_auto = (config.architectures or [""])[0], MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        if saved_as == by_auto or "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
            return AutoModelForCausalLM
        if by_auto and self.is_adapter:
            with self._loading("the adapter"):
                if any(key.startswith(_TEXT_ONLY_KEYS) for key in load_peft_weights(self.name, "cpu", **self._hub)):
                    return AutoModelForCausalLM
        own: Any = getattr(transformers, saved_as, None)
        if hasattr(own, "generate") and isinstance(config, own.config_class):
            return own
        return AutoModelForCausalLM if by_auto or not hasattr(config, "vision_config") else AutoModelForImageTextToText

    def load_base(self, model_class: Any) -> Any:
        """Load the model, or the one under the adapter. Every weight has to come from the checkpoint."""
        model, missing = self.load_backbone(model_class)
        if missing:
            raise self._lacks(model, missing)
        return model

    def load_backbone(self, model_class: Any, **settings: Any) -> tuple[Any, Collection[str]]:
        """Like `load_base`, for a class that adds a head. Also return the names of the weights drawn at random."""
        with self._loading("the weights", RuntimeError):  # Weights of another shape raise `RuntimeError`.
            model, found = model_class.from_pretrained(
                self.base, **self.init_kwargs | settings | {"output_loading_info": True}
            )
        if len(missing := found["missing_keys"]) > len(model.state_dict()) / 2:
            raise self._lacks(model, missing)
        if is_offloaded(model) and model.device.type == "meta":
            raise InputError(
                f"{self.name}: device_map offloads the first layer, so there is no device to put the inputs on. Give "
                "that layer a device, or raise max_memory."
            )
        return model, missing

    def _lacks(self, model: Any, missing: Collection[str]) -> InputError:
        return InputError(
            f"{self.base}: the checkpoint lacks weights of {type(model).__name__}, which would be left random: "
            f"{_some(missing)}. Check that config.json belongs with these weights, and that they were saved whole."
        )

    def with_adapter(self, model: Any) -> Any:
        if not self.is_adapter:
            return model
        kind = type(model).__name__
        # A weight of another shape raises `RuntimeError`, and a missing one of `modules_to_save` raises `KeyError`.
        with self._loading("the adapter", RuntimeError, KeyError):
            self._fit_vocabulary(model)
            model, found = self._load_adapter(model)
        # PEFT saves an embedding that was resized a second time, under the names of its wrapper's parts.
        copies = {name for name, _ in model.named_modules() if name.endswith((".modules_to_save", ".token_adapter"))}
        unused = [key for key in found.unexpected_keys if key.rpartition(".")[0] not in copies]
        faults = {"it lacks": found.missing_keys, "the model has no place for": unused}
        if causes := [f"{cause} {_some(keys)}" for cause, keys in faults.items() if keys]:
            raise InputError(
                f"{self.name}: the adapter does not fit {kind} from {self.base}: {', and '.join(causes)}. Check "
                "base_model_name_or_path and target_modules in adapter_config.json, and the objective."
            )
        model.active_peft_config.base_model_name_or_path = self.base
        return model

    def _load_adapter(self, base: Any) -> tuple[PeftModel, Any]:
        """Return the model with its adapter, and the keys that did not load, which only `load_adapter` tells."""
        settings = {"is_trainable": True, "key_mapping": getattr(base, "_checkpoint_conversion_mapping", None)}
        with warnings.catch_warnings(), ExitStack() as stack:
            warnings.filterwarnings("ignore", f".*((missing|unexpected) adapter keys|{_NO_STORAGE})")
            # Hide the `device_map`, or PEFT dispatches the model again by one of its own.
            if offloaded := is_offloaded(base):
                stack.callback(setattr, base, "hf_device_map", vars(base).pop("hf_device_map"))
            model = PeftModel.from_pretrained(base, self.name, **settings, **self._hub)
            if offloaded:
                place_adapter(model)
                warnings.filterwarnings("error", f".*{_NO_STORAGE}")
            try:
                return model, model.load_adapter(self.name, "default", **settings, **self._hub)
            except UserWarning as error:
                raise InputError(
                    f"{self.name}: the adapter replaces a layer that device_map offloads. Give that layer a device."
                ) from error

    def _adapter_has_tokenizer(self) -> bool:
        return self.is_adapter and bool(cached_file(self.name, "tokenizer_config.json", **self._hub, **_IF_PRESENT))

    def _fit_vocabulary(self, model: Any) -> None:
        """Give the base the embedding rows that it had when the adapter, perhaps with added tokens, was trained."""
        if not hasattr(model.config.get_text_config(), "vocab_size"):
            return
        try:
            embedding = model.get_input_embeddings()
        except NotImplementedError:  # CLIP has one for each encoder.
            return
        if not isinstance(embedding, torch.nn.Embedding):
            return
        names = [name for name, layer in model.named_modules(remove_duplicate=False) if layer is embedding]
        keys = [f"base_model.model.{name}.{inner}weight" for name in names for inner in _EMBEDDING_WRAPPERS]
        saved = load_peft_weights(self.name, device="cpu", **self._hub)
        size = next((len(saved[key]) for key in keys if key in saved), None)
        if size is None and self._adapter_has_tokenizer():
            size = max(len(self.processor(AutoTokenizer)), embedding.num_embeddings)
        if size not in (None, embedding.num_embeddings):
            with torch.random.fork_rng(devices=[]):  # Rows that the adapter lacks must be the same at every load.
                torch.default_generator.manual_seed(0)
                model.resize_token_embeddings(size)

    def skeleton(self, model_class: Any) -> Any:
        """Return the model on the meta device: its layers, with no weights."""
        with self._loading("the model's layers"), torch.device("meta"):
            if not hasattr(model_class, "from_config"):
                return model_class(deepcopy(self.config))
            trusted = self._file_kwargs["trust_remote_code"]
            return model_class.from_config(deepcopy(self.config), trust_remote_code=trusted)

    @contextmanager
    def _loading(self, what: str, *others: type[Exception]) -> Iterator[None]:
        kinds: tuple[type[Exception], ...] = (OSError, ValueError, TypeError, AttributeError, SafetensorError, *others)
        try:
            yield
        except kinds as error:
            if isinstance(error, InputError | torch.OutOfMemoryError):
                raise
            raise InputError(
                f"{self.name}: cannot load {what} ({error}). Check the model's name or folder, and model_init_kwargs."
            ) from error


def locate_model(name: str, folder: Path) -> str:
    """Return a hub id as it is, and a path from `folder` as an absolute one, which an adapter can record."""
    is_folder = name.startswith((".", "~", "/")) or name.count("/") > 1 or (folder / name).exists()
    return str((folder / os.path.expanduser(name)).resolve()) if is_folder else name  # noqa: PTH111 (Path's may raise)


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


@contextmanager
def _needing_torchvision(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
        raise InputError(
            f"{name}: its processor needs torchvision. Run pip install torchvision or, to train a vision-language "
            "model on text alone, set objective: causal_lm."
        ) from error


def pretrained(model: Any) -> Any:
    """Return the model inside an adapter's and DDP's wrappers."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def files_of(model: Any, names: Iterable[str], init_kwargs: dict[str, Any] | None) -> dict[str, bytes]:
    """Return those of the named files that are stored where a model was loaded from."""
    hub = {key: value for key, value in (init_kwargs or {}).items() if key in _HUB_KEYS}
    with suppress(OSError, ValueError):  # The model was made in memory, or its folder is gone.
        paths = {name: cached_file(model.name_or_path, name, **hub, **_IF_PRESENT) for name in names}
        return {name: Path(path).read_bytes() for name, path in paths.items() if path}
    return {}


def config_of(model: Any) -> Any:
    """Return the config of a model or a `ModelSource`. A classifier's gets its class in `architectures`."""
    config = getattr(model, "config", None)
    kind = type(model.get_base_model() if isinstance(model, PeftModel) else model).__name__
    if kind.endswith(_HEADS_WITH_CLASSES) and config is not None:
        config = deepcopy(config)
        config.architectures = [kind]
    return config


def class_names(config: Any) -> list[str]:
    """Return the classes of a model's trained head. A backbone has none, whatever its config says."""
    saved_as = getattr(config, "architectures", None)
    if config is None or (saved_as and not any(head in name for name in saved_as for head in _HEADS_WITH_CLASSES)):
        return []
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def processor_of(model: Any, processor_class: Any, **settings: Any) -> Any:
    """Return the tokenizer or processor stored with a model, or `None` if it has none."""
    if isinstance(model, ModelSource):
        return model.processor(processor_class, **settings)
    name = getattr(model, "name_or_path", None)
    if not name or (Path(name).is_dir() and not _has_processor(name)):
        return None
    with _needing_torchvision(name):
        return processor_class.from_pretrained(name, **settings)


def _has_processor(folder: str) -> bool:
    return any(Path(folder).glob("tokenizer*")) or any(Path(folder).glob("*processor_config.json"))


def is_quantized(model: Any) -> bool:
    """Whether a model, or what a `ModelSource` will load, has quantized weights."""
    asked = model.init_kwargs.get("quantization_config") if isinstance(model, ModelSource) else None
    return bool(asked or getattr(config_of(model), "quantization_config", None))
