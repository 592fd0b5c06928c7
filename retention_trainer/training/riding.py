"""Letting a few replayed rows ride in the target's own forward and backward pass.

They join the batch as it enters the model's backbone, and are cut off as it leaves. So the trainer's labels, token
counts and metrics never see them, whatever its loss is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import unless_unsupported
from ..modeling.devices import pass_overhead
from ..modeling.distributed import reshard
from ..modeling.loading import pretrained
from ..modeling.modes import eval_mode, replaced
from ..objectives.rows import Output, Row, to_device
from ..reference.scorer import Scorer

#: Riders may add this share to a batch's tokens, and so to its memory. A larger pass is efficient by itself.
RIDING_SHARE = 0.25
_BY_TOKEN = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}
#: How FlashAttention and recurrent layers are told where packed rows end.
_BOUNDS = {"cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
_BY_ROW = {"last_hidden_state", "pooler_output"}


def can_carry(scorer: Scorer, row: Row) -> bool:
    """Return whether the model gives a row in a training batch what it gives that row alone. Every process asks.

    It does not with dropout: the old model's scores have none, so the constraint would see noise as forgetting.
    """
    model, args, device = scorer.model, scorer.objective.args, scorer.accelerator.device
    if not args.one_pass or args.torch_compile or args.n_gpu > 1 or scorer.accelerator.parallelism_config:
        return False
    if scorer.objective.backbone_inputs([row]) is None or _reads_whole_batch(model):
        return False
    devices, outputs = [] if device.type == "cpu" else [device], list[Any]()

    def random_state() -> Tensor:
        return torch.cat(
            [torch.get_rng_state(), *(torch.get_device_module(one).get_rng_state(one) for one in devices)]
        )

    is_steady = False
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type), scorer.accelerator.autocast():
        with eval_mode(model):  # An objective's first pass may try the model out, which dropout would spoil.
            scorer.objective.forward(model, [row])
        before, backbone = random_state(), pretrained(model).base_model
        with unless_unsupported("riding rows"), backbone.register_forward_hook(lambda *call: outputs.append(call[-1])):
            scorer.objective.forward(model.train(), [row])
            is_steady = torch.equal(before, random_state())
    reshard(model)
    # Anything else that a backbone returns, such as a router's logits, would bring the riders into the target's loss.
    fields = [set(output) if isinstance(output, Mapping) else {""} for output in outputs]
    return is_steady and len(fields) == 1 and fields[0] <= {*_BY_ROW, "past_key_values", "cache"}


def _reads_whole_batch(model: Any) -> bool:
    """Whether a row's output depends on its batch: by RoPE's scale for the longest, or by aLoRA's offsets for each."""
    ropes = str([getattr(module, "rope_type", "") for module in model.modules()])
    is_activated = any(
        getattr(one, "alora_invocation_tokens", None) for one in getattr(model, "peft_config", {}).values()
    )
    return is_activated or "longrope" in ropes or "dynamic" in ropes


def has_room(batch: Any, rows: Sequence[Row], device: torch.device) -> bool:
    """Return whether it pays to add `rows` to a batch of the target."""
    if not rows:
        return True
    # A batch with no labels is of a loss such as DPO's or GRPO's, which may run the model in several ways.
    if not isinstance(batch, Mapping) or "labels" not in batch:
        return False
    if not isinstance(ids := batch.get("input_ids"), Tensor):
        return "pixel_values" in batch and len(rows) <= RIDING_SHARE * len(batch["pixel_values"])
    width = max(map(len, rows))
    added = len(rows) * width if _is_packed(batch) else (len(ids) + len(rows)) * max(width, ids.shape[1]) - ids.numel()
    return added <= RIDING_SHARE * ids.numel() and added - sum(map(len, rows)) <= pass_overhead(device)


@contextmanager
def riding(scorer: Scorer, rows: Sequence[Row], loss_of: Callable[[list[Output]], Tensor]) -> Iterator[None]:
    """Have `rows` ride in the block's training step, and add `loss_of` their outputs to its backward pass.

    The loss is added in `Accelerator.backward`, and not in `compute_loss`, which any subclass may replace, and whose
    result each trainer scales in its own way.
    """
    objective, accelerator, backbone = scorer.objective, scorer.accelerator, pretrained(scorer.model).base_model
    if objective.can_decode_ahead:  # They are read twice.
        rows = [replace(row, payload=objective.decoded(row.payload)) for row in rows]
    ride, own_backward = _Ride(objective.backbone_inputs(rows) or {}, backbone), accelerator.backward

    def backward(loss: Tensor, **kwargs: Any) -> None:
        stack.close()
        with accelerator.autocast(), replaced(backbone, "forward", ride.forward):
            outputs = objective.forward(scorer.model, rows)
        own_backward(loss + accelerator.num_processes * loss_of(outputs).to(loss.device), **kwargs)

    with ExitStack() as stack:
        stack.enter_context(backbone.register_forward_pre_hook(ride.join, with_kwargs=True))
        stack.enter_context(backbone.register_forward_hook(ride.cut))
        stack.enter_context(replaced(accelerator, "backward", backward))
        yield
        if accelerator.backward is backward:
            raise RuntimeError("training_step never called Accelerator.backward. Set one_pass to False.")


