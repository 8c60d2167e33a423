"""Batch norm's argument checks, its reference, and its kernels' forward and backward steps.

Each also works with statistics that are synchronised over torch.distributed's ranks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import check_tensor, dense, math_dtype, values_per_channel

MAX_EPS = 0.001
# 0.001 rounded to float32 is slightly larger, and has to pass too.
_MAX_EPS_ROUNDED = MAX_EPS * (1 + 2**-23)
# In the order of the kernels' `Activation`.
ACTIVATIONS = ("identity", "relu", "relu6")


class Statistics(NamedTuple):
    """A batch norm's running statistics, and the settings for using and updating them."""

    running_mean: Tensor | None
    running_var: Tensor | None
    from_batch: bool
    momentum: float
    eps: float
    synchronized: bool = False
    """Whether the batch statistics are taken over all ranks."""

    def suits_one_kernel(self) -> bool:
        """Whether one kernel can compute the batch statistics and update the running ones."""
        running = (self.running_mean, self.running_var)
        in_place = all(t is None or t.is_contiguous() for t in running)
        return self.from_batch and in_place and not self.synchronized

    def for_backward(self) -> "Statistics":
        return self._replace(running_mean=None, running_var=None)


class PendingNorm(NamedTuple):
    """A channels-last tensor with a norm that the next kernel applies to it.

    `stats` is [2, C]: the mean and the inverse standard deviation.
    """

    x: Tensor
    stats: Tensor
    weight: Tensor | None
    bias: Tensor | None


class UpstreamGrad(NamedTuple):
    """The gradient of a norm's result: channels-last `dy`, and zero where `mask` has a 0 bit."""

    dy: Tensor
    mask: Tensor | None = None
    sums: Tensor | None = None
    """[2, C]: the gradients of the norm's bias and weight, once they are known."""


def check_activation(act: str) -> None:
    if act not in ACTIVATIONS:
        raise ValueError(f"act must be 'relu', 'relu6' or 'identity', got {act!r}")


def check_settings(momentum: float, eps: float) -> None:
    if not (isinstance(eps, (int, float)) and 0 <= eps <= _MAX_EPS_ROUNDED):
        raise ValueError(f"eps must lie in [0, {MAX_EPS}], got {eps!r}")
    if not (isinstance(momentum, (int, float)) and 0 <= momentum <= 1):
        raise ValueError(f"momentum must lie in [0, 1], got {momentum!r}")


