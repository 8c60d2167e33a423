"""Reading the labels that are a table with a row for each box. `table_layouts` describes them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusedet.data.formats import table_finding
from fusedet.data.formats.metadata_jsonl import card_classes, jsonl_table
from fusedet.data.formats.raw import (
    BY_NUMBER,
    RawData,
    RawImage,
    box_around,
    brief,
    class_name,
    flag,
    labelled_size,
    number,
)
from fusedet.data.formats.table_finding import Row, Table
from fusedet.data.formats.table_layouts import BOXES, CORNER_AND_SIZE, CORNERS, POLYGON, Layout
from fusedet.data.formats.yolo_classes import find_names
from fusedet.data.reading.data_yaml import find_descriptions
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import IMAGE_SUFFIXES, check_splits, split_named
from fusedet.errors import UserError

_OPEN_IMAGES_CODE = re.compile(r"/[mg]/\w+")
_MAX_FRACTION = 1.02


def read_csv(files: FileIndex) -> RawData | None:
    paths = files.with_suffix(".csv", ".tsv")
    tables = _tables(paths, table_finding.csv_table)
    for path in [] if tables else paths:
        table_finding.check_holds_no_boxes(path, files)
    data = _read_shared(files, tables)
    if data and any(map(_OPEN_IMAGES_CODE.fullmatch, data.classes)):
        lists = [path for path in paths if path not in tables and "class" in path.name.lower()]
        for path in lists:
            _rename(data, table_finding.csv_pairs(path), path)
        if not lists:
            data.notes.append("No class-descriptions.csv names the classes, so they go by code.")
    return data


def read_jsonl(files: FileIndex) -> RawData | None:
    data = _read_shared(files, tables := _tables(files.with_suffix(".jsonl"), jsonl_table))
    if data and data.classes and all(map(str.isdigit, data.classes)):
        cards = [path for path in files.with_suffix(".md") if path.name == "README.md"]
        source, names = next(((c, n) for c in cards if (n := card_classes(c))), (None, {}))
        if source is None:
            source, numbered = find_names(files, find_descriptions(files, tables), data.notes)
            names = {str(key): name for key, name in numbered.items()}
        if source is None:
            data.classes.sort(key=int)
            data.notes.append(BY_NUMBER)
        elif unknown := [label for label in data.classes if label not in names]:
            raise UserError(
                f"{min(tables)} has the class {unknown[0]}, but {source} names {len(names)} "
                "classes, from 0. Add the name or correct the number."
            )
        else:
            _rename(data, names, source)
    return data


def read_texts(layout: Layout, files: FileIndex) -> RawData | None:
    """Read a format that has a text file for each image."""
    data, layouts = RawData(layout.name), table_finding.text_folders(files)
    for path in files.with_suffix(".txt"):
        if layouts.get(path.parent) is not layout:
            continue
        if found := files.image_beside(path):
            data.images.append(image := RawImage(found, path, files.split_of(found)))
            for row in table_finding.text_rows(path, layout):
                _add_box(image, layout, row)
        elif table_finding.holds_rows(path, layout):
            data.missing_images.append(f"{path}: no image of this name")
    return _finished(data)


def _tables(paths: Iterable[Path], parse: Callable[[Path], Table | None]) -> dict[Path, Table]:
    return {path: table for path in paths if (table := parse(path))}


def _read_shared(files: FileIndex, tables: Mapping[Path, Table]) -> RawData | None:
    """Read tables whose rows name their images."""
    data = RawData(" and ".join(dict.fromkeys(table.layout.name for table in tables.values())))
    splits = files.splits_of(tables)
    has_train = "train" in splits.values()
    for path, table in tables.items():
        if splits[path] is None and has_train:
            data.notes.append(f"{path} names no split, so it is left out.")
        else:
            _add_table(data, files, table, splits[path])
    return _finished(data)


def _add_table(data: RawData, files: FileIndex, table: Table, split: str | None) -> None:
    path, layout = table.path, table.layout
    images: dict[tuple[str, str], RawImage | None] = {}
    stated: dict[str, str] = {}
    latest: dict[str, str] = {}
    missing = []
    for line, row in table.rows:
        place, written = f"{path}, {line}", row["filename"]
        # A spreadsheet may give the split only on an image's first row.
        named = latest[written] = row.get("split") or latest.get(written, "")
        if (written, named) not in images:
            own_split = split_named(named) or split
            found = files.find_image(written, path, own_split)
            if not found and _is_remark(row):
                continue
            images[written, named] = None
            stated.setdefault(named, place)
            if found:
                size = labelled_size(row.get("height"), row.get("width"), place)
                placed = own_split or files.split_of(found)
                images[written, named] = RawImage(found, path, placed, [], size, written=written)
            else:
                missing.append(f"{place}: no image {written}")
        # A row with only a name is an image without objects.
        filled = any(row.get(key, "") != "" for key in ("class", *CORNERS))
        if filled and (image := images[written, named]):
            _add_box(image, layout, (line, row))
    for (written, named), image in list(images.items()):  # or only on a later one
        if named and image and (first := images.get((written, ""))) and first.path == image.path:
            image.boxes[:0], images[written, ""] = first.boxes, None
    check_splits({name: place for name, place in stated.items() if name})
    own = [image for image in images.values() if image]
    if layout.fractions and all(max(b.corners) <= _MAX_FRACTION for i in own for b in i.boxes):
        own = [replace(image, relative=True) for image in own]
    data.images += own
    if layout.partial and missing:
        data.notes.append(f"{path} lists {len(missing)} more images, which are not in the folder.")
    else:
        data.missing_images += missing


def _is_remark(row: Mapping[str, Any]) -> bool:
    """Whether a row that names no image is one of totals or units, or a footer."""
    if (name := row["filename"].lower()).endswith(IMAGE_SUFFIXES):
        return False
    totals = name.rstrip(":") in ("total", "sum") and not row.get("class")
    return totals or not any(re.search(r"\d", str(row.get(key, ""))) for key in CORNERS)


def _add_box(image: RawImage, layout: Layout, row: Row) -> None:
    line, cells = row
    place, name = f"{image.label_file}, {line}", cells["class"]
    if layout.classes:
        if (index := number(name, f"{place}, class")) not in range(len(layout.classes)):
            raise UserError(
                f"{place}: class {brief(name)}, but {layout.name} has the classes 0 to "
                f"{len(layout.classes) - 1}. Correct the line."
            )
        name = layout.classes[int(index)]
    if str(name).lower() in layout.ignored or not flag(cells.get("score", 1), f"{place}, score"):
        image.other_shapes.append("region to ignore")
        return
    columns = next(box for box in BOXES if box[-1] in cells and box[-2] in cells)
    values = [number(cells[key], f"{place}, {key}") for key in columns]
    x0, y0, x1, y1 = box_around(values, place) if columns is POLYGON else values
    if columns is CORNER_AND_SIZE:
        x1, y1, image.form = x0 + x1, y0 + y1, "corner and size"
    # Open Images has -1 for a flag that nobody has set.
    crowd = cells.get("crowd") != "-1" and flag(cells.get("crowd"), f"{place}, crowd")
    difficult = flag(cells.get("difficult"), f"{place}, difficult")
    image.add_box(line, name, (x0, y0, x1, y1), difficult, crowd)


def _rename(data: RawData, names: Mapping[str, str], source: Path) -> None:
    checked = {key: class_name(names[key], str(source)) for key in data.classes if key in names}
    for box in (box for image in data.images for box in image.boxes):
        box.name = checked.get(box.name, box.name)
    data.classes = sorted(data.used_classes())


def _finished(data: RawData) -> RawData | None:
    data.classes = sorted(data.used_classes())
    return data if data.images or data.missing_images else None
