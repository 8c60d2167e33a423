"""Convolutions without a fused norm: depthwise, 1x1 and tap-wise CPU kernels, or PyTorch's.

They take whatever `algorithms.choose_algorithm` does not. Tensors are channels-last.
"""

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import channels_last

# With fewer pixels, packing the filter costs more than the faster products save.
_MIN_POINTWISE_PIXELS = 512
_TAPWISE_CHANNEL_MULTIPLE = 16
_MIN_TAPWISE_INPUTS = 128
_MAX_TAPWISE_DX_PIXELS = 640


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
    if _suits_tapwise(convolution, x, filter_):
        return _tapwise_backward(convolution, dy, x, filter_, need_x, need_filter)
    if not _is_pointwise(convolution, x, filter_):
        return convolution.backward(dy, x, filter_, need_x, need_filter)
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


def _tapwise_backward(
    convolution: Convolution,
    dy: Tensor,
    x: Tensor,
    filter_: Tensor,
    need_x: bool,
    need_filter: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Compute a many-channel convolution's gradients as one matrix product per filter tap."""
    own_x = need_x and tensors.values_per_channel(dy.shape) <= _MAX_TAPWISE_DX_PIXELS
    dx, dfilter = kernels.tapwise_backward(
        x, channels_last(filter_), dy, *convolution[:3], own_x, need_filter
    )
    if not own_x:
        dx, _ = convolution.backward(dy, x, filter_, need_x, need_weight=False)
    return dx, dfilter if need_filter else None


def _suits_tapwise(convolution: Convolution, x: Tensor, filter_: Tensor) -> bool:
    if convolution.groups > 1 or not tensors.suits_cpu_products(x, filter_):
        return False
    # A 1x1 convolution is a single matrix product already.
    inputs, pointwise = x.shape[1], filter_.shape[2:] == (1, 1)
    return (
        not pointwise and inputs >= _MIN_TAPWISE_INPUTS and inputs % _TAPWISE_CHANNEL_MULTIPLE == 0
    )
