"""A detector's output on one image: for each of its queries, a box and the logits of the classes.

A box is its centre, width and height, as shares of the image's. An array of objects has a class, then a box.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn.functional import logsigmoid, smooth_l1_loss

from ..losses import binary_divergence
from ..rows import to_device

#: A detection with this score counts as found, and two boxes with this intersection over union as the same.
FOUND, SAME_BOX = 0.5, 0.5
MOST_DETECTIONS = 100
#: As in DETR's own loss: the weight of a query that should find nothing, and of the boxes in matching.
NO_OBJECT_WEIGHT, BOX_COST = 0.1, 5.0
#: A box's error is measured against its size, or against this if it is smaller.
LEAST_SIZE = 0.05


@dataclass
class Queries:
    boxes: Tensor
    logits: Tensor
    #: Whether the classes share a softmax, whose last entry is "no object". Otherwise each has a sigmoid.
    has_no_object: bool

    @classmethod
    def of(cls, values: Tensor, count: int, has_no_object: bool) -> Self:
        table = values.reshape(count, -1)
        return cls(table[:, :4], table[:, 4:], has_no_object)

    @property
    def values(self) -> Tensor:
        return torch.cat([self.boxes, self.logits], -1)

    @property
    def class_count(self) -> int:
        return self.logits.shape[1] - self.has_no_object

    def of_first_classes(self, count: int) -> "Queries":
        return Queries(self.boxes, self._first(self.logits, count), self.has_no_object)

    def _first(self, table: Tensor, count: int) -> Tensor:
        return torch.cat([table[:, :count], table[:, self.class_count :]], -1)

    @cached_property
    def _log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1) if self.has_no_object else logsigmoid(self.logits)

    @cached_property
    def _on_host(self) -> tuple[np.ndarray, np.ndarray]:
        """The boxes, and the classes' probabilities."""
        table = torch.cat([self.boxes, self._log_probs[:, : self.class_count].exp()], -1).detach().cpu().numpy()
        return np.nan_to_num(table[:, :4]), np.nan_to_num(table[:, 4:])

    def detections(self, least_score: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the objects that `post_process_object_detection` gives, surest first, and their scores."""
        boxes, scores = self._on_host
        if self.has_no_object:
            scores = np.where(np.arange(self.class_count) == scores.argmax(-1)[:, None], scores, 0)
        best = np.argsort(-scores, axis=None, kind="stable")[:MOST_DETECTIONS]
        queries, classes = np.unravel_index(best[scores.flat[best] > least_score], scores.shape)
        return np.column_stack([classes, boxes[queries]]).astype(np.float32), scores[queries, classes]

    def loss(self, objects: np.ndarray) -> Tensor:
        """Return the loss for each object, of the query nearest to it and of those that should find nothing."""
        (boxes, scores), classes = self._on_host, objects[:, 0].astype(np.int64)
        queries, chosen = linear_sum_assignment(
            BOX_COST * cdist(boxes, objects[:, 1:], "cityblock") - scores[:, classes]
        )
        right = np.zeros(self.logits.shape, np.float32)
        right[queries, classes[chosen]] = 1
        if self.has_no_object:
            right[:, -1] = NO_OBJECT_WEIGHT * (1 - right.sum(-1))
        is_right, device = to_device(right, self.logits.device), self.logits.device
        loss = -(is_right * self._log_probs).sum()
        if not self.has_no_object:  # As in the focal loss, the many easy negatives weigh little.
            loss = loss - ((1 - is_right) * self.logits.sigmoid().square() * logsigmoid(-self.logits)).sum()
        errors = _box_errors(self.boxes[to_device(queries, device)], to_device(objects[chosen, 1:], device))
        return (loss + errors.sum()) / max(len(objects), 1)

    def kl_from(self, old: "Queries") -> Tensor:
        """Return how far the classes and the boxes have moved, for each object that the old model found.

        The queries are paired first, since RT-DETR's have no fixed order.
        """
        (old_boxes, old_scores), (boxes, scores), count = old._on_host, self._on_host, old.class_count
        costs = BOX_COST * cdist(old_boxes, boxes, "cityblock") + cdist(old_scores, scores[:, :count], "cityblock")
        order = linear_sum_assignment(costs)[1]
        scores, paired, device = scores[order], to_device(order, self.logits.device), self.logits.device
        if self.has_no_object:
            moves = (old._log_probs.exp() * (old._log_probs - self._first(self._log_probs[paired], count))).sum(-1)
            weights = np.maximum(old_scores.sum(-1), scores.sum(-1))
        else:
            moves = binary_divergence(old.logits, self.logits[paired, :count])
            weights = np.maximum(old_scores, scores[:, :count])
        sureness = old_scores.max(-1)
        shifts = _box_errors(self.boxes[paired], old.boxes) * to_device(np.square(sureness), device)
        return ((moves * to_device(weights, device)).sum() + shifts.sum()) / max(int((sureness > FOUND).sum()), 1)


def _box_errors(boxes: Tensor, aims: Tensor) -> Tensor:
    """Return the sum of each box's squared errors, as shares of its size. Large errors are not squared."""
    sizes = aims[:, 2:].clamp(min=LEAST_SIZE).repeat(1, 2)
    return 2 * smooth_l1_loss(boxes / sizes, aims / sizes, reduction="none").sum(-1)


def from_corner(boxes: np.ndarray) -> np.ndarray:
    """Return boxes as COCO gives them: left, top, width and height."""
    return np.column_stack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]).astype(np.float64)


def are_same_box(objects: np.ndarray, others: np.ndarray) -> np.ndarray:
    from pycocotools.mask import iou

    overlaps = iou(from_corner(objects[:, 1:]), from_corner(others[:, 1:]), [0] * len(others))
    return np.reshape(overlaps, (len(objects), len(others))) >= SAME_BOX


def with_found(objects: np.ndarray, old: Queries, spoken_of: set[int]) -> np.ndarray:
    """Add what the old model finds where no object is labelled, but for the classes that the labels speak of."""
    found = old.detections(FOUND)[0]
    is_left_out = ~np.isin(found[:, 0], list(spoken_of)) & ~are_same_box(found, objects).any(-1)
    return np.concatenate([objects, found[is_left_out]])
