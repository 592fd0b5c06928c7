"""The public data of `scripts.scoreboard`, as the four sets of rows that each of its recipes reads."""

import subprocess
from pathlib import Path
from typing import Any

import datasets

from retention_trainer.data.files.text_files import read_text_file
from scripts.harness import Rows, read_rows

#: The rows of `new`, `new_eval`, `old` and `old_eval`.
Parts = dict[str, Rows]
NEW_TYPES = {name: name for name in ("band", "album", "song", "award")}
NEW_EMOTIONS = ("admiration", "amusement", "anger", "curiosity", "love", "sadness")
#: How many rows are taken to learn or protect, and to judge.
SPOKEN_ROWS, SPOKEN_TEST_ROWS, SEARCHED_ROWS = 150, 60, 500
TAGGED_ROWS = {"new": 160, "new_eval": 150, "old": 1500, "old_eval": 700}
EMOTION_TEST_ROWS = 1000
#: So many of COCO's training images are judged too, since its 50 test images could not show a detector kept.
MORE_TEST_IMAGES = 10


def _splits(train: Rows, test: Rows, validation: bool, name: str) -> Parts:
    """For validation, every fifth training row stands in for the test rows."""
    if validation:
        train, test = [row for number, row in enumerate(train) if number % 5], train[::5]
    return {name: train, f"{name}_eval": test}


def _spaced(rows: Rows, count: int) -> Rows:
    return rows if len(rows) <= count else [rows[number * len(rows) // count] for number in range(count)]


def _conll(folder: Path) -> list[Rows]:
    return [[row for _, row in read_text_file(folder / f"{split}.conll")] for split in ("train", "test")]


def _parquet(folder: Path) -> list[Rows]:
    return [datasets.Dataset.from_parquet(str(folder / f"{split}.parquet")).to_list() for split in ("train", "test")]


def music(data: Path, validation: bool, types: dict[str, str]) -> Parts:
    """Return the music rows with just these types, renamed. Every other word is O."""

    def retagged(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"tags": [tag[:2] + types[tag[2:]] if tag[2:] in types else "O" for tag in row["tags"]]}

    train, test = (list(map(retagged, rows)) for rows in _conll(data / "entities" / "music"))
    return _splits(train, test, validation, "new")


def entities(data: Path, validation: bool) -> Parts:
    train, test = _conll(data / "entities" / "ewt")
    parts = music(data, validation, NEW_TYPES) | _splits(train, test, validation, "old")
    return {name: _spaced(rows, TAGGED_ROWS[name]) for name, rows in parts.items()}


def detection(data: Path, validation: bool) -> Parts:
    (train, test), (old, old_test) = (_parquet(data / "detection" / name) for name in ("blood_cells", "coco"))
    old, old_test = old[:-MORE_TEST_IMAGES], old[-MORE_TEST_IMAGES:] + old_test
    return _splits(train, test, validation, "new") | _splits(old, old_test, validation, "old")


def emotions(data: Path, validation: bool) -> Parts:
    """Half the training rows keep only their old labels, and the other half only their new ones."""
    train, test = (read_rows(data / "labels" / "go_emotions" / f"{split}.jsonl") for split in ("train", "test"))
    train, aside = _splits(train, test, True, "all").values()
    test = _spaced(aside if validation else test, EMOTION_TEST_ROWS)

    def only(rows: Rows, new: bool) -> Rows:
        return [row | {"labels": [name for name in row["labels"] if (name in NEW_EMOTIONS) == new]} for row in rows]

    new = {"new": only(train[::2], True), "new_eval": only(test, True)}
    return new | {"old": only(train[1::2], False), "old_eval": only(test, False)}


def embedding(data: Path, validation: bool) -> Parts:
    """Every other article is for testing."""
    folder = data / "text" / "targets" / "nl2bash"
    train, test = (
        [{"anchor": row["prompt"].strip().split("\n", 1)[-1], "positive": row["completion"]} for row in rows]
        for rows in (read_rows(folder / f"{split}.jsonl") for split in ("train", "test"))
    )
    questions = read_rows(data / "retrieval" / "xquad.jsonl")
    articles = sorted({row["article"] for row in questions})
    protected, judged = (articles[::4], articles[2::4]) if validation else (articles[::2], articles[1::2])
    old = {
        name: [{"anchor": row["query"], "positive": row["passage"]} for row in questions if row["article"] in chosen]
        for name, chosen in (("old", protected), ("old_eval", judged))
    }
    new = _splits(train, test, validation, "new")
    return new | {"new_eval": new["new_eval"][:SEARCHED_ROWS]} | old


def spoken(text: str) -> dict[str, Any]:
    wav = subprocess.run(["espeak-ng", "--stdout", "-s", "150"], input=text.encode(), capture_output=True, check=True)
    return {"audio": wav.stdout, "text": text}


def speech(data: Path, validation: bool) -> Parts:
    """The protected sentences are XQuAD's questions, as espeak-ng speaks them."""
    train, test = _parquet(data / "speech" / "digits")
    texts = [row["query"] for row in read_rows(data / "retrieval" / "xquad.jsonl")][::3]
    old, old_test = (list(map(spoken, own)) for own in (texts[::2][:SPOKEN_ROWS], texts[1::2][:SPOKEN_TEST_ROWS]))
    return _splits(train, test[::3], validation, "new") | _splits(old, old_test, validation, "old")
