"""Telling which layout a text or CSV file has, and cutting it into rows."""

import csv
import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusedet.data.formats.parsing import read_text, split_fields
from fusedet.data.formats.raw import brief
from fusedet.data.formats.table_layouts import (
    BOXES,
    HEADINGS,
    KERAS_RETINANET,
    PER_IMAGE,
    POLYGON,
    WITH_HEADER,
    WITHOUT_HEADER,
    Layout,
)
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import IMAGE_SUFFIXES
from fusedet.errors import UserError

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # not a spreadsheet's #DIV/0!
_SEPARATORS = ",;\t"
_SAMPLED_ROWS, _SAMPLED_FILES = 20, 3

Row = tuple[str, Mapping[str, Any]]
"""A row's place in its file, and its value in each column."""
Line = tuple[int, list[str]]
"""A line's number and its cells."""


class Table(NamedTuple):
    path: Path
    layout: Layout
    rows: Iterable[Row]


def text_folders(files: FileIndex) -> dict[Path, Layout]:
    """The layout of each folder whose text files are tables, by its first few that have lines."""
    texts = defaultdict(list)
    for path in files.with_suffix(".txt"):
        texts[path.parent].append(path)
    layouts = {}
    for folder, paths in texts.items():
        named = (path for path in paths if files.has_image_named(path.stem))
        samples = filter(None, ([*itertools.islice(_body(p), _SAMPLED_ROWS)] for p in named))
        lines = [cells for own in itertools.islice(samples, _SAMPLED_FILES) for _, cells in own]
        if layout := next((x for x in PER_IMAGE if any(_is_own_line(x, c) for c in lines)), None):
            layouts[folder] = layout
    return layouts


def other_texts(files: FileIndex) -> set[Path]:
    """The folders whose text files are named after images, but belong to a table's format."""
    layouts = text_folders(files)
    names = {name for layout in layouts.values() for name in layout.other_folders}
    return {*layouts, *(path.parent for path in files if names and path.parent.name in names)}


def holds_rows(path: Path, layout: Layout) -> bool:
    return any(_is_own_line(layout, cells) for _, cells in _body(path))


def text_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """The rows of one image's file."""
    most = len(layout.columns)
    for line, cells in _body(path):
        if not most - layout.optional <= len(cells) <= most:
            expected = f"{most - layout.optional} or {most}" if layout.optional else most
            raise UserError(
                f"{path}, line {line}: expected {layout.name}'s {expected} fields, "
                f"found {len(cells)}. Correct the line."
            )
        yield f"line {line}", dict(zip(layout.columns, cells, strict=False))


def _body(path: Path) -> Iterator[Line]:
    """A text's lines, without a title or DOTA's `gsd:0.25` above them."""
    return itertools.dropwhile(lambda line: _is_title(line[1]), _text_lines(path))


def _text_lines(path: Path) -> Iterator[Line]:
    for line, text in enumerate(read_text(path).splitlines(), start=1):
        if not _COMMENT.match(text) and (cells := split_fields(text)):
            yield line, cells


def _is_title(cells: Sequence[str]) -> bool:
    few_numbers = _count_numbers(cells) < 3 and len(re.findall(r"\d[\d.]*", " ".join(cells))) < 7
    return few_numbers and not _NUMBER.fullmatch(cells[0])


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _is_own_line(layout: Layout, cells: Sequence[str]) -> bool:
    """Whether a line has the layout, and cannot be YOLO's, which has fractions and no names."""
    if not _fits(layout, cells):
        return False
    if layout.classes:
        row = _numbers(layout.columns, cells)
        return row.get("score") in (0, 1) and min(row["box_width"], row["box_height"]) > 2
    return not _NUMBER.fullmatch(cells[layout.columns.index("class")])


def _fits(layout: Layout, cells: Sequence[str]) -> bool:
    """Whether a line has the layout's length, and numbers where that has them."""
    return len(layout.columns) - layout.optional <= len(cells) <= len(layout.columns) and all(
        column in ("filename", "class") or _NUMBER.fullmatch(cell)
        for column, cell in zip(layout.columns, cells, strict=False)
    )


def csv_table(path: Path) -> Table | None:
    """A CSV file's table of boxes, or None if it holds something else."""
    text = read_text(path)
    for separator in _SEPARATORS:
        lines = _csv_lines(path, text, separator)
        first = list(itertools.islice(lines, _SAMPLED_ROWS))
        for index, (line, header) in enumerate(first):
            headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
            columns = _columns(headings)
            missing = min(
                ({"filename", "class", *box} - set(columns) for box in BOXES),
                key=len,
            )
            if len(missing) == 1:
                raise UserError(f"{path}, line {line}: there is no column {min(missing)}. Add it.")
            if not missing:
                layout = next(each for each in WITH_HEADER if set(each.headings) <= set(headings))
                # A file that was appended to repeats its header.
                body = (own for own in itertools.chain(first[index:], lines) if own[1] != header)
                return Table(path, layout, _csv_rows(path, columns, body))
        first = list(itertools.dropwhile(lambda line: not _names_image(line[1]), first))
        if bare := _headerless_layout(path, [cells for _, cells in first]):
            rows = _csv_rows(path, bare.columns, itertools.chain(first, lines))
            return Table(path, bare, rows)
    return None


