"""Every column is used, refused or named in a warning."""

import datasets
import pandas as pd
import pytest

from retention_trainer import InputError
from retention_trainer.data.columns.labelled import labelled_text
from retention_trainer.data.conversations import conversation_or_text
from retention_trainer.data.sources import Source
from retention_trainer.data.tally import Tally

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
EXCHANGE, LABELLED = {"prompt": "Q", "completion": "A"}, {"text": "T", "label": "red"}


def read(rows, columns=None, keep=(), reader=None):
    reader = reader or (labelled_text if "label" in rows[0] and "prompt" not in rows[0] else conversation_or_text)
    source, tally = Source(rows, "rows", columns), Tally("rows")
    source.check_columns()
    return list(source.examples(reader, keep, tally)), tally


@pytest.mark.parametrize("row", [EXCHANGE, LABELLED, {"messages": [Q, A]}, {"text": "T"}])
def test_unread_columns_are_named_once_as_they_are_spelt(row):
    passed_over = {"ID": 1, "row_id": 2, "Unnamed: 0": 3, "blank": " ", "none": None, "list": [], "topic": "a"}
    rows = [row | passed_over | {"Author": "Ann"}] * 3 + [row | {"topic": "b", "votes": 0}]
    (warning,) = read(rows, keep=["topic"])[1].warnings()
    assert warning.startswith('rows: the columns "Author", "votes" are not read.')
    assert not list(read(rows, {"author": None, "votes": None}, ["topic"])[1].warnings())


@pytest.mark.parametrize(
    ("row", "columns", "unread"),
    [
        ({"messages": [Q | {"role": "system"}, Q, A], "system": "S", "history": "Long"}, {}, ["system", "history"]),
        ({"messages": [Q, A], "functions": "def f(): ...", "input": "I"}, {}, ["functions", "input"]),
        ({"messages": [Q, A], "functions": [{"name": "f"}], "system": "S", "weight": 1.0}, {}, []),
        (EXCHANGE | {"label": True}, {}, []),
        (EXCHANGE | {"label": "sport", "rejected": "B"}, {}, ["label", "rejected"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"completion": "chosen"}, []),
        (EXCHANGE | {"Lang": "en"}, {"language": "lang"}, ["lang"]),
        ({"text": "C Q", "context": "C"}, {}, []),
        ({"input_ids": [1], "attention_mask": [1]}, {}, []),
    ],
)
def test_a_column_counts_as_read_only_if_it_is_used(row, columns, unread):
    assert list(read([row], columns)[1].unread) == unread


def test_the_processes_counts_name_all_their_columns():
    whole = Tally("rows")
    for name in "aba":
        whole.add(read([EXCHANGE | {name: "x"}])[1])
    assert list(whole.unread) == ["a", "b"]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (EXCHANGE | {"context": "C"}, "C\n\nQ"),
        (EXCHANGE | {"passages": ["C", "D"], "input": "I"}, "C\n\nD\n\nQ\n\nI"),
        ({"instruction": "Q", "Context": "C", "output": "A"}, "C\n\nQ"),
        ({"instruction": "Q", "context": "", "output": "A"}, "Q"),
        ({"prompt": "Read C. Q", "context": "C", "completion": "A"}, "Read C. Q"),
    ],
)
def test_a_passage_joins_the_prompt_once(row, prompt):
    (example,), tally = read([row])
    assert (example.messages, tally.unread) == ([Q | {"content": prompt}, A], {})


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        (EXCHANGE, "Weight", 0),
        (LABELLED, "sample_weight", "0.5"),
        (EXCHANGE, "image", "a.png"),
        (EXCHANGE, "context", {"title": "C"}),
        ({"messages": [Q, A]}, "passage", "C"),
        ({"text": "T"}, "completion", "A"),
        ({"text": "T"}, "system", "S"),
        (LABELLED, "context", "C"),
    ],
)
def test_a_column_that_changes_the_meaning_is_refused_until_it_is_left_out(row, name, value):
    with pytest.raises(InputError, match=f'row 1: "{name}" changes what the row means.*columns: {{{name}: null}}'):
        read([row | {name: value}])
    assert read([row | {name: value}], {name: None})[0] == read([row])[0]


def test_ktos_label_may_be_a_number():
    assert [bool(one.flaw) for one in read([EXCHANGE | {"label": n} for n in (0, "0.0", 1)])[0]] == [True, True, False]


@pytest.mark.parametrize("names", [("question", "sentence"), ("question", "passage"), ("question1", "question2")])
def test_both_texts_of_a_pair_are_read(names):
    (example,), tally = read([dict(zip(names, "ab", strict=True)) | {"label": "yes", "idx": 0}])
    assert (example.text, example.text_pair, tally.unread) == ("a", "b", {})


@pytest.mark.parametrize("kind", [int, float, bool])
@pytest.mark.parametrize("write", ["to_csv", "to_parquet", "to_json"])
def test_a_column_for_each_label(tmp_path, kind, write):
    flags = {"Heavy Rain": [1, 0, 0], "sun": [1, 1, 0]}
    table = pd.DataFrame({"id": [0, 1, 1], "text": ["a", "b", "c"], "votes": [0, 1, 7]} | flags)
    getattr(table.astype(dict.fromkeys(flags, kind)), write)(path := tmp_path / write.replace("_", "."))
    examples, tally = read(path, reader=labelled_text)
    assert [dict(one.label) for one in examples] == table[list(flags)].to_dict("records")
    assert list(tally.unread) == ["votes"]
    assert [one.label for one in read(path, {"label": ["sun"]}, reader=labelled_text)[0]] == [
        [("sun", applies)] for applies in flags["sun"]
    ]
    with pytest.raises(InputError, match='"votes" is 7, and is a column of labels'):
        read(path, {"label": ["sun", "votes"]}, reader=labelled_text)


def test_an_empty_cell_is_a_zero_only_in_a_column_with_no_zeros():
    rows = [{"text": "T", "ticked": a, "rated": b} for a, b in [(1, 0), ("", ""), (None, 1)]]
    labels = [dict(one.label) for one in read(rows, reader=labelled_text)[0]]
    assert labels == [{"ticked": 1, "rated": 0}, {"ticked": 0}, {"ticked": 0, "rated": 1}]


def test_a_stray_cell_in_a_column_of_labels_is_named():
    rows = [{"text": "T", "a": "1", "b": "0", "c": cell} for cell in ("1", "#N/A", "0")]
    with pytest.raises(InputError, match='row 2: "c" is #N/A'):
        read(rows, reader=labelled_text)


def test_only_label_maps_to_a_list():
    with pytest.raises(InputError, match='only "label" takes a list'):
        read([LABELLED], {"text": ["a", "b"]})


@pytest.mark.parametrize("keep", [[], ["label"]])
def test_rows_that_a_dataset_marks_as_unlabelled_are_dropped_and_counted(keep):
    rows = datasets.Dataset.from_dict({"text": list("abcd"), "label": [0, -1, 1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    examples, tally = read(rows, keep=keep)
    assert [(one.text, one.label) for one in examples] == [("a", "no"), ("c", "yes")]
    assert "dropped 2 of 4 rows" in next(tally.warnings())
    with pytest.raises(InputError, match="leaves none"):
        read(rows.select([1, 3]), keep=keep)
