"""Detectors, against the stock processor's detections and figures worked out by hand."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from retention_trainer import InputError, ProtectedTask, check
from retention_trainer.objectives.detection.average_precision import mean_average_precision
from retention_trainer.objectives.detection.queries import Queries

from ...tiny_kinds import scenes


@torch.no_grad()
def stock_detections(folder, rows, threshold=0.5):
    model, processor = (
        hf.AutoModelForObjectDetection.from_pretrained(folder),
        hf.AutoImageProcessor.from_pretrained(folder),
    )
    found = []
    for row in rows:
        outputs = model(**processor(row["image"], return_tensors="pt"))
        (own,) = processor.post_process_object_detection(outputs, threshold, [row["image"].size[::-1]])
        parts = zip(own["labels"].tolist(), own["boxes"].tolist(), own["scores"].tolist(), strict=True)
        found.append(
            [
                {"label": model.config.id2label[n], "box": [x, y, right - x, low - y], "score": score}
                for n, (x, y, right, low), score in parts
            ]
        )
    return found


def stock_map(folder, rows):
    right = [[{"label": name, "box": box} for box, name in zip(*row["objects"].values(), strict=True)] for row in rows]
    return mean_average_precision(stock_detections(folder, rows, 0), right)


def scores_of(images):
    """Return each image's four best scores, signed by their classes. RT-DETR's processor keeps one for each query."""
    best = (sorted(found, key=lambda one: -one["score"])[:4] for found in images)
    return sorted(one["score"] * (-1) ** (one["label"] == "red") for found in best for one in found)


def test_average_precision_by_hand():
    box, half_off = [0, 0, 10, 10], [0, 0, 10, 7.2]
    right = [[{"label": "a", "box": box}], [{"label": "b", "box": box}]]
    found = [[{"label": "a", "box": half_off, "score": 0.9}], [{"label": "b", "box": box, "score": 0.5}]]
    found[0].append({"label": "b", "box": box, "score": 0.8})
    # `a` passes five of the ten overlaps, and `b` is second of two.
    assert mean_average_precision(found, right) == pytest.approx(0.5)


def test_average_precision_of_any_images_is_that_of_pycocotools():
    random = np.random.default_rng(0)
    right = [
        [{"label": int(random.integers(3)), "box": random.uniform(1, 5, 4).tolist()} for _ in range(n % 5)]
        for n in range(20)
    ]
    found = [
        [
            {"label": one["label"] * (random.random() < 0.8), "box": list(one["box"] + random.normal(0, 0.2, 4))}
            | {"score": round(random.random(), 1)}
            for one in (2 * image)[1:]
        ]
        for image in right
    ]

    def as_coco(images):
        objects = [(number, one) for number, image in enumerate(images) for one in image]
        coco = COCO()
        coco.dataset = {"images": [{"id": n} for n in range(20)], "categories": [{"id": n} for n in range(3)]}
        coco.dataset["annotations"] = [
            one
            | {"id": n, "image_id": image, "category_id": one["label"], "bbox": one["box"], "area": 1, "iscrowd": 0}
            for n, (image, one) in enumerate(objects, 1)
        ]
        coco.createIndex()
        return coco

    value = mean_average_precision.of_rows(found, right)
    for chosen in (np.full(20, True), np.arange(20) % 2 == 0, np.arange(20) == 2):
        evaluation = COCOeval(as_coco(right), as_coco(found), "bbox")
        evaluation.params.imgIds = np.flatnonzero(chosen).tolist()
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert 0 < value(chosen) == pytest.approx(evaluation.stats[0])


@pytest.mark.parametrize("has_no_object", [True, False])
def test_the_kl_ignores_the_queries_order(has_no_object):
    boxes, logits = torch.tensor([[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.4, 0.4]]), torch.tensor([[30.0, -30], [-30, 30]])
    old = Queries(boxes, logits, has_no_object)
    assert Queries(boxes.flip(0), logits.flip(0), has_no_object).kl_from(old) == 0
    moved = boxes + torch.tensor([[0.02, 0, 0, 0], [0, 0, 0, 0]])  # By a tenth of its width.
    objects = 1 if has_no_object else 2
    assert Queries(moved, logits, has_no_object).kl_from(old) == pytest.approx(0.01 / objects, rel=1e-3)


@pytest.mark.outcome
def test_images_alone_keep_old_classes_that_the_new_images_leave_unlabelled(
    make_of_kind, old_of_kind, make_config, tmp_path
):
    protected = {"old": [{"image": row["image"]} for row in scenes("old", 1000, 50)]}
    held_out, old_counts = scenes("old", 2000, 12), {}
    for method in ("none", "auto"):
        parts = {
            "protected_datasets": protected,
            "train_dataset": scenes("new", 0, 48),
            "eval_dataset": scenes("new", 500, 12),
        }
        trainer = make_of_kind(
            "detector", method, parts, method=method, max_steps=100, learning_rate=5e-3, per_device_train_batch_size=4
        )
        trainer.train()
        trainer.save_model()
        names = [
            {one["label"] for one in found} for found in stock_detections(tmp_path / method, scenes("new", 500, 12))
        ]
        assert all("green" in found for found in names), names
        old_counts[method] = sum(len(found) == 2 for found in names)
    assert old_counts["none"] <= 2 and old_counts["auto"] >= 9
    before = stock_map(old_of_kind("detector"), held_out)
    assert stock_map(tmp_path / "auto", held_out) > 0.9 * before > 0.5 > stock_map(tmp_path / "none", held_out)

    labelled = {"old": ProtectedTask(scenes("old", 1000, 30), eval=held_out)}
    report = check(old_of_kind("detector"), tmp_path / "none", protected_datasets=labelled, args=make_config())
    assert [task.name for task in report.tasks] == ["old/all", "old/blue", "old/red"]
    assert np.mean([task.metric.before for task in report.tasks[1:]]) == pytest.approx(before)
    lost = Image.open(io.BytesIO(base64.b64decode(report.tasks[0].flips.examples[0].image)))
    assert (np.array(lost) == (255, 0, 0)).all(-1).sum() > 20  # The box that is drawn.


def family(name):
    layers = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8}
    shared = {"d_model": 32, "num_queries": 4, "id2label": {0: "red", 1: "blue"}, "label2id": {"red": 0, "blue": 1}}
    shared |= {
        f"{half}_{key}": size
        for half in ("encoder", "decoder")
        for key, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 16}.items()
    }
    if name.startswith("RTDetr"):
        backbone = hf.RTDetrResNetConfig(**layers, out_indices=[2, 3, 4])
        own = {
            "encoder_in_channels": [8] * 3,
            "encoder_hidden_dim": 32,
            "decoder_in_channels": [32] * 3,
            "num_denoising": 4,
        }
        processor = hf.RTDetrImageProcessorPil(size={"height": 64, "width": 64})
    else:
        backbone, own = hf.ResNetConfig(**layers, out_features=["stage4"]), {"num_feature_levels": 1}
        processor = getattr(hf, f"{name}ImageProcessorPil")(size={"shortest_edge": 64, "longest_edge": 128})
    hf.set_seed(0)
    config = getattr(hf, f"{name}Config")(backbone_config=backbone, **shared, **own)
    return getattr(hf, f"{name}ForObjectDetection")(config), processor


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "with_lora"), [("Detr", False), ("RTDetr", False), ("RTDetr", True), ("DeformableDetr", False)]
)
def test_a_family_grows_and_is_saved_as_it_was_judged(make_of_kind, tmp_path, name, with_lora):
    for part in family(name):
        part.save_pretrained(tmp_path / "old")
    held_out, target = scenes("old", 2000, 3), scenes("new", 0, 4)
    for row in (held_out[0], target[0]):
        row["image"] = row["image"].crop((0, 0, 32, 16))  # Its batch then needs padding.
    parts = {"model": str(tmp_path / "old"), "train_dataset": target, "eval_dataset": None}
    judged = []

    def metric(predictions, references):
        judged.extend([predictions] * (len(predictions) == len(held_out)))
        return 0.0

    protected = ProtectedTask(scenes("old", 1000, 3), eval=held_out, metric=metric, split_by="task")
    protected.path, protected.eval = ([row | {"task": "a"} for row in rows] for rows in (protected.path, held_out))
    parts |= {"protected_datasets": {"old": protected}}
    parts |= {"peft_config": LoraConfig(r=2, target_modules="all-linear") if with_lora else None}
    trainer = make_of_kind("detector", trainer=parts, max_steps=2, per_device_train_batch_size=4, learning_rate=1e-3)
    trainer.train()
    task = trainer.check().tasks[0]
    if with_lora:
        trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "new")
    stock = (stock_detections(tmp_path / age, held_out, 0) for age in ("old", "new"))
    for found, expected in zip(judged[-2:], stock, strict=True):
        assert scores_of(found) == pytest.approx(scores_of(expected), abs=1e-4)
    assert task.kl > 0
    assert hf.AutoConfig.from_pretrained(tmp_path / "new").id2label == {0: "red", 1: "blue", 2: "green"}


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ({"bbox": [[0.1, 0.1, 0.5, 0.5]], "category": ["red"]}, "in shares of it"),
        ({"bbox": [[20, 0, 4, 4]], "category": ["red"]}, "outside the image of 16x16"),
        ({"bbox": [[0, 0, 4, 4]], "category": []}, "differ in length"),
        ([{"bbox": [0, 0, 4], "category": "red"}], "no box of four numbers"),
        ([{"bbox": [0, 0, 4, 4], "category": 7}], "the label is the number 7"),
    ],
)
def test_a_bad_object_is_refused(make_of_kind, objects, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        make_of_kind("detector", trainer={"train_dataset": [scenes("new", 0, 1)[0] | {"objects": objects}]})


def test_yolos_gets_its_boxes_in_shares_of_the_padded_batch(make_of_kind, tmp_path):
    rows = [
        row | {"image": row["image"].crop((0, 0, 16, height))}
        for row, height in zip(scenes("new", 0, 2), (16, 32), strict=True)
    ]
    for number, row in enumerate(scenes("old", 0, 3)):
        row["image"].save(tmp_path / f"{number}.png")
    parts = {"train_dataset": rows, "processing_class": hf.YolosImageProcessorPil(do_resize=False)}
    trainer = make_of_kind("detector", trainer=parts | {"protected_datasets": {"a plain folder": tmp_path}})
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    assert [own["boxes"].tolist() for own in labels] == [[[0.75, 0.375, 0.5, 0.25]]] * 2
