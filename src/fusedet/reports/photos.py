"""Photos with their boxes and captions, which a page shows as HTML and `drawn` as pixels."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from fusedet.data import Record
from fusedet.data.images import decode_image
from fusedet.data.loading.render import to_pictures
from fusedet.data.scaling import Scaling
from fusedet.deploy.drawing import add_captions, class_colour, outline, titled
from fusedet.detection import Detections, Targets
from fusedet.detection.structures import PADDING_LABEL, Size
from fusedet.errors import UserError
from fusedet.runs.run_folder import replaced_atomically

PHOTO_SIDE = 560
BATCH_PHOTOS = 8

_INKS = {"right": "#5fe06a", "false": "#ff6b6b", "missed": "#ffd84d"}
_LEAST_SIDE, _SHEET_SIDE, _GAP = 320, 440, 4
_LEAST_SCORE = 0.3


class Box(NamedTuple):
    corners: Sequence[float]
    """In fractions of the photo."""
    caption: str
    kind: str = "label"
    """Or "right", "false" or "missed"."""
    label: int = 0
    """It gives a box of the kind "label" its colour."""


class Photo(NamedTuple):
    image: Image.Image | None
    """None if its file can no longer be read."""
    caption: str = ""
    boxes: Sequence[Box] = ()


def zoomed(path: Path, size: Size, side: int, scaling: Scaling) -> Image.Image:
    """An image of upright `size`, scaled to a longer side of `side`."""
    size = zoomed_size(size, side)
    return Image.fromarray(decode_image(path, size, scaling)).resize(size[::-1])


def zoomed_size(size: Size, side: int) -> Size:
    height, width = (max(1, round(side / max(size) * length)) for length in size)
    return height, width


def image_of(record: Record, scaling: Scaling) -> Image.Image | None:
    size = (record.height, record.width)
    try:
        return zoomed(record.path, size, min(max(size), PHOTO_SIDE), scaling)
    except UserError:
        return None


def labelled_photo(record: Record, classes: Sequence[str], scaling: Scaling) -> Photo:
    size, truth = (record.width, record.height), record.truth
    boxes = _boxes(truth.boxes, truth.labels, classes, size)
    return Photo(image_of(record, scaling), record.path.name, boxes)


def batch_photos(
    images: Tensor, targets: Targets, classes: Sequence[str], task: str
) -> list[Photo]:
    """A batch's first images as the network sees them, with their labels."""
    photos = []
    pictures = (Image.fromarray(pixels.numpy()) for pixels in to_pictures(images[:BATCH_PHOTOS]))
    for image, corners, labels in zip(pictures, *(t.cpu() for t in targets), strict=False):
        real = labels != PADDING_LABEL
        boxes = _boxes(corners[real], labels[real], classes, image.size)
        name = boxes[0].caption if boxes else ""
        photos.append(Photo(image, "", boxes) if task == "detect" else Photo(image, name))
    return photos


def with_predictions(
    labelled: Sequence[Photo], outputs: Sequence[Any], classes: Sequence[str]
) -> list[Photo]:
    """Each of `batch_photos` beside a detector's output for it, or with a classifier's."""
    photos = []
    for photo, found in zip(labelled, outputs, strict=False):
        if isinstance(found, Detections) and photo.image is not None:
            corners, scores, labels = (column[found.scores >= _LEAST_SCORE] for column in found)
            pairs = zip(_boxes(corners, labels, classes, photo.image.size), scores, strict=True)
            boxes = [box._replace(caption=f"{box.caption} {score:.2f}") for box, score in pairs]
            photos += [photo._replace(caption="truth"), Photo(photo.image, "prediction", boxes)]
        else:
            caption = f"truth: {photo.caption}, prediction: {found[0]} {found[1]:.2f}"
            photos.append(photo._replace(caption=caption))
    return photos


def _boxes(corners: Any, labels: Any, classes: Sequence[str], size: tuple[int, int]) -> list[Box]:
    pairs = zip((np.asarray(corners) / (size * 2)).tolist(), labels.tolist(), strict=True)
    return [Box(box, classes[label], label=label) for box, label in pairs]


def drawn(photo: Photo, side: int | None = None) -> Image.Image:
    """The photo as pixels: large enough for captions, or on a white square of `side`."""
    image = photo.image or Image.new("RGB", (1, 1), "white")
    zoom = side / max(image.size) if side else max(1.0, _LEAST_SIDE / max(image.size))
    width, height = (max(1, round(zoom * length)) for length in image.size)
    picture = Image.new("RGB", (side or width, side or height), "white")
    picture.paste(image.resize((width, height)))
    corners = [np.multiply(box.corners, (width, height) * 2).tolist() for box in photo.boxes]
    inks = [_INKS.get(box.kind) or class_colour(box.label) for box in photo.boxes]
    outline(picture, corners, inks)
    # A right box has no caption, which would hide the mistakes. A missed object often lies under a
    # false box, so its name goes below.
    for kinds, below in ((["missed"], True), (["false", "label"], False)):
        rows = zip(corners, photo.boxes, inks, strict=True)
        if shown := [(at, box.caption, ink) for at, box, ink in rows if box.kind in kinds]:
            places, texts, colours = zip(*shown, strict=True)
            add_captions(picture, places, texts, colours, below)
    return titled(picture, photo.caption) if photo.caption else picture


def save_sheet(photos: Sequence[Photo], path: Path, *titles: str) -> None:
    """Write photos of any sizes as one PNG file."""
    sheet = contact_sheet([drawn(photo, _SHEET_SIDE) for photo in photos])
    for title in reversed(titles):
        sheet = titled(sheet, title)
    with replaced_atomically(path) as file:
        sheet.save(file, "PNG", compress_level=1)


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    """Arrange pictures in a grid."""
    columns = min(columns, len(pictures))
    width, height = np.max([picture.size for picture in pictures], axis=0) + _GAP
    size = (columns * width - _GAP, math.ceil(len(pictures) / columns) * height - _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet
