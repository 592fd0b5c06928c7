"""The target's loss, made independent of how a step's images are spread over processes and accumulation steps.

Transformers divides each term by a count in the batch at hand, and the mean of such ratios is not the ratio of the
whole step. Each term is therefore rescaled to the step's mean count.
"""

from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor
from transformers.loss.loss_for_object_detection import ImageLoss

#: A batch's `labels`: a mapping for each image.
Labels = list[dict[str, Tensor]]
_STEP_COUNTS = "step_counts"


def share_counts(batches: list[Labels], queries: int) -> None:
    """Store the step's counts in each of its batches."""
    if batches:
        counts = _step_counts(batches, queries)
        for labels in batches:
            labels[0][_STEP_COUNTS] = counts


def _counts(labels: Labels, queries: int) -> list[int]:
    """Count a batch's boxes, the queries that are matched to one, and the other queries."""
    boxes = [len(one["class_labels"]) for one in labels]
    matched = sum(min(count, queries) for count in boxes)
    return [sum(boxes), matched, len(labels) * queries - matched]


def _step_counts(batches: list[Labels], queries: int) -> Tensor:
    """Return the mean of `_counts` over these batches and those of the other processes."""
    own = torch.tensor([_counts(labels, queries) for labels in batches]).sum(0)
    total = reduce(own.to(batches[0][0]["boxes"].device), "sum")
    total[0].clamp_(min=1)
    return total / (len(batches) * PartialState().num_processes)


def loss_in_step(outputs: Any, labels: Labels, config: Any, queries: int, has_no_object: bool) -> Tensor:
    """Return the model's loss, scaled so that its mean over a step's batches is the loss of one batch of them all."""
    counts = labels[0][_STEP_COUNTS] if _STEP_COUNTS in labels[0] else _step_counts([labels], queries)
    (boxes, matched, others), own = counts.to(outputs["loss"].device), _counts(labels, queries)
    divisor = max(own[0], 1) if config.model_type.startswith("rt_detr") else _BoxDivisor.of(labels)
    if not has_no_object:
        return outputs["loss"] * (divisor / boxes)
    # The cross-entropy is a weighted mean over the queries, and only the other terms are divided by the boxes.
    entropy = sum(value for name, value in outputs["loss_dict"].items() if name.startswith("loss_ce"))
    share = (own[1] + config.eos_coefficient * own[2]) / (matched + config.eos_coefficient * others)
    return entropy * share + (outputs["loss"] - entropy) * (divisor / boxes)


class _BoxDivisor(ImageLoss):
    """Reports the `num_boxes` that DETR's loss divides by.

    Transformers averages it over the processes and then divides it by their number again. Asking, where repeating that
    sum would be shorter, stays right once that is mended.
    """

    @classmethod
    def of(cls, labels: Labels) -> float:
        probe = cls(matcher=lambda *_: None, num_classes=1, eos_coef=1, losses=["num_boxes"])
        return float(probe({"logits": labels[0]["boxes"]}, labels)["num_boxes"])

    def get_loss(self, loss: str, outputs: Any, targets: Any, indices: Any, num_boxes: float) -> dict[str, float]:
        return {loss: num_boxes}
