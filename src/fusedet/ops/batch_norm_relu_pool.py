"""Batch norm, ReLU and max-pool, the end of ResNet's stem, as one operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import PendingNorm, Statistics
from fusedet.ops.first_order import first_order_only
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import channels_last


def batch_norm_relu_pool(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    synchronized: bool = False,
) -> Tensor:
    """Compute batch norm, ReLU and a 3x3 max-pool with stride 2 and padding 1 as one operator.

    Args:
        x: The input [N, C, H, W]. The other arguments are those of `batch_norm_act`.
    """
    tensors.check_images("x", x)
    requested = Statistics(running_mean, running_var, training, momentum, eps, synchronized)
    statistics = norm.checked_statistics("", x, x.shape, requested, weight, bias)
    if not use_kernels(x.device, "batch_norm_relu_pool"):
        y = F.relu(norm.reference_norm(x, statistics, weight, bias), inplace=True)
        return F.max_pool2d(y, kernel_size=3, stride=2, padding=1)
    keep = tensors.needs_backward(x, weight, bias)
    return tensors.in_layout_of(
        x, _FusedBatchNormReluPool.apply(channels_last(x), weight, bias, statistics, keep)
    )


class _FusedBatchNormReluPool(torch.autograd.Function):
    """Pools first, so that the norm and the ReLU process a quarter of the values."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Statistics,
        keep: bool,
    ) -> Tensor:
        whole = norm.pending_norm(x, statistics, weight, bias)
        picked, taps = kernels.max_pool_pick(x, whole.weight, keep)
        pooled = whole._replace(x=picked)
        y, mask = norm.apply_norm(pooled, None, "relu", keep)
        ctx.save_for_backward(x, taps, mask, *pooled)
        ctx.statistics = statistics.for_backward()
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, mask, *saved = ctx.saved_tensors
        picked, stats, weight, _ = pooled = PendingNorm(*saved)
        sums, dpicked = kernels.batch_norm_grad_sums(channels_last(dy), mask, picked, stats, True)
        dx = None
        if ctx.needs_input_grad[0]:
            count = tensors.values_per_channel(x.shape)
            stats_sums = norm.statistics_grad_sums(sums, ctx.statistics, x.shape)
            dx = kernels.max_pool_grad_input(x, dpicked, taps, stats, weight, stats_sums, count)
        return dx, *norm.affine_grads(sums, pooled), None, None