def checked_statistics(
    prefix: str,
    like: Tensor,
    shape: Sequence[int],
    requested: Statistics,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Statistics:
    """Validate the arguments of a norm over `shape`, and choose batch or running statistics."""
    mean, var, from_batch, momentum, eps, synchronized = requested
    check_settings(momentum, eps)
    vectors = {"running_mean": mean, "running_var": var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        if vector is not None:
            check_tensor(prefix + name, vector, shape[1:2], math_dtype(like.dtype), like.device)
    if (mean is None) != (var is None):
        raise ValueError(f"{prefix}running_mean and running_var go together, got only one")
    if from_batch and synchronized and has_several_ranks():
        return requested
    count = values_per_channel(shape)
    if mean is None and (count == 1 or not from_batch):
        when = (
            f"with one value per channel (shape {list(shape)})" if from_batch else "in evaluation"
        )
        raise ValueError(f"{prefix}running_mean and running_var must be tensors {when}, got None")
    return Statistics(mean, var, from_batch and count > 1 and shape[1] > 0, momentum, eps)


def reference_norm(
    x: Tensor, statistics: Statistics, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    mean, var, from_batch, momentum, eps, synchronized = statistics
    if synchronized:
        return _synchronized_reference(x, statistics, weight, bias)
    # torch's CPU backward reads a strided weight as if it were dense.
    weight = dense(weight)
    if mean is None or var is None:
        # Not F.batch_norm, which refuses eps=0.
        return torch.batch_norm(x, weight, bias, None, None, True, momentum, eps, True)
    if not from_batch and torch.is_grad_enabled():
        # Backward reads them again, and a training call may update them before that.
        mean, var = mean.clone(), var.clone()
    return torch.batch_norm(x, weight, bias, mean, var, from_batch, momentum, eps, True)


def _synchronized_reference(
    x: Tensor, statistics: Statistics, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Synchronised batch norm in plain PyTorch, since torch's SyncBatchNorm needs GPUs."""
    last = x.to(math_dtype(x.dtype)).movedim(1, -1)
    rows = last.flatten(0, -2)
    var, mean = torch.var_mean(rows, dim=0, correction=0) if len(rows) else (rows.sum(0),) * 2
    mean, invstd = _synchronized_stats(mean, var, len(rows), statistics)
    y = (last - mean) * (invstd if weight is None else invstd * weight)
    return (y if bias is None else y + bias).to(x.dtype).movedim(-1, 1)


def _synchronized_stats(mean: Tensor, var: Tensor, count: int, statistics: Statistics) -> Tensor:
    """Merge all ranks' moments into [2, C] mean and invstd, and update the running statistics."""
    dtype = mean.dtype
    mean, var, total = _all_reduce_moments(mean, var, count)
    unbiased = var * total / (total - 1).clamp(min=1)
    for running, value in zip(statistics[:2], (mean, unbiased), strict=True):
        if running is not None:
            running.lerp_(value.detach().to(dtype), statistics.momentum)
    return torch.stack((mean, (var + statistics.eps).rsqrt())).to(dtype)


def reference_activation(y: Tensor, act: str) -> Tensor:
    if act == "identity":
        return y
    return F.relu(y, inplace=True) if act == "relu" else F.relu6(y, inplace=True)


def pending_norm(
    x: Tensor, statistics: Statistics, weight: Tensor | None, bias: Tensor | None
) -> PendingNorm:
    """Pair channels-last `x` with its mean and invstd, and update the running statistics."""
    mean, var, from_batch, momentum, eps, synchronized = statistics
    if not from_batch:
        stats = frozen_stats(x, statistics, x.shape[1])
    elif synchronized:
        count = values_per_channel(x.shape)
        own = (
            kernels.batch_norm_stats(x, None, None, 0.0, 0.0)
            if count
            else frozen_stats(x, statistics.for_backward(), x.shape[1])
        )
        # The kernel returns an invstd of 0 where the variance is 0.
        own_var = own[1].double().pow(-2).where(own[1] != 0, 0)
        stats = _synchronized_stats(own[0], own_var, count, statistics)
    elif mean is None or var is None or statistics.suits_one_kernel():
        stats = kernels.batch_norm_stats(x, mean, var, momentum, eps)
    else:
        dense_mean, dense_var = mean.contiguous(), var.contiguous()
        stats = kernels.batch_norm_stats(x, dense_mean, dense_var, momentum, eps)
        mean.copy_(dense_mean)
        var.copy_(dense_var)
    return PendingNorm(x, stats, dense(weight), dense(bias))


def frozen_stats(like: Tensor, statistics: Statistics, channels: int) -> Tensor:
    """Return the running statistics as [2, C]: mean and inverse standard deviation."""
    mean, var = statistics.running_mean, statistics.running_var
    if mean is None:  # an empty batch
        return like.new_zeros((2, channels), dtype=math_dtype(like.dtype))
    stats: Tensor = kernels.batch_norm_frozen_stats(like, dense(mean), dense(var), statistics.eps)
    return stats


def apply_norm(
    main: PendingNorm, residual: PendingNorm | Tensor | None, act: str, with_mask: bool
) -> tuple[Tensor, Tensor | None]:
    """Return `act(main + residual)` and a bit mask of where its gradient flows, in one pass."""
    added = residual if isinstance(residual, PendingNorm) else (residual, None, None, None)
    with_mask = with_mask and act != "identity"
    y, mask = kernels.batch_norm_apply(*main, *added, ACTIVATIONS.index(act), with_mask)
    return y, mask if with_mask else None


def with_sums(upstream: UpstreamGrad, norm: PendingNorm) -> UpstreamGrad:
    """Fill in `upstream.sums`."""
    sums, _ = kernels.batch_norm_grad_sums(upstream.dy, upstream.mask, norm.x, norm.stats, False)
    return upstream._replace(sums=sums)


def statistics_grad_sums(
    sums: Tensor | None, statistics: Statistics, shape: Sequence[int]
) -> Tensor | None:
    """Return the sums that the input gradient needs because of the batch statistics.

    None if the statistics were constants. `shape` is the input's.
    """
    if sums is None or not statistics.from_batch:
        return None
    return _all_reduce_sums(sums, values_per_channel(shape)) if statistics.synchronized else sums


def affine_grads(sums: Tensor | None, norm: PendingNorm) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the weight and the bias."""
    return (
        None if sums is None or norm.weight is None else sums[1],
        None if sums is None or norm.bias is None else sums[0],
    )


def input_grad(
    upstream: UpstreamGrad, norm: PendingNorm, need_residual: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the residual. Without sums, the statistics count as constants."""
    dy, mask, sums = upstream
    write_residual = need_residual and mask is not None
    count = values_per_channel(dy.shape)
    dx, masked = kernels.batch_norm_grad_input(dy, mask, *norm[:3], sums, count, write_residual)
    return dx, masked if write_residual else dy if need_residual else None


def has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _all_reduce_moments(mean: Tensor, var: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, biased variance and count of all ranks' values, in float64 and differentiable."""
    mean, var = mean.double(), var.double()
    own = count * torch.stack((torch.ones_like(mean), mean, var + mean.square()))
    total, first, second = _SumOverRanks.apply(own)
    mean = first / total.clamp(min=1)
    return mean, (second / total.clamp(min=1) - mean.square()).clamp(min=0), total


def _all_reduce_sums(sums: Tensor, count: int) -> Tensor:
    """Sum over ranks, scaled by this rank's share of the values to avoid a host sync."""
    totals = _SumOverRanks.apply(
        torch.cat((sums.double(), sums.new_full((1, sums.shape[1]), count, dtype=torch.float64)))
    )
    return (totals[:-1] * (count / totals[-1].clamp(min=1))).to(sums.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        total = own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        total: Tensor = _SumOverRanks.apply(upstream)
        return total
