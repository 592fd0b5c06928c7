"""Pascal VOC: an XML file for each image, in `Annotations` or beside it, and lists of the splits in `ImageSets`."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from ...errors import InputError, located
from .decoding import open_text, warn_once
from .images import is_image
from .lines import Placed, Record, listed_lines
from .orientation import settle_frames
from .paths import FilesByName, place_of
from .splits import of_split

_SPLIT_LISTS = ("train", "val", "valid", "validation", "test", "trainval", "default")


def open_voc(folder: Path, files: list[Path], split: str | None) -> tuple[Iterator[Placed], list[Path]] | None:
    """Return a split's rows and the files that they account for, if `files` are in this format."""
    documents = [file for file in files if file.suffix.lower() == ".xml"]
    if not any(_parsed(file).tag == "annotation" for file in documents[:3]):
        return None
    sets = [file for file in files if "ImageSets" in file.parts or file.name == "labelmap.txt"]
    # `Main` also has a list for each class, such as `cat_train.txt`.
    lists = [file for file in sets if file.parent.name == "Main" and file.stem.lower() in (*_SPLIT_LISTS, split)]
    if lists:
        chosen = [document for file in of_split(folder, lists, split) for document in _listed(file, documents)]
    else:
        folders = set(of_split(folder, dict.fromkeys(file.parent for file in documents), split))
        chosen = [file for file in documents if file.parent in folders]
    return _rows(folder, list(dict.fromkeys(chosen)), files), [*(documents if lists else chosen), *sets]


def _listed(path: Path, documents: list[Path]) -> Iterator[Path]:
    root = path.parents[2]
    by_name = FilesByName(file for file in documents if file.is_relative_to(root))
    for place, name in listed_lines(path):
        with located(place):
            if not (found := by_name.find(f"Annotations/{name}.xml")):
                raise InputError(f"there is no Annotations/{name}.xml. Add it, or remove the line.")
        yield found


def _parsed(path: Path) -> ElementTree.Element:
    with open_text(path) as file:
        try:
            return ElementTree.fromstring(file.read().lstrip())
        except ElementTree.ParseError as error:
            raise InputError(f"{path}: not valid XML ({error}). Mend or remove it.") from error


def _rows(folder: Path, documents: list[Path], files: list[Path]) -> Iterator[Placed]:
    images = [file for file in files if is_image(file) and not file.parent.name.startswith("Segmentation")]
    # An image is found by its XML's own name first: the one inside is often from before the files were renamed.
    by_stem = {image.with_suffix(".xml"): image for image in images}
    stems, names = FilesByName(by_stem), FilesByName(images)
    rows: list[Record] = []
    for path in documents:
        document = _parsed(path)
        with located(place_of(path)):
            if document.tag != "annotation":
                raise InputError(f"it holds <{document.tag}>, and not Pascal VOC's <annotation>. Move it elsewhere.")
            stem = stems.find(path.as_posix() if path in by_stem else _beside_images(path))
            if not (image := by_stem[stem] if stem else names.find(document.findtext("filename", "").strip())):
                raise InputError(f"its image is not under {folder}. Add it, or remove this file.")
            size = {side: document.findtext(f"size/{side}") for side in ("width", "height")}
            objects = list(map(_object, document.findall("object")))
        rows.append({"image": str(image.absolute()), **size, "objects": objects})
    settle_frames(rows)
    read = {Path(row["image"]) for row in rows}
    folders, described = {image.parent for image in read}, {file.stem for file in files if file.suffix == ".xml"}
    bare = [one for one in images if one.absolute().parent in folders and one.stem not in described]
    if bare := [one for one in bare if one.absolute() not in read]:
        warn_once(f"{folder}: left out {len(bare)} images that have no XML file, such as {place_of(bare[0])}.")
    yield from zip(map(place_of, documents), rows, strict=True)


def _beside_images(path: Path) -> str:
    """Return the path that an XML file would have in the folder of its images."""
    names = {"Annotations": "JPEGImages", "annotations": "images", "labels": "images"}
    return "/".join(names.get(part, part) for part in path.parts)


def _object(element: ElementTree.Element) -> Record:
    try:
        corners = (element.findtext(f"bndbox/{name}", "") for name in ("xmin", "ymin", "xmax", "ymax"))
        left, top, right, bottom = map(float, corners)
    except ValueError as error:
        raise InputError("an object has no <bndbox> of xmin, ymin, xmax and ymax. Add it, or remove it.") from error
    return {
        # VOC counts pixels from 1, and a box includes both ends.
        "bbox": [left - 1, top - 1, right - left + 1, bottom - top + 1],
        "category": element.findtext("name"),
        "difficult": element.findtext("difficult"),
        "rotation": element.findtext("attributes/attribute[name='rotation']/value"),
    }
