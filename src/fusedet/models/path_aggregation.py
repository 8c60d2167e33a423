"""A neck in which every level sees both the coarser and the finer ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap
from fusedet.models.blocks import Depthwise, conv_norm, convolution
from fusedet.models.necks import ExtraLayer, Neck, last_at_each_stride
from fusedet.nn import BatchNormAct2d

_POOL_SIDE = 5


class PoolingPyramid(nn.Module):
    """Mixes each cell with the maxima of `pools` ever wider windows around it (5, 9, 13, ...)."""

    def __init__(self, channels: int, width: int, pools: int) -> None:
        super().__init__()
        self.pools = pools
        self.squeeze = conv_norm(channels, width, 1)
        self.mix = conv_norm(width * (1 + pools), width, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.squeeze(x)]
        for _ in range(self.pools):
            pooled.append(F.max_pool2d(pooled[-1], _POOL_SIDE, 1, _POOL_SIDE // 2))
        mixed: Tensor = self.mix(torch.cat(pooled, dim=1))
        return mixed


class PathAggregation(Neck):
    """PAN: a pooling pyramid on the coarsest map, a top-down path, and then a bottom-up one.

    Args:
        inputs: The backbone's maps.
        width: The channels of every level.
        first_stride: Of the finest level.
        max_levels: Strided convolutions add levels after the backbone's, up to this many.
        pools: The pooling pyramid's windows.
        separable: Makes each 3x3 convolution a 5x5 depthwise one and a 1x1 one.
    """

    @validate_call
    def __init__(
        self,
        inputs: list[FeatureMap],
        width: PositiveInt = 96,
        first_stride: PositiveInt = 8,
        max_levels: PositiveInt = 3,
        pools: NonNegativeInt = 3,
        separable: bool = False,
    ) -> None:
        super().__init__()

        def layer(channels: int = width, stride: int = 1) -> nn.Module:
            if separable:
                return Depthwise(channels, width, stride, dilation=1, kernel_size=5)
            return conv_norm(channels, width, 3, stride)

        self.taken = last_at_each_stride(inputs, first_stride, max_levels)
        sources = [inputs[index] for index in self.taken]
        self.extras = nn.ModuleList()
        halving = ExtraLayer(middle=width, width=width, stride=2, padding=1)
        while len(sources) < max_levels and (smaller := halving.output(sources[-1])):
            self.extras.append(layer(sources[-1].channels, stride=2))
            sources.append(smaller)
        *finer, coarsest = sources
        self.pyramid = PoolingPyramid(coarsest.channels, width, pools)
        self.laterals = nn.ModuleList(convolution(source.channels, width, 1) for source in finer)
        self.norms = nn.ModuleList(BatchNormAct2d(width, act="identity") for _ in finer)
        self.top_down = nn.ModuleList(layer() for _ in finer)
        self.halvings = nn.ModuleList(layer(stride=2) for _ in finer)
        self.bottom_up = nn.ModuleList(layer() for _ in finer)
        self.levels = [source._replace(channels=width) for source in sources]

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [maps[index] for index in self.taken]
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        levels[-1] = self.pyramid(levels[-1])
        for index in reversed(range(len(levels) - 1)):
            lateral = self.laterals[index](levels[index])
            coarser = F.interpolate(levels[index + 1], lateral.shape[2:])
            levels[index] = self.top_down[index](self.norms[index](lateral, coarser))
        for index, (halving, layer) in enumerate(zip(self.halvings, self.bottom_up, strict=True)):
            levels[index + 1] = layer(levels[index + 1] + halving(levels[index]))
        return levels
