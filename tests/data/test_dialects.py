"""Rows as other programs write them, against the same conversation written out in Transformers' form."""

import base64
import json

import datasets
import pytest
from PIL import Image

from retention_trainer import InputError
from retention_trainer.data.files.images import to_png
from retention_trainer.data.multimodal import IMAGE, image_files, multimodal_conversation
from retention_trainer.data.sources import Source

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
F, G = {"name": "f", "arguments": {"n": 1}}, {"name": "g", "arguments": '{"n": 2}'}
RESULT = {"role": "tool", "name": "f", "content": "41"}


def read(row, columns=None):
    (example,) = Source([row], "rows", columns).examples()
    return example


def calling(*calls, **rest):
    return A | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]} | rest


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in [("human", "Q"), *turns]]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [Q, A | {"content": [{"type": "text", "value": "A"}]}]}, [A]),
        ({"messages": [Q, A | {"content": [{"type": "text", "text": None, "content": "A"}]}]}, [A]),
        ({"messages": [Q, A | {"content": [{"type": "output_text", "text": "A"}]}]}, [A]),
        (
            {"messages": [Q, A | {"content": [{"type": "reasoning", "value": "hm"}, "A"]}]},
            [A | {"reasoning_content": "hm"}],
        ),
        ({"messages": [Q, {"role": "assistant", "content": None, "refusal": "A"}]}, [A]),
        (sharegpt(("Model", "A"), ("user", "Q"), ("bot", "A")), [A, Q, A]),
        (sharegpt(("function_call", json.dumps(F)), ("observation", "41"), ("gpt", "A")), [calling(F), RESULT, A]),
        (
            sharegpt(("function_call", json.dumps([F, G])), ("ipython", "41"), ("ipython", {"é": 2})),
            [calling(F, G), RESULT, RESULT | {"name": "g", "content": '{"é": 2}'}],
        ),
        (sharegpt(("gpt", "A"), ("tool_call", json.dumps(F)), ("tool_call", G)), [calling(F, G, content="A")]),
        (sharegpt(("function_call", f"<think>\nhm\n</think>\n{json.dumps(F)}")), [calling(F, reasoning_content="hm")]),
        (
            {"messages": [Q, {"role": "assistant", "function_call": G}, RESULT | {"role": "function"}]},
            [calling(G), RESULT],
        ),
        ({"prompt": str([Q]), "completion": json.dumps([A])}, [A]),
    ],
)
def test_turns(row, expected):
    assert read(row).messages == [Q, *expected]


def test_bare_functions_become_tools():
    for row in ({"messages": [Q, A], "functions": [{"name": "f"}]}, sharegpt() | {"tools": '[{"name": "f"}]'}):
        assert read(row).tools == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [("weight", "0", 1), ("loss_weight", 0.0, 1.0), ("train", False, True), ("loss", 0, 1), ("masked", True, False)],
)
def test_every_mark_of_an_untrained_turn_becomes_a_weight_of_0(key, off, on):
    turns = read({"messages": [Q, A | {key: off}, Q, A | {key: on}, Q, A | {key: None}]}).messages
    assert [turn.get("weight", 1) for turn in turns[1::2]] == [0, 1, 1]


def test_system_and_history_open_the_prompt():
    earlier = [Q | {"content": "q"}, A | {"content": "a"}]
    for history in ([["q", "a"]], "[('q', 'a')]"):
        example = read({"instruction": "Q", "output": "A", "system": "S", "history": history})
        assert (example.messages, example.first_supervised) == ([SYSTEM, *earlier, Q, A], 4)
    assert read(sharegpt(("gpt", "A")) | {"system": "S"}).messages == [SYSTEM, Q, A]
    assert read({"messages": [SYSTEM, Q, A], "system": "S", "history": "A patient's"}).messages == [SYSTEM, Q, A]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, Q]}, "chosen"),
        ({"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"}, "chosen"),
        (sharegpt() | {"chosen": {"from": "gpt", "value": "A"}}, "chosen"),
        ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": []}, "preferred_output"),
    ],
)
def test_a_preference_pair_names_the_mapping_that_reads_it(row, column):
    assert f"columns: {{completion: {column}}}" in read(row).flaw
    example = read(row, {"completion": column})
    assert (example.messages, example.first_supervised, example.flaw) == ([Q, A], 1, None)


def test_turns_that_pandas_and_datasets_wrote_to_a_table(tmp_path):
    chats = [[Q, A], [Q | {"content": 'it\'s "} {"\n' * 9}, A]]
    dataset = datasets.Dataset.from_dict({"messages": chats})
    dataset.to_pandas().to_csv(tmp_path / "arrays.csv", index=False)
    dataset.to_pandas().map(list).to_csv(tmp_path / "lists.csv", index=False)
    for name in ("arrays.csv", "lists.csv"):
        assert [example.messages for example in Source(tmp_path / name, "rows").examples()] == chats


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [Q | {"content": [{"type": "text", "words": "Q"}]}]}, 'turn 1: .* no "text" .found "words"'),
        (sharegpt(("function_call", "f(1)")), 'turn 2: "function_call" is text that is not JSON'),
        (sharegpt(("function_call", "{}")), 'turn 2: a call has no "name"'),
        ({"messages": "[print('ran')]"}, "not JSON"),
        ({"chosen": [Q, A], "rejected": [Q, A]}, "columns: {messages: chosen}"),
    ],
)
def test_what_cannot_be_read_is_an_error(row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        read(row)


def test_an_inline_image_is_read_and_a_link_is_refused():
    def show(part):
        row = {"messages": [Q | {"content": [{"type": "text", "value": "Q"}, part]}, A]}
        return next(Source([row], "rows").examples(multimodal_conversation))

    png = to_png(Image.new("RGB", (3, 2), "red"))
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    for kind, held in (("image_url", {"image_url": {"url": url}}), ("input_image", {"image_url": url})):
        example = show({"type": kind} | held)
        assert (example.messages[0]["content"], image_files(example.payload)) == ("Q" + IMAGE, [png])
    with pytest.raises(InputError, match="none is fetched"):
        show({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}})
