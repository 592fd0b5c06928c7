"""An embedding model's rows, in the layouts that its data sets are published in."""

from pathlib import Path

import pytest

from retention_trainer.data.columns.pairs import are_all_matches, query_and_passages
from retention_trainer.data.examples import Cells
from retention_trainer.errors import InputError, UnusableRow


def read(row, keep=(), **columns):
    return query_and_passages(Cells(row, "row 1", columns, keep, Path()))


def titled(*texts):
    return [{"docid": "7", "title": text[0], "text": text[2]} for text in texts]


@pytest.mark.parametrize(
    "row",
    [
        {"pos": ["a b", "c d"], "neg": ["e f", "g h"]},
        {"pos": '["a b", "c d"]', "neg": "['e f', 'a b', 'g h']"},
        {"pos": ["a b", "c d"], "neg": ["e f", "x", "g h"], "pos_scores": [9, 2], "neg_scores": "[3, 9.5, -1]"},
        {"positive_passages": titled("a b", "c d"), "negative_passages": str(titled("e f", "g h"))},
        {"positive_ctxs": titled("a b", "c d"), "negative_ctxs": titled("g h"), "hard_negative_ctxs": titled("e f")},
        {"positive_1": "a b", "positive_2": "c d", "negative_1": "e f", "negative_2": "g h", "negative_3": ""},
        {"passages": ["e f", "a b", "g h", "c d"], "labels": [0, 2, 0, 1]},
    ],
)
def test_lists_of_positives_and_negatives(row):
    example = read({"query": "q"} | row)
    assert (example.parts, example.positives, example.score) == (["q", "a b", "c d", "e f", "g h"], 2, None)


def test_a_passage_that_looks_like_a_list_of_numbers_is_text():
    assert read({"query": "[]", "positive": "[1, 2]"}).parts == ["[]", "[1, 2]"]


@pytest.mark.parametrize(
    ("names", "column", "value", "score"),
    [
        ("sentence1 sentence2", "similarity_score", "4,5", 4.5),
        ("anchor positive", "label", 0, 0),
        ("query passage", "Relevance", "3", 3),
        ("question1 question2", "is_duplicate", False, 0),
        ("text1 text2", "label", "not_duplicate", 0),
        ("premise hypothesis", "label", 0, 1),
        ("premise hypothesis", "label", "2.0", 0),
        ("sentence1 sentence2", "gold_label", "neutral", 0.5),
    ],
)
def test_a_higher_score_is_a_better_match(names, column, value, score):
    example = read(dict(zip(names.split(), "ab", strict=True)) | {column: value})
    assert (example.parts, example.score) == (["a", "b"], score)


def test_a_column_of_topics_that_rows_are_split_by_is_no_score():
    assert read({"anchor": "a", "positive": "b", "label": "sport"}, keep=["label"]).score is None


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ({"hypothesis": "b", "label": -1}, UnusableRow, "no score"),
        ({"positive": "b", "score": None}, UnusableRow, '"score" with no value'),
        ({"positive": "b", "score": "n/a"}, UnusableRow, "no score"),
        ({"pos": [], "neg": ["c"]}, UnusableRow, "is empty"),
        ({"positive": "b", "label": "sport"}, InputError, '"label" is "sport"'),
        ({"positive": "b", "rating": 1, "relevance": 2}, InputError, '"rating" and "relevance"'),
        ({"positive": "b", "negative": "c", "label": 0}, InputError, "which passage it scores"),
        ({"passages": ["b", "c"]}, InputError, "which passages match"),
        ({"positive": "b", "distance": 3}, InputError, '"distance"'),
    ],
)
def test_what_is_unclear_is_refused_by_name(row, error, message):
    with pytest.raises(error, match=message):
        read({"anchor": "a"} | row)


def test_scores_are_read_together():
    def rows(*labels, **columns):
        return [read({"sentence1": "a", "sentence2": "b", "label": label}, **columns) for label in labels]

    assert are_all_matches(rows(1, 1)) and not are_all_matches(rows(0, 1, 2, score="label"))
    for labels, message in {(0, 1, 2): "as in NLI", (0, 0): "the same in every row"}.items():
        with pytest.raises(InputError, match=message):
            are_all_matches(rows(*labels))
