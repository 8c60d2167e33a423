"""Measuring how well a detector's anchors cover the training boxes."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusedet.data import Record
from fusedet.data.loading.augmentation import Array
from fusedet.data.loading.framing import Framing
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.structures import Size
from fusedet.models import Detector

log = logging.getLogger(__name__)

_MAX_BOXES = 4000
_BOXES_AT_ONCE = 256
_WORRYING_SHARE = 0.2


def sample_boxes(records: Sequence[Record], framing: Framing) -> Tensor:
    """Sample xyxy boxes [M, 4] in the network's pixels, evenly across the data set."""
    total = sum(len(record.truth.labels) for record in records)
    found = [np.zeros((0, 4))]
    for record in records[:: max(1, math.ceil(total / _MAX_BOXES))]:
        boxes, in_view = input_boxes(record, framing)
        found.append(boxes[in_view])
    return torch.from_numpy(np.concatenate(found)).float()


def input_boxes(record: Record, framing: Framing) -> tuple[Array, Array]:
    """An image's training boxes in the network's pixels, with a mask of those that show."""
    size, fractions = (record.height, record.width), record.training_objects()[0]
    if (view := framing.view_of(size)) != size:  # Each goes to the middle of a tile.
        half = (fractions[:, 2:] - fractions[:, :2]) * np.divide(size, view)[::-1] / 2
        fractions = np.hstack((0.5 - half, 0.5 + half))
    return framing.frame(view).to_network(fractions)


def fitted_well(model: Detector, boxes: Tensor, image_size: Size) -> Tensor:
    """Mask [M] of the xyxy boxes [M, 4] that some anchor fits well."""
    anchors = _anchors(model, image_size)
    return torch.cat([model.loss.fits(some, anchors) for some in boxes.split(_BOXES_AT_ONCE)])


def _anchors(model: Detector, image_size: Size) -> Tensor:
    levels = model.neck.levels
    map_sizes = [(level.height, level.width) for level in levels]
    return tile_anchors(
        model.anchor_shapes, map_sizes, [level.stride for level in levels], image_size
    )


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
