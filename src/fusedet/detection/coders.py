"""Box coders: how a head's four offsets describe a box, relative to its anchor."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from fusedet.detection import boxes
from fusedet.settings import Positive, Settings


class BoxCoder(Settings, ABC):
    """The base class of box coders (`model/coder`). Its fields are the config's keys.

    Anchors are [A, 4] as centre x, centre y, width and height. Boxes are corners.
    """

    @abstractmethod
    def encode(self, corners: Tensor, anchors: Tensor) -> Tensor:
        """The offsets [..., A, 4] that a head has to predict for boxes [..., A, 4]."""

    @abstractmethod
    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        """The boxes [..., A, 4] that offsets [..., A, 4] stand for, in the anchors' dtype."""


class SSDBoxCoder(BoxCoder):
    """SSD's offsets: the centre's shift and the size's log ratio. The fused losses use it."""

    def encode(self, corners: Tensor, anchors: Tensor) -> Tensor:
        return boxes.encode(corners, anchors)

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return boxes.decode(offsets, anchors)


class DistanceBoxCoder(BoxCoder):
    """Encodes each edge's distance from the anchor's edge, in `unit`s of the anchor's side.

    With `log_sides`, the edges give the box's centre and the logarithm of its sides, which is the
    same for a box near its anchor. Plain edges cannot learn a thin box: they cross, and a step
    that is fine enough for its thickness is far too small for its length.
    """

    unit: Positive = 0.1
    log_sides: bool = True

    def encode(self, corners: Tensor, anchors: Tensor) -> Tensor:
        if self.log_sides:
            own = anchors[:, 2:]
            corners = _with_sides(corners, lambda s: own * (1 + (s / own).clamp(min=1e-6).log()))
        return (corners - boxes.to_corners(anchors)) / self._steps(anchors)

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        edges = boxes.to_corners(anchors) + offsets.to(anchors.dtype) * self._steps(anchors)
        if not self.log_sides:
            return _with_sides(edges, torch.abs)
        own = anchors[:, 2:]
        return _with_sides(edges, lambda s: boxes.grown(own, s / own - 1))

    def _steps(self, anchors: Tensor) -> Tensor:
        return self.unit * anchors[:, 2:].repeat(1, 2)


def _with_sides(corners: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Boxes about the same centres, with `change` applied to their widths and heights."""
    low, high = corners.chunk(2, dim=-1)
    return boxes.to_corners(torch.cat(((low + high) / 2, change(high - low)), dim=-1))


SSD_CODER = SSDBoxCoder()
