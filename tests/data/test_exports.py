"""Files and rows in the shapes that public datasets and annotation tools give them."""

import json

import pytest

from retention_trainer import InputError
from retention_trainer.data.columns.audio import recording, seconds_of
from retention_trainer.data.columns.labelled import labelled_image, labelled_text
from retention_trainer.data.columns.objects import image_with_objects
from retention_trainer.data.columns.pairs import query_and_passages
from retention_trainer.data.columns.tagged import tagged_words
from retention_trainer.data.conversations import conversation_or_text
from retention_trainer.data.nested import parsed
from retention_trainer.data.sources import Source
from retention_trainer.data.tally import Tally
from retention_trainer.objectives.classification.entities import BIO, in_scheme

from .files.test_boxes import write
from .files.test_recordings import wav

Q, A = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ann."}


def read(rows, reader=conversation_or_text, tally=None):
    return list(Source(rows, "rows").examples(reader, tally=tally))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_one_damaged_byte_does_not_make_utf8_another_encoding(tmp_path, name):
    (tmp_path / name).write_bytes('{"text": "café"}\n{"text": "caf'.encode() + b'\xe9"}\n')
    with pytest.raises(InputError, match="line 2: damaged text"):
        read(tmp_path / name)


def test_windows_1252_may_have_a_pair_of_bytes_that_is_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes("„groß“ für sie".encode("cp1252"))
    assert read(tmp_path / "a.txt")[0].text == "„groß“ für sie"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['a b' \"it's\"\n 'c']", ["a b", "it's", "c"]),
        ("[ 1.  -2.5  3e-2]", [1, -2.5, 0.03]),
        ("{'text': array(['a', 'array(['], dtype=object)}", {"text": ["a", "array(["]}),
        ("[{'a': (1, 2)} {'a': {'y', 'x'}}]", [{"a": [1, 2]}, {"a": ["x", "y"]}]),
    ],
)
def test_a_cell_as_pandas_prints_it(text, value):
    assert parsed(text, "cell") == value


def test_questions_with_no_header_may_have_a_title_and_trailing_commas(tmp_path):
    (tmp_path / "a.csv").write_text("Anatomy\nWhy?,w,x,y,z,B,\n")
    row = {"question": "Why?", "A": "w", "B": "x", "C": "y", "D": "z", "answer": "B"}
    assert [record for *_, record in Source(tmp_path / "a.csv", "rows").records()] == [row]


def test_a_folder_of_images_may_be_sliced(tmp_path):
    write(tmp_path, dict.fromkeys(["train/cat/a.png", "train/dog/b.png", "test/fox/c.png"]))
    assert [one.label for one in read(f"{tmp_path}@train[1:]+test", labelled_image)] == ["dog", "fox"]


@pytest.mark.parametrize("path", ["a.png", "data/a.png"])
def test_a_repositorys_paths_start_from_their_file_or_from_its_card(tmp_path, path):
    card = "---\nconfigs:\n- {config_name: default, data_files: data/rows.csv}\n---\n"
    write(tmp_path, {"README.md": card, "data/a.png": None, "data/rows.csv": f"image,label\n{path},cat"})
    assert read(tmp_path, labelled_image)[0].payload == (tmp_path / "data/a.png").read_bytes()


def test_a_picture_does_not_hide_a_folders_texts(tmp_path):
    assert read(write(tmp_path, {"a.jsonl": json.dumps({"text": "a"}), "chart.png": None}))[0].text == "a"


@pytest.mark.parametrize(
    "row",
    [
        {"objects": [{"bbox": [1, 2, 5, 8], "category": "cat", "bbox_mode": 0}]},
        {"objects": {"bbox": [[1, 2, 5, 8]], "category": ["cat"], "bbox_format": "XYXY"}},
        {"objects": {"bbox": [[1, 2, 5, 8]], "category": ["cat"]}, "box_format": "pascal_voc"},
        {"objects": {"bbox": [[1, 2, 4, 6], [0, 0, 3, 3]], "category": ["cat"] * 2, "is_crowd": [False, True]}},
    ],
)
def test_a_boxs_own_format_is_used(tmp_path, row):
    image = {"image": str(write(tmp_path, {"a.png": None}) / "a.png")}
    assert read([image | row], image_with_objects)[0].label == [["cat", 1, 2, 4, 6]]
    with pytest.raises(InputError, match='format is "cxcywh"'):
        read([image | row | {"bbox_mode": "cxcywh", "objects": [{"bbox": [1] * 4, "label": 1}]}], image_with_objects)


@pytest.mark.parametrize("times", [{"startTime": 1, "endTime": 3}, {"Start (ms)": 1000, "segment_end": 3}])
def test_a_segment_is_cut_however_its_times_are_named(times):
    rows = [{"audio": wav(), **times}, {"audio": {"bytes": wav(), **times}}]
    assert [seconds_of(one.payload) for one in read(rows, recording)] == [2, 2]


@pytest.mark.parametrize(
    ("row", "turns", "unread"),
    [
        ({"conversation": [Q, A]}, [Q, A], []),
        ({"prompt": "Who?", "messages": [Q, A]}, [Q, A], []),
        ({"instruction": "Who?", "output": "Ann.", "text": "### Who?\n### Ann."}, [Q, A], []),
        ({"instruction": "Who?", "output": "Ann.", "text": "Bob."}, [Q, A], ["text"]),
        ({"prompt": "Who?", "completion": "Ann.", "history": [Q, A]}, [Q, A, Q, A], []),
        ({"prompt": "Who?", "completion": "Ann.", "document": "report_7.pdf"}, [Q, A], ["document"]),
        ({"messages": [Q, A], "passage": 7}, [Q, A], ["passage"]),
        ({"prompt": "Who?", "contexts": "['a', 'b']"}, [Q | {"content": "a\n\nb\n\nWho?"}], []),
        (
            {"system": [{"text": "Hi"}], "messages": [Q | {"content": [{"text": "Who?"}]}]},
            [{"role": "system", "content": "Hi"}, Q],
            [],
        ),
    ],
)
def test_conversations(row, turns, unread):
    assert (read([row], tally=(tally := Tally("rows")))[0].messages, list(tally.unread)) == (turns, unread)


def test_other_names_of_a_pairs_columns():
    rows = [{"query": "q", "pos_doc": "p", "negative_document": "n"}, {"text1": "a", "text2": "b", "Quality": "0"}]
    assert [(one.parts, one.score) for one in read(rows, query_and_passages)] == [([*"qpn"], None), ([*"ab"], 0)]


def test_zeros_and_ones_beside_a_column_of_classes_are_not_the_labels():
    with pytest.raises(InputError, match='no "label"'):
        read([{"text": "hi", "intent": "greet", "is_vip": 0, "resolved": 1}], labelled_text)


def test_spans_that_count_words_are_not_taken_for_characters():
    row = {"text": "Ann saw Rome", "tokens": ["Ann", "saw", "Rome"], "entities": [[2, 3, "LOC"], [0, 1, "PER"]]}
    with pytest.raises(InputError, match='count "tokens"'):
        read([row], lambda cells: tagged_words(cells, lambda text: []))


@pytest.mark.parametrize("tags", [["B_PER", "I_PER", "O"], ["PER-B", "PER-I", "O"], ["PER_B", "PER_I", "O"]])
def test_a_prefix_may_be_spelt_otherwise_unless_the_model_has_that_spelling(tags):
    assert in_scheme(tags, BIO, ["O", "B-PER", "I-PER"]) == ["B-PER", "I-PER", "O"]
    assert in_scheme(tags, BIO, tags) == tags
