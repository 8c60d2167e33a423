"""Necks turn the backbone's maps into the levels that the head predicts from."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap
from fusedet.errors import SettingError
from fusedet.models.blocks import conv_norm, convolution
from fusedet.nn import BatchNormAct2d, ConvAct2d
from fusedet.settings import Settings


class Neck(nn.Module):
    """The base class of `model/neck`. `forward` maps the backbone's list of maps to the levels.

    Its constructor gets `inputs`, the backbone's `FeatureMap`s.
    """

    levels: list[FeatureMap]
    """What `forward` gives, finest first."""


def last_at_each_stride(
    maps: Sequence[FeatureMap], first_stride: int, max_levels: int
) -> list[int]:
    """The index of the deepest map at each stride from `first_stride` up."""
    deepest = {m.stride: i for i, m in enumerate(maps) if (m.stride or 0) >= first_stride}
    if not deepest:
        raise SettingError(
            f"the first level needs a map of stride {first_stride} or more, but the backbone "
            f"ends at stride {maps[-1].stride}. Add a strided stage, or lower first_stride."
        )
    if len(deepest) > max_levels:
        raise SettingError(
            f"the backbone gives maps at the strides {list(deepest)}, but max_levels is "
            f"{max_levels}, so its last stage would go unused. Raise max_levels or drop a stage."
        )
    return list(deepest.values())


class ExtraLayer(Settings):
    """A 1x1 convolution to `middle` channels, then a 3x3 one to `width`."""

    middle: PositiveInt
    width: PositiveInt
    stride: PositiveInt
    padding: NonNegativeInt

    def output(self, source: FeatureMap) -> FeatureMap | None:
        """The map that it makes of `source`, or None if it does not fit or would not shrink it."""
        height, width = (
            (side + 2 * self.padding - 3) // self.stride + 1
            for side in (source.height, source.width)
        )
        if min(height, width) < 1 or (source.height, source.width) == (1, 1):
            return None
        # Only a padded convolution keeps its cells on the grid of strides.
        stride = source.stride * self.stride if source.stride and self.padding == 1 else None
        return FeatureMap(self.width, height, width, stride)


class ExtraLayers(Neck):
    """SSD's neck: the backbone's maps, then smaller ones from a chain of convolutions.

    `layers[i]` makes level i + 1. It is left out where the backbone gives that level itself, or
    where the image is too small for it. A `width` replaces the channels of all the layers.
    """

    @validate_call
    def __init__(
        self,
        inputs: list[FeatureMap],
        layers: list[ExtraLayer],
        first_stride: PositiveInt = 8,
        max_levels: PositiveInt = 6,
        width: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        if width is not None:
            layers = [layer.replaced({"middle": width, "width": width}) for layer in layers]
        self.taken = last_at_each_stride(inputs, first_stride, max_levels)
        self.levels = [inputs[index] for index in self.taken]
        self.layers = nn.ModuleList()
        for layer in layers[len(self.levels) - 1 : max_levels - 1]:
            level = layer.output(self.levels[-1])
            if level is None:
                break
            squeeze = ConvAct2d(self.levels[-1].channels, layer.middle, 1)
            shrink = ConvAct2d(layer.middle, layer.width, 3, layer.stride, layer.padding)
            nn.init.xavier_uniform_(squeeze.weight)
            nn.init.xavier_uniform_(shrink.weight)
            # In checkpoints they are numbered as if each ReLU were a module.
            self.layers.append(nn.Sequential(OrderedDict({"0": squeeze, "2": shrink})))
            self.levels.append(level)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [maps[index] for index in self.taken]
        for layer in self.layers:
            levels.append(layer(levels[-1]))
        return levels


class FeaturePyramid(Neck):
    """A top-down pyramid: each level has `width` channels, and sees all coarser ones.

    Strided convolutions add levels after the backbone's, until there are `max_levels` or the map
    is 1x1.
    """

    @validate_call
    def __init__(
        self,
        inputs: list[FeatureMap],
        width: PositiveInt = 96,
        first_stride: PositiveInt = 8,
        max_levels: PositiveInt = 5,
    ) -> None:
        super().__init__()
        self.taken = last_at_each_stride(inputs, first_stride, max_levels)
        sources = [inputs[index] for index in self.taken]
        self.extras = nn.ModuleList()
        halving = ExtraLayer(middle=width, width=width, stride=2, padding=1)
        while len(sources) < max_levels and (smaller := halving.output(sources[-1])):
            self.extras.append(conv_norm(sources[-1].channels, width, 3, stride=2))
            sources.append(smaller)
        self.laterals = nn.ModuleList(convolution(source.channels, width, 1) for source in sources)
        self.norms = nn.ModuleList(BatchNormAct2d(width, act="identity") for _ in sources)
        self.smoothing = nn.ModuleList(conv_norm(width, width, 3) for _ in sources)
        self.levels = [source._replace(channels=width) for source in sources]

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        sources = [maps[index] for index in self.taken]
        for extra in self.extras:
            sources.append(extra(sources[-1]))
        levels = []
        merged: Tensor | None = None
        for index in reversed(range(len(sources))):
            lateral = self.laterals[index](sources[index])
            coarser = None if merged is None else F.interpolate(merged, lateral.shape[2:])
            merged = self.norms[index](lateral, coarser)
            levels.append(self.smoothing[index](merged))
        return levels[::-1]
