"""Writing COCO's JSON for labels and for detections, and reading the latter back."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusedet.data.formats import coco
from fusedet.data.formats.parsing import load_json
from fusedet.data.formats.raw import RawData, number
from fusedet.data.reading.validation import truth_of
from fusedet.data.records import DetectionData
from fusedet.detection import Detections, GroundTruth
from fusedet.detection.boxes import to_xywh
from fusedet.detection.structures import Size
from fusedet.errors import UserError


def image_ids(data: DetectionData, split: str) -> list[Any]:
    """Each record's COCO image id: the data set's own if all have a unique one, else from 1."""
    own = [record.image_id for record in data.splits[split]]
    return own if None not in own and len(set(own)) == len(own) else list(range(1, len(own) + 1))


def category_ids(data: DetectionData, split: str) -> dict[str, int]:
    """Each class's COCO category id: the data set's own if it has one, else the next free."""
    ids: dict[str, int] = {}
    for source in ("train", "all", split):  # A held-out val split has the ids of its origin.
        ids = data.category_ids.get(source, ids)
    ids = dict(ids)
    for name in data.classes:
        ids.setdefault(name, max(ids.values(), default=0) + 1)
    return {name: ids[name] for name in data.classes}


def coco_document(
    description: str,
    categories: Mapping[str, int],
    images: Iterable[tuple[Any, str, Size, Iterable[dict[str, Any]]]],
) -> dict[str, Any]:
    """A COCO label file, from each image's id, file name, size and `coco_annotation`s."""
    listed, annotations = [], list[dict[str, Any]]()
    for image_id, name, (height, width), objects in images:
        listed.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for entry in objects:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id} | entry)
    return {
        "info": {"description": description},
        "licenses": [],
        "categories": [{"id": key, "name": name} for name, key in categories.items()],
        "images": listed,
        "annotations": annotations,
    }


def coco_annotation(
    category: int, corners: Sequence[float], area: float | None = None, crowd: bool = False
) -> dict[str, Any]:
    """One object of a `coco_document`. Its area is by default that of its box."""
    box = to_xywh(corners)
    return {
        "category_id": category,
        "bbox": [round(value, 4) for value in box],
        "area": round(box[2] * box[3] if area is None else area, 4),
        "segmentation": [],
        "iscrowd": int(crowd),
    }


def to_coco(data: DetectionData, split: str, root: Path) -> dict[str, Any]:
    """Convert a split to COCO JSON, in upright pixels, with file names relative to `root`."""
    categories, images = category_ids(data, split), []
    for record, image_id in zip(data.splits[split], image_ids(data, split), strict=True):
        objects = [
            coco_annotation(categories[data.classes[label]], box, area, crowd)
            | ({"difficult": 1} if difficult else {})
            for box, label, area, crowd, difficult in zip(
                *(column.tolist() for column in record.truth), strict=True
            )
        ]
        name = Path(os.path.relpath(record.path, root)).as_posix()
        images.append((image_id, name, (record.height, record.width), objects))
    description = f"The {split} split, converted from {data.format} by fusedet"
    return coco_document(description, categories, images)


def to_results(
    data: DetectionData, split: str, found: Mapping[int, Detections]
) -> list[dict[str, Any]]:
    """Convert detections, keyed by record index, to COCO results. Missing ids count from 1."""
    records = data.splits[split]
    images, categories = image_ids(data, split), category_ids(data, split)
    return [
        entry
        for index, detections in sorted(found.items())
        for entry in image_results(
            images[index], records[index].path.name, detections, data.classes, categories
        )
    ]


def image_results(
    image_id: Any,
    file_name: str,
    found: Detections,
    classes: Sequence[str],
    categories: Mapping[str, int],
) -> list[dict[str, Any]]:
    """Convert one image's detections to COCO results."""
    return [
        {
            "image_id": image_id,
            "file_name": file_name,
            "category_id": categories[classes[label]],
            "category_name": classes[label],
            "bbox": [round(value, 3) for value in to_xywh(box)],
            "score": round(score, 6),
        }
        for box, score, label in zip(*(column.tolist() for column in found), strict=True)
    ]


def read_results(
    results: Path, annotations: Path
) -> tuple[list[GroundTruth], list[Detections], list[str]]:
    """Read ground truth, detections and class names from two COCO files, without the images."""
    raw = RawData("COCO")
    coco.add_document(raw, annotations, load_json(annotations), None, Path)
    if not raw.images:
        raise UserError(f"{annotations} lists no images. Give the labels that were predicted for.")
    labels = {name: label for label, name in enumerate(raw.classes)}
    by_category: dict[Any, int] = {
        key: labels[name] for name, key in raw.category_ids["all"].items()
    }
    # In the order of their ids, which is how COCO's tools break ties between scores.
    images = sorted(raw.images, key=lambda i: (isinstance(i.image_id, str), i.image_id))
    rows: dict[Any, list[list[float]]] = {image.image_id: [] for image in images}
    content = load_json(results)
    if not isinstance(content, list):
        raise UserError(f"{results} must be a list of detections, as in predictions.json.")
    keys = ("image_id", "category_id", "bbox", "score")
    for place, entry in coco.entries(results, {"results": content}, "results", keys):
        place = f"{results}, {place}"
        image_id, category_id = coco.as_id(entry["image_id"]), coco.as_id(entry["category_id"])
        for key, value, known in (
            ("image_id", image_id, rows),
            ("category_id", category_id, by_category),
        ):
            if value not in known:
                raise UserError(
                    f"{place}: {key} {value} is not in {annotations}. "
                    "Check that the two files belong together."
                )
        corners = coco.bbox_corners(entry["bbox"], place)
        score = number(entry["score"], f"{place}, score")
        rows[image_id].append([*corners, score, by_category[category_id]])
    tables = [torch.tensor(table, dtype=torch.float64).reshape(-1, 6) for table in rows.values()]
    detections = [Detections(table[:, :4], table[:, 4], table[:, 5].long()) for table in tables]
    return [truth_of(image.boxes, labels) for image in images], detections, raw.classes
