"""COCO's mean average precision, by pycocotools. An object is a dict of `label`, `box` and, if predicted, `score`."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np

Objects = list[dict[str, Any]]


def mean_average_precision(predictions: list[Objects], references: list[Objects]) -> float:
    """Over the classes that the references have, and overlaps from 0.5 to 0.95."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    classes = {name: n for n, name in enumerate(sorted({one["label"] for image in references for one in image}))}
    if not classes:
        return np.nan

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
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())
