import io
import json
import os
import struct
import unicodedata
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image

from retention_trainer import InputError
from retention_trainer.data.columns.labelled import labelled_image
from retention_trainer.data.files.images import MAX_IMAGE_BYTES, MAX_PIXELS, open_image
from retention_trainer.data.sources import Source

RED, BLUE, GREY, WHITE = (255, 0, 0), (0, 0, 255), (128, 128, 128), (255, 255, 255)
PAIRS = [("cat", RED), ("dog", BLUE)]


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour=RED):
    return Image.new("RGB", (4, 4), colour)


def lay_out(folder, *names):
    """Dogs are blue, and all else is red."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file_of(plain(BLUE if "dog" in name else RED)))
    return folder


def read(rows):
    examples = Source(rows, "rows").examples(labelled_image)
    return [(example.label, open_image(example.payload).getpixel((0, 0))) for example in examples]


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (4, 4), 128), "JPEG", GREY),
        (Image.new("1", (4, 4), 1), "BMP", WHITE),
        (Image.new("LA", (4, 4), (128, 255)), "PNG", GREY),
        (Image.new("I;16", (4, 4), 2**15), "PNG", GREY),
        (Image.new("I;16", (4, 4), 2**15), "PPM", GREY),
        (Image.new("I", (4, 4), 128), "TIFF", GREY),
        (Image.new("RGBA", (4, 4), (*RED, 255)), "PNG", RED),
        (Image.new("RGBA", (4, 4), (*RED, 0)), "PNG", WHITE),
        (plain().quantize(), "GIF", RED),
        (Image.new("RGBA", (4, 4), (*RED, 0)).quantize(), "PNG", WHITE),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", RED),
        (plain(), "WEBP", RED),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_every_mode_is_read_as_rgb(image, kind, colour):
    for cell in (image, file_of(image, kind)):
        assert read([{"image": cell, "label": "a"}])[0][1] == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_an_exif_rotated_image_is_upright(orientation, turns):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(Image.fromarray(np.rot90(upright, turns)), "JPEG", exif=exif)
    for cell in (data, Image.open(io.BytesIO(data))):
        (example,) = Source([{"image": cell, "label": "a"}], "rows").examples(labelled_image)
        np.testing.assert_allclose(np.asarray(open_image(example.payload)), upright, atol=3)


def labelled_dataset():
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["dog", "owl", "cat"]))
    return datasets.Dataset.from_dict({"image": [plain(RED), plain(BLUE)], "label": [2, 0]}, features)


def test_every_source_gives_the_same_images_and_names(tmp_path):
    folder = lay_out(tmp_path / "classes", "cat/1.png", "dog/deeper/2.PNG")
    listed = {kind: lay_out(tmp_path / kind, "cat.png", "dog.png") for kind in ("csv", "jsonl")}
    (listed["csv"] / "metadata.csv").write_text("file_name,label\ncat.png,cat\ndog.png,dog\n")
    rows = [{"file_name": f"{name}.png", "label": name} for name, _ in PAIRS]
    (listed["jsonl"] / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "paths.csv").write_text("Image,Label\ncsv/cat.png,cat\ncsv/dog.png,dog\n")
    dataset = labelled_dataset()
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    files = [tmp_path / name for name in ("paths.csv", "a.parquet", "saved")]
    for source in (folder, *listed.values(), *files, dataset, dataset.to_iterable_dataset()):
        assert read(source) == PAIRS, source


def test_stray_files_are_ignored(tmp_path):
    lay_out(tmp_path, "cat/1.png", "dog/1.png", "__MACOSX/cat/._1.png", "cat/.ipynb_checkpoints/1.png")
    for name in (".DS_Store", "cat/.DS_Store", "cat/._1.png", "dog/Thumbs.db", "dog/1.txt", "README.md", "a.csv"):
        (tmp_path / name).write_bytes(b"\0")
    (tmp_path / "empty").mkdir()
    assert read(tmp_path) == PAIRS


def test_links_are_followed_and_a_loop_repeats_no_image(tmp_path):
    lay_out(tmp_path, "data/cat/1.png", "elsewhere/dog.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/all").symlink_to(tmp_path / "data")
    assert read(tmp_path / "data") == PAIRS


@pytest.mark.parametrize(
    ("names", "split", "labels"),
    [
        (["train/cat/1.png", "test/dog/1.png"], "", ["cat"]),
        (["train/cat/1.png", "Test/dog/1.png"], "@Test", ["dog"]),
        (["train/cat/1.png", "val/dog/1.png"], "@validation", ["dog"]),
        (["Training/cat/1.png", "Testing/dog/1.png"], "", ["cat"]),
        (["seg_train/cat/1.png", "seg_test/dog/1.png"], "", ["cat"]),
        (["train/cat/1.png", "unlabelled/1.png"], "", ["cat"]),
        (["train/1.png", "car/1.png"], "", ["car", "train"]),
        (["bullet_train/1.png", "test_tube/1.png", "cat/1.png"], "", ["bullet_train", "cat", "test_tube"]),
        ([unicodedata.normalize("NFD", "café/1.png"), "007/1.png"], "", ["007", "café"]),
    ],
)
def test_splits_are_told_from_classes(tmp_path, names, split, labels):
    assert [label for label, _ in read(f"{lay_out(tmp_path, *names)}{split}")] == labels


@pytest.mark.parametrize(
    ("names", "path", "message"),
    [
        (["train/1.png", "test/1.png"], "", r"train.1\.png: labels are missing"),
        (["train/1.png", "test/1.png"], "@test", r"test.1\.png: labels are missing"),
        (["train/1.png", "test/1.png"], "/train", "labels are missing"),
        (["train/1.png"], "", "labels are missing"),
        (["train_images/1.png", "test_images/1.png"], "", "labels are missing"),
        (["1.png", "cat/1.png"], "", "labels are missing"),
        (["test/cat/1.png"], "", r'no one "train" folder \(found test\)'),
        (["pets/cat/1.png", "pets/dog/1.png"], "", "holds only pets.*give the path"),
        (["pets/train/cat/1.png", "pets/test/cat/1.png"], "", "holds only pets"),
    ],
)
def test_split_names_never_become_classes(tmp_path, names, path, message):
    with pytest.raises(InputError, match=message):
        read(f"{lay_out(tmp_path, *names)}{path}")


def test_a_file_name_that_is_not_utf8_can_be_reported(tmp_path):
    lay_out(tmp_path, os.fsdecode(b"cat/caf\xe9.png"))
    (example,) = Source(tmp_path, "rows").examples(labelled_image)
    assert example.place.endswith("caf?.png")


NOISE = file_of(Image.effect_noise((64, 64), 50))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("gone.png", "row 1: cannot read the image.*gone.png"),
        (3, 'row 1: "image" holds a int'),
        (Image.open(io.BytesIO(NOISE[:200])), "row 1: the image is damaged"),
        (Image.new("F", (4, 4), 0.5), "row 1: the image has 32-bit pixels"),
    ],
    ids=["missing", "number", "cut short", "fractions"],
)
def test_bad_cells(cell, message):
    with pytest.raises(InputError, match=message):
        read([{"image": cell, "label": "a"}])


@pytest.mark.parametrize("height", [MAX_PIXELS // 10_000 + 1, 2**30])
def test_too_many_pixels_are_refused_from_the_header(height):
    header = b"IHDR" + struct.pack(">II", 10_000, height) + NOISE[24:29]
    with pytest.raises(InputError, match="more than 120,000,000 pixels"):
        open_image(NOISE[:12] + header + struct.pack(">I", zlib.crc32(header)) + NOISE[33:])


def test_too_large_an_image_file_is_refused_unread(tmp_path):
    os.truncate(lay_out(tmp_path, "cat/1.png") / "cat/1.png", MAX_IMAGE_BYTES + 1)
    with pytest.raises(InputError, match=r"1\.png: the image has 536,870,913 bytes"):
        read(tmp_path)
