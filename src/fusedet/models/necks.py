"""Necks turn the backbone's maps into the levels that the head predicts from."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap
from fusedet.errors import SettingError
from fusedet.models.backbones.mobilenet_v3 import depthwise, mobile_layer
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
        return _extended([maps[index] for index in self.taken], self.layers)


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


def _halved(source: FeatureMap, channels: int) -> FeatureMap | None:
    """The map after a padded convolution of stride 2, or None if `source` is 1x1.

    It states no stride, since torchvision's detectors spread such a level's anchors over the image.
    """
    halving = ExtraLayer(middle=channels, width=channels, stride=2, padding=1)
    return halving.output(source._replace(stride=None))


class RetinaPyramid(Neck):
    """RetinaNet's neck: a top-down pyramid of `width` channels, without norms.

    Strided convolutions on the backbone's last map add levels beside the pyramid, until there are
    `max_levels` or the map is 1x1.
    """

    @validate_call
    def __init__(
        self,
        inputs: list[FeatureMap],
        width: PositiveInt = 256,
        first_stride: PositiveInt = 8,
        max_levels: PositiveInt = 5,
    ) -> None:
        super().__init__()

        def linear(channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
            conv = ConvAct2d(channels, width, kernel_size, stride, kernel_size // 2, act="identity")
            nn.init.kaiming_uniform_(conv.weight, nonlinearity="linear")
            return conv

        self.taken = last_at_each_stride(inputs, first_stride, max_levels)
        sources = [inputs[index] for index in self.taken]
        self.laterals = nn.ModuleList(linear(source.channels, 1) for source in sources)
        self.smoothing = nn.ModuleList(linear(width, 3) for _ in sources)
        self.extras = nn.ModuleList()
        while len(sources) < max_levels and (smaller := _halved(sources[-1], width)):
            self.extras.append(linear(sources[-1].channels, 3, stride=2))
            sources.append(smaller)
        self.levels = [source._replace(channels=width) for source in sources]

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [conv(maps[index]) for conv, index in zip(self.laterals, self.taken, strict=True)]
        for index in reversed(range(len(merged) - 1)):
            coarser = F.interpolate(merged[index + 1], merged[index].shape[2:])
            merged[index] = merged[index] + coarser
        levels = [conv(x) for conv, x in zip(self.smoothing, merged, strict=True)]
        for index, extra in enumerate(self.extras):
            levels.append(extra(levels[-1].relu() if index else maps[self.taken[-1]]))
        return levels


class SeparableLayer(Settings):
    """A 1x1 convolution to `middle` channels, a depthwise one of stride 2, and a 1x1 to `width`."""

    middle: PositiveInt
    width: PositiveInt


class SeparableLayers(Neck):
    """SSDlite's neck: the backbone's maps, then smaller ones from a chain of separable layers.

    A backbone that ends before `first_stride` gives its last map. Layers are left out once there
    are `max_levels` or the map is 1x1. A `width` replaces the channels of all the layers.
    """

    @validate_call
    def __init__(
        self,
        inputs: list[FeatureMap],
        layers: list[SeparableLayer],
        first_stride: PositiveInt = 16,
        max_levels: PositiveInt = 6,
        width: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        if width is not None:
            layers = [SeparableLayer(middle=width, width=width)] * len(layers)
        first_stride = min(first_stride, inputs[-1].stride or first_stride)
        self.taken = last_at_each_stride(inputs, first_stride, max_levels)
        self.levels = [inputs[index] for index in self.taken]
        self.layers = nn.ModuleList()
        for layer in layers[: max_levels - len(self.levels)]:
            if (level := _halved(self.levels[-1], layer.width)) is None:
                break
            convolutions = (
                convolution(self.levels[-1].channels, layer.middle, 1),
                depthwise(layer.middle, 3, stride=2),
                convolution(layer.middle, layer.width, 1),
            )
            self.layers.append(nn.Sequential(*(mobile_layer(c, "relu6") for c in convolutions)))
            self.levels.append(level)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return _extended([maps[index] for index in self.taken], self.layers)


def _extended(levels: list[Tensor], layers: nn.ModuleList) -> list[Tensor]:
    """The levels, and one more from each layer, which reads the one before."""
    for layer in layers:
        levels.append(layer(levels[-1]))
    return levels
