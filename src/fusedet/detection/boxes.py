"""Box geometry, and the offsets that turn an anchor into a box. It all runs in float32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

CENTRE_VARIANCE = 0.1
SIZE_VARIANCE = 0.2
# Keeps exp() finite for an untrained head.
_MAX_LOG_GROWTH = math.log(1000)
_TINY = 1e-6


def to_corners(centre_size: Tensor) -> Tensor:
    centre, half = centre_size[..., :2], centre_size[..., 2:] / 2
    return torch.cat((centre - half, centre + half), dim=-1)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of corner boxes [..., 4], broadcast against each other."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared).clamp(min=_TINY)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """GIoU: IoU less the empty share of the enclosing box, so disjoint boxes get a gradient."""
    shared = intersection(a, b)
    union = (area(a) + area(b) - shared).clamp(min=_TINY)
    sides = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    hull = (sides[..., 0] * sides[..., 1]).clamp(min=_TINY)
    return shared / union - 1 + union / hull


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The offsets [..., A, 4] that take centre-size anchors [A, 4] to corner boxes [..., A, 4]."""
    centre = (boxes[..., :2] + boxes[..., 2:]) / 2
    size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=_TINY)
    shift = (centre - anchors[:, :2]) / anchors[:, 2:] / CENTRE_VARIANCE
    return torch.cat((shift, (size / anchors[:, 2:]).log() / SIZE_VARIANCE), dim=-1)


def decode(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Turn offsets [..., A, 4] from centre-size anchors into corner boxes, inverting `encode`."""
    offsets = offsets.to(anchors.dtype)
    centre = anchors[:, :2] + offsets[..., :2] * CENTRE_VARIANCE * anchors[:, 2:]
    size = grown(anchors[:, 2:], offsets[..., 2:] * SIZE_VARIANCE)
    return to_corners(torch.cat((centre, size), dim=-1))


def grown(sides: Tensor, log_ratio: Tensor) -> Tensor:
    """The sides times the ratio, which is capped so that it cannot overflow."""
    return sides * log_ratio.clamp(max=_MAX_LOG_GROWTH).exp()


def to_xywh(corners: Sequence[float]) -> list[float]:
    x0, y0, x1, y1 = corners
    return [x0, y0, x1 - x0, y1 - y0]
