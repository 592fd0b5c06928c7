"""Folders of images or recordings: which of the files beside them say what they hold."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...errors import InputError
from .coco import looks_like_coco
from .decoding import warn_once
from .images import is_image, read_image_folder, split_folder
from .lines import Part, Placed
from .paths import exists, files_under, listing, place_of
from .splits import SPLIT, of_split, split_in, split_of
from .voc import open_voc
from .yolo import YAML, open_yolo

Reader = Callable[[Path], Iterator[Placed]]

_AUDIO = (".aif", ".aiff", ".au", ".caf", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".wav")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
#: Common Voice's tables of clips. Its others are of sentences, durations and reports.
_COMMON_VOICE = ("train.tsv", "dev.tsv", "test.tsv", "validated.tsv", "invalidated.tsv", "other.tsv")
_TABLES = (".csv", ".tsv", ".jsonl")
_ANNOTATIONS = (*_TABLES, *YAML, ".json", ".xml", ".txt", ".parquet", ".xlsx", ".mat")
_NOTES = re.compile(r"(readme|licen[cs]e|notes\.json)", re.IGNORECASE)
#: What tools call a folder of images. Such a name is not a class's.
_NOT_A_CLASS = re.compile(r"(jpeg)?images|imgs?|data|default|segmentation\w+", re.IGNORECASE)
_INPUT_COLUMN = re.compile(
    rb'(?i)(^|[",;\t])(images?|img|\w*file_name|text|prompt|instruction|messages|conversations)[",;\t\r\n]'
)


def open_media_folder(
    folder: Path, split: str | None, needs_labels: bool, for_datasets: bool, read: Reader
) -> list[Part]:
    """Return the rows of a folder of images or recordings, or nothing if it is a folder of data files.

    Args:
        folder: The folder.
        split: The split that is asked for, if any.
        needs_labels: Whether each image must have a class.
        for_datasets: Whether the folder's card, or a config that is asked for, calls for `datasets`.
        read: Reads a data file.
    """
    files = list(files_under(folder))
    images = list(filter(is_image, files))
    # A dataset's folder may have a picture for its README.
    if any(file.suffix in (".parquet", ".arrow") and file.name not in _METADATA for file in files):
        return []
    recordings = [] if for_datasets else [file for file in files if file.suffix.lower() in _AUDIO]
    if recordings and (tables := _common_voice_tables(files, split)):
        return [(table.parent, read(table)) for table in tables]
    tables = [file for file in files if file.name.lower() in _METADATA]
    if not recordings and all(split_of(image.parent, folder) for image in images):
        # Above the splits, a table of that name may be about something else, such as the classes.
        tables = [one for one in tables if one.parent != folder or one.suffix == ".parquet" or _holds_rows(one)]
    if (images or recordings) and tables:
        parts, known = _with_metadata(folder, tables, recordings or images, split, read)
    elif len(images) <= len(recordings):
        return []
    elif not ((has_classes := _has_class_folders(folder, images)) and needs_labels) and (
        found := _open_coco(folder, files, split, read)
        or open_yolo(folder, files, split)
        or open_voc(folder, files, split)
    ):
        parts, known = [(folder, found[0])], found[1]
    elif not has_classes and any(map(_holds_rows, files)):
        return []
    else:
        files += [] if has_classes and needs_labels else _beside(folder)
        inner = split_folder(folder, split)
        parts, known = [(inner, read_image_folder(inner, needs_labels))], []
    _name_unread(folder, files, known, split)
    return parts


def _common_voice_tables(files: list[Path], split: str | None) -> list[Path]:
    """Return a split's table in each language's folder. A release that has no splits gives its validated clips."""
    tables = [file for file in files if file.name in _COMMON_VOICE and (file.parent / "clips").is_dir()]
    chosen = []
    for folder in dict.fromkeys(file.parent for file in tables):
        own = [file for file in tables if file.parent == folder]
        splits = [file for file in own if split_in(file.stem) or file.stem == split]
        chosen += of_split(folder, splits, split) if splits else of_split(folder, own, split or "validated")
    return chosen


def _has_class_folders(folder: Path, images: list[Path]) -> bool:
    names = {parent.name for parent in {image.parent for image in images} - {folder}}
    return sum(not (_NOT_A_CLASS.fullmatch(name) or split_in(name)) for name in names) > 1


def _holds_rows(path: Path) -> bool:
    """Whether a file is a table of inputs. The images beside it are then its own, or only illustrate it."""
    if path.suffix.lower() not in _TABLES or not exists(path):
        return False
    with path.open("rb") as file:
        return bool(_INPUT_COLUMN.search(file.readline(2**16).removeprefix(b"\xef\xbb\xbf")))


def _with_metadata(
    folder: Path, tables: list[Path], media: list[Path], split: str | None, read: Reader
) -> tuple[list[Part], list[Path]]:
    """Read the layout of `imagefolder` and `audiofolder`: a table in each split's folder, or one above them all."""
    by_folder = {table.parent: table for table in reversed(tables)}
    folders = dict.fromkeys(file.parent for file in media)
    splits = {split_of(inner, folder) for inner in folders}
    # Beside folders that are no splits, one that is called `train` or `test` is a class's.
    if not split and None in splits and len(splits) < 3 and folder in by_folder:
        chosen = list(folders)
    else:
        chosen = of_split(folder, folders, split)
    above = {parent for inner in chosen for parent in (inner, *inner.parents)}
    used = sorted(table for parent, table in by_folder.items() if parent in above or not split_of(parent, folder))
    if not used:
        raise InputError(
            f"{chosen[0]}: no metadata.csv, as the other splits have. Add one, or give this folder alone."
        )
    others = folders.keys() - chosen
    return [(table.parent, _outside(others, table.parent, read(table))) for table in used], used


