"""Giving a model packed sequences in such a way that no row sees another."""

from typing import Any

import torch
from transformers.utils.generic import is_flash_attention_requested

from ..errors import InputError
from ..modeling.distributed import reshard
from ..modeling.modes import eval_mode
from ..objectives.rows import IGNORED
from ..reference.scorer import Scorer
from ..tasks.packing import join_rows


def model_inputs(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch of packed sequences in the form in which Transformers finds their rows from `position_ids`.

    It does so only without a cache and, under FlashAttention, only in a batch of one sequence. Other attention
    keeps the batch's shape, as its mask grows with the square of the length.
    """
    if is_flash_attention_requested(model.config.get_text_config()):
        continues_a_row = batch["position_ids"] > 0
        is_token = continues_a_row | continues_a_row.roll(-1, dims=1)  # Padding has position 0 throughout.
        batch = {name: value[is_token][None] for name, value in batch.items()}
    return batch | {"use_cache": False}


def require_separate_rows(scorer: Scorer) -> None:
    """Refuse a model whose layers let one packed row see another, as recurrent ones do.

    One row's logits must have a gradient of exactly zero to every other row's embeddings. Comparing logits would not
    do: in half precision, a leak can be smaller than the rounding.
    """
    model, device = scorer.model, scorer.model.device
    other = {"input_ids": [3, 4, 5], "labels": [IGNORED] * 3}
    judged = {"input_ids": [6, 7, 8], "labels": [6, 7, 8]}
    sequences = [[other, other]] * (scorer.objective.args.per_device_train_batch_size - 1) + [[other, judged, other]]
    batch = scorer.objective.collate(list(map(join_rows, sequences)))
    inputs = model_inputs(model, {name: value.to(device) for name, value in batch.items()})
    has_label = inputs.pop("labels") != IGNORED
    is_judged = has_label | has_label.roll(-1, dims=1)  # A row's first token has no label.

    gradient = _gradient_to_embeddings(scorer, inputs, is_judged)
    if gradient[~is_judged].any() or not gradient[is_judged].any():
        raise InputError("packing: this model lets a packed row see the one before it. Turn packing off.")


def _gradient_to_embeddings(scorer: Scorer, inputs: dict[str, Any], positions: torch.Tensor) -> torch.Tensor:
    """Return the gradient of the logits at `positions` to each token's embedding. No weight gets a gradient."""
    model, device = scorer.model, scorer.model.device
    nudges: list[torch.Tensor] = []

    def add_nudge(_: Any, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
        nudges.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + nudges[-1]

    with (
        torch.enable_grad(),
        eval_mode(model),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        model.get_input_embeddings().register_forward_hook(add_nudge),
    ):
        with scorer.accelerator.autocast():
            logits = model(**inputs)["logits"][:, -positions.shape[1] :]  # An adapter's virtual tokens come first.
        logits[positions.to(logits.device)].amax(-1).sum().backward(inputs=nudges[0])
    reshard(model)
    assert nudges[0].grad is not None
    return nudges[0].grad.to(device)
