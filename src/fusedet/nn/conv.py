"""The convolution modules: dense with an activation, and depthwise."""

from typing import Any

from torch import Tensor, nn

from fusedet import ops
from fusedet.ops._norm.norm import check_activation
from fusedet.ops._replay import replayed_when
from fusedet.ops.tensors import Pair, as_pair


class ConvAct2d(nn.Conv2d):
    """A convolution fused with its bias and activation: `act(convolution(x))`.

    The state_dict and the other arguments are those of `nn.Conv2d`, with numeric padding.

    Args:
        act: "relu", "relu6" or "identity".
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        act: str = "relu",
    ) -> None:
        check_activation(act)
        geometry = (kernel_size, stride, as_pair("padding", padding, minimum=0), dilation)
        super().__init__(in_channels, out_channels, *geometry, groups, bias)
        self.act = act

    @replayed_when(lambda conv: not conv.training)
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry: Any = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return ops.conv2d(input, weight, bias, **geometry, groups=self.groups, act=self.act)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act}"


class DepthwiseConv2d(nn.Conv2d):
    """A depthwise convolution: `nn.Conv2d(channels, channels * multiplier, groups=channels)`.

    The state_dict and the other arguments are those of `nn.Conv2d`, with numeric padding.

    Args:
        channels: The input's channels.
        multiplier: The output channels for each input channel.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        *,
        multiplier: int = 1,
        bias: bool = True,
    ) -> None:
        if not (isinstance(multiplier, int) and multiplier >= 1):
            raise ValueError(f"multiplier must be an integer of at least 1, got {multiplier!r}")
        geometry = (kernel_size, stride, as_pair("padding", padding, minimum=0), dilation)
        super().__init__(channels, channels * multiplier, *geometry, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 4 and x.shape[1] != self.in_channels:
            raise ValueError(f"x must have {self.in_channels} channels, got {x.shape[1]}")
        geometry: Any = (self.stride, self.padding, self.dilation)
        return ops.depthwise_conv2d(x, self.weight, self.bias, *geometry)
