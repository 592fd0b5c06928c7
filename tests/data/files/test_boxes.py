"""Detectors' files as their tools export them. A box is right if it covers the white patch that the model sees."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask

from retention_trainer import InputError
from retention_trainer.data.columns.labelled import labelled_image
from retention_trainer.data.columns.objects import image_with_objects
from retention_trainer.data.files.images import open_image
from retention_trainer.data.sources import Source
from retention_trainer.data.tally import Tally

SIZE, BOX = (40, 20), [4, 2, 12, 6]
CAT, DOG = [["cat", *BOX]], [["dog", *BOX]]
YOLO = "0.25 0.25 0.3 0.3"


def picture(orientation=1, kind="PNG", scale=1):
    pixels = np.zeros(SIZE[::-1], np.uint8)
    pixels[2:8, 4:16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1)).save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


def patch_in(file):
    left, top, right, bottom = open_image(file).convert("L").point(lambda value: 255 * (value > 127)).getbbox()
    return [left, top, right - left, bottom - top]


def write(folder, files):
    """A file with no contents is the picture."""
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        contents = picture() if contents is None else contents
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder


def examples(rows, tally=None):
    return list(Source(rows, "rows").examples(image_with_objects, tally=tally, needs_labels=False))


def labels(rows):
    return [[[name, *np.round(box, 3).tolist()] for name, *box in example.label] for example in examples(rows)]


def coco(*names, category="cat", **changes):
    images = [{"id": n, "file_name": name, "width": 40, "height": 20} for n, name in enumerate(names)]
    annotations = [{"id": n, "image_id": n, "category_id": 1, "bbox": BOX} | changes for n in range(len(names))]
    # Roboflow's first class is the project's name, and labels nothing.
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 1, "name": category}]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def voc(name="cat", file="old name.jpg", extra=""):
    box = "<bndbox><xmin>5</xmin><ymin>3</ymin><xmax>16.0</xmax><ymax>8</ymax></bndbox>"
    part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    return (
        f'<?xml version="1.0" encoding="utf-8"?><annotation><filename>{file}</filename>'
        f"<size><width>40</width><height>20</height></size><object>{part}<name>{name}</name>{box}{extra}</object>"
        "</annotation>"
    )


#: Each has a cat for training and a dog for validation.
EXPORTS = {
    "COCO's release": {
        "annotations/instances_train2017.json": coco("a.png"),
        "annotations/instances_val2017.json": coco("a.png", category="dog"),
        "train2017/a.png": None,
        "val2017/a.png": None,
    },
    "CVAT's COCO": {
        "annotations/instances_Train.json": coco("day/a.png", attributes={"rotation": 0.0}),
        "annotations/instances_Validation.json": coco("night\\a.png", category="dog"),
        "images/Train/day/a.png": None,
        "images/Validation/night/a.png": None,
    },
    "Roboflow's COCO": {
        "README.roboflow.txt": "",
        "train/_annotations.coco.json": coco("a.png", bbox=[4, 2, "12.0", "6.0"]),
        "valid/_annotations.coco.json": coco("a.png", category="dog"),
        "train/a.png": None,
        "valid/a.png": None,
    },
    "the VOC kit": {
        "VOC2007/ImageSets/Main/train.txt": "a\r\n",
        "VOC2007/ImageSets/Main/val.txt": "b\n",
        "VOC2007/ImageSets/Main/trainval.txt": "a\nb\n",
        "VOC2007/ImageSets/Main/dog_train.txt": "a -1\n",
        "VOC2007/Annotations/a.xml": voc(),
        "VOC2007/Annotations/b.xml": voc("dog"),
        "VOC2007/JPEGImages/a.jpg": None,
        "VOC2007/JPEGImages/b.jpg": None,
        "VOC2007/SegmentationClass/a.png": b"",
    },
    "VOC beside the images": {
        "train/a.xml": voc(),
        "valid/other.xml": voc("dog", "C:\\photos\\b.png"),
        "train/a.png": None,
        "valid/b.png": None,
    },
    "Roboflow's YOLO": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest:\nnames: [cat, dog]",
        "train/labels/a.b.txt": f"0 {YOLO}",
        "valid/labels/a.txt": "1 0.1 0.1 0.4 0.2 0.2 0.4\n",
        "train/images/a.b.png": None,
        "valid/images/a.png": None,
    },
    "YOLO from another machine, with keypoints": {
        "pets.yml": "path: D:\\sets\\pets\ntrain: [images/x]\nval: y.txt\nkpt_shape: [1, 2]\nnames: {0: dog, 1: cat}",
        "y.txt": "./images/y/a.png\n",
        "labels/x/a.txt": f"\ufeff1 {YOLO} 0.9 0.9\r\n\r\n",
        "labels/y/a.txt": f"0 {YOLO} 0.9 0.9",
        "images/x/a.png": None,
        "images/y/a.png": None,
    },
    "Darknet": {
        "obj.names": "cat\ndog\n",
        "train.txt": "data/obj/a.png\n",
        "valid.txt": "data/obj/b.png\n",
        "obj/a.txt": f"0 {YOLO}",
        "obj/b.txt": f"1 {YOLO}",
        "obj/a.png": None,
        "obj/b.png": None,
    },
    "YOLO with a list of classes": {
        "classes.txt": "cat\ndog",
        "labels/train/a.txt": f"0 {YOLO}",
        "labels/val/a.txt": f"1 {YOLO}",
        "images/train/a.png": None,
        "images/val/a.png": None,
    },
    "a table for each split": {
        f"{split}/{name}": contents
        for split, category in (("train", "cat"), ("val", "dog"))
        for name, contents in {
            "rows.jsonl": json.dumps({"image": "images\\a.png", "objects": [{"bbox": BOX, "category": category}]}),
            "images/a.png": None,
        }.items()
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_each_of_its_splits(tmp_path, caplog, name):
    write(tmp_path, EXPORTS[name])
    assert (labels(tmp_path), labels(f"{tmp_path}@validation")) == ([CAT], [DOG])
    assert not caplog.text
    with pytest.raises(InputError, match='no split "test"'):
        labels(f"{tmp_path}@test")


def test_yolo_is_read_from_its_yaml_or_a_splits_folder_and_no_labels_mean_background(tmp_path):
    more = {"train/images/empty.png": None, "train/labels/empty.txt": "", "train/images/none.png": None}
    write(tmp_path, EXPORTS["Roboflow's YOLO"] | more)
    for path in ("data.yaml", "train", "train/images"):
        assert labels(tmp_path / path) == [CAT, [], []]
    assert labels(f"{tmp_path}/data.yaml@val") == [DOG]
    assert labels(write(tmp_path / "negatives", {"a.png": None, "a.txt": "", "classes.txt": "cat"})) == [[]]


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("images\\1/90fbb0c7-a.png", "90fbb0c7-a.png"),
        ("..\\..\\label-studio\\media\\upload\\4\\cb0618f6-a.png", "a.png"),
        ("/data/local-files/?d=photos/my%20a.png", "0c1d2e3f__my a.png"),
        ("C:\\Users\\Zoe\\day\\A.PNG", "day/a.png"),
        ("/home/zoe/day/a.png", "day/a.png"),
    ],
)
def test_an_image_is_found_under_another_machines_path(tmp_path, listed, stored):
    decoy = "images/night/a.png" if "day" in stored else "images/b.png"
    write(tmp_path, {"result.json": coco(listed), f"images/{stored}": None, decoy: picture(scale=2)})
    assert labels(tmp_path) == labels(tmp_path / "result.json") == [CAT]


RUNS = mask.encode(np.asfortranarray(np.array(Image.open(io.BytesIO(picture()))) // 255))


@pytest.mark.parametrize(
    "changes",
    [
        {"bbox": [], "segmentation": [[4, 2, 8, 2, 8, 4], [10, 8, 16, 8, 16, 5]]},
        {"bbox": None, "segmentation": RUNS | {"counts": RUNS["counts"].decode()}},
        {"bbox": [0] * 4, "segmentation": {"size": [20, 40], "counts": [82, *[6, 14] * 11, 6, 492]}},
        {"bbox": [7, -1, 6, 12], "attributes": {"rotation": 90}},
    ],
    ids=["polygons", "packed runs", "runs", "rotated"],
)
def test_a_shape_gives_the_box_around_it(tmp_path, changes):
    assert labels(write(tmp_path, {"a.json": coco("a.png", **changes), "a.png": None})) == [CAT]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_a_box_ends_on_its_object_in_every_orientation_of_a_resized_image(tmp_path, kind, drawn_on):
    files = {f"{orientation}.png": picture(orientation, kind, scale=2) for orientation in range(1, 9)}
    document = json.loads(coco(*files))
    if drawn_on == "upright":
        for orientation, (image, box) in enumerate(zip(document["images"], document["annotations"], strict=True), 1):
            image["width"], image["height"] = open_image(small := picture(orientation)).size
            box["bbox"] = patch_in(small)
    found = examples(write(tmp_path, files | {"a.json": json.dumps(document)}))
    assert [example.label[0][1:] for example in found] == list(map(patch_in, files.values()))


def test_a_row_gives_its_own_size_and_what_that_cannot_tell_is_said():
    row = {"objects": {"bbox": [BOX], "category": ["cat"]}, "width": 40, "height": 20}
    rows = [{"image": picture(6)}, {"image": picture(3), "box_frame": "stored"}, {"image": picture(3)}]
    sideways, told, unknown = examples([row | own for own in rows])
    assert (sideways.label, told.label) == ([["cat", 12, 4, 6, 12]], [["cat", 24, 12, 12, 6]])
    assert not sideways.remarks | told.remarks
    assert unknown.label == CAT and "box_frame" in unknown.remarks.pop()
    with pytest.raises(InputError, match="recorded as 20x40, and no EXIF tag"):
        examples([row | {"image": picture(), "width": 20, "height": 40}])


def test_a_few_bad_boxes_are_counted_and_many_are_refused():
    def counted(good):
        boxes = [BOX] * good + [[40, 0, 4, 4], [0, 0, 0, 4]]
        (example,) = examples([{"image": picture(), "objects": [{"bbox": box, "label": "cat"} for box in boxes]}])
        (tally := Tally("rows", 1)).count_remarks(example)
        tally.check()
        return example.label, *tally.warnings()

    label, warning = counted(198)
    assert label == CAT * 198
    assert all(part in warning for part in ("dropped 2 of 200 boxes", "outside the image of 40x20", "no width"))
    with pytest.raises(InputError, match="2 of 199 boxes cannot be used"):
        counted(197)


def test_a_difficult_object_is_left_out_and_said_to_be(tmp_path):
    (example,) = examples(write(tmp_path, {"a.xml": voc(extra="<difficult>1</difficult>"), "a.png": None}))
    assert (example.label, example.remarks) == ([], {"a box that is marked as difficult is left out."})


@pytest.mark.parametrize(
    ("files", "path", "named"),
    [
        ({"a.json": '{"shapes": []}', "a.png": None}, "", "a.json"),
        ({"annotations.xml": "<annotations/>", "images/a.png": None}, "", "annotations.xml"),
        ({"a.txt": "A cat.", "a.png": None}, "", "a.txt"),
        ({"result.json": coco("a.png"), "images/a.png": None}, "images", "result.json"),
        ({"result.json": coco("a.png"), "a.xml": voc(), "a.png": None}, "", "a.xml"),
        ({"a.xml": voc(), "a.png": None, "b.png": None}, "", "b.png"),
    ],
)
def test_files_that_are_not_read_are_named(tmp_path, caplog, files, path, named):
    assert len(examples(write(tmp_path, files) / path)) == 1
    assert named in caplog.text


def test_a_classifier_keeps_its_class_folders(tmp_path):
    write(tmp_path, {"train/cat/a.png": None, "train/cat/a.xml": voc("paw"), "train/dog/b.png": None})
    write(tmp_path, {"metadata.csv": "class,legs\ncat,4"})
    assert [example.label for example in Source(tmp_path, "rows").examples(labelled_image)] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": coco("a.png", category_id=5)}, "annotation 0 has an image or a class that is not listed"),
        ({"a.json": coco("a.png"), "b.json": coco("a.png")}, r"a\.json lists this image too"),
        ({"a.json": coco("x/b.png", "y/b.png"), "x/b.png": None}, "row 2: cannot read the image"),
        ({"a.json": coco("b.png"), "x/b.png": None, "y/b.png": None}, "may be .*x.b.png or .*y.b.png"),
        ({"a.txt": f"0 {YOLO}"}, "labels have no names"),
        ({"a.txt": f"0 {YOLO}\n1 {YOLO}", "classes.txt": "cat"}, r"a\.txt, line 2: class 1 is not among the 1"),
        ({"a.txt": f"0 {YOLO} 0.9", "classes.txt": "cat"}, "line 1: 5 numbers follow the class"),
        ({"a.xml": voc()[:-3]}, r"a\.xml: not valid XML"),
        ({"a.xml": voc().replace("16.0", "")}, r"a\.xml: an object has no <bndbox>"),
        ({"b.xml": voc()}, r"b\.xml: its image is not under"),
    ],
)
def test_a_broken_export_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        examples(write(tmp_path, files | {"a.png": None}))
