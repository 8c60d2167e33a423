"""Forward and backward of a convolution plus batch norm, the unit of a `chain`."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fusedet.ops._convolution import direct
from fusedet.ops._convolution.convolution import Convolution
from fusedet.ops._convolution.method import Method, Source, Transformed
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import ACTIVATIONS, Normalized, Statistics, Upstream
from fusedet.ops.fixed_weights import is_fixed, made_once
from fusedet.ops.schemas import kernels, odd_pitch
from fusedet.ops.tensors import channels_last


class Layer(NamedTuple):
    """The settings of a convolution and its norm. Autograd needs the `Parameters` separately."""

    convolution: Convolution
    statistics: Statistics
    method: Method | None = None


class Parameters(NamedTuple):
    filter: Tensor
    weight: Tensor | None
    bias: Tensor | None


class Needs(NamedTuple):
    """Which gradients are wanted."""

    source: bool
    filter: bool
    affine: bool


def activated(source: Source) -> Tensor:
    if isinstance(source, Normalized):
        return norm.apply_norm(source, None, "relu", with_mask=False)[0]
    return source


def forward(layer: Layer, parameters: Parameters, source: Source) -> Normalized:
    """Run the convolution, and return its output with the norm that is still to be applied."""
    convolution, statistics, method = layer
    filter_, weight, bias = parameters
    if method is None:
        output = direct.forward(convolution, activated(source), filter_)
    elif statistics.suits_one_kernel():
        output, stats = method.forward_with_stats(source, method.transformed(filter_), statistics)
        return Normalized(output, stats, weight, bias)
    else:
        output = method.forward(source, method.transformed(filter_))
    return norm.normalized(output, statistics, weight, bias)


def infer(
    layer: Layer, parameters: Parameters, x: Tensor, residual: Source | None, act: str = "relu"
) -> Tensor:
    """Compute `act(norm(convolution(x)) + residual)` without saving anything for backward."""
    (convolution, statistics, method), (filter_, weight, bias) = layer, parameters
    if method is None:
        in_one_kernel = is_fixed(filter_) and direct.is_matrix_product(convolution, x, filter_)
    else:
        in_one_kernel = act != "relu6"
    if statistics.from_batch or not in_one_kernel:
        return norm.apply_norm(forward(layer, parameters, x), residual, act, with_mask=False)[0]
    if isinstance(residual, Normalized):
        residual = norm.apply_norm(residual, None, "identity", with_mask=False)[0]
    if method is None:
        return _infer_product(statistics, parameters, x, residual, act)

    def fold() -> Transformed:
        stats = norm.frozen_stats(filter_, statistics, channels=len(filter_))
        return method.transformed(filter_, stats, weight, bias)

    folded = made_once(filter_, (weight, bias, *statistics[:2]), fold, method.name)
    return method.forward(x, folded, residual, relu=act == "relu")


def _infer_product(
    statistics: Statistics, parameters: Parameters, x: Tensor, residual: Tensor | None, act: str
) -> Tensor:
    """A 1x1 convolution with a fixed filter, which is transposed once, in one pass."""
    filter_, weight, bias = parameters
    outputs = len(filter_)

    def transposed() -> Tensor:
        return F.pad(filter_.detach().flatten(1).T, (0, odd_pitch(outputs) - outputs)).contiguous()

    matrix = made_once(filter_, (), transposed, "pointwise")
    stats = norm.frozen_stats(filter_, statistics, outputs)
    y: Tensor = kernels.pointwise_infer(
        x, channels_last(filter_), matrix, stats, weight, bias, residual, ACTIVATIONS.index(act)
    )
    return y


def backward(
    layer: Layer,
    needs: Needs,
    upstream: Upstream,
    output: Normalized,
    source: Source,
    filter_: Tensor,
    added: Upstream | None = None,
) -> tuple[Upstream | None, list[Tensor | None]]:
    """Return the gradient of `source` plus `added`, and the gradients of the `Parameters`."""
    convolution, statistics, method = layer
    if upstream.sums is None and (statistics.from_batch or needs.affine):
        upstream = norm.with_sums(upstream, output)
    affine_grads = norm.affine_grads(upstream.sums, output)
    upstream = upstream._replace(sums=norm.correction(upstream.sums, statistics, output.x.shape))

    if method is not None:
        grads = method.backward(upstream, output, source, filter_, *needs[:2], added)
        return grads.source, [grads.filter, *affine_grads]
    mask = None
    if isinstance(source, Normalized):
        source, mask = norm.apply_norm(source, None, "relu", with_mask=True)
    dy, _ = norm.input_grad(upstream, output)
    dx, dfilter = direct.backward(convolution, dy, source, filter_, *needs[:2])
    if dx is not None and added is not None:
        if added.mask is None:
            dx += added.dy
        else:
            kernels.add_masked_grad_(dx, added.dy, added.mask)
    return None if dx is None else Upstream(dx, mask), [dfilter, *affine_grads]
