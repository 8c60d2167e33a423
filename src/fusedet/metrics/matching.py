"""Matching detections to ground truth, by the rules of COCO's mAP at IoU 0.5."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fusedet.detection import boxes
from fusedet.detection.structures import Detections, GroundTruth
from fusedet.metrics.caps import max_dets_for

MIN_IOU = 0.5
COCO_IOUS = np.linspace(MIN_IOU, 0.95, 10).tolist()
NO_OBJECT = -1
_ROWS_AT_ONCE = 256


class ImageMatches(NamedTuple):
    """One image's objects and matched detections, without those that the metric ignores."""

    object_boxes: NDArray[Any]  # [M, 4]
    object_labels: NDArray[Any]  # [M]
    boxes: NDArray[Any]  # [D, 4], best first
    scores: NDArray[Any]  # [D]
    labels: NDArray[Any]  # [D]
    objects: NDArray[Any]  # [D]: the index of the matched object, or NO_OBJECT
    hits_by_iou: NDArray[Any]  # [D, 10]: whether it finds an object at each of COCO_IOUS

    @property
    def hits(self) -> NDArray[Any]:
        return self.objects != NO_OBJECT

    @property
    def missed(self) -> NDArray[Any]:
        return ~np.isin(np.arange(len(self.object_labels)), self.objects)

    @property
    def mistakes(self) -> int:
        return int((~self.hits).sum() + self.missed.sum())

    def above(self, score_threshold: float) -> "ImageMatches":
        """Keep the detections above a score. Matching goes best first, so their matches hold."""
        kept = self.scores > score_threshold
        return ImageMatches(self.object_boxes, self.object_labels, *(c[kept] for c in self[2:]))


def match_detections(
    truth: GroundTruth, found: Detections, max_dets: int | None = None
) -> ImageMatches:
    """Match one image's detections to its objects, best score first.

    Crowds and difficult objects need not be found, and the detections on them are ignored. So are
    those of a class after its best `max_dets`, which by default follows this image's objects.
    """
    order = found.scores.argsort(descending=True, stable=True)
    corners, scores, labels = (column[order].numpy() for column in found)
    overlap = overlaps(corners, truth.boxes, truth.crowd) * (labels[:, None] == truth.labels)
    ignored = truth.crowd | truth.difficult
    objects, *stricter = _assign_at(overlap[:, ~ignored], COCO_IOUS)
    hits = np.stack([objects, *stricter], axis=1) != NO_OBJECT
    unmatched = overlap[:, ignored] * (objects == NO_OBJECT)[:, None]
    counted = assign(unmatched, reusable=truth.crowd[ignored]) == NO_OBJECT
    counted &= within_cap(labels, max_dets or max_dets_for([truth]))
    detections = (column[counted] for column in (corners, scores, labels, objects, hits))
    return ImageMatches(truth.boxes[~ignored], truth.labels[~ignored], *detections)


def within_cap(labels: NDArray[Any], max_dets: int) -> NDArray[Any]:
    """Mask [D] of the first `max_dets` detections of each class."""
    kept = np.ones(len(labels), dtype=bool)
    for label in np.flatnonzero(np.bincount(labels) > max_dets):
        kept[np.flatnonzero(labels == label)[max_dets:]] = False
    return kept


def overlaps(
    found: NDArray[Any], objects: NDArray[Any], crowd: NDArray[Any] | None = None
) -> NDArray[Any]:
    """IoU [D, M]. With a crowd, it is the share of the detection that lies inside."""
    table, b = np.empty((len(found), len(objects))), torch.tensor(objects).double()
    for start in range(0, len(found), _ROWS_AT_ONCE):  # Each step has temporaries of its size.
        rows = slice(start, start + _ROWS_AT_ONCE)
        a = torch.tensor(found[rows]).double()[:, None]
        table[rows] = boxes.iou(a, b).numpy()
        if crowd is not None:
            inside = boxes.intersection(a, b[crowd]) / boxes.area(a)
            table[rows, crowd] = inside.nan_to_num().numpy()
    return table


def assign(overlap: NDArray[Any], reusable: NDArray[Any] | None = None) -> NDArray[Any]:
    """Match greedily: each row takes the free column that it overlaps most, or `NO_OBJECT`."""
    return _assign_at(overlap, [MIN_IOU], reusable)[0]


def _assign_at(
    overlap: NDArray[Any], ious: Sequence[float], reusable: NDArray[Any] | None = None
) -> NDArray[Any]:
    """`assign` for each of several least overlaps."""
    rows, columns = np.nonzero(overlap >= MIN_IOU)
    # COCO's tools give a tie to the last.
    order = np.lexsort((-columns, -overlap[rows, columns], rows))
    rows, columns = rows[order], columns[order]
    pairs = list(zip(rows.tolist(), columns.tolist(), overlap[rows, columns].tolist(), strict=True))
    taken = np.full((len(ious), len(overlap)), NO_OBJECT)
    for least, result in zip(ious, taken, strict=True):
        used, matched = set(), NO_OBJECT
        for row, column, iou in pairs:
            if iou >= least and row != matched and column not in used:
                result[row], matched = column, row
                if reusable is None or not reusable[column]:
                    used.add(column)
    return taken
