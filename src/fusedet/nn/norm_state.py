"""Passing an `nn.BatchNorm2d`'s state to an operator, and updating its buffers afterwards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedet.ops._norm.norm import has_several_ranks
from fusedet.ops.tensors import math_dtype, values_per_channel


class NormVectors(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def call(operator: Callable[..., Tensor], norm: nn.BatchNorm2d, x: Tensor, **others: Any) -> Tensor:
    """Call an operator that starts with `batch_norm_act`'s arguments, with `norm`'s state."""
    vectors = vectors_of(norm, x.dtype)
    training = norm.training or vectors.running_mean is None
    others["synchronized"] = is_synchronized(norm)
    y = operator(x, *vectors, training, momentum_of(norm), norm.eps, **others)
    if norm.training:
        record_batch(norm, vectors, values_per_channel(x.shape))
    return y


def vectors_of(norm: nn.BatchNorm2d, dtype: torch.dtype) -> NormVectors:
    """The norm's vectors in the dtype that inputs of `dtype` need: copies after `.half()`."""
    hidden = norm.training and not norm.track_running_stats
    running = (None, None) if hidden else (norm.running_mean, norm.running_var)
    wanted = math_dtype(dtype)
    return NormVectors(
        *[None if t is None else t.to(wanted) for t in (*running, norm.weight, norm.bias)]
    )


def is_synchronized(norm: nn.Module) -> bool:
    """Whether `synchronize_norms` has marked this norm."""
    return bool(getattr(norm, "synchronized", False))


def momentum_of(norm: nn.BatchNorm2d) -> float:
    """The momentum for the next batch. `momentum=None` gives a cumulative average."""
    if norm.momentum is not None:
        return norm.momentum
    return 0.0 if norm.num_batches_tracked is None else 1 / (int(norm.num_batches_tracked) + 1)


def record_batch(norm: nn.BatchNorm2d, used: NormVectors, values_per_channel: int) -> None:
    """Increment `num_batches_tracked`, and copy back running statistics updated as copies."""
    alone = values_per_channel == 1 and not (is_synchronized(norm) and has_several_ranks())
    if used.running_mean is None or alone:
        return
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    for own, copy in ((norm.running_mean, used.running_mean), (norm.running_var, used.running_var)):
        if own is not None and copy is not None and own.dtype != copy.dtype:
            own.copy_(copy)
