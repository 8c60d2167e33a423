"""ResNet's basic block as one operator with one backward."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.chain import Chain, Parameters, materialize
from fusedet.ops._convolution.geometry import checked_convolution
from fusedet.ops._norm.norm import Statistics
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import Pair


class ConvNorm(NamedTuple):
    """The tensors and geometry of a convolution without bias and the batch norm after it.

    Args:
        filter: The convolution's weight [O, C / groups, kh, kw].
        running_mean, running_var, weight, bias: The norm's vectors [O], as in `batch_norm_act`.
        stride, padding, dilation: As in `conv2d`.
    """

    filter: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    stride: int | Pair = 1
    padding: int | Pair = 0
    dilation: int | Pair = 1


def basic_block(
    x: Tensor,
    first: ConvNorm,
    second: ConvNorm,
    shortcut: ConvNorm | None = None,
    *,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    groups: int = 1,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    observe_hidden: Callable[[Tensor], None] | None = None,
    synchronized: bool = False,
) -> Tensor:
    """Compute ResNet's basic block, `relu(second(relu(first(x))) + shortcut(x))`.

    Args:
        x: The input [N, C, H, W].
        first, second: The main branch's two convolutions, each with its norm.
        shortcut: The projection shortcut. Without one, `x` itself is added.
        training, momentum, eps, synchronized: As in `batch_norm_act`, for all the norms.
        groups: As in `F.conv2d`, for all the convolutions.
        use_global_stats: Always use the running statistics. It overrides the other two flags.
        trainable_statistics: Use and update batch statistics even when not `training`.
        observe_hidden: Called with the second convolution's input, which is not otherwise kept.
    """
    tensors.check_input("x", x, ranks=(4,))
    from_batch = not use_global_stats and (training or trainable_statistics)
    chain = Chain(x, use_kernels(x.device, "basic_block"))

    def add_layer(name: str, part: ConvNorm, shape: Sequence[int]) -> list[int]:
        conv = checked_convolution(f"{name}.", part.stride, part.padding, part.dilation, groups)
        requested = Statistics(
            part.running_mean, part.running_var, from_batch, momentum, eps, synchronized
        )
        return chain.add(
            name, conv, requested, Parameters(part.filter, part.weight, part.bias), shape
        )

    main_shape = add_layer("second", second, add_layer("first", first, x.shape))
    added_shape = list(x.shape) if shortcut is None else add_layer("shortcut", shortcut, x.shape)
    if main_shape != added_shape:
        raise ValueError(
            f"{'x' if shortcut is None else 'shortcut'} must have the main branch's shape "
            f"{main_shape}, got {added_shape}"
        )
    observer = None if observe_hidden is None else lambda own: observe_hidden(materialize(own))
    return chain.run(2, "relu", shortcut is None, observer)
