import csv
import gzip
import json
import math
import unicodedata

import datasets
import pytest

from retention_trainer import InputError
from retention_trainer.data.columns.labelled import labelled_text
from retention_trainer.data.sources import Source

ROWS = [
    {"prompt": "Agent?", "completion": "007"},
    {"prompt": 'Say "NA", twice;\nthen stop', "completion": "NA"},
    {"prompt": "Café?", "completion": "1e5"},
    {"prompt": "When?", "completion": "2024-01-05"},
    {"prompt": "None", "completion": "TRUE"},
]
PAIRS = [(row["prompt"], row["completion"]) for row in ROWS]


def read(rows, **kwargs):
    return [tuple(turn["content"] for turn in e.messages) for e in Source(rows, "rows", **kwargs).examples()]


def write_table(path, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([[" Prompt", "COMPLETION", ""], *PAIRS, [], ["", ""]])


def write_folder(path, name):
    path.mkdir()
    WRITERS[f"a.{name.rpartition('.')[2]}"](path / name)


def write_joined(path):
    write_table(path, encoding="utf-8-sig")
    header, first, rest = path.read_bytes().split(b"\r\n", 2)
    path.write_bytes(b"\r\n".join([header, first, header, rest]))


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
WRITERS = {
    "a.jsonl": lambda path: path.write_text(JSON_LINES, encoding="utf-8"),
    "windows.jsonl": lambda path: path.write_bytes(JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=1)),
    "array.jsonl": lambda path: path.write_text(json.dumps(ROWS)),
    "lines.json": lambda path: datasets.Dataset.from_list(ROWS).to_json(path),
    "a.csv": write_table,
    "excel.CSV": lambda path: write_table(path, ";", "utf-8-sig"),
    "a.tsv": lambda path: write_table(path, "\t"),
    "commas.tsv": write_table,
    "joined.csv": write_joined,
    "folder_of_csv": lambda path: write_folder(path, "train.csv"),
    "folder_of_jsonl": lambda path: write_folder(path, "train.jsonl"),
    "a[1].parquet": lambda path: datasets.Dataset.from_list(ROWS).to_parquet(path.open("wb")),
    "saved": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path),
    "saved_splits": lambda path: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_text_as_typed(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == PAIRS


def test_plain_text_gives_a_row_for_each_line(tmp_path):
    (tmp_path / "a.txt").write_bytes('007\r\n\r\n  café, "NA"\r\n \nNone'.encode("utf-8-sig"))
    for source in (tmp_path / "a.txt", tmp_path):
        assert [example.text for example in Source(source, "rows").examples()] == ["007", '  café, "NA"', "None"]


def test_a_broken_line_in_a_datasets_folder_is_named(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "a"}\n{"text"\n')
    with pytest.raises(InputError, match=r"train\.jsonl, line 2: not valid JSON"):
        read(tmp_path)


def test_labels_that_look_alike_are_one_class_and_one_task(tmp_path):
    names = ["café noir", unicodedata.normalize("NFD", "café noir"), " café\xa0noir ", "1", "1.0", "1.50", "007"]
    (tmp_path / "a.csv").write_text("Text;Label\n" + "".join(f"a;{name}\n" for name in names), encoding="utf-8")
    examples = list(Source(tmp_path / "a.csv", "rows").examples(labelled_text, keep=["label"]))
    assert [example.label for example in examples] == ["café noir"] * 3 + ["1", "1", "1.50", "007"]
    assert {example.kept["label"] for example in examples[:3]} == {"café noir"}


def test_dataset_objects():
    dataset = datasets.Dataset.from_list(ROWS)
    assert read(dataset) == read(dataset.to_iterable_dataset()) == read(ROWS) == PAIRS


def test_a_dataset_repository_with_config_and_split(tmp_path):
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: other, data_files: [{split: train, path: a.parquet}]}\n"
        "- {config_name: main, data_files: [{split: train, path: a.parquet}, {split: test, path: b.parquet}]}\n---\n"
    )
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(ROWS[1:]).to_parquet(tmp_path / "b.parquet")
    assert read(f"{tmp_path}:main") == PAIRS[:1]
    assert read(f"{tmp_path}:main@test[:2]") == PAIRS[1:3]


