"""Reading the public datasets in a script's folder DATA. `docs/results.md` says where each comes from."""

import csv
from collections import defaultdict
from pathlib import Path

import datasets

from scripts.harness import Rows, read_rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
SMOLLM2_SKILLS = ["natural_questions", "piqa", "commongen", "arc_easy"]
FLAN_T5_SKILLS = ["arc_easy", "commongen", "quartz", "translate_de_en"]


def read_csv(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_text_task(folder: Path, validation: bool) -> tuple[Rows, Rows]:
    """Return the training rows and the test rows; or the training rows, with as many as that set aside."""
    train, test = (read_rows(folder / f"{split}.jsonl") for split in ("train", "test"))
    return (train[len(test) :], train[: len(test)]) if validation else (train, test)


def read_intents(data: Path, split: str) -> Rows:
    return read_csv(data / "intents" / "clinc150" / f"{split}.csv")


def read_signs(data: Path, split: str) -> Rows:
    rows = datasets.Dataset.from_parquet(str(data / "images" / "gtsrb" / f"{split}.parquet"))
    rows = rows.cast_column("image", datasets.Image(decode=False))
    # A training image's name is class_track_frame. The test set does not give its tracks.
    return [row | {"track": split + "_".join(row["image"]["path"].split("_")[:2])} for row in rows]


def divide_tracks(rows: Rows, first: slice) -> tuple[Rows, Rows]:
    """Return the rows of each class's `first` tracks, and the rest."""
    tracks = defaultdict(set)
    for row in rows:
        tracks[row["label"]].add(row["track"])
    chosen = {track for own in tracks.values() for track in sorted(own)[first]}
    return [row for row in rows if row["track"] in chosen], [row for row in rows if row["track"] not in chosen]
