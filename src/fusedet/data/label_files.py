"""Writing an image's boxes in the formats that labelling tools import."""

import json
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import yaml

from fusedet.data.coco_json import coco_annotation, coco_document
from fusedet.data.reading.data_yaml import PRELABEL_LISTS
from fusedet.data.reading.file_index import LABELS_FOLDER
from fusedet.data.reading.names import folded
from fusedet.detection.boxes import to_xywh
from fusedet.detection.structures import Size
from fusedet.errors import UserError, printable

LabelFormat = Literal["yolo", "coco", "voc", "label-studio"]

IMAGES_FOLDER = "images"

_SUFFIXES = {"yolo": ".txt", "voc": ".xml"}
_ORIGIN = "model-labelled by fusedet"
# CVAT reads YOLO's files only from images/SUBSET/ and labels/SUBSET/.
_YOLO_SUBSET = "all"


class LabelledImage(NamedTuple):
    """An image and the boxes that a model gave it, as corners in its upright pixels."""

    file_name: str
    image_id: int | str
    size: Size
    boxes: list[list[float]]
    scores: list[float]
    labels: list[int]
    uncertainty: float


def check_names(format: LabelFormat, file_names: Sequence[str]) -> None:
    """Raise if two images would get the same label file, on any file system."""
    owners: dict[str, str] = {}
    for name in file_names if format in _SUFFIXES else ():
        label = _label_name(format, name)
        if (other := owners.setdefault(folded(label), name)) != name:
            raise UserError(
                f"labels={format}: {other} and {name} would share the file {label}. "
                "Rename one of them, or use labels=coco."
            )


def folders_of(format: LabelFormat) -> tuple[PurePosixPath, PurePosixPath]:
    """Where the images and the labels lie in the output folder, from which all names here start."""
    subset = _YOLO_SUBSET if format == "yolo" else ""
    return PurePosixPath(IMAGES_FOLDER, subset), PurePosixPath(LABELS_FOLDER, subset)


def coco_categories(categories: Mapping[str, int]) -> dict[str, int]:
    """The ids, raised to start from 1 at least. CVAT and Datumaro take 0 for no class."""
    shift = max(0, 1 - min(categories.values()))
    return {name: key + shift for name, key in categories.items()}


def class_files(
    format: LabelFormat, classes: Sequence[str], file_names: Sequence[str]
) -> dict[str, str]:
    """The text of the file that names the classes by its name, if the format has one."""
    labels = folders_of(format)[1]
    if format == "label-studio":
        return {f"{labels}/config.xml": _label_studio_config(classes)}
    if format != "yolo":
        return {}
    # labelImg's list, unless it would pass for an image's labels.
    taken = any(folded(PurePosixPath(name).stem) == "classes" for name in file_names)
    return {f"{labels}/classes.{'names' if taken else 'txt'}": "".join(f"{c}\n" for c in classes)}


def image_files(
    format: LabelFormat, image: LabelledImage, classes: Sequence[str]
) -> dict[str, str]:
    """The text of an image's own label file by its name, if the format has one."""
    if format not in _SUFFIXES:
        return {}
    text = _yolo_lines(image) if format == "yolo" else _voc_xml(image, classes)
    return {f"{folders_of(format)[1]}/{_label_name(format, image.file_name)}": text}


def shared_files(
    format: LabelFormat,
    images: Sequence[LabelledImage],
    classes: Sequence[str],
    categories: Mapping[str, int],
    folder: str,
) -> dict[str, str]:
    """The text of each file that lists all images, by its name.

    COCO's and Label Studio's keep the images' order. `folder` is the name of the one that the
    images' file names start from.
    """
    if format == "coco":
        document = _coco_document(images, classes, categories)
        return {f"{LABELS_FOLDER}/annotations.json": json.dumps(document)}
    if format == "label-studio":
        tasks = [_label_studio_task(image, classes, folder) for image in images]
        return {f"{LABELS_FOLDER}/tasks.json": json.dumps(tasks)}
    return _yolo_index(images, classes) if format == "yolo" else {}


