"""Heads with one tower for the boxes and another for the classes: RetinaNet's and SSDlite's."""

from collections.abc import Callable, Sequence

import torch
from pydantic import InstanceOf, NonNegativeInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import BOX_OFFSETS
from fusedet.models.backbones.mobilenet_v3 import depthwise, mobile_layer
from fusedet.models.blocks import OddSize, convolution
from fusedet.models.heads import Head, HeadShape, PaddedPredictor

_CHANNELS_PER_GROUP = 8


class TwinPredictor(nn.Module):
    """A convolution for the offsets and one for the logits. It joins them anchor by anchor."""

    def __init__(self, shape: HeadShape, channels: int, anchors: int, kernel_size: int) -> None:
        super().__init__()

        def predictor(start: Tensor) -> PaddedPredictor:
            geometry = (kernel_size, 1, kernel_size // 2)
            conv = PaddedPredictor(channels, anchors * len(start), *geometry, act="identity")
            nn.init.xavier_uniform_(conv.weight, shape.gain)
            conv.bias = nn.Parameter(start.repeat(anchors))
            return conv

        self.anchors = anchors
        self.offsets = predictor(torch.zeros(BOX_OFFSETS))
        self.logits = predictor(shape.initial_logits)

    def forward(self, for_boxes: Tensor, for_classes: Tensor) -> Tensor:
        parts = [
            conv(x)[:, : conv.out_channels].permute(0, 2, 3, 1).unflatten(3, (self.anchors, -1))
            for conv, x in ((self.offsets, for_boxes), (self.logits, for_classes))
        ]
        return torch.cat(parts, dim=4).flatten(3).permute(0, 3, 1, 2)


class _TwinHead(Head):
    """If `shared`, levels with the same numbers of channels and anchors use the same weights."""

    def __init__(
        self, shape: HeadShape, tower: Callable[[int], nn.Module], kernel_size: int, shared: bool
    ) -> None:
        super().__init__()
        widths = [level.channels for level in shape.levels]
        kinds = list(zip(widths, shape.anchors_per_cell, strict=True))
        built = list(dict.fromkeys(kinds)) if shared else kinds
        self.owners = [built.index(kind) if shared else level for level, kind in enumerate(kinds)]
        self.box_towers = nn.ModuleList(tower(width) for width, _ in built)
        self.class_towers = nn.ModuleList(tower(width) for width, _ in built)
        self.predictors = nn.ModuleList(TwinPredictor(shape, *kind, kernel_size) for kind in built)

    def forward(self, levels: Sequence[Tensor], deepest: Tensor) -> list[Tensor]:
        return [
            self.predictors[owner](self.box_towers[owner](x), self.class_towers[owner](x))
            for x, owner in zip(levels, self.owners, strict=True)
        ]


class RetinaHead(_TwinHead):
    """RetinaNet's head: towers of `depth` 3x3 convolutions with group norm, for all levels."""

    @validate_call
    def __init__(self, shape: InstanceOf[HeadShape], depth: NonNegativeInt = 4) -> None:
        def layer(width: int) -> nn.Module:
            groups = 1 if width % _CHANNELS_PER_GROUP else width // _CHANNELS_PER_GROUP
            return nn.Sequential(
                convolution(width, width, 3), nn.GroupNorm(groups, width), nn.ReLU(inplace=True)
            )

        def tower(width: int) -> nn.Module:
            return nn.Sequential(*(layer(width) for _ in range(depth)))

        super().__init__(shape, tower, kernel_size=3, shared=True)


class SSDLiteHead(_TwinHead):
    """SSDlite's head: each tower is a depthwise convolution with norm and ReLU6."""

    @validate_call
    def __init__(self, shape: InstanceOf[HeadShape], kernel_size: OddSize = 3) -> None:
        def tower(width: int) -> nn.Module:
            return mobile_layer(depthwise(width, kernel_size), "relu6")

        super().__init__(shape, tower, kernel_size=1, shared=False)
