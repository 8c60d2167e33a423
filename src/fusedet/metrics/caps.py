"""How many detections an image may have. COCO's limits hold until the data outgrows them."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedet.detection.structures import GroundTruth

log = logging.getLogger(__name__)

COCO_MAX_DETS = 100
CAP_KEYS = ("model.postprocess.max_detections", "model.postprocess.candidates_per_class")

# A false box can outscore a true one, and before NMS an object has about ten anchors.
_DETECTIONS_PER_OBJECT, _CANDIDATES_PER_OBJECT = 2, 10
# No zoo entry has a lower cap, so a lower one is the user's choice.
LOWEST_USUAL_CAP = 200


def max_dets_for(truths: Iterable[GroundTruth]) -> int:
    """The detections of one class in one image that mAP counts: COCO's 100, if that is enough."""
    most = _most_of_one_class(truths)
    return COCO_MAX_DETS if most <= COCO_MAX_DETS else _rounded_up(_DETECTIONS_PER_OBJECT * most)


def report_max_dets(metrics: Mapping[str, Any]) -> None:
    if metrics.get("max_dets", COCO_MAX_DETS) != COCO_MAX_DETS:
        log.info(
            "mAP counts up to %d detections of a class in an image, where COCO counts 100. "
            "For COCO's figure, run eval with max_dets=100.",
            metrics["max_dets"],
        )


def raise_caps(model: Any, truths: Sequence[GroundTruth], fixed: Collection[str]) -> dict[str, int]:
    """Raise the caps of `model.postprocess` that these images outgrow, and return them by key.

    The `CAP_KEYS` that are in `fixed` stay, with a warning if they must lose objects.
    """
    if model.task != "detect":
        return {}
    most = max((len(truth.labels) for truth in truths), default=0)
    counts = (most, _most_of_one_class(truths))
    raised = {}
    for key, objects, room in zip(
        CAP_KEYS, counts, (_DETECTIONS_PER_OBJECT, _CANDIDATES_PER_OBJECT), strict=True
    ):
        name = key.rpartition(".")[2]
        cap, wanted = getattr(model.postprocess, name), _rounded_up(room * objects)
        if most > COCO_MAX_DETS and key not in fixed and LOWEST_USUAL_CAP <= cap < wanted:
            log.info("%s rises from %d to %d: an image has %d objects.", key, cap, wanted, most)
            model.postprocess = model.postprocess.model_copy(update={name: wanted})
            raised[key] = wanted
        elif cap < objects:
            log.warning(
                "%s=%d is too few to find the %d objects of one image, which lowers the score. "
                "Set it to %d, for an exported file as you export it.",
                *(key, cap, objects, wanted),
            )
    return raised


def _most_of_one_class(truths: Iterable[GroundTruth]) -> int:
    return max((int(np.bincount(truth.labels).max(initial=0)) for truth in truths), default=0)


def _rounded_up(count: int) -> int:
    return count + -count % 100
