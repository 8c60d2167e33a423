"""Reading labelme's labels: a JSON file of shapes for each image."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusedet.data.formats.parsing import load_json, read_text
from fusedet.data.formats.raw import RawData, RawImage, labelled_size, number
from fusedet.data.reading.file_index import FileIndex
from fusedet.errors import UserError

_AREAS = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")


def read(files: FileIndex) -> RawData | None:
    data = RawData("labelme")
    for path in files.with_suffix(".json"):
        document = load_json(path) if '"shapes"' in read_text(path) else None
        if not (isinstance(document, dict) and "shapes" in document):
            continue
        written = str(document.get("imagePath") or "")
        image = files.image_beside(path, written) or files.find_image(
            written, path, files.split_of(path), exact=False
        )
        if image is None:
            data.missing_images.append(f"{path}: no image {written or path.stem}")
            continue
        try:
            data.images.append(_labelled_image(document, path, image, files.split_of(image)))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{path} is not as labelme writes its shapes ({error!r}). Save it there again."
            ) from error
    data.classes = sorted(data.used_classes())
    return data if data.images or data.missing_images else None


def _labelled_image(
    document: Mapping[str, Any], path: Path, image: Path, split: str | None
) -> RawImage:
    size = labelled_size(document.get("imageHeight"), document.get("imageWidth"), str(path))
    labelled = RawImage(image, path, split, labelled_size=size)
    objects: dict[object, tuple[str, object, list[tuple[float, float]]]] = {}
    for index, shape in enumerate(document["shapes"]):
        kind, place = shape.get("shape_type") or "polygon", f"shapes[{index}]"
        if kind not in _AREAS or not shape["points"]:
            labelled.other_shapes.append(str(kind))
            continue
        where = f"{path}, {place}"
        points = [(number(x, where), number(y, where)) for x, y in shape["points"]]
        if kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            points = [(x - radius, y - radius), (x + radius, y + radius)]
        # The polygons of one group and label are the visible parts of one object.
        grouped = kind == "polygon" and shape.get("group_id") is not None
        key = (shape.get("label"), shape["group_id"]) if grouped else index
        objects.setdefault(key, (place, shape.get("label"), []))[2].extend(points)
    for place, name, points in objects.values():
        xs, ys = zip(*points, strict=True)
        labelled.add_box(place, name, (min(xs), min(ys), max(xs), max(ys)))
    return labelled
