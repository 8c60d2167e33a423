"""Cutting the metadata.jsonl of a Hugging Face image folder into a table's rows."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from fusedet.data.formats.parsing import parse_json, read_text
from fusedet.data.formats.raw import brief
from fusedet.data.formats.table_finding import Row, Table
from fusedet.data.formats.table_layouts import CLASS_KEYS, CORNER_AND_SIZE, HUGGING_FACE
from fusedet.errors import UserError

_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CARD_HEADER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def jsonl_table(path: Path) -> Table | None:
    """The file's table of boxes, or None if it holds something else, such as captions."""
    text = read_text(path)
    if '"file_name"' not in text or not any(f'"{key}"' in text for key in _BOX_KEYS):
        return None
    return Table(path, HUGGING_FACE, _rows(path, text))


def card_classes(card: Path) -> dict[str, str]:
    """The name of each class's number, if a data set's README.md lists them for its objects."""
    if not (header := _CARD_HEADER.match(read_text(card))):
        return {}
    try:
        info = yaml.load(header[1], Loader=yaml.BaseLoader)["dataset_info"]
        features = (info[0] if isinstance(info, list) else info)["features"]
        names = _type_of(_type_of(features, ("objects",)), CLASS_KEYS)["class_label"]["names"]
    except (yaml.YAMLError, RecursionError, LookupError, TypeError):  # A card need not list them.
        return {}
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(key): name for key, name in numbered if isinstance(name, str)}


def _type_of(features: Any, names: tuple[str, ...]) -> Any:
    feature = _first_of({each["name"]: each for each in features}, names)
    return _first_of(feature, ("dtype", "sequence", "list", "struct"))


def _rows(path: Path, text: str) -> Iterator[Row]:
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        entry, place = parse_json(content, path, line), f"{path}, line {line}"
        if not (isinstance(entry, dict) and isinstance(entry.get("file_name"), str)):
            raise UserError(f'{place}: "file_name" is missing. Add it.')
        objects = entry.get("objects", entry if entry.keys() & _BOX_KEYS else None)
        if objects is None:  # Nobody has labelled the image.
            continue
        image = {"filename": entry["file_name"], "split": str(entry.get("split") or "")}
        image |= {side: entry.get(side) for side in ("width", "height")}
        yield f"line {line}", image
        for index, each in enumerate(_one_by_one(objects, place)):
            box = _first_of(each, _BOX_KEYS)
            if not (isinstance(box, list) and len(box) == 4):
                raise UserError(
                    f"{place}: bbox must be [x, y, width, height], found {brief(box)}. Correct it."
                )
            row = {"class": _first_of(each, CLASS_KEYS), "crowd": each.get("iscrowd")}
            yield (
                f"line {line}, object {index + 1}",
                image | row | dict(zip(CORNER_AND_SIZE, box, strict=True)),
            )


def _one_by_one(objects: Any, place: str) -> list[Mapping[str, Any]]:
    """The objects, which are written as a list of them or as a list for each key."""
    if isinstance(objects, list) and all(isinstance(each, dict) for each in objects):
        return objects
    if not isinstance(objects, dict):
        raise UserError(f'{place}: "objects" must hold bbox and category. Correct it.')
    lists = {k: v for k, v in objects.items() if k in (*_BOX_KEYS, *CLASS_KEYS, "iscrowd")}
    lengths = {len(value) if isinstance(value, list) else None for value in lists.values()}
    if len(lengths) > 1 or None in lengths:
        raise UserError(
            f"{place}: {' and '.join(lists)} must be lists of one length. Correct them."
        )
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _first_of(entry: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if key in entry), None)
