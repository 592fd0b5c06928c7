"""Files as spreadsheets, pandas and data pipelines save them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest

from retention_trainer import InputError
from retention_trainer.data.files.locations import is_path, local_files, open_parts
from retention_trainer.data.starter import named_topics

CELLS = [["prompt", "completion"], ['Say "NA", twice;\nthen stop', "007"], ["Café “crème”?", "1e5"]]
ROWS = [dict(zip(CELLS[0], cells, strict=True)) for cells in CELLS[1:]]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(rows):
    return [row for _, part in open_parts(rows) for _, row in part]


def table(delimiter=",", cells=CELLS):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(cells)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


FILES = {
    "a.ndjson": JSON_LINES,
    "a.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "a.CSV.bz2": bz2.compress(table().encode("utf-16")),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "utf16.jsonl": JSON_LINES.encode("utf-16"),
    "big-endian.csv": f"\ufeff{table()}".encode("utf-16-be"),
    "cp1252.csv": table(";").encode("cp1252"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented.json": json.dumps({"data": ROWS}, indent=2),
    **{f"{kind}.json": pd.DataFrame(ROWS).to_json(orient=kind) for kind in ("columns", "index", "split", "table")},
    "sep.csv": "sep=|\r\n" + table("|"),
    "title.csv": "Support answers,\n,\n" + table(),
    "titles.csv": "Support answers\nAs of March\n\n" + table(";"),
    "title.tsv": "Support answers\n" + table("\t"),
    "excel.txt": table("\t").encode("utf-16"),
    "commas.txt": table(),
    "lines.txt": JSON_LINES,
    "array.txt": json.dumps(ROWS, indent=2),
    "a.xlsx": workbook(Rows=CELLS),
    "title.xlsx": workbook(Rows=[[None, "Support answers"], [], *([None, *cells] for cells in CELLS)]),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode() if isinstance(FILES[name], str) else FILES[name])
    assert [{key: row[key] for key in row if key != "index"} for row in read(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "Hello, world\nGoodbye, all\n", ["Hello, world", "Goodbye, all"]),
        ("a.txt", "Yes,sir\nNo,madam\nWell,then\n", ["Yes,sir", "No,madam", "Well,then"]),
        ("a.txt", "你好,世界\n再见,朋友\n", ["你好,世界", "再见,朋友"]),
        ("a.txt", "The text,once read\nis gone,for good\n", ["The text,once read", "is gone,for good"]),
        ("a.txt", "Anna\tGood morning\nBen\tHello\n", ["Anna\tGood morning", "Ben\tHello"]),
        ("a.tsv", 'id\ttext\n1\t"Go."\n2\tHe said "go"\n', ['"Go."', 'He said "go"']),
        ("a.tsv", 'client_id\ttext\tage\n1\t"Go."\t\n2\t"Open\n3\tshut"\t\n', ['"Go."', '"Open', 'shut"']),
        ("a.txt", "\tIndented\n\tprose\n", ["\tIndented", "\tprose"]),
        ("a.txt", "[1] A note\n{braces}\n", ["[1] A note", "{braces}"]),
        ("a.csv", "text\na;b\nc;d\n", ["a;b", "c;d"]),
        ("a.csv", ",text\n0,a\n1,b\n", ["a", "b"]),
        ("a.tsv", 'id\ttext\n1\t"Red" is\n2\t"blue"\n', ['"Red" is', '"blue"']),
        ("a.tsv", 'id\ttext\n1\t"""Red"" is"\n2\t"blue"\n', ['"Red" is', "blue"]),
        ("a.jsonl", '{"text": "a", "data": [{"text": "b"}]}\n' * 2, ["a", "a"]),
    ],
)
def test_text_that_resembles_another_layout_stays_text(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert [row["text"] for row in read(tmp_path / name)] == texts


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            ("utf-8", text)
            for text in (
                "é",
                "→→→ ░▒▓ ¤¤¤",
                "Ã©",
                "a" + ("я" * 999 + ", ") * 300,
                "ab" + ("я" * 999 + ", ") * 300,
                "la risposta è: “allora…”",
                "# coding: cp1252 é",
            )
        ),
        *(("cp1252", text) for text in ("é", "Größe: ½ °C", "¿Qué año?", "À Noël, le café coûte 5 €, “très cher”")),
        ("utf-16", "a" + ("😊" * 999 + ", ") * 150),
        ("utf-16", "ab" + ("😊" * 999 + ", ") * 150),
    ],
    ids=lambda value: value[:8],
)
@pytest.mark.parametrize("plain_lines", [0, 300])
def test_the_encoding_is_found_wherever_the_first_accent_is(tmp_path, encoding, text, plain_lines):
    (tmp_path / "a.txt").write_bytes((("plain " * 100 + "\n") * plain_lines + text).encode(encoding))
    assert read(tmp_path / "a.txt")[-1] == {"text": text}


