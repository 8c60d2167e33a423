"""Reading COCO JSON labels."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fusedet.data.formats.parsing import load_json, read_text
from fusedet.data.formats.raw import (
    Corners,
    RawBox,
    RawData,
    RawImage,
    box_around,
    brief,
    class_name,
    flag,
    labelled_size,
    number,
    turned,
)
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import split_named
from fusedet.errors import UserError

Id = int | str
_TELLING_NAME = re.compile(r"coco|instances|annotations", re.IGNORECASE)
# COCO's download and CVAT's exports have more files about the same images. Some have boxes, and
# the first of those kinds serves where there are no instances.
_OTHER_KINDS = ("panoptic", "keypoints", "densepose", "stuff_")
_WITHOUT_BOXES = ("captions_", "image_info_")
_CAPTION_OR_TAG = {"id", "image_id", "caption", "category_id"}


def read(files: FileIndex) -> RawData | None:
    found = [path for path in files.with_suffix(".json") if _looks_like_labels(path)]
    found = [path for path in found if not path.name.startswith(_WITHOUT_BOXES)]
    kinds = {
        path: next((kind for kind in _OTHER_KINDS if kind in path.name.lower()), "instances")
        for path in found
    }
    for kind in ("instances", *_OTHER_KINDS):
        if data := _read_files(files, [path for path in found if kinds[path] == kind]):
            if others := [path for path in found if kinds[path] != kind]:
                data.notes.append(
                    f"{len(others)} files of other annotations, such as {others[0]}, are left out."
                )
            return data
    return None


def _read_files(files: FileIndex, paths: list[Path]) -> RawData | None:
    data = RawData("COCO")
    parents: set[str] = set()
    has_train = False
    for path, split in sorted(files.splits_of(paths).items(), key=lambda entry: entry[1] is None):
        if split is None and has_train:
            data.notes.append(f"{path} names no split, so it is left out.")
            continue
        document = load_json(path)
        if not (isinstance(document, dict) and {"images", "annotations"} & document.keys()):
            continue
        keys = _annotation_keys(document)
        if keys <= _CAPTION_OR_TAG if keys else split == "test":
            data.notes.append(f"{path} has no labels, so it is left out.")
            continue
        find_image = partial(files.find_image, label=path, split=split)
        add_document(data, path, document, split, find_image)
        has_train |= split == "train"
        parents |= {
            str(category.get("supercategory"))
            for category in document["categories"]
            if category.get("supercategory") != category["name"]
        }
    if not (data.images or data.missing_images):
        return None
    # Roboflow lists a parent of all classes as a class of its own.
    parents -= set(data.used_classes())
    data.classes = [name for name in data.classes if name not in parents]
    for image in data.images:
        image.split = image.split or files.split_of(image.path)
    return data


def add_document(
    data: RawData,
    path: Path,
    document: Any,
    split: str | None,
    find_image: Callable[[str], Path | None],
) -> None:
    """Adds one file's classes, images and boxes to `data`."""
    names: dict[Id, str] = {}
    stuff: set[Id] = set()
    panoptic = "segments_info" in _annotation_keys(document)
    for place, category in entries(path, document, "categories", ("id", "name")):
        where = f"{path}, {place}"
        if panoptic and category.get("isthing") == 0:
            stuff.add(as_id(category["id"]))
        else:
            names[_new_id(category, names, where)] = class_name(category["name"], where)
    ids = {name: key for key, name in names.items() if isinstance(key, int)}
    data.category_ids[split or "all"] = ids
    in_order = sorted(names.values(), key=lambda name: ids.get(name, 0))
    data.classes = list(dict.fromkeys(data.classes + in_order))

    listed: dict[Id, Mapping[str, Any]] = {}
    images: dict[Id, RawImage | None] = {}
    for place, entry in entries(path, document, "images", ("id", "file_name")):
        if listed.get(as_id(entry["id"])) == entry:
            continue
        image_id, written = _new_id(entry, listed, f"{path}, {place}"), str(entry["file_name"])
        listed[image_id], images[image_id] = entry, None
        if found := find_image(written):
            size = labelled_size(entry.get("height"), entry.get("width"), f"{path}, {place}")
            images[image_id] = RawImage(
                found, path, split, [], size, False, image_id, "corner and size", written
            )
        else:
            data.missing_images.append(f"{path}, {place}: no image {written}")
    data.images += filter(None, images.values())

    for place, entry in entries(path, document, "annotations", ("image_id",)):
        if (image_id := as_id(entry["image_id"])) not in images:
            images[image_id] = None
            data.missing_images.append(f"{path}, {place}: no image has the id {image_id}")
        if (image := images[image_id]) is None:
            continue
        if "segments_info" not in entry:
            _add_object(image, place, entry, names)
            continue
        for within, segment in entries(path, entry, "segments_info", ("category_id",)):
            if as_id(segment["category_id"]) not in stuff:
                _add_object(image, f"{place}, {within}", segment, names)


