"""MobileNetV3 as SSDlite uses it, on fusedet's depthwise kernels."""

import math
from typing import Annotated, Literal

import torch.nn.functional as F
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.models.backbones.base import STEM_STRIDE, BaseBackbone
from fusedet.models.blocks import OddSize, convolution
from fusedet.nn import BatchNormAct2d, ConvAct2d, DepthwiseConv2d
from fusedet.nn.chained import ConvNormAct
from fusedet.settings import Settings

_FIRST_STRIDE = 2
_EPS = 1e-3
_SQUEEZING, _CHANNEL_MULTIPLE = 4, 8
_LAST_EXPANSION = 6


class _ConvNormHardswish(ConvNormAct):
    """The kernels have no hard swish, so it follows the fused pair."""

    def forward(self, input: Tensor) -> Tensor:
        return F.hardswish(super().forward(input))


def mobile_layer(conv: nn.Conv2d, act: str) -> ConvNormAct:
    """A convolution with MobileNetV3's norm, and "hardswish" or an activation of the norm's."""
    if act == "hardswish":
        return _ConvNormHardswish(conv, BatchNormAct2d(conv.out_channels, _EPS, act="identity"))
    return ConvNormAct(conv, BatchNormAct2d(conv.out_channels, _EPS, act=act))


def depthwise(channels: int, kernel_size: int, stride: int = 1) -> DepthwiseConv2d:
    """A depthwise convolution for a norm to follow: it keeps the size, and has no bias."""
    return DepthwiseConv2d(channels, kernel_size, stride, kernel_size // 2, bias=False)


class _SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = math.ceil(channels / _SQUEEZING / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE
        self.fc1 = ConvAct2d(channels, hidden, 1)
        self.fc2 = ConvAct2d(hidden, channels, 1, act="identity")

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.fc2(self.fc1(x.mean((2, 3), keepdim=True))))


class BlockSettings(Settings):
    """A 1x1 convolution to `middle` channels, a depthwise one, and a linear 1x1 one to `width`."""

    middle: PositiveInt
    width: PositiveInt
    kernel_size: OddSize = 3
    stride: Literal[1, 2] = 1
    excite: bool = False
    """Whether squeeze-and-excitation follows the depthwise convolution."""
    act: Literal["relu", "hardswish"] = "relu"


class _Block(nn.Module):
    """It gives its first layer's map and its own."""

    def __init__(self, channels: int, settings: BlockSettings) -> None:
        super().__init__()
        middle, stride, act = settings.middle, settings.stride, settings.act
        self.layers = nn.ModuleList()
        if (channels, stride) != (middle, 1):
            self.layers.append(mobile_layer(convolution(channels, middle, 1), act))
        self.layers.append(mobile_layer(depthwise(middle, settings.kernel_size, stride), act))
        if settings.excite:
            self.layers.append(_SqueezeExcitation(middle))
        self.layers.append(mobile_layer(convolution(middle, settings.width, 1), "identity"))
        self.has_residual = (channels, stride) == (settings.width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self.layers
        y = widened = first(x)
        for layer in others:
            y = layer(y)
        return widened, x + y if self.has_residual else y


class MobileNetV3(BaseBackbone):
    """A 3x3 stem, any blocks, and a widening 1x1 convolution.

    It gives the last map at each stride from 4. Below the coarsest, that is the widened one inside
    the block that halves it.

    Args:
        blocks: Each block's `BlockSettings`, or their keys.
        stem_width: The channels of the first convolution.
        imagenet_weights: The weights that `model.pretrained=true` stands for.
    """

    @validate_call
    def __init__(
        self,
        blocks: Annotated[list[BlockSettings], Field(min_length=1)],
        stem_width: PositiveInt = 16,
        imagenet_weights: str | None = None,
    ) -> None:
        super().__init__()
        self.imagenet_weights = imagenet_weights
        self.stem = mobile_layer(convolution(3, stem_width, 3, _FIRST_STRIDE), "hardswish")
        self.blocks = nn.ModuleList()
        self.given: list[int] = []
        channels, stride = stem_width, _FIRST_STRIDE
        for index, block in enumerate(blocks):
            self.blocks.append(_Block(channels, block))
            if block.stride > 1 and stride >= STEM_STRIDE:
                self.given.append(index)
            channels, stride = block.width, stride * block.stride
        self.last = mobile_layer(convolution(channels, _LAST_EXPANSION * channels, 1), "hardswish")

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = self.stem(images), []
        for index, block in enumerate(self.blocks):
            widened, x = block(x)
            if index in self.given:
                maps.append(widened)
        return [*maps, self.last(x)]

    def part_of(self, key: str) -> str:
        return ".".join(key.split(".")[: 2 if key.startswith("blocks.") else 1])
