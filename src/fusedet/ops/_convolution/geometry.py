"""The geometry of a 2D convolution, and PyTorch's kernels for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops.tensors import Pair, as_pair, channels_last

_ONEDNN_CHANNEL_BLOCK = 16


class Convolution(NamedTuple):
    """A convolution's settings, without its filter."""

    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def check_filter(self, name: str, weight: Tensor, x: Tensor, channels: int) -> None:
        tensors.check_input(name, weight, ranks=(4,))
        outputs, _, height, width = weight.shape
        if channels % self.groups or outputs % self.groups:
            raise ValueError(
                f"groups must divide the {channels} inputs and {outputs} outputs of {name}, "
                f"got {self.groups}"
            )
        shape = (outputs, channels // self.groups, height, width)
        alike = tensors.convolution_dtype(weight) == (dtype := tensors.convolution_dtype(x))
        tensors.check_tensor(name, weight, shape, weight.dtype if alike else dtype, x.device)

    def output_shape(self, name: str, shape: Sequence[int], weight: Tensor) -> list[int]:
        """Return the output's shape for an input of `shape`. Errors call the filter `name`."""
        sides = []
        for axis in (0, 1):
            padded = shape[2 + axis] + 2 * self.padding[axis]
            reach = self.dilation[axis] * (weight.shape[2 + axis] - 1) + 1
            if not 1 <= reach <= padded:
                raise ValueError(
                    f"{name} must span 1 to {padded} pixels, the padded input's "
                    f"{('height', 'width')[axis]}, got {reach}"
                )
            sides.append((padded - reach) // self.stride[axis] + 1)
        return [shape[0], weight.shape[0], *sides]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._overruns_in_onednn(x, weight):
            return F.conv2d(self._subsampled(x), weight, bias, groups=self.groups)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, need_x: bool, need_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of `x` (channels-last) and `weight`, from PyTorch's kernels."""
        if not (need_x or need_weight):
            return None, None
        if need_weight and self._overruns_in_onednn(x, weight):
            unstrided = self._replace(stride=(1, 1))
            _, dweight = unstrided.backward(dy, self._subsampled(x), weight, False, True)
            return self.backward(dy, x, weight, need_x, False)[0], dweight
        dx, dweight, _ = torch.ops.aten.convolution_backward(
            dy,
            x,
            weight,
            bias_sizes=None,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            transposed=False,
            output_padding=(0, 0),
            groups=self.groups,
            output_mask=(need_x, need_weight, False),
        )
        return channels_last(dx) if need_x else None, dweight if need_weight else None

    def _overruns_in_onednn(self, x: Tensor, weight: Tensor) -> bool:
        """Whether this is a narrow, strided 1x1 convolution on the CPU.

        oneDNN's filter gradient corrupts memory for those:
        https://github.com/uxlfoundation/oneDNN/issues/6035.
        """
        pointwise = weight.shape[2:] == (1, 1) and self.padding == (0, 0)
        narrow = weight.shape[1] < _ONEDNN_CHANNEL_BLOCK
        return x.device.type == "cpu" and pointwise and narrow and self.stride != (1, 1)

    def _subsampled(self, x: Tensor) -> Tensor:
        return channels_last(x[:, :, :: self.stride[0], :: self.stride[1]])


ONE_BY_ONE = Convolution(stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1)


def checked_convolution(
    prefix: str, stride: int | Pair, padding: int | Pair, dilation: int | Pair, groups: int
) -> Convolution:
    """Validate the settings. Errors put `prefix` before a setting's name."""
    if not (isinstance(groups, int) and groups >= 1):
        raise ValueError(f"groups must be an integer of at least 1, got {groups!r}")
    return Convolution(
        as_pair(f"{prefix}stride", stride, minimum=1),
        as_pair(f"{prefix}padding", padding, minimum=0),
        as_pair(f"{prefix}dilation", dilation, minimum=1),
        groups,
    )
