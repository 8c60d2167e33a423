"""ConvNeXt's block: a depthwise convolution, a layer norm, an MLP, a scale and the residual."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.algorithms import Activated, Algorithm, PackedFilter, choose_algorithm
from fusedet.ops._convolution.geometry import ONE_BY_ONE, Convolution
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import PendingNorm, UpstreamGrad
from fusedet.ops.depthwise_conv2d import depthwise_conv2d
from fusedet.ops.first_order import first_order_only
from fusedet.ops.fixed_weights import cached_for_filter
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import channels_last


class ConvNeXtWeights(NamedTuple):
    """A block's tensors, for C channels and a hidden width of D."""

    filter: Tensor
    """[C, 1, k, k], for an odd k."""
    filter_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    first: Tensor
    """[D, C]"""
    first_bias: Tensor
    second: Tensor
    """[C, D]"""
    second_bias: Tensor
    scale: Tensor


def convnext_block(x: Tensor, weights: ConvNeXtWeights, eps: float = 1e-6) -> Tensor:
    """Compute `x + scale * second(gelu(first(layer_norm(depthwise(x)))))`.

    Args:
        x: The input [N, C, H, W].
        weights: The block's tensors.
        eps: The layer norm's.
    """
    _check(x, weights)
    padding = weights.filter.shape[2] // 2
    # A wider x stays so along the residual, under autocast.
    if use_kernels(x.device, "convnext_block") and x.dtype == tensors.convolution_dtype(x):
        same_size = Convolution((1, 1), (padding, padding), (1, 1), groups=x.shape[1])
        depthwise = choose_algorithm(same_size, x, x.shape, weights.filter)
        product = choose_algorithm(ONE_BY_ONE, x, x.shape, _as_filter(weights.first))
        # With AMX, PyTorch's products are the faster ones.
        if depthwise and product and (depthwise.name, product.name) == ("planewise", "im2col"):
            own = [t if t.dim() > 1 else t.contiguous() for t in map(tensors.widened, weights)]
            run = _FusedBlock.apply if tensors.needs_derivative(x, *weights) else _infer
            return tensors.in_layout_of(x, run(depthwise, product, eps, channels_last(x), *own))
    cells = depthwise_conv2d(x, weights.filter, weights.filter_bias, padding=padding).movedim(1, -1)
    cells = F.layer_norm(cells, x.shape[1:2], weights.norm_weight, weights.norm_bias, eps)
    cells = F.gelu(F.linear(cells, weights.first, weights.first_bias))
    change = F.linear(cells, weights.second, weights.second_bias)
    return torch.addcmul(x.movedim(1, -1), change, weights.scale.to(change.dtype)).movedim(-1, 1)


def _check(x: Tensor, weights: ConvNeXtWeights) -> None:
    tensors.check_images("x", x)
    tensors.check_input("filter", weights.filter, ranks=(4,))
    tensors.check_input("first", weights.first, ranks=(2,))
    channels, hidden, side = x.shape[1], len(weights.first), weights.filter.shape[2] | 1
    shapes = {"filter": (channels, 1, side, side), "first_bias": (hidden,)}
    shapes |= {"first": (hidden, channels), "second": (channels, hidden)}
    alike = tensors.convolution_dtype(weights.filter) == tensors.convolution_dtype(x)
    dtype = weights.filter.dtype if alike else x.dtype
    for name, tensor in zip(weights._fields, weights, strict=True):
        tensors.check_tensor(name, tensor, shapes.get(name, (channels,)), dtype, x.device)


def _as_filter(matrix: Tensor) -> Tensor:
    return matrix[..., None, None]


def _as_matrix(grad: Tensor | None) -> Any:
    return None if grad is None else grad.flatten(1)


def _shifted(bias: Tensor) -> Tensor:
    """The statistics of a norm that adds `bias`."""
    return torch.stack((-bias, torch.ones_like(bias)))