def _add_object(
    image: RawImage, place: str, entry: Mapping[str, Any], names: Mapping[Id, str]
) -> None:
    where = f"{image.label_file}, {place}"
    if entry.get("category_id") is None:
        image.unnamed.append(place)
    elif (category_id := as_id(entry["category_id"])) not in names:
        raise UserError(
            f"{where}: category_id {category_id} is not among the file's categories. "
            "Add the category or correct the id."
        )
    elif corners := _corners(entry, where):
        area = number(entry.get("area") or 0, f"{where}, area") or None
        crowd = flag(entry.get("iscrowd"), f"{where}, iscrowd")
        difficult = "difficult" in entry and flag(entry["difficult"], f"{where}, difficult")
        image.boxes.append(RawBox(place, names[category_id], corners, area, crowd, difficult))
    else:
        image.other_shapes.append("keypoints" if entry.get("keypoints") else "mask")


def _annotation_keys(document: object) -> set[str]:
    """The keys of the first annotations, which tell a file's kind."""
    match document:
        case {"annotations": list(annotations)}:
            return {key for entry in annotations[:100] if isinstance(entry, dict) for key in entry}
    return set()


def entries(
    path: Path, document: Any, section: str, keys: tuple[str, ...]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the location and content of each entry in a section, checking that it has `keys`."""
    items = document.get(section) if isinstance(document, dict) else None
    if not isinstance(items, list):
        raise UserError(f'{path} has no list "{section}". Export the labels as COCO JSON again.')
    for index, item in enumerate(items):
        for key in keys:
            if not isinstance(item, dict) or item.get(key) is None:
                raise UserError(f'{path}, {section}[{index}]: "{key}" is missing. Add it.')
        yield f"{section}[{index}]", item


def _corners(annotation: Mapping[str, Any], place: str) -> Corners | None:
    bbox, outline = annotation.get("bbox"), annotation.get("segmentation")
    # Some tools for segmentation leave the box empty.
    if not bbox and outline and isinstance(outline, list):
        parts = [part if isinstance(part, list) else [part] for part in outline]
        where = f"{place}, segmentation"
        return box_around([number(value, where) for part in parts for value in part], where)
    if not bbox and (outline or annotation.get("keypoints")):
        return None
    # CVAT gives a turned box as it was before the turn. An outline's box is the final one.
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) and not outline else 0
    return turned(bbox_corners(bbox, place), number(rotation or 0, f"{place}, rotation"))


def bbox_corners(bbox: object, place: str) -> Corners:
    if not isinstance(bbox, list) or len(bbox) != 4:
        found = "nothing" if bbox is None else brief(bbox)
        raise UserError(f"{place}: bbox must be [x, y, width, height], found {found}. Correct it.")
    x, y, width, height = (number(value, f"{place}, bbox") for value in bbox)
    return x, y, x + width, y + height


def as_id(value: object) -> Id:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, int):
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"-?\d+(\.0*)?", text) else text


def _new_id(entry: Mapping[str, Any], taken: Mapping[Id, object], place: str) -> Id:
    key = as_id(entry["id"])
    if key in taken:
        raise UserError(f"{place}: the id {key} is used twice. Give each entry its own.")
    return key


def _looks_like_labels(path: Path) -> bool:
    """Whether a file is meant as COCO labels, even if it is too damaged to parse."""
    if _TELLING_NAME.search(path.name) or split_named(path.stem):
        return True
    text = read_text(path)
    return '"images"' in text and ('"annotations"' in text or '"categories"' in text)
