"""Reading CSV labels: a row for each box, with its image's name and its corners in pixels."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from fusedet.data.formats.parsing import read_text
from fusedet.data.formats.raw import RawData, RawImage, labelled_size, number
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import IMAGE_SUFFIXES, split_named
from fusedet.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED = {"filename", "class", *_CORNERS}
# The headings that each column may have, the likelier first.
_HEADINGS = {
    "filename": "filename filepath imagepath imagename image path file imageid",
    "class": "class classname label labelname category name",
    "xmin": "xmin x1", "ymin": "ymin y1", "xmax": "xmax x2", "ymax": "ymax y2",
    "width": "width imagewidth", "height": "height imageheight", "split": "split subset set",
}  # fmt: skip
# keras-retinanet's table has no header.
_BARE_COLUMNS = ["filename", *_CORNERS, "class"]
_MAX_TITLE_ROWS = 20

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read(files: FileIndex) -> RawData | None:
    data = RawData("CSV")
    tables = {path: table for path in files.with_suffix(".csv", ".tsv") if (table := _table(path))}
    splits = files.splits_of(tables)
    for path, (columns, rows) in tables.items():
        if splits[path] is None and "train" in splits.values():
            data.notes.append(f"{path} names no split, so it is left out.")
        else:
            _add_rows(data, files, path, splits[path], columns, rows)
    data.classes = sorted(data.used_classes())
    return data if data.images or data.missing_images else None


def _add_rows(
    data: RawData,
    files: FileIndex,
    path: Path,
    split: str | None,
    columns: list[str],
    rows: Iterator[Row],
) -> None:
    images: dict[tuple[str, str | None], RawImage | None] = {}
    for line, cells in rows:
        place = f"{path}, line {line}"
        if any(cells[len(columns) :]) or (len(cells) < len(columns) and any(cells[1:])):
            raise UserError(
                f"{place}: expected {len(columns)} cells, found {len(cells)}. Correct the row, "
                "and put a cell that holds the separator in quotes."
            )
        row = dict(itertools.zip_longest(columns, cells, fillvalue=""))
        written, own_split = row["filename"], split_named(row.get("split", "")) or split
        if (written, own_split) not in images:
            images[written, own_split] = None
            if found := files.find_image(written, path, own_split):
                size = labelled_size(row.get("height"), row.get("width"), place)
                placed = own_split or files.split_of(found)
                images[written, own_split] = RawImage(
                    found, path, placed, [], size, written=written
                )
            elif written.lower().endswith(IMAGE_SUFFIXES) or not _is_remark(row):
                data.missing_images.append(f"{place}: no image {written}")
        # A row with only a name is an image without objects.
        if (image := images[written, own_split]) and any(row[key] for key in ("class", *_CORNERS)):
            x0, y0, x1, y1 = (number(row[key], f"{place}, {key}") for key in _CORNERS)
            image.add_box(f"line {line}", row["class"], (x0, y0, x1, y1))
    data.images += filter(None, images.values())


def _is_remark(row: Mapping[str, str]) -> bool:
    """Whether a row is one of totals or units, or a footer."""
    totals = row["filename"].lower().rstrip(":") in ("total", "sum") and not row["class"]
    return totals or not any(re.search(r"\d", row[key]) for key in _CORNERS)


def _table(path: Path) -> tuple[list[str], Iterator[Row]] | None:
    """The columns and rows of a table of boxes, or None if the file holds something else."""
    text = read_text(path)
    for separator in ",;\t":
        rows = _rows(path, text, separator)
        first = list(itertools.islice(rows, _MAX_TITLE_ROWS))
        for index, (line, header) in enumerate(first):
            missing = _REQUIRED - set(columns := _columns(header))
            if len(missing) == 1:
                raise UserError(f"{path}, line {line}: there is no column {min(missing)}. Add it.")
            if not missing:
                # A file that was appended to repeats its header.
                body = itertools.chain(first[index:], rows)
                return columns, (row for row in body if row[1] != header)
        if any(_is_bare_row(cells) for _, cells in first):
            titles = list(itertools.takewhile(lambda row: not _names_image(row[1]), first))
            return _BARE_COLUMNS, itertools.chain(first[len(titles) :], rows)
    return None


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and (_names_image(cells) or not cells[0].startswith("#")):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, line {reader.line_num}: not valid CSV ({error}). Check its quotes."
        ) from error


def _columns(header: list[str]) -> list[str]:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    columns = [""] * len(header)
    for column, known in _HEADINGS.items():
        if heading := next((word for word in known.split() if word in headings), None):
            columns[headings.index(heading)] = column
    return columns


def _names_image(cells: list[str]) -> bool:
    return cells[0].lower().endswith(IMAGE_SUFFIXES)


def _is_bare_row(cells: list[str]) -> bool:
    numbers = all(re.fullmatch(r"[-+\d.,eE]*", cell) for cell in cells[1:5])
    return len(cells) >= 6 and not any(cells[6:]) and _names_image(cells) and numbers
