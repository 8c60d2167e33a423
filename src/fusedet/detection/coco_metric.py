"""COCO's mAP, computed by faster-coco-eval."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from fusedet.detection.caps import COCO_MAX_DETS, max_dets_for
from fusedet.detection.dense_images import in_pieces
from fusedet.detection.structures import Detections, GroundTruth

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
# The evaluator ignores a box whose area lies outside the range in question, and a detection that
# matches it. That is VOC's `difficult`; `iscrowd` would also change how overlap is measured.
_AREA_OUTSIDE_EVERY_RANGE = 1e11
_COCO_LIMITS = (1, 10, COCO_MAX_DETS)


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


def to_xywh(corners: Sequence[float]) -> list[float]:
    x0, y0, x1, y1 = corners
    return [x0, y0, x1 - x0, y1 - y0]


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