def test_a_damaged_byte_far_into_a_file_is_named_by_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(("café " * 100 + "\n").encode() * 2000 + b"caf\xe9\n")
    with pytest.raises(InputError, match="line 2001: damaged text"):
        read(tmp_path / "a.txt")


def test_a_compressed_file_is_streamed(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((json.dumps({"text": "a" * 10_000}) + "\n").encode() * 2000))
    tracemalloc.start()
    count = sum(1 for _ in next(open_parts(tmp_path / "a.jsonl.gz"))[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 2_000_000) == (2000, True)


def test_a_workbooks_values_are_as_typed(tmp_path):
    typed = {"42": 42, "0.3": 0.1 + 0.2, "TRUE": True, "2024-01-05": datetime.date(2024, 1, 5), "a\nb": "a_x000D_\nb"}
    formatted = {"007": (7, "000"), "1.50": (1.5, "0.00"), "25%": (0.25, "0%")}
    book = openpyxl.Workbook()
    for value in ["text", *typed.values()]:
        book.active.append([value])
    for value, number_format in formatted.values():
        book.active.cell(book.active.max_row + 1, 1, value).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert [row["text"] for row in read(tmp_path / "a.xlsx")] == [*typed, *formatted]


def test_one_of_several_sheets_must_be_named(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(workbook(Old=CELLS[:2], New=CELLS))
    assert read(f"{tmp_path}/a.xlsx@New") == ROWS
    with pytest.raises(InputError, match=r"its sheets are Old, New\. Name one, as in a\.xlsx@Old"):
        read(tmp_path / "a.xlsx")


def write_files(folder, names):
    """Each file holds one row, which is its name."""
    for name in names.split():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = {".csv": f"text\n{name}\n", ".txt": name}.get(path.suffix, json.dumps({"text": name}))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
        if path.suffix == ".parquet":
            pd.DataFrame([{"text": name}]).to_parquet(path)


@pytest.mark.parametrize(
    ("names", "suffix", "wanted", "left_out"),
    [
        ("billing.jsonl train-tickets.jsonl", "", "billing.jsonl train-tickets.jsonl", ""),
        ("billing.jsonl dev-tools.jsonl", "", "billing.jsonl dev-tools.jsonl", ""),
        ("chat.jsonl training_2025.jsonl", "", "chat.jsonl training_2025.jsonl", ""),
        ("a.csv b.jsonl training_2025.jsonl", "@train[1:]", "b.jsonl training_2025.jsonl", ""),
        ("train.parquet test.parquet", "@test+train[:1]", "test.parquet train.parquet", ""),
        ("chat.jsonl training.jsonl", "", "chat.jsonl training.jsonl", ""),
        ("train_01.csv train_02.csv labels.csv", "", "train_01.csv train_02.csv", "'labels.csv'"),
        ("a.csv dev-tools.csv train-tickets.csv", "", "train-tickets.csv", "'a.csv', 'dev-tools.csv'"),
        ("a.jsonl b.csv c.jsonl.gz d/e.parquet .f.csv README.md", "", "a.jsonl b.csv c.jsonl.gz d/e.parquet", ""),
        ("a.csv LICENSE.txt stats.json", "", "a.csv", "'LICENSE.txt', 'stats.json'"),
        ("train.jsonl test.jsonl", "", "train.jsonl", ""),
        ("train.jsonl test.jsonl", "@test", "test.jsonl", ""),
        ("train.jsonl extra.jsonl", "", "train.jsonl", "'extra.jsonl'"),
        ("qa_train.csv qa_dev.csv labels.csv", "@validation", "qa_dev.csv", "'labels.csv'"),
        ("train/a.csv train/b.jsonl test/a.csv", "", "train/a.csv train/b.jsonl", ""),
        (
            "data/sft-00000-of-00001.parquet data/gen-00000-of-00001.parquet",
            "@sft",
            "data/sft-00000-of-00001.parquet",
            "",
        ),
        ("train.jsonl test.jsonl a.csv", "/*.jsonl", "test.jsonl train.jsonl", ""),
        ("a.csv b/c.csv notes.md", "/**", "a.csv b/c.csv", "'notes.md'"),
        ("1.csv 2.csv 3.csv", "/[12].csv", "1.csv 2.csv", ""),
    ],
)
def test_a_folder_or_a_glob_gives_every_file_or_names_those_left_out(
    tmp_path, caplog, names, suffix, wanted, left_out
):
    write_files(folder := tmp_path / "set [v2]", names)
    assert [row["text"] for row in read(f"{folder}{suffix}")] == wanted.split()
    assert [message.split("not read: ")[1].split(". To")[0] for message in caplog.messages] == [left_out] * bool(
        left_out
    )


@pytest.mark.parametrize(
    "split", ["train[:3]", "train[-2:]", "train[15%:55%]", "train[8:99]", "test+train[:25%]", "train[:0]+test", "all"]
)
def test_a_slice_has_the_rows_that_datasets_takes_and_their_cells_as_typed(tmp_path, split):
    (folder := tmp_path / "set").mkdir()
    (folder / "README.md").write_text("---\nconfigs:\n- {config_name: default}\n---\n")
    for name, numbers in (("train", range(10)), ("test", range(10, 13))):
        (folder / f"{name}.csv").write_text("text\n" + "".join(f"{number:03}\n" for number in numbers))
    taken = datasets.load_dataset(str(folder), split=split, cache_dir=tmp_path / "cache")["text"]
    assert read(f"{folder}@{split}") == [{"text": f"{number:03}"} for number in taken]


def test_questions_with_no_header_get_the_names_of_their_columns(tmp_path):
    cells = [['Is "a; b; c; d; e; f; g"\nsorted, or not?', "1", "1", "007", "NA", "B"], ["Why?", *"wxyz", "D"]]
    (tmp_path / "a.csv").write_text(table(cells=cells))
    (tmp_path / "b.csv").write_text(table(cells=[names := ["question", *"ABCD", "answer"], *cells]))
    assert (
        read(tmp_path / "a.csv") == read(tmp_path / "b.csv") == [dict(zip(names, row, strict=True)) for row in cells]
    )


def test_a_folder_of_other_splits_is_not_taken_for_train(tmp_path):
    write_files(tmp_path, "test.csv dev.csv")
    with pytest.raises(InputError, match=r'no split "train" \(found validation, test'):
        read(tmp_path)


def test_a_repository_and_a_saved_dataset_may_have_brackets_in_their_paths(tmp_path):
    write_files(folder := tmp_path / "set [v2]", "a.csv b.csv")
    (folder / "README.md").write_text("---\nconfigs:\n- {config_name: default, data_files: b.csv}\n---\n")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert read([folder, (tmp_path / "saved").rename(tmp_path / "saved [v2]")]) == [{"text": "b.csv"}, *ROWS]


def test_a_list_is_read_in_order_and_each_file_keeps_its_folder(tmp_path):
    write_files(tmp_path, "new/b.csv old/a.jsonl old/c.jsonl")
    paths = [f"{tmp_path}/old/*.jsonl", tmp_path / "new/b.csv"]
    found = [(folder.name, row["text"]) for folder, part in open_parts(paths) for _, row in part]
    assert found == [("old", "old/a.jsonl"), ("old", "old/c.jsonl"), ("new", "new/b.csv")]
    assert local_files([*paths, "org/set@train[:5]"]) == [tmp_path / name for _, name in found]
    assert local_files(f"{tmp_path}/old@test") == [tmp_path / "old"]
    assert local_files(ROWS) == local_files(None) == local_files("a\0/*") == local_files("a" * 9000) == []
    assert [is_path(rows) for rows in (paths, (Path(),), ROWS, [])] == [True, True, False, False]


@pytest.mark.parametrize(("name", "message"), [("b.csv", "no such file"), ("*.tsv", "it matches no file")])
def test_a_wrong_name_in_a_list_is_refused_before_any_row(tmp_path, name, message):
    write_files(tmp_path, "a.csv")
    with pytest.raises(InputError, match=message):
        open_parts([tmp_path / "a.csv", tmp_path / name])


def test_the_starter_set_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="task of its own"):
        named_topics(["a.csv", "starter:code"])
