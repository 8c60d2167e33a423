"""Heads predict every anchor's offsets and logits from the levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from pydantic import InstanceOf, NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import BOX_OFFSETS, FeatureMap
from fusedet.errors import SettingError
from fusedet.models.blocks import OddSize, conv_norm, convolution, start_small
from fusedet.nn import BatchNormAct2d, ConvAct2d, DepthwiseConv2d, SpatialPyramidPool
from fusedet.nn.chained import chained
from fusedet.ops._replay import replayed_when
from fusedet.ops.conv2d import aligned_channels

_MAX_SUMMARY_WEIGHTS = 2**28


class PaddedPredictor(ConvAct2d):
    """Appends channels of zeros, up to a count that the fused backend's convolution is fast at."""

    @replayed_when(lambda conv: not conv.training)
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        assert bias is not None
        if extra := aligned_channels(self.out_channels, x.device) - self.out_channels:
            weight, bias = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, extra)), F.pad(bias, (0, extra))
        return self._conv_forward(x, weight, bias)


@dataclass(frozen=True)
class HeadShape:
    """What a head reads and has to predict."""

    levels: Sequence[FeatureMap]
    deepest: FeatureMap
    """The backbone's last map."""
    anchors_per_cell: Sequence[int]
    initial_logits: Tensor
    gain: float = 1.0
    """Scales the predictors' Xavier-uniform start."""

    @property
    def values_per_anchor(self) -> int:
        return BOX_OFFSETS + len(self.initial_logits)

    def predictors(
        self, widths: Sequence[int], kernel_size: int, padded: bool = False
    ) -> nn.ModuleList:
        """Each level's last convolution. One gives offsets and logits, to read its map once."""
        kind = PaddedPredictor if padded else ConvAct2d
        return nn.ModuleList(
            self._predictor(kind, channels, anchors, kernel_size)
            for channels, anchors in zip(widths, self.anchors_per_cell, strict=True)
        )

    def _predictor(
        self, kind: type[ConvAct2d], channels: int, anchors: int, kernel_size: int
    ) -> nn.Conv2d:
        logits = len(self.initial_logits)
        conv = kind(
            channels,
            anchors * self.values_per_anchor,
            kernel_size,
            padding=kernel_size // 2,
            act="identity",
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
    """The base class of `model/head`. Its constructor gets `shape`, a `HeadShape`.

    `forward(levels, deepest)` gives a map [N, anchors * (4 + K), H, W] for each level. What depends
    on the classes goes under `predictors`, so that fine-tuning on others can keep the rest.
    """

    values_per_anchor: int | None = None
    """A head that states its 4 + K may append padding channels to its maps."""

    def add_predictors(self, shape: HeadShape, kernel_size: int) -> None:
        """Sets `predictors` to a padded convolution for each level."""
        widths = [level.channels for level in shape.levels]
        self.predictors = shape.predictors(widths, kernel_size, padded=True)
        self.values_per_anchor = shape.values_per_anchor


class _TowerHead(Head):
    """Each level goes through its tower and then its predictor."""

    towers: nn.ModuleList
    predictors: nn.ModuleList

    def forward(self, levels: Sequence[Tensor], deepest: Tensor) -> list[Tensor]:
        return _per_level(self.predictors, _per_level(self.towers, levels))


class ConvHead(_TowerHead):
    """SSD's head: a 3x3 convolution on each level, after `depth` others with norm and ReLU."""

    @validate_call
    def __init__(self, shape: InstanceOf[HeadShape], depth: NonNegativeInt = 0) -> None:
        super().__init__()
        widths = [level.channels for level in shape.levels]
        self.towers = nn.ModuleList(
            nn.Sequential(*(conv_norm(width, width, 3) for _ in range(depth))) for width in widths
        )
        self.add_predictors(shape, kernel_size=3)


class SharedHead(Head):
    """One tower and one predictor for all levels, so what is learned at one size serves the others.

    Each level has norms of its own, since their statistics differ. Only levels with the same
    numbers of channels and anchors can share.
    """

    @validate_call
    def __init__(self, shape: InstanceOf[HeadShape], depth: NonNegativeInt = 2) -> None:
        super().__init__()
        widths = [level.channels for level in shape.levels]
        kinds = list(zip(widths, shape.anchors_per_cell, strict=True))
        distinct = list(dict.fromkeys(kinds))
        self.owners = [distinct.index(kind) for kind in kinds]
        self.towers = nn.ModuleList(
            nn.ModuleList(convolution(width, width, 3) for _ in range(depth))
            for width, _ in distinct
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(BatchNormAct2d(width) for _ in range(depth)) for width in widths
        )
        levels = [shape.levels[kinds.index(kind)] for kind in distinct]
        anchors = [count for _, count in distinct]
        self.add_predictors(replace(shape, levels=levels, anchors_per_cell=anchors), kernel_size=3)

    def forward(self, levels: Sequence[Tensor], deepest: Tensor) -> list[Tensor]:
        maps = []
        for x, norms, owner in zip(levels, self.norms, self.owners, strict=True):
            layers = list(zip(self.towers[owner].children(), norms.children(), strict=True))
            maps.append(self.predictors[owner](chained(x, layers) if layers else x))
        return maps


class SeparableHead(_TowerHead):
    """SSDlite's head: a depthwise convolution with norm and ReLU6, then a 1x1 one."""

    @validate_call
    def __init__(self, shape: InstanceOf[HeadShape], kernel_size: OddSize = 3) -> None:
        super().__init__()
        widths = [level.channels for level in shape.levels]
        self.towers = nn.ModuleList(
            nn.Sequential(
                DepthwiseConv2d(width, kernel_size, padding=kernel_size // 2, bias=False),
                BatchNormAct2d(width, act="relu6"),
            )
            for width in widths
        )
        start_small(*(module for module in self.modules() if isinstance(module, DepthwiseConv2d)))
        self.add_predictors(shape, kernel_size=1)


class SPPHead(Head):
    """SSD's head, with global context from spatial pyramid pooling.

    The backbone's last map is pyramid-pooled, and an MLP turns that into a scale and a shift for
    each channel of each level. They start as the identity.
    """

    @validate_call
    def __init__(
        self,
        shape: InstanceOf[HeadShape],
        pyramid_height: int = 3,
        pooling_type: str = "max",
        hidden: PositiveInt = 64,
    ) -> None:
        super().__init__()
        self.widths = [level.channels for level in shape.levels]
        self.pool = SpatialPyramidPool(pyramid_height, pooling_type)
        self.summary = pooled_summary(shape.deepest.channels * self.pool.bins, hidden)
        self.modulation = nn.Linear(hidden, 2 * sum(self.widths))
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.add_predictors(shape, kernel_size=3)

    def forward(self, levels: Sequence[Tensor], deepest: Tensor) -> list[Tensor]:
        values = self.modulation(self.summary(self.pool(deepest)))[..., None, None]
        gains, shifts = (half.split(self.widths, dim=1) for half in values.chunk(2, dim=1))
        modulated = [
            torch.addcmul(x, x, gain) + shift
            for x, gain, shift in zip(levels, gains, shifts, strict=True)
        ]
        return _per_level(self.predictors, modulated)


def pooled_summary(pooled: int, hidden: int) -> nn.Sequential:
    """The first layer of an MLP over a pyramid's values."""
    weights = pooled * hidden
    if weights > _MAX_SUMMARY_WEIGHTS:
        raise SettingError(
            f"the layer after the pyramid would have {weights:,} weights. Lower pyramid_height."
        )
    # Thousands of maxima move together, and the norm keeps them from swamping what follows.
    return nn.Sequential(nn.Linear(pooled, hidden), nn.LayerNorm(hidden), nn.ReLU(inplace=True))


def _per_level(modules: nn.ModuleList, levels: Sequence[Tensor]) -> list[Tensor]:
    return [module(x) for module, x in zip(modules, levels, strict=True)]
