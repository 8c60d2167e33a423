"""Detecting conflicting label files, and boxes written in the wrong coordinate convention."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fusedet.data.formats.raw import RawData, RawImage
from fusedet.data.images import ImageInfo
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import folded, shared_tail, written_path
from fusedet.errors import UserError

# In fractions of the image: well beyond what rounding or a hasty hand gives.
_MARGIN = 0.02
_MIN_POKING_SHARE, _MIN_PLAUSIBLE_SHARE = 0.1, 0.95
_SIZED_FORMS = {
    "corner and size": "[x, y, width, height]",
    "centre and size": "`class x y width height`",
}


def settle_rivals(raw: RawData, files: FileIndex) -> None:
    """Resolve conflicting labels for one image by keeping those that match its path best.

    The others are taken to describe a missing image of the same name.
    """

    def closeness(image: RawImage) -> tuple[int, ...]:
        return (
            shared_tail(image.path.parent, written_path(image.written).parent),
            folded(image.label_file.stem) == folded(image.path.stem),
            folded(written_path(image.written).stem) == folded(image.path.stem),
            image.split is not None and image.split == files.split_of(image.path),
        )

    def content(image: RawImage) -> object:
        return sorted((box.name, box.corners) for box in image.boxes)

    claims: dict[Path, list[RawImage]] = defaultdict(list)
    for image in raw.images:
        claims[image.path].append(image)
    beaten = set()
    for rivals in claims.values():
        if len(rivals) == 1:
            continue
        best = max(rivals, key=closeness)
        for rival in rivals:
            if content(rival) == content(best):
                continue
            if closeness(rival) < closeness(best):
                beaten.add(id(rival))
                raw.missing_images.append(
                    f"{rival.label_file}: no image {rival.written or rival.label_file.stem} "
                    f"({best.path} has other labels)"
                )
            elif rival.split == best.split and rival.label_file != best.label_file:
                raise UserError(
                    f"{best.label_file} and {rival.label_file} give {best.path} different boxes. "
                    "Move one away, or name the labels with data.train.labels."
                )
    raw.images = [image for image in raw.images if id(image) not in beaten]


def check_conventions(labelled: Iterable[tuple[RawImage, ImageInfo]]) -> None:
    """Raise if boxes look normalised instead of in pixels, or mix up xyxy and xywh.

    Each label file of many images is checked by itself, and per-image files are checked together.
    """
    groups: dict[object, list[tuple[RawImage, ImageInfo]]] = defaultdict(list)
    for image, info in labelled:
        if image.boxes:
            whole_file = image.label_file if image.image_id is not None else None
            groups[whole_file, image.form, image.relative].append((image, info))
    for group in groups.values():
        _check_group(group)


def _check_group(group: list[tuple[RawImage, ImageInfo]]) -> None:
    first = group[0][0]
    corners = np.array([box.corners for image, _ in group for box in image.boxes])
    place = f"{first.label_file}, {first.boxes[0].place}"
    if not first.relative:
        if corners.min() >= 0 and 0 < corners.max() <= 1 + _MARGIN:
            raise UserError(
                f"{place}: this box and all the others lie within one pixel, so they look like "
                "fractions of the image. Multiply them by its width and height."
            )
        sizes = [(image.labelled_size or info[:2])[::-1] * 2 for image, info in group]
        corners = corners / np.repeat(sizes, [len(image.boxes) for image, _ in group], axis=0)
    if first.form not in _SIZED_FORMS:
        backwards = (corners[:, 2:] < corners[:, :2]).any(axis=1)
        fit_as_sizes = (corners[:, :2] + corners[:, 2:] <= 1 + _MARGIN).all(axis=1)
        fitting = fit_as_sizes.mean() >= _MIN_PLAUSIBLE_SHARE
        if backwards.mean() > (_MIN_POKING_SHARE if fitting else 0.5):
            raise UserError(
                f"{place}: {backwards.sum()} of the {len(corners)} boxes here end before they "
                "start. Are corners and sizes mixed up? Write each as xmin, ymin, xmax, ymax."
            )
        return
    sides = corners[:, 2:] - corners[:, :2]
    starts = corners[:, :2] + (sides / 2 if first.form == "centre and size" else 0)
    poking = ((corners < -_MARGIN) | (corners > 1 + _MARGIN)).any(axis=1)
    fit_as_corners = ((starts >= -_MARGIN) & (starts < sides) & (sides <= 1 + _MARGIN)).all(axis=1)
    if poking.mean() > _MIN_POKING_SHARE and fit_as_corners.mean() >= _MIN_PLAUSIBLE_SHARE:
        raise UserError(
            f"{place}: {poking.sum()} of the {len(corners)} boxes here poke out of their images, "
            "but they fit if their numbers are two corners. "
            f"Write each as {_SIZED_FORMS[first.form]}."
        )
