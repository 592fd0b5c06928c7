"""Count the bytes that a 7B model with LoRA needs on a device, by running its passes on the meta device.

It counts tensors as they are made and freed. It leaves out the allocator's waste and the device's own context.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, DynamicCache, Qwen2Config

from retention_trainer import RetentionConfig
from retention_trainer.modeling.modes import eval_mode
from retention_trainer.objectives.registry import make_objective
from retention_trainer.objectives.rows import Row
from retention_trainer.training.sketches import RANK
from scripts import harness

#: The shape of Qwen2.5-7B, which is stored in bfloat16.
SIZES = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
SIZES |= {"num_attention_heads": 28, "num_key_value_heads": 4}
#: The rows of a default batch, and the prompts that a device of 24 GB answers at once.
ROWS, PROMPTS = 8, 64
PROMPT_TOKENS, WHOLE_TOKENS = 128, 512
#: What a run finds when it looks at values: that the head's logits are as it expects, and that rows have padding.
ANSWERS = {torch.ops.aten.allclose.default: True, torch.ops.aten._local_scalar_dense.default: False}


class LiveBytes(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside its block and are still alive, and their `peak`."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in ANSWERS and args[0].is_meta:
            return ANSWERS[operator]
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor)
                and tensor.is_meta
                and (own := tensor.untyped_storage()) not in self._known
            ):
                self._known.add(own)
                self._add(own.nbytes())
                weakref.finalize(own, self._add, -own.nbytes())
        return result

    def most_during(self, work: Callable[[], Any]) -> str:
        self.peak = self.now
        work()
        return f"{self.peak / 2**30:.1f}"


def rows(count: int, length: int) -> list[Row]:
    return [Row.from_mask([1] * length, [place >= length // 2 for place in range(length)])] * count


def loss(model: Any, some: list[Row]) -> torch.Tensor:
    outputs = make_objective(model, RetentionConfig(max_length=None), None).forward(model, some)
    return torch.stack([output.losses.mean() for output in outputs]).mean()


def step(model: Any, length: int) -> None:
    with eval_mode(model, checkpointing=True):
        loss(model, rows(ROWS, length)).backward()


@torch.no_grad()
def write(model: Any) -> None:
    """Make the largest pass of following answers: reading the first half again, with a cache for the whole."""
    ids = torch.ones(PROMPTS, PROMPT_TOKENS + WHOLE_TOKENS // 2, dtype=torch.long, device="meta")
    cache = DynamicCache()
    for part in (ids, *ids[:, : WHOLE_TOKENS // 2].split(WHOLE_TOKENS // 8, dim=1)):
        model(input_ids=part, cache=cache, logits_to_keep=1)


def training_state(model: Any) -> list[torch.Tensor]:
    """Return AdamW's two moments, and the preconditioner's copy of the weights and its directions."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    widths = [3 * SIZES["hidden_size"] + SIZES["intermediate_size"]] * SIZES["num_hidden_layers"]
    return [*map(torch.empty_like, trained * 3), *(torch.empty(width, RANK, device="meta") for width in widths)]


def main() -> None:
    harness.parser(__doc__).parse_args()
    with LiveBytes() as live:
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(Qwen2Config(**SIZES), dtype=torch.bfloat16)
            model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
        table = [["The weights", live.most_during(lambda: None)]]
        scoring = torch.no_grad()(partial(loss, model, rows(ROWS, WHOLE_TOKENS)))
        table.append([f"Scoring {ROWS} rows of {WHOLE_TOKENS} tokens", live.most_during(scoring)])
        table.append([f"Writing {PROMPTS} answers of {WHOLE_TOKENS} tokens", live.most_during(partial(write, model))])
        state = training_state(model)
        for length in (64, 128, 1024):
            if checkpoints := length > 128:
                base.activation_checkpointing_enable()
            name = f"A step on {ROWS} rows of {length:,} tokens" + ", with `gradient_checkpointing`" * checkpoints
            table.append([name, live.most_during(partial(step, model, length))])
        del state
    print(harness.table(["The most at once", "GiB"], table))


if __name__ == "__main__":
    main()
