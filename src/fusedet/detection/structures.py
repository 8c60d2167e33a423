"""The data types of a detector's inputs and outputs. Boxes are (x0, y0, x1, y1) in pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

Size = tuple[int, int]
"""(height, width)"""

PADDING_LABEL = -1

BOX_OFFSETS = 4


class FeatureMap(NamedTuple):
    """The shape of a feature map at the image size that the model is built for."""

    channels: int
    height: int
    width: int
    stride: int | None
    """The pixels from cell to cell. None spreads the cells evenly over the image."""


class Targets(NamedTuple):
    """A batch's objects, padded to one length with `PADDING_LABEL`."""

    boxes: Tensor  # [N, M, 4]
    labels: Tensor  # [N, M]


class Predictions(NamedTuple):
    """A detector's raw output for A anchors."""

    offsets: Tensor  # [N, A, 4]
    logits: Tensor  # [N, A, K]
    anchors: Tensor  # [A, 4]: centre x, centre y, width, height


class Detections(NamedTuple):
    """The objects found in one image, best first."""

    boxes: Tensor  # [D, 4]
    scores: Tensor  # [D]
    labels: Tensor  # [D]


class Classification(NamedTuple):
    """A classifier's result for one image: every class, the likeliest first."""

    scores: Tensor  # [C]
    labels: Tensor  # [C]

    @classmethod
    def ranked(cls, probabilities: Tensor) -> list["Classification"]:
        """Sort each row of probabilities [N, C] into a `Classification` on the CPU."""
        rows = probabilities.cpu().sort(dim=1, descending=True, stable=True)
        return [cls(*row) for row in zip(*rows, strict=True)]


class GroundTruth(NamedTuple):
    """The labelled objects of one image."""

    boxes: NDArray[Any]  # [M, 4]
    labels: NDArray[Any]  # [M]
    areas: NDArray[Any]  # [M]: of the mask where there is one, as COCO's size ranges want
    crowd: NDArray[Any]  # [M]
    difficult: NDArray[Any]  # [M]


class HeadMaps(NamedTuple):
    """A head's output maps, in which each cell has `values` offsets and logits per anchor.

    Any channels after those are padding.
    """

    maps: Sequence[Tensor]  # each [N, channels, H, W]
    anchors_per_cell: Sequence[int]
    values: int
    anchors: Tensor  # [A, 4]

    def predictions(self) -> Predictions:
        """Copy the maps into `Predictions`, with a row for each anchor."""
        per_level = [
            x.permute(0, 2, 3, 1)[..., : count * self.values]
            .unflatten(3, (count, -1))
            .flatten(1, 3)
            for x, count in zip(self.maps, self.anchors_per_cell, strict=True)
        ]
        outputs = torch.cat(per_level, dim=1)
        return Predictions(outputs[..., :BOX_OFFSETS], outputs[..., BOX_OFFSETS:], self.anchors)