def _outside(folders: set[Path], start: Path, rows: Iterator[Placed]) -> Iterator[Placed]:
    """Yield the rows whose files are not in `folders`, which hold the other splits."""
    for place, row in rows:
        names = (str(value) for column, value in row.items() if column.strip().lower().endswith("file_name"))
        if not folders or not any((start / name.replace("\\", "/")).parent in folders for name in names):
            yield place, row


def _open_coco(
    folder: Path, files: list[Path], split: str | None, read: Reader
) -> tuple[Iterator[Placed], list[Path]] | None:
    found = list(filter(looks_like_coco, files))
    # COCO's own release lists the same images again for keypoints and for stuff.
    if not (found := [file for file in found if file.name.startswith("instances_")] or found):
        return None
    chosen = of_split(folder, found, split)

    def rows() -> Iterator[Placed]:
        listed_in: dict[str, Path] = {}
        for file in chosen:
            for place, row in read(file):
                if "image" in row and (first := listed_in.setdefault(row["image"], file)) != file:
                    raise InputError(
                        f"{place}: {first} lists this image too. Give the path of the file that you mean."
                    )
                yield place, row

    return rows(), [*chosen, *(file for file in found if split_of(file, folder))]


def _beside(folder: Path) -> list[Path]:
    """Return the annotations outside `folder`, if its name says that it holds only the images of an export."""
    found: list[Path] = []
    for inner in (folder.absolute(), folder.absolute().parent):
        if not (_NOT_A_CLASS.fullmatch(inner.name) or SPLIT.match(inner.name.lower())):
            break
        files, folders = listing(inner.parent)
        found += filter(looks_like_coco, files)
        found += (file for one in folders if one.name.lower() == "annotations" for file in listing(one)[0])
    return found


def _name_unread(folder: Path, files: list[Path], known: Iterable[Path], split: str | None) -> None:
    """Warn of the files that may hold labels and are not read, but for those in the folders of other splits."""
    accounted, splits = {file.absolute() for file in known}, (None, split_in(split or "train"))
    unread = [file for file in files if file.suffix.lower() in _ANNOTATIONS and not _NOTES.match(file.name)]
    if unread := [one for one in unread if one.absolute() not in accounted and split_of(one.parent, folder) in splits]:
        names = ", ".join(map(place_of, unread[:5])) + (f" and {len(unread) - 5} more" if unread[5:] else "")
        warn_once(
            f"{folder}: not read: {names}. If they hold labels, give the path of that file, or the whole folder of an "
            "export as COCO, Pascal VOC or YOLO."
        )
