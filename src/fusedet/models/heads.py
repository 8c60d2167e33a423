"""Heads predict every anchor's offsets and logits from the levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap

BOX_OFFSETS = 4


@dataclass(frozen=True)
class HeadShape:
    """What a head reads and has to predict."""

    levels: Sequence[FeatureMap]
    anchors_per_cell: Sequence[int]
    initial_logits: Tensor
    gain: float = 1.0
    """Scales the predictors' Xavier-uniform start."""

    def predictor(self, level: int, channels: int, kernel_size: int) -> nn.Conv2d:
        """A level's last convolution. One serves for offsets and logits, to read its map once."""
        anchors, logits = self.anchors_per_cell[level], len(self.initial_logits)
        conv = nn.Conv2d(
            channels, anchors * (BOX_OFFSETS + logits), kernel_size, padding=kernel_size // 2
        )
        assert conv.bias is not None
        with torch.no_grad():
            # Each part starts as it would in a convolution of its own.
            for part in conv.weight.unflatten(0, (anchors, -1)).split([BOX_OFFSETS, logits], 1):
                part.copy_(
                    nn.init.xavier_uniform_(part.flatten(0, 1).clone(), self.gain).view_as(part)
                )
            conv.bias.copy_(
                torch.cat((torch.zeros(BOX_OFFSETS), self.initial_logits)).repeat(anchors)
            )
        return conv


class Head(nn.Module):
    """Built from `shape`, a `HeadShape`.

    `forward(levels)` gives a map [N, anchors * (4 + K), H, W] for each level.
    """


class ConvHead(Head):
    """SSD's head: a 3x3 convolution on each level."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.predictors = nn.ModuleList(
            shape.predictor(index, level.channels, 3) for index, level in enumerate(shape.levels)
        )

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [predict(x) for predict, x in zip(self.predictors, levels, strict=True)]
