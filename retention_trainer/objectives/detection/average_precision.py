"""COCO's mean average precision, by pycocotools. An object is a dict of `label`, `box` and, if predicted, `score`."""

import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy as np

Objects = list[dict[str, Any]]
RECALL_LEVELS = np.linspace(0, 1, 101)


class MeanAveragePrecision:
    """The mAP over the classes that the references have, and over overlaps from 0.5 to 0.95."""

    def __call__(self, predictions: list[Objects], references: list[Objects]) -> float:
        return self.of_rows(predictions, references)(np.full(len(references), True))

    def of_rows(self, predictions: list[Objects], references: list[Objects]) -> Callable[[np.ndarray], float]:
        """Return a function from a mask of the images to their mAP. Boxes are matched once, which is the slow part."""
        classes = [_ClassMatches(images, len(references)) for images in _matched(predictions, references)]

        def value(chosen: np.ndarray) -> float:
            present = [one.average_precision(chosen) for one in classes if one.objects[chosen].any()]
            return float(np.mean(present)) if present else np.nan

        return value


mean_average_precision = MeanAveragePrecision()


class _ClassMatches:
    """One class's detections in all images, surest first, from `COCOeval`'s result on each image."""

    def __init__(self, images: list[dict[str, Any]], image_count: int) -> None:
        numbers = [image["image_id"] for image in images]
        order = np.argsort(-np.concatenate([image["dtScores"] for image in images]), kind="stable")
        #: Each detection's image, and at each overlap whether it has found an object.
        self.images = np.repeat(numbers, [len(image["dtScores"]) for image in images])[order]
        self.hits = np.concatenate([image["dtMatches"] for image in images], axis=1)[:, order] > 0
        #: How many objects of the class each image has.
        self.objects = np.bincount(numbers, [len(image["gtIds"]) for image in images], image_count)

    def average_precision(self, chosen: np.ndarray) -> float:
        """Return what `COCOeval.accumulate` gives on the `chosen` images. Its Python loops are too slow to repeat."""
        recalls, precisions = np.arange(1, (total := self.objects[chosen].sum()) + 1) / total, []
        # The number of objects that have to be found, less one, to reach each of COCO's levels of recall.
        needed = np.searchsorted(recalls, RECALL_LEVELS)
        for hits in self.hits[:, chosen[self.images]]:
            ranks = np.flatnonzero(hits) + 1
            at_each_hit = np.pad(np.arange(1, len(ranks) + 1) / ranks, (0, len(recalls) - len(ranks)))
            precisions.append(np.maximum.accumulate(at_each_hit[::-1])[::-1][needed])
        return float(np.mean(precisions))


def _matched(predictions: list[Objects], references: list[Objects]) -> list[list[dict[str, Any]]]:
    """Return, for each class of the references, how `COCOeval` matches its detections to its objects in each image."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    classes = {name: n for n, name in enumerate(sorted({one["label"] for image in references for one in image}))}
    if not classes:
        return []

    def as_coco(images: list[Objects]) -> Any:
        found = [(number, one) for number, image in enumerate(images) for one in image if one["label"] in classes]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(images))],
            "categories": [{"id": number} for number in classes.values()],
            "annotations": [
                {"id": id_, "image_id": image, "category_id": classes[one["label"]], "bbox": one["box"]}
                | {"score": one.get("score", 1.0), "area": 1, "iscrowd": 0}
                for id_, (image, one) in enumerate(found, 1)
            ],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(as_coco(references), as_coco(predictions), "bbox")
        params = evaluation.params
        params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], params.areaRngLbl[:1], [100]
        evaluation.evaluate()
    by_class = defaultdict(list)
    for image in filter(None, evaluation.evalImgs):
        by_class[image["category_id"]].append(image)
    return list(by_class.values())
