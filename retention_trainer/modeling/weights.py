"""Reading a loaded model's weights, sharded or not, and telling one model from another."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import xxhash
from accelerate.utils import fsdp2_canonicalize_names, has_offloaded_params, named_module_tensors
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from torch.distributed.tensor import DTensor, distribute_tensor

from ..errors import InputError

# Config entries that loading, saving or `Trainer` rewrite, and that change no output.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "problem_type", "transformers_version", "use_cache")
# For each layer, its own weights in the order in which it declared them.
_DECLARED: WeakKeyDictionary[torch.nn.Module, list[str]] = WeakKeyDictionary()
#: The trainable tokens that were added to an adapter here. Checkpoints record hashes that count the user's own.
ADDED_TOKENS: WeakSet[torch.nn.Module] = WeakSet()


def gather_param(weight: torch.Tensor) -> torch.Tensor:
    """Return a weight's values. If it is sharded, every process has to ask."""
    if isinstance(values := weight.detach(), DTensor):
        return values.full_tensor()
    if not hasattr(weight, "ds_id"):
        return values
    from deepspeed import zero

    with zero.GatheredParameters(weight):
        return weight.detach().clone()


def set_param(weight: torch.Tensor, values: torch.Tensor) -> None:
    """Overwrite a weight with all its `values`. If it is sharded, every process has to."""
    if hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping"):
        from deepspeed import utils, zero

        with zero.GatheredParameters(weight, modifier_rank=0):
            weight.detach().copy_(values)
        utils.safe_set_full_fp32_param(weight, values)  # DeepSpeed's next step starts from this copy.
    else:
        weight.detach().copy_(shaped_like(weight, values))


