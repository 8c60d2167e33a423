"""Measuring how well a detector's anchors cover the training boxes."""

import logging

import torch
from torch import Tensor

from fusedet.detection.anchors import tile_anchors
from fusedet.detection.structures import Size
from fusedet.models import Detector

log = logging.getLogger(__name__)

_BOXES_AT_ONCE = 256
_WORRYING_SHARE = 0.2


def fitted_well(model: Detector, boxes: Tensor, image_size: Size) -> Tensor:
    """Mask [M] of the xyxy boxes [M, 4] that some anchor fits well."""
    anchors = _anchors(model, image_size)
    return torch.cat([model.loss.fits(some, anchors) for some in boxes.split(_BOXES_AT_ONCE)])


def _anchors(model: Detector, image_size: Size) -> Tensor:
    levels = model.neck.levels
    map_sizes = [(level.height, level.width) for level in levels]
    strides = [level.stride for level in levels]
    return tile_anchors(model.anchor_shapes, map_sizes, strides, image_size, model.anchor_layout)


def report_poor_fits(model: Detector, boxes: Tensor, image_size: Size) -> float:
    """Logs and returns the share of the boxes that no anchor fits well."""
    share = int((~fitted_well(model, boxes, image_size)).sum()) / max(1, len(boxes))
    count = len(_anchors(model, image_size))
    log.info("Anchors: %d. They fit %.1f%% of the training boxes well.", count, 100 * (1 - share))
    if share > _WORRYING_SHARE:
        log.warning(
            "  Many boxes fit no anchor. Try %s.",
            model.loss.cure_for_poor_fits or model.loss.anchor_assigner.cure_for_poor_fits,
        )
    return share