def _first_lines(path: Path) -> Iterator[Line]:
    """The start of a CSV file, cut at each separator in turn."""
    text = read_text(path)
    for separator in _SEPARATORS:
        yield from itertools.islice(_csv_lines(path, text, separator), _SAMPLED_ROWS)


def check_holds_no_boxes(path: Path, files: FileIndex) -> None:
    """Raise if a CSV file of no known layout has rows of an image and four numbers."""
    for line, cells in _first_lines(path):
        named = (cell for cell in cells if files.has_image_named(Path(cell).stem))
        if _count_numbers(cells) >= 4 and any(not _NUMBER.fullmatch(cell) for cell in named):
            raise _needs_header(f"{path}, line {line}", cells)


def csv_pairs(path: Path) -> dict[str, str]:
    """The second cell of each row by its first, if the file has two columns."""
    for separator in _SEPARATORS:
        lines = (cells for _, cells in _csv_lines(path, read_text(path), separator))
        if pairs := {cells[0]: cells[1] for cells in lines if len(cells) == 2}:
            return pairs
    return {}


def _needs_header(place: str, cells: Sequence[str]) -> UserError:
    return UserError(
        f"{place}: the columns of {brief(', '.join(cells))} cannot be told apart. Give the file a "
        "header that names filename, class, xmin, ymin, xmax and ymax."
    )


def _headerless_layout(path: Path, lines: Sequence[list[str]]) -> Layout | None:
    filled = [_without_empty_end(cells) for cells in lines if _names_image(cells)]
    boxes = [cells for cells in filled if len(cells) > 1]
    if lines and not boxes and len(lines[0]) >= len(KERAS_RETINANET.columns):
        return KERAS_RETINANET  # Its first images have no objects.
    fitting = [each for each in WITHOUT_HEADER if any(_fits(each, cells) for cells in boxes)]
    if len(fitting) <= 1:
        return next(iter(fitting), None)
    # The classes are numbers too, so the layout shows only in where the boxes come out right.
    plausible = [each for each in fitting if all(_is_plausible(each, cells) for cells in boxes)]
    if not plausible and KERAS_RETINANET in fitting:  # The checks name the faulty boxes.
        return KERAS_RETINANET
    if len(plausible) != 1:
        raise _needs_header(str(path), boxes[0])
    return plausible[0]


def _numbers(columns: Sequence[str], cells: Sequence[str]) -> dict[str, float]:
    """The number in each column, or nothing unless all hold one."""
    try:
        return {
            key: float(cell.replace(",", ".")) for key, cell in zip(columns, cells, strict=True)
        }
    except ValueError:
        return {}


def _is_plausible(layout: Layout, cells: Sequence[str]) -> bool:
    if not (row := _numbers(layout.columns[1:], cells[1:])):
        return False
    width, height = row.get("width", math.inf), row.get("height", math.inf)
    return row["xmin"] < row["xmax"] <= width + 1 and row["ymin"] < row["ymax"] <= height + 1


def _without_empty_end(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell, reversed(cells)))[::-1]


def _csv_lines(path: Path, text: str, separator: str) -> Iterator[Line]:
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


def _csv_rows(path: Path, columns: Sequence[str], lines: Iterable[Line]) -> Iterator[Row]:
    for line, cells in lines:
        if any(cells[len(columns) :]) or (len(cells) < len(columns) and any(cells[1:])):
            raise UserError(
                f"{path}, line {line}: expected {len(columns)} cells, found {len(cells)}. Correct "
                "the row, and put a cell that holds the separator in quotes."
            )
        yield f"line {line}", dict(itertools.zip_longest(columns, cells, fillvalue=""))


def _columns(headings: list[str]) -> list[str]:
    columns = [""] * len(headings)
    for column, known in HEADINGS.items():
        if heading := next((word for word in known.split() if word in headings), None):
            columns[headings.index(heading)] = column
    if set(POLYGON) <= set(headings):  # Then x1 to y2 are no corners of an upright box.
        return [h if h in POLYGON else column for h, column in zip(headings, columns, strict=True)]
    return columns


def _names_image(cells: list[str]) -> bool:
    return cells[0].lower().endswith(IMAGE_SUFFIXES)