def shaped_like(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `values` with a weight's type, device and sharding."""
    if isinstance(own := weight.detach(), DTensor) and not isinstance(values, DTensor):
        return distribute_tensor(values.to(own.dtype), own.device_mesh, own.placements)
    return values.to(own.device, own.dtype)


def master_param(weight: torch.Tensor) -> torch.Tensor:
    """Return the values that the optimizer steps from. DeepSpeed keeps those apart, in float32."""
    if hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(weight)
    return gather_param(weight)


def own_rows(weight: torch.Tensor) -> torch.Tensor:
    """Return `master_param`, or under FSDP just this process's rows of it, which takes no collective."""
    return values.to_local() if isinstance(values := weight.detach(), DTensor) else master_param(weight)


def set_own_rows(weight: torch.Tensor, values: torch.Tensor) -> None:
    if isinstance(own := weight.detach(), DTensor):
        own.to_local().copy_(values)
    else:
        set_param(weight, values)


def _shape(weight: torch.Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def keep_trainable(model: Any) -> None:
    """Stop a forward pass from reordering a newly loaded model's weights, or repacking its 4-bit ones."""
    _keep_order(model)
    for layer in model.modules():
        # On some CPUs, bitsandbytes would repack 4-bit weights for inference at the first pass in eval mode.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def is_offloaded(model: Any) -> bool:
    """Whether a `device_map` has left weights on disk or on the CPU, from where each pass fetches them."""
    return any(map(has_offloaded_params, model.modules()))


def place_adapter(model: Any) -> None:
    """Initialise the LoRA weights of offloaded layers on their execution device. PEFT leaves them on `meta`."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and has_offloaded_params(base := layer.get_base_layer()):
            for name in layer.lora_A:
                for factor in (layer.lora_A[name], layer.lora_B[name]):
                    factor.to_empty(device=base._hf_hook.execution_device)
                layer.reset_lora_parameters(name, True)


def _keep_order(model: Any) -> None:
    """Put weights back in the order first seen. Each forward pass moves LoRA's `target_parameters` to the end."""
    for layer in model.modules():
        weights = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        declared = _DECLARED.setdefault(layer, list(weights))
        if list(weights) != declared and weights.keys() == set(declared):
            for name in declared:
                delattr(layer, name)
                layer.register_parameter(name, weights[name])


def _stored(model: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield `(tensor, values)` for the model's state. An offloaded tensor's values come from where it is stored."""
    offloaded = {
        id(tensor): (layer._hf_hook.weights_map, name)
        for layer in filter(has_offloaded_params, model.modules())
        for name, tensor in named_module_tensors(layer, recurse=layer._hf_hook.place_submodules)
        if tensor.is_meta
    }
    for tensor in model.state_dict(keep_vars=True).values():
        if id(tensor) in offloaded:
            store, name = offloaded[id(tensor)]
            yield tensor, store[name].to(tensor.dtype)
        elif isinstance(tensor, torch.Tensor):
            yield tensor, tensor


def precision(model: Any, mixed_precision: str) -> str:
    """Name the model's precision, as in `nf4 with bf16 mixed precision`. A quantized type wins over the commonest."""
    counts: Counter[str] = Counter()
    for weight in model.parameters():
        counts[getattr(weight, "quant_type", str(weight.dtype).removeprefix("torch."))] += _shape(weight).numel()
    stored = next((kind for kind in counts if not kind.endswith(("float16", "float32", "float64"))), None)
    stored = stored or max(counts, key=counts.__getitem__, default="float32")
    return stored if mixed_precision == "no" else f"{stored} with {mixed_precision} mixed precision"


def trainable_parameters_digest(model: Any) -> str:
    """Hash which weights are trained, and how an adapter scales them. Refuse any that no step could change."""
    if is_offloaded(model) and any(weight.requires_grad and weight.is_meta for weight in model.parameters()):
        raise InputError(
            "device_map offloads weights that are to be trained, and they would not change. Give their layers a "
            "device, or leave them frozen under lora (peft_config)."
        )
    weights = fsdp2_canonicalize_names(dict(model.named_parameters()))
    shapes = [(name, _shape(weight)) for name, weight in weights.items() if weight.requires_grad]
    scalings = [layer.scaling for layer in model.modules() if isinstance(layer, LoraLayer)]
    return xxhash.xxh3_128_hexdigest(repr((shapes, scalings)).encode())


def _lora_products(layer: LoraLayer) -> Iterator[tuple[list[torch.Tensor], bool]]:
    """Yield the weights of each pair of factors, and whether their product is zero because one of them is."""
    for pair in ((layer.lora_A, layer.lora_B), (layer.lora_embedding_A, layer.lora_embedding_B)):
        factors = [list(factor.parameters()) for factor in pair]
        yield factors[0] + factors[1], any(not any(gather_param(one).any() for one in own) for own in factors)


def _untrained_tokens(layer: Any) -> list[torch.Tensor]:
    """Return a layer's trainable rows if they are still those of the embedding under them."""
    if not isinstance(layer, TrainableTokensLayer):
        return []
    rows, originals = layer.trainable_tokens_delta, layer.trainable_tokens_original
    is_same = all(torch.equal(values := gather_param(rows[name]), originals[name].to(values)) for name in rows)
    return list(rows.values()) if is_same else []


def trains_only_fresh_lora(model: Any) -> bool:
    """Whether switching the adapter off will give the model as it is now, however far it has trained by then."""
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    fresh = {id(one) for layer in layers for factors, is_zero in _lora_products(layer) if is_zero for one in factors}
    fresh |= {id(rows) for layer in model.modules() for rows in _untrained_tokens(layer)}
    trained = {id(weight) for weight in model.parameters() if weight.requires_grad}
    return isinstance(model, PeftModel) and bool(fresh) and trained == fresh


def fingerprint(model: Any) -> str:
    """Hash what a model computes. A LoRA adapter that has not been trained leaves the hash as it was."""
    config = model.config.to_dict() if hasattr(getattr(model, "config", None), "to_dict") else {}
    settings = {key: value for key, value in config.items() if key not in _INCIDENTAL and "_token_id" not in key}
    hasher = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    idle: set[int] = set()
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for factors, is_zero in _lora_products(layer):
                if is_zero:
                    idle.update(map(id, factors))
                else:
                    hasher.update(repr((layer.scaling, layer.active_adapters, layer.disable_adapters)).encode())
        elif isinstance(layer, TrainableTokensLayer) and layer.trainable_tokens_delta in ADDED_TOKENS:
            idle.update(map(id, [*layer.trainable_tokens_original.values(), *_untrained_tokens(layer)]))
        elif isinstance(layer, ModulesToSaveWrapper):
            # PEFT keeps the original and a copy of each of `modules_to_save`, and uses only one.
            unused = layer.modules_to_save if layer.disable_adapters else layer.original_module
            idle.update(map(id, unused.state_dict(keep_vars=True).values()))
    _keep_order(model)
    for tensor, values in _stored(model):
        if id(tensor) not in idle:
            hasher.update(gather_param(values).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
