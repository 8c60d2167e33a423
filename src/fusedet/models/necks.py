"""Necks turn the backbone's maps into the levels that the head predicts from."""

from collections.abc import Sequence

from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap
from fusedet.settings import Settings


class Neck(nn.Module):
    """Built from `inputs`, the backbone's `FeatureMap`s. `forward` maps a list to a list."""

    levels: list[FeatureMap]
    """What `forward` gives, finest first."""


def last_at_each_stride(maps: Sequence[FeatureMap], first_stride: int) -> list[int]:
    """The index of the deepest map at each stride from `first_stride` up."""
    deepest = {m.stride: i for i, m in enumerate(maps) if (m.stride or 0) >= first_stride}
    if not deepest:
        raise ValueError(
            f"the first level needs a map of stride {first_stride} or more, but the backbone "
            f"ends at stride {maps[-1].stride}. Add a strided stage, or lower first_stride."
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
    where the image is too small for it.
    """

    @validate_call
    def __init__(
        self, inputs: list[FeatureMap], layers: list[ExtraLayer], first_stride: PositiveInt = 8
    ) -> None:
        super().__init__()
        self.taken = last_at_each_stride(inputs, first_stride)
        self.levels = [inputs[index] for index in self.taken]
        self.layers = nn.ModuleList()
        for layer in layers[len(self.levels) - 1 :]:
            level = layer.output(self.levels[-1])
            if level is None:
                break
            squeeze = nn.Conv2d(self.levels[-1].channels, layer.middle, 1)
            shrink = nn.Conv2d(layer.middle, layer.width, 3, layer.stride, layer.padding)
            nn.init.xavier_uniform_(squeeze.weight)
            nn.init.xavier_uniform_(shrink.weight)
            self.layers.append(nn.Sequential(squeeze, nn.ReLU(True), shrink, nn.ReLU(True)))
            self.levels.append(level)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [maps[index] for index in self.taken]
        for layer in self.layers:
            levels.append(layer(levels[-1]))
        return levels
