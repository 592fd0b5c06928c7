"""CoNLL files and COCO's JSON, as their tools write them."""

import json

import pytest

from retention_trainer import InputError
from retention_trainer.data.sources import Source

SENTENCES = [{"tokens": ["Café", "#", "Zoë"], "tags": ["B-ORG", "O", "B-PER"]}, {"tokens": ["1"], "tags": ["O"]}]
CONLL = {
    "a.conll": "Café\tB-ORG\n#\tO\nZoë\tB-PER\n\n1\tO\n",
    "a.tsv": "\ufeffCafé\tB-ORG\r\n#\tO\r\nZoë\tB-PER\r\n\t\r\n\r\n1\tO",
    "train.txt": "-DOCSTART- -X- -X- O\n\nCafé NNP B-NP B-ORG\n# # O O\nZoë NNP B-NP B-PER\n\n1 CD B-NP O\n\n",
    "nested.tsv": "1\tCafé\tB-ORG\tB-LOC\n2\t#\tO\tO\n3\tZoë\tB-PER\tO\n\n1\t1\tO\tO\n",
    "header.conll": "word\ttag\nCafé\tB-ORG\n#\tO\nZoë\tB-PER\n\n1\tO\n",
    "a.iob2": "# sent_id = a-1\n# text = Take I-95\n1\tCafé\tB-ORG\t-\n2\t#\tO\t-\n3\tZoë\tB-PER\t-\n\n1\t1\tO\t-\n",
}


def records(path):
    return [record for _, _, record in Source(path, "rows").records()]


@pytest.mark.parametrize("name", CONLL)
def test_conll(tmp_path, name):
    (tmp_path / name).write_bytes(CONLL[name].encode())
    assert records(tmp_path / name) == SENTENCES


def test_prose_with_a_word_like_a_tag_is_prose(tmp_path):
    (tmp_path / "a.txt").write_text("Send an E-mail today.\n\nWe answer.\n")
    assert records(tmp_path / "a.txt") == [{"text": "Send an E-mail today."}, {"text": "We answer."}]


def test_a_line_with_no_tag_is_named(tmp_path):
    (tmp_path / "a.conll").write_text("a\tO\n\nb\tO\nc\n")
    with pytest.raises(InputError, match="line 4: 1 columns"):
        records(tmp_path / "a.conll")


def coco(**changes):
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 3, "file_name": "b.jpg"}]
    annotation = {"id": 1, "image_id": 3, "category_id": 18, "bbox": [1, 2, 3.5, 4], "iscrowd": 0} | changes
    return json.dumps({"images": images, "annotations": [annotation], "categories": [{"id": 18, "name": "dog"}]})


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("train/_annotations.coco.json", "train"),
        ("result.json", "images"),
    ],
)
def test_coco(tmp_path, file, folder):
    for path, text in ((tmp_path / file, coco()), (tmp_path / folder / "a.jpg", "")):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert records(tmp_path / file) == [
        {"image": str(tmp_path / folder / "a.jpg"), "objects": []},
        {
            "image": str(tmp_path / folder / "b.jpg"),
            "objects": [{"bbox": [1, 2, 3.5, 4], "category": "dog", "iscrowd": 0}],
        },
    ]


def test_an_annotation_of_an_unlisted_class_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(coco(category_id=5))
    with pytest.raises(InputError, match="annotation 1 has an image or a class that is not listed"):
        records(tmp_path / "a.json")
