"""Loading models, adapters and processors."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from peft.utils import load_peft_weights
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from ..errors import InputError, ignoring, is_out_of_memory, require_format
from .adapter_base import BASE_NAME, choose_base, origin_of, record_base, recorded_base
from .names import ModelName, for_any_model
from .names import locate_model as locate_model
from .saved_weights import (
    ADAPTER_WEIGHTS,
    MODEL_WEIGHTS,
    key_mapping,
    keys_in,
    last_checkpoint,
    progress_of,
    run_of,
    unwrapped_keys,
    weights_in,
)
from .weights import is_offloaded, place_adapter

#: Beside a classifier's adapter: the names of its head's classes.
CLASSES_NAME = "classes.json"
_ADAPTER_HEAD = "AdapterForClassification"
_HEADS_WITH_CLASSES = ("Classification", "ForObjectDetection")
_LACKS = "its folder has no {}, so copy that in"
NO_PROCESSOR = _LACKS.format("tokenizer or processor")
_WRAPPED = "its weights' names have a wrapper's prefix, such as _orig_mod. or module., so save the unwrapped model"
# What peft puts between an embedding's name and its saved weight.
_EMBEDDING_WRAPPERS = ("", "base_layer.", "token_adapter.base_layer.")
# How an adapter's weights begin on a text-only class. A multimodal class has its language model one level deeper.
_TEXT_ONLY_KEYS = ("base_model.model.model.layers.", "base_model.model.model.embed_tokens.")
# Part of the warning that torch gives when it skips loading a weight that is on the meta device.
_NO_STORAGE = "to a meta parameter"


class ModelSource:
    """A model or adapter by name or path. The constructor loads no weights.

    Args:
        name: A folder or `org/name:subfolder@revision`. A run's folder with no final model gives its last checkpoint.
        init_kwargs: Arguments of `from_pretrained`. A revision or a subfolder among them is that of `name` alone.
        moved_base: The old model. It stands in for an adapter's base that is gone, and for a config that is missing.

    Attributes:
        base: The name of the model, or of the one under the adapter.
        base_config: Its config.
        config: The same, with an adapter's own classes.
        notes: What was loaded in place of what, for the first lines of a report.
        mending: The help that reading it took and that `from_pretrained` does not give, if any, with the fix.
    """

    #: The only files in which a report names its differences from the old model, or `None` for all of them.
    compared_files: tuple[str, ...] | None = None

    def __init__(self, name: str, init_kwargs: dict[str, Any] | None = None, moved_base: str | None = None) -> None:
        self._own, self.init_kwargs = ModelName.of(name, init_kwargs), for_any_model(init_kwargs)
        self.notes: list[str] = []
        self.mending: str | None = None
        self.has_given_dtype = bool(self.init_kwargs.keys() & {"dtype", "torch_dtype"})
        self.load_in(keeps_dtype=False)
        if self._own.is_local and not Path(self._own.path).is_dir():
            raise InputError(f"{self._own}: no such folder. Give a model's folder, or its id on the hub.")
        if self._own.is_local and (checkpoint := last_checkpoint(Path(self._own.path))):
            unfinished = f", {progress}" if (progress := progress_of(checkpoint)) else ""
            self.notes.append(f"{self._own} has no final model, so its {checkpoint.name} was loaded{unfinished}.")
            self._own = ModelName(str(checkpoint))
        self.name = str(self._own)
        run = run_of(Path(self.name)) if self._own.is_local else None
        #: Where its own files may be. Some trainers save a tokenizer or a config once, beside the checkpoints.
        self._homes = [self._own, *([ModelName(str(run))] if run else [])]
        with self.reading("the model's config"):
            self._read_configs(moved_base)
            is_head = any(head in "".join(self.config.architectures or ()) for head in _HEADS_WITH_CLASSES)
            if is_head and set(self.config.id2label) != set(range(self.config.num_labels)):
                raise ValueError("the keys of id2label are not the numbers from 0 on")

    def load_in(self, keeps_dtype: bool) -> None:
        """Have the weights load in the type that they are stored in, or in float32, unless a `dtype` was given."""
        if not self.has_given_dtype:
            self.init_kwargs = self.init_kwargs | {"dtype": "auto" if keeps_dtype else torch.float32}

    def _old_model(self, name: str | None) -> "ModelSource | None":
        """Return the old model, unless its folder is gone, as it may be by a run's later stages."""
        is_there = name and (not ModelName.of(name).is_local or Path(name).is_dir())
        return ModelSource(name, self.init_kwargs) if name and is_there else None

    def _read_configs(self, moved_base: str | None) -> None:
        weights = weights_in(Path(self.name)) if self._own.is_local else None
        is_bare_adapter = weights is not None and weights.name in ADAPTER_WEIGHTS
        adapter_file = self._find([ADAPTER_CONFIG_NAME], self._homes if is_bare_adapter else [self._own])
        self.is_adapter = adapter_file is not None
        self._base = self._configured = self._own
        if adapter_file is not None:
            old = self._old_model(moved_base)
            self.adapter_config = PeftConfig.from_pretrained(str(adapter_file.parent))
            recorded = recorded_base(self.adapter_config, self._find([BASE_NAME], self._homes))
            self._base, note = choose_base(self.name, recorded, old._base if old else None, self.init_kwargs)
            self._configured = old._configured if old and self._base == old._base else self._base
            self.notes += [note] if note else []
            self._has_plain_base = self._base == recorded and self._base == ModelName(self._base.path)
            if adapter_file != self._find([ADAPTER_CONFIG_NAME], [self._own]):
                self.mending = _LACKS.format(ADAPTER_CONFIG_NAME)
        elif is_bare_adapter:
            raise InputError(f"{self.name}: it has an adapter's weights, and no {ADAPTER_CONFIG_NAME}. Copy that in.")
        elif weights and not self._find([CONFIG_NAME], [self._own]):
            lenders = [*self._homes, *([old._configured] if (old := self._old_model(moved_base)) else [])]
            if (lender := next((one for one in lenders if self._find([CONFIG_NAME], [one])), None)) is None:
                raise InputError(
                    f"{self.name}: it has weights, and no {CONFIG_NAME}. Copy in the one that it was trained with."
                )
            self._configured, self.mending = lender, _LACKS.format(CONFIG_NAME)
            self.notes.append(f"{self.name} has no {CONFIG_NAME}, so that of {lender} was used.")
        self.base = str(self._base)
        self.config = AutoConfig.from_pretrained(self._configured.path, **self._file_kwargs(self._configured))
        self.base_config = self.config
        if not self.config.architectures and self.config.id2label == {0: "LABEL_0", 1: "LABEL_1"}:
            # Every config has these two default labels, so they are no sign of a head.
            self.config.architectures = [self.config.model_type]
        if self.is_adapter and (file := self._find([CLASSES_NAME], self._homes)):
            saved = json.loads(file.read_text(encoding="utf-8"))
            require_format(saved.get("format_version"), 1, str(file))
            self.config = deepcopy(self.config)
            self.config.id2label = dict(enumerate(saved["classes"]))
            self.config.problem_type = saved.get("problem_type", self.config.problem_type)
            self.config.architectures = [*(self.config.architectures or ()), _ADAPTER_HEAD]

    def _find(self, names: Iterable[str], owners: Iterable[ModelName]) -> Path | None:
        files = (owner.file(name, self.init_kwargs) for owner in owners for name in names)
        return next(filter(None, files), None)

    def _file_kwargs(self, owner: ModelName) -> dict[str, Any]:
        trusted = self.init_kwargs.get("trust_remote_code", False)
        return owner.hub_kwargs(self.init_kwargs) | {"trust_remote_code": trusted}

    def processor(self, processor_class: Any, **settings: Any) -> Any:
        """Return the tokenizer or processor of the model, of its run, or of the model under the adapter."""
        with self.reading("the tokenizer or processor"), _needing_torchvision(self.name):
            owners = [*self._homes, *([self._base] if self.is_adapter else [])]
            owner = next(filter(self._has_processor, owners), None)
            if owner not in (None, self._own, self._base):
                self.mending = NO_PROCESSOR
            if owner is None:
                return None
            return processor_class.from_pretrained(owner.path, **self._file_kwargs(owner) | settings)

    @contextmanager
    def as_stock(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and the arguments with which `from_pretrained` loads it from its own files.

        PEFT's loader takes any base, and `from_pretrained` only one by its plain name. So an adapter whose base has
        moved, or has a revision or a subfolder, is loaded from a copy that names the base's folder.
        """
        config = self._find([ADAPTER_CONFIG_NAME], [self._own]) if self.is_adapter else None
        if config is None or self._has_plain_base or self._find([CONFIG_NAME], [self._own]):
            yield self._own.path, self.init_kwargs | self._own.hub_kwargs(None)
            return
        base = self._find([CONFIG_NAME], [self._configured])
        with tempfile.TemporaryDirectory() as folder:
            others = shutil.ignore_patterns("checkpoint-*", "stage-*", "_retention_*", "*.pt")
            shutil.copytree(config.parent, folder, ignore=others, copy_function=shutil.copyfile, dirs_exist_ok=True)
            moved = {"base_model_name_or_path": str(base.parent.absolute()) if base else self.base, "revision": None}
            Path(folder, config.name).write_text(json.dumps(json.loads(config.read_bytes()) | moved), encoding="utf-8")
            yield folder, dict(self.init_kwargs)

    def second_model(self) -> str | None:
        """Return what to say of an adapter's folder that also has a whole model, which `from_pretrained` loads."""
        if not (self.is_adapter and self._find([CONFIG_NAME], [self._own]) and self._find(MODEL_WEIGHTS, [self._own])):
            return None
        return "its folder has both an adapter and a whole model, so move out the one that is not meant"

    def _has_processor(self, owner: ModelName) -> bool:
        if owner.is_local:
            return _has_processor(owner.path)
        # An adapter has a tokenizer only if someone saved one with it.
        return owner == self._base or self._find(["tokenizer_config.json"], [owner]) is not None

    def file(self, name: str) -> Path | None:
        """Return a file that is stored with the model, or else with the one whose config it has."""
        with self.reading(name):
            return self._find([name], dict.fromkeys([self._own, self._base, self._configured]))

    def generation_config(self) -> GenerationConfig:
        """Return the config that stock `generate` reads. For an adapter that is its base's, as PEFT reads no other."""
        with self.reading("the generation config"):
            file = self._find([GENERATION_CONFIG_NAME], dict.fromkeys([self._base, self._configured]))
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
            with self.reading("the adapter"):
                keys = keys_in(self._adapter_file())
                plain = unwrapped_keys(keys, torch.nn.Module)
                if any(plain.get(key, key).startswith(_TEXT_ONLY_KEYS) for key in keys):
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
        """Load the model as a class that adds a head. Also return the names of the weights drawn at random."""
        with self.reading("the weights"):
            arguments = self.init_kwargs | self._base.hub_kwargs(None) | settings | {"output_loading_info": True}
            if self._configured != self._base:
                arguments = self._with_borrowed_config(arguments)
            if mapping := self._key_mapping(model_class):
                arguments["key_mapping"] = mapping | (self.init_kwargs.get("key_mapping") or {})
            model, found = model_class.from_pretrained(self._base.path, **arguments)
        self.mending = _WRAPPED if mapping else self.mending
        if mapping:  # `save_pretrained` undoes each of these, and would put the wrappers' names back.
            conversions = model._weight_conversions
            model._weight_conversions = [one for one in conversions if one.source_patterns[0] not in mapping]
        model.loaded_from = self._base
        if len(missing := found["missing_keys"]) > len(model.state_dict()) / 2:
            raise self._lacks(model, missing)
        if is_offloaded(model) and model.device.type == "meta":
            raise InputError(
                f"{self.name}: device_map offloads the first layer, so there is no device to put the inputs on. Give "
                "that layer a device, or raise max_memory."
            )
        return model, missing

    def _with_borrowed_config(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `from_pretrained` for weights that have no config beside them."""
        config = deepcopy(self.base_config)
        # `from_pretrained` applies no settings to a config that it is given.
        settings = {key: value for key, value in arguments.items() if key in config.to_dict() and key != "dtype"}
        config.update(settings)
        others = {key: value for key, value in arguments.items() if key not in settings}
        return others | {"config": config, "generation_config": self.generation_config()}

    def _key_mapping(self, model_class: Any) -> dict[str, str]:
        """Return the renamings that take the names of torch's wrappers out of the checkpoint's keys."""
        names_other_files = self.init_kwargs.keys() & {"variant", "gguf_file"}
        file = None if names_other_files else self._find(MODEL_WEIGHTS, [self._base])
        return key_mapping(unwrapped_keys(keys_in(file), lambda: self.skeleton(model_class))) if file else {}

    def _lacks(self, model: Any, missing: Collection[str]) -> InputError:
        return InputError(
            f"{self.base}: the checkpoint lacks weights of {type(model).__name__}, which would be left random: "
            f"{_some(missing)}. Check that config.json belongs with these weights, and that they were saved whole."
        )

    def with_adapter(self, model: Any) -> Any:
        if not self.is_adapter:
            return model
        kind = type(model).__name__
        with self.reading("the adapter"), self._plain_adapter(model) as folder:
            self._fit_vocabulary(model, folder)
            model, found = self._load_adapter(model, folder)
        # PEFT saves an embedding that was resized a second time, under the names of its wrapper's parts.
        copies = {name for name, _ in model.named_modules() if name.endswith((".modules_to_save", ".token_adapter"))}
        unused = [key for key in found.unexpected_keys if key.rpartition(".")[0] not in copies]
        faults = {"it lacks": found.missing_keys, "the model has no place for": unused}
        if causes := [f"{cause} {_some(keys)}" for cause, keys in faults.items() if keys]:
            raise InputError(
                f"{self.name}: the adapter does not fit {kind} from {self.base}: {', and '.join(causes)}. Check "
                "base_model_name_or_path and target_modules in adapter_config.json, and the objective."
            )
        record_base(model)
        return model

    def _adapter_file(self) -> Path:
        if (file := self._find(ADAPTER_WEIGHTS, [self._own])) is None:
            raise InputError(f"{self.name}: the adapter has no {ADAPTER_WEIGHTS[0]}. Check that it was saved whole.")
        return file

    @contextmanager
    def _plain_adapter(self, base: Any) -> Iterator[str]:
        """Yield a local folder with the adapter's weights, under names with no wrapper's in them."""
        file = self._adapter_file()
        if not (plain := unwrapped_keys(keys_in(file), lambda: base)):
            yield str(file.parent)
            return
        self.mending = _WRAPPED
        with tempfile.TemporaryDirectory() as folder:  # PEFT's `key_mapping` cannot change how a key begins.
            saved = load_peft_weights(str(file.parent), "cpu")
            weights = {plain.get(key, key): value.contiguous().clone() for key, value in saved.items()}
            save_file(weights, Path(folder, ADAPTER_WEIGHTS[0]))
            yield folder

    def _load_adapter(self, base: Any, folder: str) -> tuple[PeftModel, Any]:
        """Return the model with its adapter, and the keys that did not load, which only `load_adapter` tells."""
        settings = {"is_trainable": True, "key_mapping": getattr(base, "_checkpoint_conversion_mapping", None)}
        settings["torch_device"] = "cpu"  # Otherwise every process reads the file onto the first GPU.
        with warnings.catch_warnings(), ExitStack() as stack:
            warnings.filterwarnings("ignore", f".*((missing|unexpected) adapter keys|{_NO_STORAGE})")
            # Hide the `device_map`, or PEFT dispatches the model again by one of its own.
            if offloaded := is_offloaded(base):
                stack.callback(setattr, base, "hf_device_map", vars(base).pop("hf_device_map"))
            model = PeftModel.from_pretrained(base, folder, config=deepcopy(self.adapter_config), **settings)
            if offloaded:
                place_adapter(model)
                warnings.filterwarnings("error", f".*{_NO_STORAGE}")
            try:
                return model, model.load_adapter(folder, "default", **settings)
            except UserWarning as error:
                raise InputError(
                    f"{self.name}: the adapter replaces a layer that device_map offloads. Give that layer a device."
                ) from error

    def _fit_vocabulary(self, model: Any, folder: str) -> None:
        """Give the base the embedding rows that it had when the adapter, perhaps with added tokens, was trained."""
        if not hasattr(model.config.get_text_config(), "vocab_size"):
            return
        embedding = None
        with ignoring(NotImplementedError):  # CLIP has one for each encoder.
            embedding = model.get_input_embeddings()
        if not isinstance(embedding, torch.nn.Embedding):
            return
        names = [name for name, layer in model.named_modules(remove_duplicate=False) if layer is embedding]
        keys = [f"base_model.model.{name}.{inner}weight" for name in names for inner in _EMBEDDING_WRAPPERS]
        saved = load_peft_weights(folder, device="cpu")
        size = next((len(saved[key]) for key in keys if key in saved), None)
        if size is None and self._find(["tokenizer_config.json"], self._homes):
            size = max(len(self.processor(AutoTokenizer)), embedding.num_embeddings)
        if size not in (None, embedding.num_embeddings):
            with torch.random.fork_rng(devices=[]):  # Rows that the adapter lacks must be the same at every load.
                torch.default_generator.manual_seed(0)
                model.resize_token_embeddings(size)

    def skeleton(self, model_class: Any) -> Any:
        """Return the model on the meta device: its layers, with no weights."""
        with self.reading("the model's layers"), torch.device("meta"):
            if not hasattr(model_class, "from_config"):
                return model_class(deepcopy(self.config))
            trusted = self.init_kwargs.get("trust_remote_code", False)
            return model_class.from_config(deepcopy(self.config), trust_remote_code=trusted)

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Raise whatever goes wrong in a block as an `InputError` about `what` of this model."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, InputError) or not may_come_from_a_file(error):
                raise
            raise InputError(
                f"{self.name}: cannot load {what} ({error}). Check the model's name or folder, and model_init_kwargs."
            ) from error


def may_come_from_a_file(error: BaseException) -> bool:
    """Whether a model's files could have caused an error. Tokenizers raises a bare `Exception`, or panics."""
    is_fault = isinstance(error, Exception) or type(error).__name__ == "PanicException"
    return is_fault and not is_out_of_memory(error)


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
    origin = origin_of(model, init_kwargs)
    with ignoring(OSError, ValueError):  # The hub no longer has it.
        paths = {name: origin.file(name, init_kwargs) for name in names if origin.path}
        return {name: path.read_bytes() for name, path in paths.items() if path}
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
    name = (origin := origin_of(model)).path
    if not name or (Path(name).is_dir() and not _has_processor(name)):
        return None
    with _needing_torchvision(name):
        return processor_class.from_pretrained(name, **origin.hub_kwargs(None) | settings)


def _has_processor(folder: str) -> bool:
    return any(Path(folder).glob("tokenizer*")) or any(Path(folder).glob("*processor_config.json"))


def is_quantized(model: Any) -> bool:
    """Whether a model, or what a `ModelSource` will load, has quantized weights."""
    asked = model.init_kwargs.get("quantization_config") if isinstance(model, ModelSource) else None
    return bool(asked or getattr(config_of(model), "quantization_config", None))