def _yolo_index(images: Sequence[LabelledImage], classes: Sequence[str]) -> dict[str, str]:
    # Ultralytics needs a val split, and CVAT would import an image of both splits twice.
    lines = sorted(f"./{folders_of('yolo')[0]}/{image.file_name}\n" for image in images)
    cut = max(1, len(lines) * 4 // 5)
    described = PRELABEL_LISTS | {"names": dict(enumerate(classes))}
    return {
        PRELABEL_LISTS["train"]: "".join(lines[:cut]),
        PRELABEL_LISTS["val"]: "".join(lines[cut:]),
        "data.yaml": yaml.safe_dump(described, allow_unicode=True, sort_keys=False),
    }


def _label_name(format: LabelFormat, file_name: str) -> str:
    return str(PurePosixPath(file_name).with_suffix(_SUFFIXES[format]))


def _yolo_lines(image: LabelledImage) -> str:
    height, width = image.size
    return "".join(
        f"{label} {(x0 + x1) / 2 / width:.7f} {(y0 + y1) / 2 / height:.7f} "
        f"{(x1 - x0) / width:.7f} {(y1 - y0) / height:.7f}\n"
        for (x0, y0, x1, y1), label in zip(image.boxes, image.labels, strict=True)
    )


def _voc_xml(image: LabelledImage, classes: Sequence[str]) -> str:
    def add(parent: Element, **texts: object) -> Element:
        for tag, text in texts.items():
            SubElement(parent, tag).text = printable(str(text))  # XML cannot hold all characters.
        return parent

    path = PurePosixPath(image.file_name)
    root = add(Element("annotation"), folder=path.parent.name, filename=path.name)
    add(SubElement(root, "source"), annotation=_ORIGIN)
    add(SubElement(root, "size"), width=image.size[1], height=image.size[0], depth=3)
    for (x0, y0, x1, y1), label in zip(image.boxes, image.labels, strict=True):
        entry = add(SubElement(root, "object"), name=classes[label], truncated=0, difficult=0)
        add(SubElement(entry, "bndbox"), xmin=x0, ymin=y0, xmax=x1, ymax=y1)
    return _xml_text(root)


def _coco_document(
    images: Sequence[LabelledImage], classes: Sequence[str], categories: Mapping[str, int]
) -> dict[str, Any]:
    def objects(image: LabelledImage) -> list[dict[str, Any]]:
        rows = zip(image.boxes, image.scores, image.labels, strict=True)
        return [coco_annotation(categories[classes[i]], box) | {"score": s} for box, s, i in rows]

    listed = ((image.image_id, image.file_name, image.size, objects(image)) for image in images)
    return coco_document(_ORIGIN, {name: categories[name] for name in classes}, listed)


def _label_studio_task(image: LabelledImage, classes: Sequence[str], folder: str) -> dict[str, Any]:
    height, width = image.size
    results: list[dict[str, Any]] = []
    for box, score, label in zip(image.boxes, image.scores, image.labels, strict=True):
        sides = zip(("x", "y", "width", "height"), to_xywh(box), [width, height] * 2, strict=True)
        value = {key: round(100 * length / side, 5) for key, length, side in sides}
        results.append(
            {
                "id": f"box{len(results) + 1}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": width,
                "original_height": height,
                "value": value | {"rotation": 0, "rectanglelabels": [classes[label]]},
                "score": score,
            }
        )
    sureness = round(1 / (1 + image.uncertainty), 6)
    # Label Studio serves a folder only if that lies below its document root.
    address = quote(str(PurePosixPath(folder, image.file_name)), errors="surrogateescape")
    return {
        "data": {"image": f"/data/local-files/?d={address}"},
        "predictions": [{"model_version": _ORIGIN, "score": sureness, "result": results}],
    }


def _label_studio_config(classes: Sequence[str]) -> str:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in classes:
        SubElement(labels, "Label", value=name)
    return _xml_text(view)


def _xml_text(root: Element) -> str:
    indent(root)
    return tostring(root, encoding="unicode") + "\n"
