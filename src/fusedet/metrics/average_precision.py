"""COCO's mAP, computed by faster-coco-eval, and Pascal VOC 2007's 11-point AP."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from fusedet.detection import boxes
from fusedet.detection.boxes import to_xywh
from fusedet.detection.structures import Detections, GroundTruth
from fusedet.metrics.caps import COCO_MAX_DETS, max_dets_for
from fusedet.metrics.matching import MIN_IOU, overlaps, within_cap

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
# The evaluator ignores a box whose area lies outside the range in question, and a detection that
# matches it. That is VOC's `difficult`; `iscrowd` would also change how overlap is measured.
_AREA_OUTSIDE_EVERY_RANGE = 1e11
_COCO_LIMITS = (1, 10, COCO_MAX_DETS)

_OBJECTS_PER_PIECE = 100
_ROUNDING = 1e-3


def coco_metrics(
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    classes: Sequence[str],
    max_dets: int | None = None,
) -> dict[str, Any]:
    """Compute COCO mAP: `map`, `map50`, the 12 summary figures under `coco`, and `per_class`.

    A figure is None where no labelled object counts toward it. Images without objects count.

    `max_dets` is how many detections of a class count in an image. By default it is COCO's 100,
    unless an image has more objects of one class. The recall at any other is a 13th figure.
    """
    max_dets = max_dets or max_dets_for(truths)
    precision, recall = _evaluated(zip(truths, detections, strict=True), classes, _COCO_LIMITS)
    cocos_recalls = [recall[..., 0, limit] for limit in range(len(_COCO_LIMITS))]
    if max_dets != COCO_MAX_DETS:
        precision, recall = _evaluated(in_pieces(truths, detections, max_dets), classes, [max_dets])
    slices = [
        *(precision[iou, ..., 0] for iou in (slice(None), 0, 5)),
        *(precision[..., area] for area in (1, 2, 3)),
        *cocos_recalls,
        *(recall[..., area, -1] for area in (1, 2, 3)),
    ]
    figures = dict(zip(FIGURES, map(_mean, slices), strict=True))
    figures[f"AR{max_dets}"] = _mean(recall[..., 0, -1])
    counted = np.concatenate([t.labels[~(t.crowd | t.difficult)] for t in truths])
    per_class = {
        name: {
            "map": _mean(precision[:, :, label, 0]),
            "map50": _mean(precision[0, :, label, 0]),
            "objects": int((counted == label).sum()),
        }
        for label, name in enumerate(classes)
    }
    return {
        "map": figures["AP"] or 0.0,
        "map50": figures["AP50"] or 0.0,
        "coco": figures,
        "max_dets": max_dets,
        "per_class": per_class,
    }


def _evaluated(
    images: Iterable[tuple[GroundTruth, Detections]], classes: Sequence[str], limits: Sequence[int]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Precision [IoU, recall, class, area] at the last limit, recall [IoU, class, area, limit]."""
    entries = [(_truth_entries(truth), _detection_entries(found)) for truth, found in images]
    evaluator = COCOeval_faster(
        _as_coco([objects for objects, _ in entries], len(classes)),
        _as_coco([found for _, found in entries], len(classes)),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluator.params.maxDets = list(limits)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., -1], evaluator.eval["recall"]


def _mean(values: NDArray[Any]) -> float | None:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None


def _truth_entries(truth: GroundTruth) -> list[dict[str, Any]]:
    return [
        {
            "bbox": to_xywh(box),
            "category_id": label + 1,
            "area": _AREA_OUTSIDE_EVERY_RANGE if difficult else area,
            "iscrowd": int(crowd),
        }
        for box, label, area, crowd, difficult in zip(*(t.tolist() for t in truth), strict=True)
    ]


def _detection_entries(found: Detections) -> list[dict[str, Any]]:
    boxes = map(to_xywh, found.boxes.tolist())
    return [
        {
            "bbox": box,
            "category_id": label + 1,
            "area": box[2] * box[3],
            "iscrowd": 0,
            "score": score,
        }
        for box, score, label in zip(
            boxes, found.scores.tolist(), found.labels.tolist(), strict=True
        )
    ]


def _as_coco(images: Sequence[list[dict[str, Any]]], num_classes: int) -> COCO:
    # Ids start at 1, because the evaluator takes 0 for "no match".
    annotations: list[dict[str, Any]] = []
    for image_id, entries in enumerate(images, start=1):
        for entry in entries:
            annotations.append(entry | {"image_id": image_id, "id": len(annotations) + 1})
    return COCO(
        {
            "images": [{"id": index + 1} for index in range(len(images))],
            "categories": [{"id": label + 1} for label in range(num_classes)],
            "annotations": annotations,
        }
    )


def in_pieces(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], max_dets: int
) -> Iterator[tuple[GroundTruth, Detections]]:
    """Cut images into pieces that give the same mAP, with each class's best `max_dets` detections.

    The evaluator holds every image's table of detections by objects at once: for 3,000 objects,
    some 300 MB an image. Boxes that cannot match need not share a table.
    """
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


def voc07_average_precision(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], num_classes: int
) -> list[float | None]:
    """Each class's AP, or None for a class without objects.

    Unlike in COCO's protocol, a detection is judged by its closest box even if that is taken.
    Difficult and crowd boxes count neither way.
    """
    outcomes: list[list[tuple[float, bool]]] = [[] for _ in range(num_classes)]
    objects = np.zeros(num_classes, dtype=np.int64)
    for truth, found in zip(truths, detections, strict=True):
        ignored = truth.difficult | truth.crowd
        objects += np.bincount(truth.labels[~ignored], minlength=num_classes)
        overlap = boxes.iou(found.boxes.double()[:, None], torch.from_numpy(truth.boxes)).numpy()
        overlap[found.labels.numpy()[:, None] != truth.labels] = 0
        scores, labels = found.scores.tolist(), found.labels.tolist()
        taken: set[int] = set()
        for index in found.scores.argsort(descending=True, stable=True).tolist():
            hit = False
            if overlap[index].max(initial=0) >= MIN_IOU:
                closest = int(overlap[index].argmax())
                if ignored[closest]:
                    continue
                hit = closest not in taken
                taken.add(closest)
            outcomes[labels[index]].append((scores[index], hit))
    return [
        _eleven_points(judged, count) if count else None
        for judged, count in zip(outcomes, objects.tolist(), strict=True)
    ]


def _eleven_points(outcomes: list[tuple[float, bool]], objects: int) -> float:
    hits = np.cumsum([hit for _, hit in sorted(outcomes, key=lambda outcome: -outcome[0])])
    precision = hits / np.arange(1, len(hits) + 1)
    # Recall is compared in integers: 3 * 0.1 exceeds 3 / 10 in floating point.
    best = [precision[10 * hits >= tenth * objects].max(initial=0) for tenth in range(11)]
    return float(np.mean(best))
