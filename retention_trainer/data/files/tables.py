"""Tables: CSV and TSV files, and the step from any table's cells to rows under its header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TextIO

from ...errors import InputError
from .lines import HEAD_ROWS, MAX_LINE_CHARACTERS, Placed, first_lines, lines

#: A table's row before it has column names, with its place.
PlacedCells = tuple[str, list[str]]

_DELIMITERS = ",;\t"
#: A first line by which Excel is told the delimiter.
_DECLARATION = re.compile(r'"?sep=([^\w"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
#: A line of tab-separated cells as a spreadsheet writes them: any cell that has a quote is itself quoted.
_WELL_QUOTED = re.compile(r'(?:(?:(?:"[^"]*+")++|[^"\t]*+)(?:\t|[\r\n]*\Z))++')


def read_table(file: TextIO, path: Path) -> Iterator[Placed]:
    return under_header(_cells(file, path))


def under_header(rows: Iterable[PlacedCells]) -> Iterator[Placed]:
    """Name each row's cells by the header. Titles above it, empty rows and repeats of it are skipped."""
    rows = ((place, cells) for place, cells in rows if _filled(cells))
    if not (head := list(islice(rows, HEAD_ROWS))):
        return
    if head[0][1][0].startswith("```"):  # A Markdown fence would be taken for a title, and the closing one for a row.
        raise InputError(f"{head[0][0]}: a Markdown fence. Remove it, and the one that ends the table.")
    table = [cells for _, cells in head]
    titles = next((number for number, cells in enumerate(table) if len(_filled(cells)) > 1), 0)
    if names := _names_of_choices([cells[: _filled(cells)[-1] + 1] for cells in table[titles:]]):
        place, head = head[titles][0], head[titles:]
    else:
        (place, names), *head = head[_titles(table) :]
    header = [name.strip() for name in names]
    if not any(header[1:]):  # A spreadsheet pads each row to the table's width.
        header = header[:1]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f'{place}: two columns are named "{repeated[0]}". Rename one.')
    for place, cells in chain(head, rows):
        if any(cells[len(header) :]):
            raise InputError(
                f"{place}: {len(cells)} cells under a header of {len(header)} ({', '.join(header)}). Name each "
                "column, put quotes around text that holds the separator, and remove any title above the column names."
            )
        if len(header) == 1 or not _repeats(header, cells):
            cells = [cell.replace("\r\n", "\n") for cell in cells] + [""] * len(header)
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _filled(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.strip()]


def _names_of_choices(head: list[list[str]]) -> list[str]:
    """Return the header that a table such as MMLU's lacks: each row has a question, choices and one's letter."""
    letters = list(ascii_uppercase[: max(len(head[0]) - 2, 0)])
    ends_in_letters = all(len(cells) == len(head[0]) and cells[-1].strip() in letters for cells in head)
    return ["question", *letters, "answer"] if len(letters) > 2 and ends_in_letters else []


def _titles(head: list[list[str]]) -> int:
    """Count the rows above the header: those with one cell of text, over a table of several columns."""
    count = next((number for number, cells in enumerate(head) if len(_filled(cells)) > 1), 0)
    if not count or not head[count + 1 :] or any(len(cells) < 2 for cells in head[count : count + 2]):
        return 0
    # Two headers look like a title: a lone word over a single column, and pandas' `,text` over an index.
    is_header = (len(head[0]) == 1 and head[0][0].strip().isidentifier()) or (
        _filled(head[0])[0] > _filled(head[count])[0] and head[count][0].strip().isdigit()
    )
    return 0 if is_header else count


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as where two files were joined."""
    return all(cell.strip('\ufeff" ') == name for name, cell in zip(header, cells, strict=False)) and len(cells) > 1


def _split(head: list[str], delimiter: str) -> list[list[str]]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    return list(filter(_filled, csv.reader(head, delimiter=delimiter)))


def _header_line(head: list[str], path: Path) -> tuple[str, str]:
    """Return the line that names the columns, and its delimiter."""
    if head and (declared := _DECLARATION.fullmatch(head[0])):
        return "".join(head[1:2]), declared[1]
    first = "".join(_QUOTED.sub('""', "".join(head)).splitlines()[:1])  # Quoted text may hold any delimiter.
    is_tsv = ".tsv" in map(str.lower, path.suffixes) and ("\t" in first or not {",", ";"} & set(first))
    delimiter = "\t" if is_tsv else max(_DELIMITERS, key=first.count)
    if not any(len(_filled(cells)) > 1 for cells in _split(head[:1], delimiter)):
        # The first line may be a title. The header is then the first line that any delimiter splits.
        found = [(count, other) for other in _DELIMITERS if (count := _titles(_split(head, other)))]
        if found:
            count, delimiter = min(found)
            return delimiter.join(_split(head, delimiter)[count]), delimiter
    return first, delimiter


def _cells(file: TextIO, path: Path) -> Iterator[PlacedCells]:
    head = first_lines(file, path)
    header, delimiter = _header_line(head, path)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header, "strict": True}
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    is_common_voice = header.startswith("client_id\t")  # It never quotes, and a whole sentence may be a quotation.
    if delimiter == "\t" and (is_common_voice or _has_bare_quotes(lines(file, path), header.count("\t"))):
        dialect["quoting"] = csv.QUOTE_NONE
    declaration = head[0] if head and _DECLARATION.fullmatch(head[0]) else None
    reader = csv.reader(("" if text == declaration else text for text in lines(file, path)), **dialect)
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if delimiter == "\t" and _joins_rows(cells):
                raise InputError(
                    f"{place}: a cell opens a quote that a later row closes, which would join those rows. Put quotes "
                    "around each cell that begins with one, and double those inside it; or save the file as JSONL."
                )
            yield place, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: broken row ({error}). Close each quoted cell, and double the quotes inside it."
        ) from error


def _has_bare_quotes(texts: Iterable[str], tabs: int) -> bool:
    """Whether quotes are plain text, as in GLUE's files: each line is a whole row, and some cannot be quoting."""
    found = False
    for text in dropwhile(lambda text: "\t" not in text, filter(str.strip, texts)) if tabs else ():
        if text.count("\t") != tabs:
            return False
        found = found or ('"' in text and not _WELL_QUOTED.fullmatch(text))
    return found


def _joins_rows(cells: list[str]) -> bool:
    """Whether each line of a row is a whole row itself, as where tab-separated text was written with no quoting."""
    texts = [text for text in re.split("[\r\n]", "\t".join(cells)) if text]
    return len(texts) > 1 and len(cells) > 1 and all(text.count("\t") == len(cells) - 1 for text in texts)
