"""ResNet's basic block as one operator with one backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusedet.ops import norm, tensors
from fusedet.ops.convolution import Convolution, checked_convolution
from fusedet.ops.norm import Normalized, Statistics
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import Pair, channels_last


class ConvNorm(NamedTuple):
    """A convolution without bias, and the batch norm after it."""

    filter: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    stride: int | Pair = 1
    padding: int | Pair = 0
    dilation: int | Pair = 1


class _Layer(NamedTuple):
    """A checked `ConvNorm` less its parameters, which autograd has to see one by one."""

    convolution: Convolution
    statistics: Statistics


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
) -> Tensor:
    """`relu(second(relu(first(x))) + shortcut(x))` for `x` of shape [N, C, H, W].

    Without a shortcut, `x` itself is added. The norms use their running statistics when
    `use_global_stats or (not training and not trainable_statistics)`. `observe_hidden` is shown
    the second convolution's input, which is not otherwise kept.
    """
    tensors.check_input("x", x, ranks=(4,))
    if not (isinstance(groups, int) and groups >= 1):
        raise ValueError(f"groups must be an integer of at least 1, got {groups!r}")
    from_batch = not use_global_stats and (training or trainable_statistics)
    x = x.to(tensors.convolution_dtype(x))
    layers: list[_Layer] = []
    parameters: list[Tensor | None] = []

    def add_layer(name: str, part: ConvNorm, input_shape: Sequence[int]) -> list[int]:
        filter_ = _checked_filter(f"{name}.filter", part.filter, x, input_shape[1], groups)
        conv = checked_convolution(f"{name}.", part.stride, part.padding, part.dilation, groups)
        shape = conv.output_shape(f"{name}.filter", input_shape, filter_)
        asked = Statistics(part.running_mean, part.running_var, from_batch, momentum, eps)
        statistics = norm.checked_statistics(f"{name}.", x, shape, asked, part.weight, part.bias)
        layers.append(_Layer(conv, statistics))
        parameters.extend((filter_, part.weight, part.bias))
        return shape

    main_shape = add_layer("second", second, add_layer("first", first, x.shape))
    added_shape = list(x.shape) if shortcut is None else add_layer("shortcut", shortcut, x.shape)
    if main_shape != added_shape:
        raise ValueError(
            f"{'x' if shortcut is None else 'shortcut'} must have the main branch's shape "
            f"{main_shape}, got {added_shape}"
        )

    if not use_kernels(x.device):
        return _reference(x, layers, parameters, observe_hidden)
    with_mask = tensors.needs_backward(x, *parameters)
    y = _Fused.apply(layers, observe_hidden, with_mask, channels_last(x), *parameters)
    return tensors.in_layout_of(x, y)


def _checked_filter(name: str, filter_: Tensor, x: Tensor, channels: int, groups: int) -> Tensor:
    tensors.check_input(name, filter_, ranks=(4,))
    outputs, _, height, width = filter_.shape
    if channels % groups or outputs % groups:
        raise ValueError(
            f"groups must divide the {channels} inputs and {outputs} outputs of {name}, "
            f"got {groups}"
        )
    filter_ = filter_.to(tensors.convolution_dtype(filter_))
    shape = (outputs, channels // groups, height, width)
    tensors.check_tensor(name, filter_, shape, x.dtype, x.device)
    return filter_


def _reference(
    x: Tensor,
    layers: Sequence[_Layer],
    parameters: Sequence[Any],
    observe_hidden: Callable[[Tensor], None] | None,
) -> Tensor:
    def conv_norm(index: int, source: Tensor) -> Tensor:
        convolution, statistics = layers[index]
        filter_, weight, bias = parameters[3 * index : 3 * index + 3]
        return norm.reference_norm(convolution.forward(source, filter_), statistics, weight, bias)

    hidden = F.relu(conv_norm(0, x), inplace=True)
    if observe_hidden is not None:
        observe_hidden(hidden.detach())
    y = conv_norm(1, hidden)
    y += conv_norm(2, x) if len(layers) == 3 else x
    return F.relu(y, inplace=True)


class _Fused(torch.autograd.Function):
    """Keeps `x`, the convolutions' outputs and one bit per output. The rest is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        layers: Sequence[_Layer],
        observe_hidden: Callable[[Tensor], None] | None,
        with_mask: bool,
        x: Tensor,
        *parameters: Any,
    ) -> Tensor:
        saved: list[Tensor | None] = []

        def conv_norm(index: int, source: Tensor) -> Normalized:
            convolution, statistics = layers[index]
            filter_, weight, bias = parameters[3 * index : 3 * index + 3]
            output = channels_last(convolution.forward(source, filter_))
            result = norm.normalized(output, statistics, weight, bias)
            saved.extend((filter_, *result))
            return result

        hidden, _ = norm.apply_norm(conv_norm(0, x), None, "relu", with_mask=False)
        if observe_hidden is not None:
            observe_hidden(hidden)
        main = conv_norm(1, hidden)
        del hidden
        y, mask = norm.apply_norm(
            main, conv_norm(2, x) if len(layers) == 3 else x, "relu", with_mask
        )
        ctx.save_for_backward(x, mask, *saved)
        ctx.layers = [(layer.convolution, layer.statistics.from_batch) for layer in layers]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, *saved = ctx.saved_tensors
        need_x, *need_parameters = ctx.needs_input_grad[3:]
        filters = saved[::5]
        norms = [Normalized(*saved[start : start + 4]) for start in range(1, len(saved), 5)]
        grads: list[Tensor | None] = [None] * len(need_parameters)

        def conv_norm_backward(
            index: int, grad: Tensor, grad_mask: Tensor | None, source: Tensor, need_source: bool
        ) -> Any:
            convolution, from_batch = ctx.layers[index]
            need_filter, need_weight, need_bias = need_parameters[3 * index : 3 * index + 3]
            through_norm = norm.norm_backward(
                grad, grad_mask, norms[index], from_batch, need_weight or need_bias
            )
            dsource, dfilter = convolution.backward(
                through_norm.x, source, filters[index], need_source, need_filter
            )
            grads[3 * index : 3 * index + 3] = [dfilter, through_norm.weight, through_norm.bias]
            return dsource

        dy = channels_last(dy)
        hidden, hidden_mask = norm.apply_norm(norms[0], None, "relu", with_mask=True)
        dhidden = conv_norm_backward(1, dy, mask, hidden, need_source=True)
        del hidden
        dx = conv_norm_backward(0, dhidden, hidden_mask, x, need_x)
        del dhidden
        if len(norms) == 3:
            through_shortcut = conv_norm_backward(2, dy, mask, x, need_x)
            if need_x:
                dx += through_shortcut
        elif need_x:
            kernels.add_masked_grad_(dx, dy, mask)
        return None, None, None, dx, *grads
