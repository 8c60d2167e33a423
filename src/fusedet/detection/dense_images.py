"""Cutting images with many objects into pieces that give the same mAP.

The evaluator holds every image's table of detections by objects at once: for 3,000 objects, some
300 MB an image. Boxes that cannot match need not share a table.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fusedet.detection.matching import MIN_IOU, overlaps, within_cap
from fusedet.detection.structures import Detections, GroundTruth

_OBJECTS_PER_PIECE = 100
_ROUNDING = 1e-3


def in_pieces(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], max_dets: int
) -> Iterator[tuple[GroundTruth, Detections]]:
    """Yield the pieces, with the best `max_dets` detections of each class in each image."""
    # Ranks stand in for the scores, so that ties fall as they would between whole images.
    order = torch.cat([found.scores for found in detections]).argsort(descending=True, stable=True)
    ranks = (len(order) - order.argsort()).split([len(found.scores) for found in detections])
    for truth, found, rank in zip(truths, detections, ranks, strict=True):
        best_first = rank.argsort(descending=True)
        kept = best_first[within_cap(found.labels[best_first].numpy(), max_dets)]
        found = Detections(found.boxes[kept], rank[kept].double(), found.labels[kept])
        of_object, of_detection = (group // _OBJECTS_PER_PIECE for group in _groups(truth, found))
        for piece in np.union1d(of_object, of_detection):
            yield (
                GroundTruth(*(column[of_object == piece] for column in truth)),
                Detections(*(column[of_detection == piece] for column in found)),
            )


def _groups(truth: GroundTruth, found: Detections) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each object and each detection, the first object that possible matches link it to."""
    overlap = overlaps(found.boxes.numpy(), truth.boxes, truth.crowd)
    rows, columns = np.nonzero(overlap > MIN_IOU - _ROUNDING)
    of_object = np.arange(len(truth.labels))
    of_detection = np.full(len(found.labels), len(truth.labels))
    while (of_detection[rows] != of_object[columns]).any():
        np.minimum.at(of_detection, rows, of_object[columns])
        np.minimum.at(of_object, columns, of_detection[rows])
    return of_object, of_detection
