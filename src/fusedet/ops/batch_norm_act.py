"""Batch norm, an optional residual and an activation, as one operator."""

from typing import Any

import torch
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import PendingNorm, Statistics, UpstreamGrad
from fusedet.ops.first_order import first_order_only
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import channels_last


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    act: str = "relu",
    residual: Tensor | None = None,
    synchronized: bool = False,
) -> Tensor:
    """Compute `act(batch_norm(x) + residual)` as one operator.

    Args:
        x: The input [N, C, ...], of rank 2 to 5.
        running_mean, running_var, weight, bias: As in `F.batch_norm`. They have shape [C] and are
            float32, or float64 if `x` is.
        training: Use the batch's statistics and update the running ones in place, unless there is
            only one value per channel.
        momentum, eps: As in `F.batch_norm`. `eps` is at most 0.001.
        act: "relu", "relu6" or "identity".
        residual: A tensor like `x`, added before the activation.
        synchronized: Take the statistics over all of torch.distributed's ranks, which must all
            make this call.
    """
    tensors.check_input("x", x, ranks=(2, 3, 4, 5))
    norm.check_activation(act)
    requested = Statistics(running_mean, running_var, training, momentum, eps, synchronized)
    statistics = norm.checked_statistics("", x, x.shape, requested, weight, bias)
    if residual is not None:
        if isinstance(residual, Tensor) and tensors.autocast_enabled(x):
            residual = residual.to(x.dtype)
        tensors.check_tensor("residual", residual, x.shape, x.dtype, x.device)

    if not use_kernels(x.device, "batch_norm_act"):
        y = norm.reference_norm(x, statistics, weight, bias)
        if residual is not None:
            y += residual
        return norm.reference_activation(y, act)
    with_mask = tensors.needs_backward(x, weight, bias, residual)
    residual = None if residual is None else channels_last(residual)
    y = _FusedBatchNormAct.apply(
        channels_last(x), weight, bias, residual, statistics, act, with_mask
    )
    return tensors.in_layout_of(x, y)


class _FusedBatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        statistics: Statistics,
        act: str,
        with_mask: bool,
    ) -> Tensor:
        main = norm.pending_norm(x, statistics, weight, bias)
        y, mask = norm.apply_norm(main, residual, act, with_mask)
        ctx.save_for_backward(mask, *main)
        ctx.statistics = statistics.for_backward()
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        mask, *saved = ctx.saved_tensors
        _, need_weight, need_bias, need_residual = ctx.needs_input_grad[:4]
        main, upstream = PendingNorm(*saved), UpstreamGrad(channels_last(dy), mask)
        if ctx.statistics.from_batch or need_weight or need_bias:
            upstream = norm.with_sums(upstream, main)
        corrected = upstream._replace(
            sums=norm.statistics_grad_sums(upstream.sums, ctx.statistics, dy.shape)
        )
        dx, dresidual = norm.input_grad(corrected, main, need_residual)
        return dx, *norm.affine_grads(upstream.sums, main), dresidual, None, None, None
