"""The blocks that a backbone's stages are made of."""

from typing import Annotated

import torch
from pydantic import AfterValidator, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.errors import SettingError
from fusedet.nn import BasicBlock, BatchNormAct2d, ConvAct2d, DepthwiseConv2d
from fusedet.nn.chained import ConvNormAct, chained

_SMALL_START = 0.25
_IDENTITY = nn.Identity()


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise SettingError("it must be odd, so that the maps stay centred")
    return size


OddSize = Annotated[PositiveInt, AfterValidator(_odd)]


class Block(nn.Module):
    """The base class of blocks. It gets `channels`, `width`, `stride`, `dilation` and other keys.

    It maps [N, channels, H, W] to [N, width, ceil(H / stride), ceil(W / stride)].
    """


def convolution(
    channels: int, width: int, kernel_size: int, stride: int = 1, dilation: int = 1
) -> nn.Conv2d:
    """A convolution for a norm to follow: it keeps the size, and has no bias."""
    padding = dilation * (kernel_size - 1) // 2
    geometry = (kernel_size, stride, padding, dilation)
    conv = ConvAct2d(channels, width, *geometry, bias=False, act="identity")
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


def conv_norm(
    channels: int, width: int, kernel_size: int, stride: int = 1, act: str = "relu"
) -> nn.Sequential:
    return ConvNormAct(
        convolution(channels, width, kernel_size, stride), BatchNormAct2d(width, act=act)
    )


def start_small(*convolutions: nn.Conv2d) -> None:
    """Shrinks the initial weights of convolutions before a norm, so that they learn faster."""
    with torch.no_grad():
        for conv in convolutions:
            conv.weight *= _SMALL_START


class Basic(BasicBlock, Block):
    """ResNet-18's and ResNet-34's block, as one fused operator."""

    @validate_call
    def __init__(self, channels: int, width: int, stride: int, dilation: int) -> None:
        super().__init__(channels, width, stride, dilation=dilation)


class Bottleneck(Block):
    """ResNet-50's block, with torchvision's keys. Its 3x3 has `width / expansion` channels."""

    @validate_call
    def __init__(
        self, channels: int, width: int, stride: int, dilation: int, expansion: PositiveInt = 4
    ) -> None:
        super().__init__()
        if width % expansion:
            raise SettingError(
                f"a bottleneck's width must be a multiple of {expansion}, got {width}"
            )
        inner = width // expansion
        self.conv1, self.bn1 = convolution(channels, inner, 1), BatchNormAct2d(inner)
        self.conv2, self.bn2 = convolution(inner, inner, 3, stride, dilation), BatchNormAct2d(inner)
        self.conv3, self.bn3 = convolution(inner, width, 1), BatchNormAct2d(width)
        same_shape = (channels, stride) == (width, 1)
        self.downsample = (
            nn.Identity() if same_shape else conv_norm(channels, width, 1, stride, "identity")
        )

    def forward(self, x: Tensor) -> Tensor:
        layers = ((self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3))
        return chained(x, layers, self.downsample)


class Depthwise(Block):
    """A depthwise convolution, then a 1x1 one. The input is added where the shape stays."""

    @validate_call
    def __init__(
        self,
        channels: int,
        width: int,
        stride: int,
        dilation: int,
        kernel_size: OddSize = 3,
        multiplier: PositiveInt = 1,
    ) -> None:
        super().__init__()
        padding, inner = dilation * (kernel_size - 1) // 2, channels * multiplier
        self.depthwise = DepthwiseConv2d(
            channels, kernel_size, stride, padding, dilation, multiplier=multiplier, bias=False
        )
        self.bn1 = BatchNormAct2d(inner)
        self.pointwise, self.bn2 = convolution(inner, width, 1), BatchNormAct2d(width)
        start_small(self.depthwise, self.pointwise)
        self.has_residual = (channels, stride) == (width, 1)

    def forward(self, x: Tensor) -> Tensor:
        layers = ((self.depthwise, self.bn1), (self.pointwise, self.bn2))
        return chained(x, layers, _IDENTITY if self.has_residual else None)


class Inverted(Block):
    """MobileNetV2's block, with timm's keys: a widening 1x1, a depthwise and a linear 1x1."""

    @validate_call
    def __init__(
        self, channels: int, width: int, stride: int, dilation: int, expansion: PositiveInt = 6
    ) -> None:
        super().__init__()
        inner = channels * expansion
        depthwise = DepthwiseConv2d(inner, 3, stride, dilation, dilation, bias=False)
        narrowing = convolution(inner, width, 1)
        convolutions: dict[str, nn.Conv2d] = (
            {"conv_dw": depthwise, "conv_pw": narrowing}
            if expansion == 1
            else {
                "conv_pw": convolution(channels, inner, 1),
                "conv_dw": depthwise,
                "conv_pwl": narrowing,
            }
        )
        for number, (name, conv) in enumerate(convolutions.items(), start=1):
            act = "identity" if conv is narrowing else "relu6"
            self.add_module(name, conv)
            self.add_module(f"bn{number}", BatchNormAct2d(conv.out_channels, act=act))
        self.has_residual = (channels, stride) == (width, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.children())
        layers = list(zip(parts[::2], parts[1::2], strict=True))
        return chained(x, layers, _IDENTITY if self.has_residual else None)
