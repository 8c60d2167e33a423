"""Test-time augmentation: predictions on resized and mirrored views, which NMS then merges."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.detection.coders import BoxCoder
from fusedet.detection.structures import Predictions, Size

_COARSEST_STRIDE = 32


class View(NamedTuple):
    scale: float = 1.0
    mirrored: bool = False

    def size(self, original: Size) -> Size:
        if self.scale == 1:
            return original
        cells = [math.ceil(side * self.scale / _COARSEST_STRIDE) for side in original]
        return cells[0] * _COARSEST_STRIDE, cells[1] * _COARSEST_STRIDE


def over_views(
    predict: Callable[[Tensor], Predictions], images: Tensor, views: Sequence[View], coder: BoxCoder
) -> Predictions:
    """The predictions for the anchors of all views, in float32 and in the images' own pixels."""
    parts = [_of_view(predict, images, view, coder) for view in views]
    return Predictions(*(torch.cat(column, dim=-2) for column in zip(*parts, strict=True)))


def _of_view(
    predict: Callable[[Tensor], Predictions], images: Tensor, view: View, coder: BoxCoder
) -> Predictions:
    height, width = size = images.shape[2], images.shape[3]
    if (own := view.size(size)) != size:
        images = F.interpolate(images, own, mode="bilinear")
    offsets, logits, anchors = predict(images.flip(3) if view.mirrored else images)
    across, down = width / own[1], height / own[0]
    x0, y0, x1, y1 = coder.decode(offsets, anchors).unbind(-1)
    x, y, w, h = anchors.unbind(-1)
    if view.mirrored:
        x0, x1, x = own[1] - x1, own[1] - x0, own[1] - x
    corners = torch.stack((x0 * across, y0 * down, x1 * across, y1 * down), dim=-1)
    anchors = torch.stack((x * across, y * down, w * across, h * down), dim=-1)
    return Predictions(coder.encode(corners, anchors), logits.float(), anchors)
