"""A model's mistakes: by kind and size, by pair of classes, and by image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedet.metrics.matching import MIN_IOU, NO_OBJECT, ImageMatches, assign, overlaps
from fusedet.metrics.precision_recall import Guess

KINDS = ("found", "misplaced", "wrong_class", "missed", "duplicate", "background")
"""Every object is one of the first four. The last two are further false boxes."""
SIZES = ("small", "medium", "large")

_SIZE_BOUNDS = (32**2, 96**2)  # COCO's
_NEAR_IOU = 0.1

_WORST_IMAGES = 12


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


def confusion_matrix(images: Sequence[ImageMatches], num_classes: int) -> NDArray[Any]:
    """Count detections by [true class, detected class].

    The last row has false positives, and the last column missed objects. The diagonal has the
    mAP's own true positives. Only what these leave over is paired across classes.
    """
    matrix = np.zeros((num_classes + 1, num_classes + 1), dtype=np.int64)
    for image in images:
        overlap = overlaps(image.boxes, image.object_boxes) * image.missed
        objects = np.where(image.hits, image.objects, assign(overlap * ~image.hits[:, None]))
        true_labels = np.append(image.object_labels, num_classes)
        np.add.at(matrix, (true_labels[objects], image.labels), 1)  # NO_OBJECT is the last
        unseen = np.delete(image.object_labels, objects[objects != NO_OBJECT])
        np.add.at(matrix[:, num_classes], unseen, 1)
    return matrix


def worst_images(images: Sequence[ImageMatches]) -> list[int]:
    """The indices of the images with the most false positives and missed objects."""
    mistakes = np.array([image.mistakes for image in images])
    return [int(i) for i in np.argsort(-mistakes, kind="stable")[:_WORST_IMAGES] if mistakes[i]]


def surest_mistakes(truths: Sequence[str], guesses: Sequence[Guess]) -> list[int]:
    """The indices of a classifier's wrong guesses with the highest probabilities."""
    wrong = [index for index, (name, _) in enumerate(guesses) if name != truths[index]]
    return sorted(wrong, key=lambda index: -guesses[index][1])[:_WORST_IMAGES]
