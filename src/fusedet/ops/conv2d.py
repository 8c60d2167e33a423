"""A convolution with its bias and activation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import direct, winograd
from fusedet.ops._convolution.algorithms import Algorithm, cast_filter, choose_algorithm
from fusedet.ops._convolution.geometry import Convolution, checked_convolution
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import UpstreamGrad
from fusedet.ops.first_order import first_order_only
from fusedet.ops.fixed_weights import cached_for_filter
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import Pair, channels_last

# The channels that each pixel of a 2x2 block gets in `space_to_depth`'s result.
_SLOTS = 4


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    act: str = "identity",
) -> Tensor:
    """Compute `act(F.conv2d(...))` as one operator.

    Args:
        x: The input [N, C, H, W].
        weight, bias, stride, padding, dilation, groups: As in `F.conv2d`, with numeric padding.
        act: "relu", "relu6" or "identity".
    """
    tensors.check_images("x", x)
    norm.check_activation(act)
    convolution = checked_convolution("", stride, padding, dilation, groups)
    convolution.check_filter("weight", weight, x, x.shape[1])
    convolution.output_shape("weight", x.shape, weight)
    if bias is not None:
        tensors.check_input("bias", bias, ranks=(1,))
        dtype = bias.dtype if tensors.autocast_enabled(x) else x.dtype
        tensors.check_tensor("bias", bias, weight.shape[:1], dtype, x.device)

    if not use_kernels(x.device, "conv2d"):
        y = convolution.forward(x, tensors.autocast_filter(weight), bias)
        return norm.reference_activation(y, act)
    algorithm = choose_algorithm(convolution, x, x.shape, weight)
    source, weight = channels_last(x), cast_filter(algorithm, weight)
    if _suits_space_to_depth(convolution, x) and not tensors.needs_derivative(x):
        convolution, source, weight = _space_to_depth(convolution, source, weight)
    if bias is not None:
        bias = tensors.widened(bias).to(tensors.math_dtype(weight.dtype)).contiguous()
    with_mask = act != "identity" and tensors.needs_backward(x, weight, bias)
    source = source.to(tensors.convolution_dtype(x))
    y = _FusedConv2d.apply(source, weight, bias, convolution, algorithm, act, with_mask)
    return tensors.in_layout_of(x, y)


def aligned_channels(count: int, device: torch.device) -> int:
    """Round `count` output channels up to the multiple at which the fused backend is fastest."""
    multiple = winograd.CHANNEL_MULTIPLE if device.type == "cpu" else 8
    return count + -count % multiple if use_kernels(device, "conv2d") else count


def _suits_space_to_depth(convolution: Convolution, x: Tensor) -> bool:
    """Whether this is a stride-2 stem on CUDA, with so few channels that cuDNN would pad them."""
    halving = convolution == Convolution((2, 2), convolution.padding, (1, 1), groups=1)
    return tensors.kernel_family(x) == "cuda" and halving and x.shape[1] <= _SLOTS


def _space_to_depth(
    convolution: Convolution, x: Tensor, weight: Tensor
) -> tuple[Convolution, Tensor, Tensor]:
    """Rewrite a stride-2 convolution as a stride-1 one by space-to-depth on 2x2 blocks."""
    sides = convolution.output_shape("weight", x.shape, weight)[2:]
    channels, height, width = weight.shape[1:]
    even = F.pad(weight, (0, width % 2, 0, height % 2, 0, _SLOTS - channels))
    taps = even.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # [O, C, row, 2, column, 2]
    weight = taps.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)
    size = [side + reach - 1 for side, reach in zip(sides, weight.shape[2:], strict=True)]
    if x.dtype != torch.float32:
        x = x.to(weight.dtype)
    blocks = kernels.space_to_depth(weight.detach(), x.detach(), convolution.padding, size)
    return Convolution((1, 1), (0, 0), (1, 1), groups=1), blocks, weight


class _FusedConv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        convolution: Convolution,
        algorithm: Algorithm | None,
        act: str,
        with_mask: bool,
    ) -> Tensor:
        if algorithm is not None:
            inside = "identity" if with_mask else act
            packed = cached_for_filter(
                weight, [bias], partial(algorithm.pack, weight, bias=bias), algorithm
            )
            y = algorithm.forward(x, packed, act=inside)
            bias, act = None, act if with_mask else "identity"
        else:
            y = direct.forward(convolution, x, weight)
        mask = None
        if bias is not None or act != "identity":
            mask = kernels.bias_act_(y, bias, norm.ACTIVATIONS.index(act), with_mask)
        ctx.save_for_backward(x, weight, mask if with_mask else None)
        ctx.convolution, ctx.algorithm = convolution, algorithm
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask = ctx.saved_tensors
        need_x, need_weight, need_bias = ctx.needs_input_grad[:3]
        dy, dbias = channels_last(dy), None
        if need_bias or mask is not None:
            sums, masked = kernels.batch_norm_grad_sums(dy, mask, None, None, mask is not None)
            dy, dbias = dy if mask is None else masked, sums[0] if need_bias else None
        if ctx.algorithm is not None:
            dsource, dweight = ctx.algorithm.backward(
                UpstreamGrad(dy), None, x, weight, need_x, need_weight
            )
            dx = None if dsource is None else dsource.dy
        else:
            dx, dweight = direct.backward(ctx.convolution, dy, x, weight, need_x, need_weight)
        return dx, dweight, dbias, None, None, None, None
