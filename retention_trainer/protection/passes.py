"""Running a model over protected rows: its mode, the batches, and their division among processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm
from transformers.modeling_layers import GradientCheckpointingLayer

from ..objectives.causal_lm import CausalLM, Row

T = TypeVar("T")


@contextmanager
def eval_mode(model: torch.nn.Module, *, checkpointing: bool = False) -> Iterator[None]:
    """Switch dropout off. With `checkpointing`, layers that had it keep it, for a backward pass inside the block."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in model.modules():
            if checkpointing and isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                # A layer's own checkpointing works only in training mode.
                if "forward" in vars(layer):
                    stack.callback(setattr, layer, "forward", layer.forward)
                else:
                    stack.callback(delattr, layer, "forward")
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        yield


def token_batches(rows: Sequence[Row], budget: int) -> list[list[int]]:
    """Group row numbers by length into batches of at most `budget` padded tokens, or of one longer row."""
    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        if not batches or len(rows[batches[-1][0]]) * (len(batches[-1]) + 1) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


class Reader:
    """Scores and answers rows without gradients. Every process makes the same calls, and gets every result.

    Batches are formed before they are shared out, so the results do not depend on the number of processes.
    """

    def __init__(self, model: Any, objective: CausalLM, accelerator: Accelerator) -> None:
        self.model, self.objective, self.accelerator = model, objective, accelerator

    def progress(self, description: str, total: int) -> tqdm:
        hidden = self.objective.args.disable_tqdm or not self.accelerator.is_local_main_process or not total
        return tqdm(desc=description, total=total, unit="row", disable=hidden)

    def score(
        self, rows: Sequence[Row], measure: Callable[[int, torch.Tensor, torch.Tensor], T], bar: tqdm
    ) -> list[T]:
        """Return `measure(row number, log-probabilities, labels)` for each row."""

        def run(batch: list[int]) -> list[T]:
            outputs = self.objective.log_probs(self.model, [rows[index] for index in batch])
            return [measure(index, *output) for index, output in zip(batch, outputs, strict=True)]

        by_length = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        return self._run(run, list(chunks(by_length, self.objective.args.per_device_eval_batch_size)), bar)

    def answer(self, rows: Sequence[Row], bar: tqdm) -> list[list[int]]:
        """Return the model's answer to each row's prompt."""
        by_length = sorted(range(len(rows)), key=lambda index: -rows[index].answer_start)
        batches = [
            batch
            for _, same_room in groupby(by_length, key=lambda index: self.objective.answer_room(rows[index]))
            for batch in chunks(list(same_room), self.objective.args.generation_batch_size)
        ]
        return self._run(lambda batch: self.objective.generate(self.model, [rows[i] for i in batch]), batches, bar)

    def _run(self, run: Callable[[list[int]], list[T]], batches: list[list[int]], bar: tqdm) -> list[T]:
        results: dict[int, T] = {}
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        with eval_mode(self.model), torch.no_grad(), self.accelerator.autocast():
            for one_each in chunks(batches, processes):
                mine = list(zip(one_each[rank], run(one_each[rank]), strict=True)) if rank < len(one_each) else []
                results.update(gather_object(mine))
                bar.update(sum(map(len, one_each)))
        return [results[index] for index in range(len(results))]


def chunks(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