def test_spaces_after_commas_are_layout_only_if_the_header_has_them(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion\na, "b, c"\n')
    (tmp_path / "b.csv").write_text("prompt,completion\na, b\n")
    assert read(tmp_path / "a.csv") + read(tmp_path / "b.csv") == [("a", "b, c"), ("a", " b")]


def test_json_numbers_and_booleans_are_text(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"prompt": "?", "completion": {value}}}\n' for value in ("42", "1.50", "true", "0")))
    assert [answer for _, answer in read(path)] == ["42", "1.50", "true", "0"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        {"Messages": '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]'},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]},
        {"instruction": "Q", "input": None, "output": "A"},
        {"instruction": "Q", "input": math.nan, "output": "A"},
        {"INSTRUCTION": "Q", "Output": "A"},
        {"messages": [{"role": "User ", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        {"instruction": "Q", "input": "", "output": "A", "text": "ignored"},
    ],
)
def test_layouts(row):
    assert read([row]) == [("Q", "A")]


def test_an_alpaca_input_follows_its_instruction():
    assert read([{"instruction": "Q", "input": "None", "output": "A"}]) == [("Q\n\nNone", "A")]


@pytest.mark.parametrize(("split_by", "value"), [("label", "stop"), ("name", "stop"), ("track", "7")])
def test_rows_are_split_by_the_mapped_column(split_by, value):
    source = Source([{"text": "Halt", "label": 14, "name": "stop", "track": 7}], "rows", {"label": "name"})
    (example,) = source.examples(labelled_text, keep=[split_by])
    assert (example.label, example.kept) == ("stop", {split_by: value})


def test_mapped_columns_win():
    row = {"Question": "Q", "text": "A", "messages": [{"role": "user", "content": "other"}]}
    assert read([row], columns={"prompt": "question", "completion": "text"}) == [("Q", "A")]


def test_tool_calls_keep_their_own_arguments():
    def row(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "Q"}, call]}

    examples = Source(datasets.Dataset.from_list([row({"city": "Oslo"}), row({"n": 2})]), "rows").examples()
    assert [e.messages[1]["tool_calls"][0]["function"]["arguments"] for e in examples] == [{"city": "Oslo"}, {"n": 2}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b"1\n", "line 1: not a JSON object"),
        ("a.jsonl", b"\n", "a.jsonl: no rows"),
        ("a.jsonl", b'{"q": "a", "r": "b"}', r'line 1: .*found "q", "r".*Accepted: messages'),
        ("a.jsonl", b'{"messages": [{"role": "usr", "content": "a"}]}', 'Did you mean "user"'),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', 'turn 1 has no "content"'),
        ("a.jsonl", b'{"prompt": {"a": 1}}', '"prompt" holds a dict'),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a character"),
        ("a.json", b'[{"text": "a"},\n{"text"}]', "a.json, line 2: not valid JSON"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: broken row"),
        ("a.csv", b"text\na,b\nc,d\n", "line 2: 2 cells under a header of 1"),
        ("a.csv", b"My data,2024\nprompt,completion\na,b\n", "title above the column names"),
        ("a.csv", b"```csv\nprompt,completion\na,b\n```\n", "line 1: a Markdown fence"),
        ("a.csv", b"", "a.csv: no rows"),
        ("a.csv", b"text,Text\na,b\n", '"text" and "Text" name the same column'),
        ("a.jsonl", b'{"text": null, "id": 1}', 'found "text" with no value, "id"'),
        ("a.txt", "red\n".encode("utf-16-le"), "line 1: a NUL character, as in UTF-16"),
        ("a.csv", b"text,text\na,b\n", 'two columns are named "text"'),
        ("a.csv", "text\n как пройти к вокзалу?\n".encode("cp1251"), "not text in UTF-8, UTF-16 or Windows-1252"),
        ("a.csv.gz", b"text\na\n", "a.csv.gz: Not a gzipped file"),
        ("a.csv.gz", gzip.compress(b"text\na\n", mtime=0)[:-9], "a.csv.gz: Compressed file ended"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text"\n', mtime=0), "a.jsonl.gz, line 2: not valid JSON"),
        ("a.json", b'{\n"data": [\n{"text"}]}', "a.json, line 3: not valid JSON"),
        ("a.csv", "sep=;\nMy data;\n\nprompt;completion\na;b\nc;d;e".encode("utf-16"), "line 6: 3 cells"),
        ("a.parquet", b"not parquet", "a.parquet: cannot be loaded"),
        ("a.xlsx", b"", "not a workbook"),
        ("a.xls", b"", "unknown kind of file"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_stray_quotes_in_a_tsv_do_not_join_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Hello\ta\nsome\tb\nshe said"\tc\n')
    assert read(tmp_path / "a.tsv") == [('"Hello', "a"), ("some", "b"), ('she said"', "c")]
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Hello\ta\nshe said"\tc\n"two\nlines"\td\n')
    with pytest.raises(InputError, match="line 2: a cell opens a quote that a later row closes"):
        read(tmp_path / "a.tsv")


def test_a_split_that_a_saved_dataset_lacks_is_refused(tmp_path):
    WRITERS["saved"](tmp_path / "saved")
    with pytest.raises(InputError, match='no split "test"'):
        read(f"{tmp_path / 'saved'}@test")
