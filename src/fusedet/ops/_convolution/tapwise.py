"""Gradients of a many-channel convolution on the CPU, as one matrix product per filter tap."""

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.convolution import Convolution
from fusedet.ops.schemas import kernels

_CHANNEL_MULTIPLE = 16
_MIN_INPUTS = 128
_MAX_PIXELS_FOR_INPUT_GRAD = 640


def backward(
    convolution: Convolution,
    dy: Tensor,
    x: Tensor,
    filter_: Tensor,
    need_x: bool,
    need_filter: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """`convolution.backward` for channels-last tensors, on fusedet's CPU kernels where faster."""
    if not _suits(convolution, x, filter_):
        return convolution.backward(dy, x, filter_, need_x, need_filter)
    own_x = need_x and tensors.values_per_channel(dy.shape) <= _MAX_PIXELS_FOR_INPUT_GRAD
    dx, dfilter = kernels.tapwise_backward(
        x, tensors.channels_last(filter_), dy, *convolution[:3], own_x, need_filter
    )
    if not own_x:
        dx, _ = convolution.backward(dy, x, filter_, need_x, need_weight=False)
    return dx, dfilter if need_filter else None


def _suits(convolution: Convolution, x: Tensor, filter_: Tensor) -> bool:
    if convolution.groups > 1 or not tensors.suits_cpu_products(x, filter_):
        return False
    # A 1x1 convolution is one plain product already.
    inputs, pointwise = x.shape[1], filter_.shape[2:] == (1, 1)
    return not pointwise and inputs >= _MIN_INPUTS and inputs % _CHANNEL_MULTIPLE == 0
