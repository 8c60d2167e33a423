"""Sorting a detector's mistakes by their kind and by the object's size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedet.detection.matching import MIN_IOU, ImageMatches, overlaps

KINDS = ("found", "misplaced", "wrong_class", "missed", "duplicate", "background")
"""Every object is one of the first four. The last two are further false boxes."""
SIZES = ("small", "medium", "large")

_SIZE_BOUNDS = (32**2, 96**2)  # COCO's
_NEAR_IOU = 0.1


def error_breakdown(images: Sequence[ImageMatches]) -> dict[str, dict[str, int]]:
    """The count of each of `KINDS`, for each of `SIZES`."""
    counts = np.zeros((len(KINDS), len(SIZES)), dtype=np.int64)
    for image in images:
        for kind, boxes in zip(counts, _by_kind(image), strict=True):
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
            kind += np.bincount(np.digitize(areas, _SIZE_BOUNDS), minlength=len(SIZES))
    rows = zip(KINDS, counts.tolist(), strict=True)
    return {kind: dict(zip(SIZES, row, strict=True)) for kind, row in rows}


def _by_kind(image: ImageMatches) -> list[NDArray[Any]]:
    false = image.boxes[~image.hits]
    overlap = overlaps(false, image.object_boxes)
    same_class = image.labels[~image.hits][:, None] == image.object_labels
    unexplained, spare = image.missed, np.ones(len(false), dtype=bool)
    found, explained = image.object_boxes[~unexplained], []
    # A false box accounts for one object at most, and a close fit goes first.
    for fitting in ((overlap >= MIN_IOU) & ~same_class, (overlap >= _NEAR_IOU) & same_class):
        before = unexplained.copy()
        for row in np.flatnonzero(spare & fitting.any(axis=1)):
            if (candidates := overlap[row] * fitting[row] * unexplained).any():
                unexplained[candidates.argmax()] = spare[row] = False
        explained.append(image.object_boxes[before & ~unexplained])
    wrong_class, misplaced = explained
    on_object = ((overlap >= MIN_IOU) | (overlap >= _NEAR_IOU) & same_class).any(axis=1)
    missed = image.object_boxes[unexplained]
    duplicate, background = false[spare & on_object], false[spare & ~on_object]
    return [found, misplaced, wrong_class, missed, duplicate, background]
