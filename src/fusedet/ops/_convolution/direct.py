"""What `choose_algorithm` leaves: the general depthwise kernels, or PyTorch's convolution."""

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import channels_last


def forward(convolution: Convolution, x: Tensor, filter_: Tensor) -> Tensor:
    if _is_depthwise(convolution, x, filter_):
        y: Tensor = kernels.depthwise_forward(x, filter_.contiguous(), None, *convolution[:3])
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
    return convolution.backward(dy, x, filter_, need_x, need_filter)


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
