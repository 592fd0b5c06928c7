"""Running a language model's head on fewer positions at a time. Its logits are the largest tensor of a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from ...modeling.devices import memory_factor
from ...modeling.modes import replaced
from ..losses import coarsen, entropy, label_loss, top_classes
from ..rows import IGNORED, Output, to_device

#: The most logits that a small device holds at once: 128 MB in float32, or 220 positions of a 150,000-word vocabulary.
MOST_LOGITS = 2**25
#: What `has_known_logits` has found, by the model's head.
_KNOWN: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()


def next_labels(labels: Tensor) -> Tensor:
    """Return what each position has to predict."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def head_at(model: Any, keep: Tensor) -> RemovableHandle:
    """Have the model give logits only where `keep` is true, in one row, until the handle is removed."""
    rows, positions = keep.nonzero(as_tuple=True)  # For a mask on the host, this does not wait for the device.

    def select(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        hidden = args[0][:, -keep.shape[1] :]
        return (hidden[to_device(rows, hidden.device), to_device(positions, hidden.device)][None],)

    return model.get_output_embeddings().register_forward_pre_hook(select)


def text_config(model: Any) -> Any:
    return getattr(model, "module", model).config.get_text_config()  # DeepSpeed's wrapper has a config of its own.


def chunk_positions(model: Any) -> int:
    """Return how many positions' logits the model's device may hold at once."""
    most = MOST_LOGITS * memory_factor(getattr(model, "module", model).device)
    return max(most // text_config(model).vocab_size, 1)


@dataclass
class Coarse(Output):
    """The output of `read_in_chunks`: each position's log-probabilities of a few classes only.

    `log_probs` has a column for each of `classes`, and one for the rest. A pass with gradients leaves out
    `entropies`.
    """

    classes: Tensor
    choices: Tensor
    entropies: Tensor

    def entropy(self) -> float:
        return self.entropies.mean().item()

    def top(self) -> tuple[Tensor, Tensor]:
        assert self.log_probs is not None
        return self.classes, self.log_probs

    def likeliest(self, position: int) -> int:
        return int(self.choices[position])

    def first_choices(self) -> Tensor:
        return self.choices

    def columns(self, classes: Tensor) -> Tensor:
        return torch.arange(classes.shape[1], device=classes.device).expand_as(classes)


def has_known_logits(model: Any) -> bool:
    """Return whether `_after_head` turns the head's output into the model's logits, as `read_in_chunks` requires.

    The first call for a model tests that on two tokens, with the head's output replaced by values from -100 to 100.
    """
    model = getattr(model, "module", model)
    if (head := model.get_output_embeddings()) in _KNOWN:
        return _KNOWN[head]
    given: list[Tensor] = []

    def spread_out(_: Any, __: Any, output: Tensor) -> Tensor:
        given.append(torch.linspace(-100, 100, output.numel(), device=output.device).view(output.shape))
        return given[-1].clone()  # The model may scale it in place.

    ones = torch.ones(1, 2, dtype=torch.long, device=model.device)
    with torch.no_grad(), head.register_forward_hook(spread_out):
        logits = model(input_ids=ones, attention_mask=ones, use_cache=False)["logits"]
    torch.clear_autocast_cache()  # Older torch would reuse this pass's casts, which carry no gradient.
    expected = _after_head(text_config(model), given[0]).to(logits) if len(given) == 1 else None
    _KNOWN[head] = expected is not None and expected.shape == logits.shape and logits.allclose(expected)
    return _KNOWN[head]


def read_in_chunks(model: Any, forward: Callable[[], Any], labels: Tensor, classes: Tensor | None = None) -> Coarse:
    """Call `forward`, which runs `model`, with logits made a chunk at a time and recomputed in the backward pass.

    The chunks run inside one call of the head, so that a sharded head's weights are there, and every process makes
    the same collectives. Ask `has_known_logits` first.

    Args:
        labels: What each position has to predict.
        classes: Those to keep at each supervised position, or -1 for its likeliest. By default, none.
    """
    config, head, keep = text_config(model), model.get_output_embeddings(), labels != IGNORED
    wanted = to_device(labels[keep], getattr(model, "module", model).device)
    given = wanted.new_zeros(len(wanted), 0) if classes is None else classes
    project, describes = head.forward, not torch.is_grad_enabled()
    side: list[Tensor] = []
    returned: list[Tensor] = []

    def reduce(hidden: Tensor, own_labels: Tensor, own: Tensor) -> tuple[Tensor, ...]:
        log_probs = _after_head(config, project(hidden)).float().log_softmax(-1)
        own_labels, own = own_labels.to(log_probs.device), own.to(log_probs.device)
        columns = [label_loss(log_probs, own_labels)[:, None]]
        choices = spread = own.new_zeros(len(own))
        if classes is not None:
            if describes:
                top, spread = top_classes(log_probs), entropy(log_probs)
                own = torch.where(own < 0, top, own)
            choices = top[:, 0] if describes else log_probs.argmax(-1)
            columns.append(coarsen(log_probs, own.clamp(min=0)))
        return torch.cat(columns, dim=1), own, choices, spread

    def in_chunks(hidden: Tensor) -> Tensor:
        chunks = zip(*(part.split(chunk_positions(model)) for part in (hidden[0], wanted, given)), strict=True)
        results = [checkpoint(reduce, *chunk, use_reentrant=False) for chunk in chunks]
        reduced, *others = map(torch.cat, zip(*results, strict=True))
        side[:] = others
        return reduced[None]

    def keep_output(_: Any, __: Any, output: Tensor) -> Tensor:
        returned.append(output)
        return output.clone()  # The model may scale it in place.

    with head_at(model, keep), replaced(head, "forward", in_chunks), head.register_forward_hook(keep_output):
        logits = forward()["logits"]
    # Tie the result to the model's own output, since FSDP's backward hooks hang on that.
    reduced = returned[0][0] + 0 * logits[0, :, :1].to(returned[0])
    return Coarse(reduced[:, 0], reduced[:, 1:], *side)


def _after_head(config: Any, logits: Tensor) -> Tensor:
    """Scale or cap the head's output as the config says, as Cohere's, Granite's and Gemma's models do."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    cap = getattr(config, "final_logit_softcapping", None)
    return (logits / cap).tanh() * cap if cap else logits