class _Ride:
    """Some rows' way through the backbone. If the trainer's call of it cannot take them, `forward` runs them alone."""

    def __init__(self, inputs: dict[str, Tensor], backbone: Any) -> None:
        self.inputs, self.main, self._run_alone = inputs, backbone.main_input_name, backbone.forward
        #: The backbone's output on the riders.
        self.output: Any = None
        #: During the joined pass, the target's own inputs.
        self._target: dict[str, Tensor] = {}

    def join(self, _: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        kwargs = kwargs | dict(zip([self.main], args, strict=False))
        target = {name: value for name, value in kwargs.items() if isinstance(value, Tensor) and value.ndim}
        if self.output or len(args) > 1 or not torch.is_grad_enabled() or not self._fits(target, kwargs):
            return None
        self._target, main = target, target[self.main]
        own = {name: to_device(value, main.device) for name, value in self.inputs.items()}
        if self.main != "input_ids":
            return (), kwargs | {self.main: torch.cat([main, own[self.main].to(main)])}
        return (), kwargs | (_in_one_sequence(kwargs, own) if _is_packed(target) else _stacked(target, own))

    def _fits(self, target: dict[str, Tensor], kwargs: dict[str, Any]) -> bool:
        wants_more = any(value for name, value in kwargs.items() if name.startswith("output_"))
        # With a cache, Transformers does not tell packed rows apart.
        would_leak = _is_packed(target) and kwargs.get("use_cache") is not False
        if wants_more or would_leak or self.main not in target or self.main not in self.inputs:
            return False
        if self.main == "input_ids":
            names = target.keys() - (_BOUNDS if _is_packed(target) else set())
            return names <= _BY_TOKEN and all(target[name].shape == target[self.main].shape for name in names)
        return len(target) == 1 and target[self.main].shape[1:] == self.inputs[self.main].shape[1:]

    def cut(self, _: Any, __: Any, output: Any) -> Any:
        if not (target := self._target):
            return None
        shape, own, self._target = target[self.main].shape, self.inputs[self.main].shape, {}
        self.output = type(output)(**output)
        for name in _BY_ROW.intersection(output):
            if _is_packed(target):
                theirs, ours = output[name][:, : shape[1]], output[name][0, shape[1] :].unflatten(0, own)
            else:
                theirs, ours = output[name].split([shape[0], own[0]])
                if self.main == "input_ids" and name == "last_hidden_state":
                    theirs, ours = theirs[:, : shape[1]], ours[:, : own[1]]
            output[name], self.output[name] = theirs.contiguous(), ours.contiguous()
        return output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the backbone, while the objective runs the model's head on the riders."""
        # A pass without gradients is the objective's trial of the model, on tokens of its own.
        return self.output if self.output and torch.is_grad_enabled() else self._run_alone(*args, **kwargs)


def _is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether a batch is one sequence, whose rows only `position_ids` tell apart."""
    return "attention_mask" not in batch and "position_ids" in batch and len(batch["position_ids"]) == 1


def _stacked(target: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    # A mask would hide the places at which a batch's packed rows begin.
    names = target.keys() | own.keys() - ({"attention_mask"} if "position_ids" in target else set())
    width = max(side["input_ids"].shape[1] for side in (target, own))
    parts = {name: [_column(side, name) for side in (target, own)] for name in names}
    return {name: torch.cat([pad(one, (0, width - one.shape[1])) for one in pair]) for name, pair in parts.items()}


def _in_one_sequence(target: dict[str, Any], own: dict[str, Tensor]) -> dict[str, Any]:
    """Append the riders to a packed sequence. Their padding is at their ends, where it changes nothing."""
    given, (rows, width) = {name for name, value in target.items() if value is not None}, own["input_ids"].shape
    joined = {name: torch.cat([target[name], _column(own, name).reshape(1, -1)], 1) for name in given & _BY_TOKEN}
    numbers = torch.arange(1, rows + 1, device=own["input_ids"].device)
    for name in given & _BOUNDS:
        more = numbers.repeat_interleave(width)[None] if name == "seq_idx" else numbers * width
        joined[name] = torch.cat([target[name], target[name][..., -1:] + more.to(target[name])], -1)
    return joined | {name: max(target[name], width) for name in given & {"max_length_q", "max_length_k"}}


def _column(batch: dict[str, Tensor], name: str) -> Tensor:
    """Return one of `_BY_TOKEN`, or what a model takes it to be if the batch has none."""
    ids = batch["input_ids"]
    if name == "position_ids" and name not in batch:
        return torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    return batch[name] if name in batch else torch.full_like(ids, name == "attention_mask")
