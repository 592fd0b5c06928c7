"""Letting an adapter teach a base model the token that ends an answer."""

from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils.other import TrainableTokensWrapper, set_additional_trainable_modules

from ...modeling.weights import ADDED_TOKENS

#: Two rows of the LM head count as equal if their distance is under this share of the median row's norm.
_ALIKE = 0.01


@torch.no_grad()
def cannot_learn(model: Any, token: int) -> bool:
    """Whether the output layer's row for `token` is frozen, and was never trained: it is zero, or like another."""
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        if any(token in tokens for tokens in head.token_adapter.token_indices.values()):
            return False
        head = head.original_module
    if head is None or any(weight.requires_grad for weight in head.parameters()):
        return False
    rows = head.weight
    if type(rows) is not torch.nn.Parameter or rows.is_meta or token >= len(rows):  # Quantized, offloaded or sharded.
        return False
    own, near = rows[token].float(), _ALIKE * rows.norm(dim=1).float().median()
    alike = sum(int(((part.float() - own).norm(dim=1) < near).sum()) for part in rows.split(4096))
    return bool(own.norm() < near) or alike > 1


def make_trainable(model: PeftModel, token: int) -> None:
    """Add `token` to a LoRA adapter's `trainable_token_indices`, in the embedding and the head. No output changes."""
    config, base, adapter = model.active_peft_config, model.get_base_model(), model.active_adapter
    if not isinstance(config, LoraConfig):
        return
    names = {layer: name for name, layer in base.named_modules()}
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    given = config.trainable_token_indices or {}
    indices = dict(given) if isinstance(given, dict) else {names[embedding]: given}
    # An embedding that LoRA adapts, or that trains whole, needs no more. PEFT has a tied head follow the embedding.
    layers = [embedding] if isinstance(embedding, torch.nn.Embedding | TrainableTokensWrapper) else []
    if not layers or not getattr(base.config, "tie_word_embeddings", False):
        layers.append(head)
    dtype = next((weight.dtype for weight in model.parameters() if weight.requires_grad), torch.float32)
    new = {}
    for layer in layers:
        key = next((key for key in indices if names[layer].endswith(key)), names[layer])
        if token not in (tokens := indices.get(key, [])):
            indices[key] = [*tokens, token]
            if isinstance(layer, TrainableTokensWrapper):
                _extend(layer.token_adapter, adapter, indices[key])
            else:
                new[key] = [token]
    if new:
        only_new = replace(config, modules_to_save=None, ensure_weight_tying=False, trainable_token_indices=new)
        set_additional_trainable_modules(base, only_new, base.config.to_dict(), adapter)
    for name, layer in base.named_modules():
        if isinstance(layer, TrainableTokensWrapper) and name.endswith(tuple(new)):
            rows = layer.token_adapter.trainable_tokens_delta
            ADDED_TOKENS.add(rows)
            rows[adapter].data = rows[adapter].data.to(dtype)  # In half precision, small steps would be rounded away.
    config.trainable_token_indices = indices


def _extend(layer: Any, adapter: str, tokens: list[int]) -> None:
    """Give a layer with trainable tokens more of them, and keep what the others have learnt."""
    learnt = layer.trainable_tokens_delta[adapter].data
    layer.update_layer(adapter, token_indices=tokens)
    rows = layer.trainable_tokens_delta[adapter]
    rows.data = torch.cat([learnt, rows.data[len(learnt) :].to(learnt)])
