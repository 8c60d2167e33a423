"""Convolutions without a `Method`: fusedet's CPU kernels where faster, otherwise PyTorch's.

Tensors are channels-last.
"""

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import tapwise
from fusedet.ops._convolution.convolution import Convolution
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import channels_last

# With fewer pixels, laying out the filter costs more than the products gain.
_MIN_POINTWISE_PIXELS = 512


def forward(convolution: Convolution, x: Tensor, filter_: Tensor) -> Tensor:
    if _is_depthwise(convolution, x, filter_):
        y: Tensor = kernels.depthwise_forward(x, filter_.contiguous(), None, *convolution[:3])
    elif _is_pointwise(convolution, x, filter_):
        y = kernels.pointwise_forward(x, channels_last(filter_))
    else:
        y = channels_last(convolution.forward(x, filter_))
    return y


def backward(
    convolution: Convolution,
    dy: Tensor,
    x: Tensor,
    filter_: Tensor,
    need_x: bool,
    need_filter: bool,
) -> tuple[Tensor | None, Tensor | None]:
    if _is_depthwise(convolution, x, filter_):
        return depthwise_backward(convolution, dy, x, filter_.contiguous(), need_x, need_filter)
    if not _is_pointwise(convolution, x, filter_):
        return tapwise.backward(convolution, dy, x, filter_, need_x, need_filter)
    dx, dfilter = kernels.pointwise_backward(x, channels_last(filter_), dy, need_x, need_filter)
    return dx if need_x else None, dfilter if need_filter else None


def depthwise_backward(
    convolution: Convolution,
    dy: Tensor,
    x: Tensor,
    filter_: Tensor,
    need_x: bool,
    need_filter: bool,
) -> tuple[Tensor | None, Tensor | None]:
    geometry = convolution[:3]
    return (
        kernels.depthwise_grad_input(dy, filter_, x.shape, *geometry) if need_x else None,
        kernels.depthwise_grad_filter(dy, x, filter_.shape, *geometry) if need_filter else None,
    )


def _is_depthwise(convolution: Convolution, x: Tensor, filter_: Tensor) -> bool:
    on_cpu = tensors.kernel_family(x) == "cpu" and x.numel() > 0 and filter_.numel() > 0
    return on_cpu and convolution.groups == x.shape[1] > 1


def is_matrix_product(convolution: Convolution, x: Tensor, filter_: Tensor) -> bool:
    """Whether this is a 1x1 convolution that the CPU's pointwise kernels can run."""
    plain = (convolution.stride, convolution.padding, convolution.groups) == ((1, 1), (0, 0), 1)
    return plain and filter_.shape[2:] == (1, 1) and tensors.suits_cpu_products(x, filter_)


def _is_pointwise(convolution: Convolution, x: Tensor, filter_: Tensor) -> bool:
    if not is_matrix_product(convolution, x, filter_):
        return False
    return tensors.values_per_channel(x.shape) >= _MIN_POINTWISE_PIXELS
