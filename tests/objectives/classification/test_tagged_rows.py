"""Tagging schemes and spans of characters, up to the labels that a tagger is taught."""

import json

import pytest
import transformers as hf

pytest.importorskip("seqeval")

from retention_trainer import InputError, RetentionConfig
from retention_trainer.data.sources import Source
from retention_trainer.objectives.classification.tokens import TokenClassification

from ... import tiny_kinds

#: The same entities: two words, one word right after those, and three words.
SCHEMES = {
    "BIO": "B-X I-X B-X O B-Y I-Y I-Y",
    "IOB1": "I-X I-X B-X O I-Y I-Y I-Y",
    "IOE2": "I-X E-X E-X O I-Y I-Y E-Y",
    "BIOES": "B-X E-X S-X O B-Y I-Y E-Y",
    "BILOU": "B-X L-X U-X O B-Y I-Y L-Y",
    "BMES": "B-X E-X S-X O B-Y M-Y E-Y",
}
TEXT, X = "the red cat, is", {"start": 4, "end": 11}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_kinds.tokenizer()


@pytest.fixture
def encode(tokenizer):
    def encode(row, names="O B-X I-X B-Y I-Y"):
        config = hf.BertConfig(id2label=dict(enumerate(sorted(set(names.split()))))) if names else hf.BertConfig()
        config.architectures = ["BertForTokenClassification"] if names else ["BertModel"]
        objective = TokenClassification(tokenizer, config, RetentionConfig("unused"))
        (example,) = Source([row], "rows").examples(objective.read_columns)
        objective.survey([example])
        encoded = objective.encode(example)
        return example, encoded, " ".join(objective.classes.names[n] for n in encoded.labels if n >= 0)

    return encode


@pytest.mark.parametrize("model", SCHEMES.values(), ids=SCHEMES)
def test_tags_are_converted_to_the_models_scheme(encode, model):
    for tags in [*SCHEMES.values(), "I-X E-X I-X O I-Y I-Y I-Y"]:
        assert encode({"tokens": ["the"] * 7, "tags": tags}, model)[2] == model


@pytest.mark.parametrize(
    ("tags", "model", "taught"),
    [
        ("X X O", "O B-X I-X", "B-X I-X O"),
        ("B-X I-X O", "O X", "X X O"),
        ("B-X I-X O", "O I-X", "I-X I-X O"),
        ("I-NEW I-NEW O", "O B-X I-X", "B-NEW I-NEW O"),
        ("NOUN NOUN X", "NOUN X", "NOUN NOUN X"),
        ("B-X E-X S-X", "", "B-X E-X S-X"),
        ("I-X B-X I-Y", "", "B-X B-X B-Y"),
    ],
)
def test_bare_types_new_types_and_backbones(encode, tags, model, taught):
    assert encode({"tokens": ["the"] * 3, "tags": tags}, model)[2] == taught


def label_studio(*values, **keys):
    return {"result": [{"type": "labels", "value": value} for value in values]} | keys


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "label": [[4, 11, "X"]]},
        {"text": TEXT, "entities": "[(3, 11, 'X')]"},
        {"text": TEXT, "entities": [{"start_offset": 4, "end_offset": 11, "label": "X"}], "relations": []},
        {"text": TEXT, "ents": [X | {"label": "X"}], "spans": {}, "tokens": [{"id": 0, "start": 0, "end": 3}]},
        {"text": TEXT, "spans": [X | {"label": "X"}] * 2, "tokens": [{"text": "the"}], "answer": "accept"},
        {"text": TEXT, "spans": {"start": [4], "end": [11], "label": ["X"]}},
        {"text": TEXT, "mine": json.dumps([X | {"text": "red cat", "labels": ["X"]}]), "annotation_id": "3"},
        {
            "data": {"text": TEXT},
            "annotations": [label_studio(X | {"labels": ["X"]}), label_studio(was_cancelled=True)],
        },
    ],
)
def test_exports_of_spans(encode, tokenizer, row):
    example, encoded, tags = encode(row)
    assert (example.parts, tags, example.remarks) == (["the", "red", "cat", ",", "is"], "O B-X I-X O O", set())
    assert encoded.input_ids.tolist() == tokenizer.encode(TEXT)
    assert tokenizer.decode(encoded.input_ids[: list(encoded.labels).index(0)]).strip() == "the"  # B-X is class 0.


@pytest.mark.parametrize(
    ("row", "tags", "remark"),
    [
        ({"text": "the red cat", "label": []}, "O O O", ""),
        ({"text": "the red cat", "_task_hash": 1, "answer": "accept"}, "O O O", ""),
        ({"text": "the red cat", "label": [[4, 6, "X"]]}, "O B-X O", "cuts a word"),
        ({"text": "the red cat", "label": [[4, 7, "Y"], [4, 11, "X"]]}, "O B-X I-X", "overlap"),
        ({"text": "我在北京。", "label": [[2, 4, "X"]]}, "O O B-X I-X O", ""),
        ({"text": "😀\n नमस्ते cat", "label": [[3, 9, "X"]]}, "O B-X O", ""),
    ],
)
def test_spans_that_do_not_follow_the_spaces(encode, row, tags, remark):
    example, _, found = encode(row)
    assert found == tags and [remark in one for one in example.remarks] == ([True] if remark else [])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"label": [[4, 99, "X"]]}, "in a text of 15 characters"),
        ({"label": [[4, 7]]}, "is not a span"),
        ({"label": [[4, 7, 2]]}, "the number 2"),
        ({"spans": [X | {"label": "X", "text": "blue"}]}, '"blue" is not at'),
        ({"spans": [], "answer": "reject"}, "no accepted spans"),
        ({"spans": [[0, 3, "X"]], "ents": [[4, 7, "X"]]}, "both hold spans"),
    ],
)
def test_bad_spans_are_refused(encode, keys, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        encode({"text": TEXT} | keys)


def test_spacys_training_pairs(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([[TEXT, {"entities": [[4, 11, "X"]]}]]))
    assert [row for *_, row in Source(path, "rows").records()] == [{"text": TEXT, "entities": [[4, 11, "X"]]}]