def _unit_stats(bias: Tensor) -> Tensor:
    return cached_for_filter(bias, (), lambda: _shifted(torch.zeros_like(bias)))


def _normalised(cells: Tensor, own: ConvNeXtWeights) -> Activated:
    stats = _unit_stats(own.norm_bias)
    return Activated(PendingNorm(cells, stats, own.norm_weight, own.norm_bias), "identity")


def _through_gelu(hidden: Tensor, own: ConvNeXtWeights) -> Activated:
    return Activated(PendingNorm(hidden, _unit_stats(own.first_bias), None, None), "gelu")


def _infer(
    depthwise: Algorithm, product: Algorithm, eps: float, x: Tensor, *given: Tensor
) -> Tensor:
    own = ConvNeXtWeights(*given)

    def pack() -> tuple[PackedFilter, ...]:
        return (
            depthwise.pack(own.filter, bias=own.filter_bias),
            product.pack(_as_filter(own.first), bias=own.first_bias),
            product.pack(_as_filter(own.second), _shifted(own.second_bias), own.scale),
        )

    filter_, first, second = cached_for_filter(own.filter, own, pack, product)
    cells = depthwise.forward(x, filter_)
    kernels.layer_norm_forward_(cells, eps)
    hidden = product.forward(_normalised(cells, own), first)
    return product.forward(_through_gelu(hidden, own), second, residual=x)


class _FusedBlock(torch.autograd.Function):
    """The products apply the norm's weight and GELU as they read, so neither result is stored."""

    @staticmethod
    def forward(
        ctx: Any, depthwise: Algorithm, product: Algorithm, eps: float, x: Tensor, *given: Tensor
    ) -> Tensor:
        own = ConvNeXtWeights(*given)
        cells = depthwise.forward(x, depthwise.pack(own.filter, bias=own.filter_bias))
        invstd = kernels.layer_norm_forward_(cells, eps)
        first = product.pack(_as_filter(own.first), bias=own.first_bias)
        hidden = product.forward(_normalised(cells, own), first)
        change = product.forward(_through_gelu(hidden, own), product.pack(_as_filter(own.second)))
        ctx.save_for_backward(x, cells, invstd, hidden, change, *given)
        ctx.depthwise, ctx.product = depthwise, product
        scaled = PendingNorm(change, _shifted(own.second_bias), own.scale, None)
        return norm.apply_norm(scaled, x, "identity", with_mask=False)[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, cells, invstd, hidden, change, *given = ctx.saved_tensors
        own, needs = ConvNeXtWeights(*given), ConvNeXtWeights(*ctx.needs_input_grad[4:])
        upstream = UpstreamGrad(channels_last(dy))
        scaled = PendingNorm(change, _shifted(own.second_bias), own.scale, None)
        sums: Any = norm.with_sums(upstream, scaled).sums
        dhidden, dsecond = ctx.product.backward(
            upstream, scaled, _through_gelu(hidden, own), _as_filter(own.second), True, needs.second
        )
        dcells, dfirst = ctx.product.backward(
            UpstreamGrad(dhidden.dy),
            None,
            _normalised(cells, own),
            _as_filter(own.first),
            True,
            needs.first,
        )
        kernels.layer_norm_backward_(dcells.dy, cells, invstd, own.norm_weight)
        dx, dfilter = ctx.depthwise.backward(
            UpstreamGrad(dcells.dy),
            None,
            x,
            own.filter,
            ctx.needs_input_grad[3],
            needs.filter,
            upstream,
        )
        grads = ConvNeXtWeights(
            filter=dfilter,
            filter_bias=kernels.batch_norm_grad_sums(dcells.dy, None, None, None, False)[0][0],
            norm_weight=dcells.sums[1],
            norm_bias=dcells.sums[0],
            first=_as_matrix(dfirst),
            first_bias=dhidden.sums[0],
            second=_as_matrix(dsecond),
            second_bias=sums[0] * own.scale,
            scale=sums[1],
        )
        return None, None, None, None if dx is None else dx.dy, *grads
