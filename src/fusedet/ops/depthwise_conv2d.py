"""Depthwise convolution with a filter multiplier."""

from typing import Any

import torch
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import direct
from fusedet.ops._convolution.geometry import Convolution, checked_convolution
from fusedet.ops.first_order import first_order_only
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import Pair, channels_last, convolution_dtype


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
) -> Tensor:
    """Compute a depthwise convolution, `F.conv2d(groups=C)`, with a channel multiplier m.

    Args:
        x: The input [N, C, H, W].
        weight: The filters [C * m, 1, kh, kw]. Output channel o reads input channel o // m.
        bias, stride, padding, dilation: As in `F.conv2d`, with numeric padding.
    """
    tensors.check_images("x", x)
    tensors.check_input("weight", weight, ranks=(4,))
    channels, outputs = x.shape[1], weight.shape[0]
    if channels == 0 or outputs == 0 or outputs % channels or weight.shape[1] != 1:
        raise ValueError(
            f"weight must have shape [{channels} * multiplier, 1, kh, kw], got {list(weight.shape)}"
        )
    x, weight = x.to(convolution_dtype(x)), weight.to(convolution_dtype(weight))
    tensors.check_tensor("weight", weight, weight.shape, x.dtype, x.device)
    if bias is not None:
        tensors.check_input("bias", bias, ranks=(1,))
        bias = bias.to(convolution_dtype(bias))
        tensors.check_tensor("bias", bias, [outputs], x.dtype, x.device)
    convolution = checked_convolution("", stride, padding, dilation, groups=channels)
    convolution.output_shape("weight", x.shape, weight)

    if not use_kernels(x.device, "depthwise_conv2d"):
        return convolution.forward(x, weight, bias)
    y = _FusedDepthwiseConv2d.apply(
        channels_last(x), weight.contiguous(), tensors.dense(bias), convolution
    )
    return tensors.in_layout_of(x, y)


class _FusedDepthwiseConv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, convolution: Convolution
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.convolution = convolution
        y: Tensor = kernels.depthwise_forward(x, weight, bias, *convolution[:3])
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        need_x, need_weight, need_bias = ctx.needs_input_grad[:3]
        dy = channels_last(dy)
        grads = direct.depthwise_backward(ctx.convolution, dy, x, weight, need_x, need_weight)
        return *grads, dy.sum(dim=(0, 2, 3)) if need_bias else None, None
