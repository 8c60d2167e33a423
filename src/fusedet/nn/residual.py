"""ResNet's basic block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.nn import batchnorm
from fusedet.ops._convolution.geometry import checked_convolution
from fusedet.ops._norm.norm import check_settings
from fusedet.ops._replay import replayed_when
from fusedet.ops.tensors import Pair, as_pair, check_input, values_per_channel

PerConvolution = int | Sequence[int | Pair]


class BasicBlock(nn.Module):
    """ResNet's basic block on `ops.basic_block`, with the state_dict of torchvision's `BasicBlock`.

    The submodules only hold state: forward does not call them. It does follow their mode, so
    `.eval()` on all the norms freezes them.

    Args:
        in_channels, out_channels: The channels of the block's input and output.
        stride, kernel_size, padding, dilation: Each is a list with an entry for the first, the
            second and, optionally, the shortcut convolution. An entry is a number or (height,
            width). One number in place of the list means what it does in a ResNet: the stride goes
            to the first convolution and the 1x1 shortcut, the others to the two main convolutions.
            Padding defaults to what keeps the size.
        groups: As in `nn.Conv2d`, for all the convolutions.
        hidden_channels: The first convolution's output channels. The default is `out_channels`.
        has_shortcut: Whether the shortcut is a convolution. By default it is if the shape changes.
        momentum, eps: As in `nn.BatchNorm2d`.
        use_global_stats, trainable_statistics: As in `ops.basic_block`.
        find_conv_max: Have each forward set `conv_max`: for "conv1", "conv2" and "shortcut", a
            tensor of the largest absolute value of the input and of the filter.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: PerConvolution = 1,
        *,
        kernel_size: PerConvolution = 3,
        padding: PerConvolution | None = None,
        dilation: PerConvolution = 1,
        groups: int = 1,
        hidden_channels: int | None = None,
        has_shortcut: bool | None = None,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
        find_conv_max: bool = False,
    ) -> None:
        super().__init__()
        check_settings(momentum or 0.0, eps)
        if isinstance(stride, int):
            stride = (stride, 1)
        first, second, _ = _per_convolution("stride", stride, 1, minimum=1)
        total_stride = (first[0] * second[0], first[1] * second[1])
        strides = _per_convolution("stride", stride, total_stride, minimum=1)
        kernels = _per_convolution("kernel_size", kernel_size, 1, minimum=1)
        dilations = _per_convolution("dilation", dilation, 1, minimum=1)
        paddings = [
            (d[0] * (k[0] - 1) // 2, d[1] * (k[1] - 1) // 2)
            for k, d in zip(kernels, dilations, strict=True)
        ]
        if padding is not None:
            paddings = _per_convolution("padding", padding, paddings[2], minimum=0)

        def conv_norm(index: int, inputs: int, outputs: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
            geometry = (kernels[index], strides[index], paddings[index], dilations[index])
            conv = nn.Conv2d(inputs, outputs, *geometry, groups=groups, bias=False)
            nn.init.kaiming_normal_(conv.weight, mode="fan_in", nonlinearity="relu")
            return conv, nn.BatchNorm2d(outputs, eps, momentum)

        hidden_channels = out_channels if hidden_channels is None else hidden_channels
        self.conv1, self.bn1 = conv_norm(0, in_channels, hidden_channels)
        self.conv2, self.bn2 = conv_norm(1, hidden_channels, out_channels)
        if has_shortcut is None:
            has_shortcut = in_channels != out_channels or total_stride != (1, 1)
        self.downsample = (
            nn.Sequential(*conv_norm(2, in_channels, out_channels)) if has_shortcut else None
        )
        self.use_global_stats = use_global_stats
        self.trainable_statistics = trainable_statistics
        self.find_conv_max = find_conv_max
        self.conv_max: dict[str, Tensor] = {}

    def _is_frozen(self) -> bool:
        return not (self.bn1.training or self.trainable_statistics or self.find_conv_max)

    @replayed_when(_is_frozen)
    def forward(self, x: Tensor) -> Tensor:
        check_input("x", x, ranks=(4,))
        layers: list[Any] = [(self.conv1, self.bn1), (self.conv2, self.bn2)]
        if self.downsample is not None:
            layers.append((self.downsample[0], self.downsample[1]))
        _check_norms_agree([norm for _, norm in layers])
        vectors = [batchnorm.vectors_of(norm, x.dtype) for _, norm in layers]
        parts = [
            ops.ConvNorm(conv.weight, *norm, conv.stride, conv.padding, conv.dilation)
            for (conv, _), norm in zip(layers, vectors, strict=True)
        ]
        hidden_max: list[Tensor] = []
        y = ops.basic_block(
            x,
            *parts,
            training=self.bn1.training,
            momentum=batchnorm.momentum_of(self.bn2),
            eps=self.bn1.eps,
            groups=self.conv1.groups,
            use_global_stats=self.use_global_stats,
            trainable_statistics=self.trainable_statistics,
            synchronized=batchnorm.is_synchronized(self.bn1),
            observe_hidden=(
                (lambda hidden: hidden_max.append(_abs_max(hidden))) if self.find_conv_max else None
            ),
        )
        if not self.use_global_stats and (self.bn1.training or self.trainable_statistics):
            first = checked_convolution("", parts[0].stride, parts[0].padding, parts[0].dilation, 1)
            shapes = (first.output_shape("conv1", x.shape, self.conv1.weight), y.shape, y.shape)
            for (_, norm), used, shape in zip(layers, vectors, shapes, strict=False):
                batchnorm.record_batch(norm, used, values_per_channel(shape))
        if self.find_conv_max:
            x_max = _abs_max(x)
            inputs = {"conv1": x_max, "conv2": hidden_max[0], "shortcut": x_max}
            self.conv_max = {
                name: torch.stack((input_max, _abs_max(part.filter)))
                for (name, input_max), part in zip(inputs.items(), parts, strict=False)
            }
        return y


def _per_convolution(
    name: str, value: PerConvolution, shortcut: int | Pair, minimum: int
) -> list[Pair]:
    entries = list(value) if isinstance(value, Sequence) else [value, value]
    if len(entries) not in (2, 3):
        raise ValueError(f"{name} must be a number or have 2 or 3 entries, got {value!r}")
    return [as_pair(name, entry, minimum) for entry in [*entries, shortcut][:3]]


def _check_norms_agree(norms: Sequence[nn.Module]) -> None:
    for norm in norms:
        if not isinstance(norm, nn.BatchNorm2d):
            raise TypeError(f"a BasicBlock's norms must be BatchNorm2d, got {type(norm).__name__}")
    settings = [(norm.training, norm.momentum, norm.eps) for norm in norms]
    if any(other != settings[0] for other in settings):
        raise ValueError(
            f"a BasicBlock's norms must share their (training, momentum, eps), got {settings}"
        )


def _abs_max(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(x.detach(), float("inf")).float()
