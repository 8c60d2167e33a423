"""The batch norm modules, their synchronisation over ranks, and how operators get their state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.errors import SettingError
from fusedet.ops._norm.norm import check_activation, check_settings, has_several_ranks
from fusedet.ops._replay import replayed_when
from fusedet.ops.tensors import check_input, math_dtype, values_per_channel


class BatchNormAct2d(nn.BatchNorm2d):
    """Batch norm with an optional residual and an activation: `act(batch_norm(x) + residual)`.

    The state_dict and the other arguments are those of `nn.BatchNorm2d`. `eps` is at most 0.001.

    Args:
        act: "relu", "relu6" or "identity".
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        act: str = "relu",
    ) -> None:
        check_activation(act)
        check_settings(momentum or 0.0, eps)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.act = act

    @replayed_when(lambda norm: not norm.training)
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        check_input("x", x, ranks=(4,))
        return call_with_state(ops.batch_norm_act, self, x, act=self.act, residual=residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act}"


class BatchNormReluPool2d(nn.BatchNorm2d):
    """Batch norm, ReLU and a 3x3 max-pool with stride 2: the end of ResNet's stem.

    The state_dict and the arguments are those of `nn.BatchNorm2d`. `eps` is at most 0.001.
    """

    @replayed_when(lambda norm: not norm.training)
    def forward(self, x: Tensor) -> Tensor:
        check_input("x", x, ranks=(4,))
        return call_with_state(ops.batch_norm_relu_pool, self, x)


class _UnknownNormError(SettingError, TypeError):
    pass


def synchronize_norms(model: nn.Module) -> None:
    """Make a model's batch norms train on the statistics of all ranks' images together.

    Use it in place of `nn.SyncBatchNorm.convert_sync_batchnorm`, which would drop the activations.

    Args:
        model: Changed in place. Its state_dict keys and parameters stay.
    """
    norms = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and not isinstance(module, nn.SyncBatchNorm)
    }
    for name, norm in norms.items():
        if type(norm) is not nn.BatchNorm2d and not isinstance(
            norm, BatchNormAct2d | BatchNormReluPool2d
        ):
            raise _UnknownNormError(
                f"{name} is a {type(norm).__name__}, which cannot be synchronised. "
                "Use BatchNormAct2d, BatchNorm2d or SyncBatchNorm."
            )
    for norm in norms.values():
        if type(norm) is nn.BatchNorm2d:
            norm.__class__ = BatchNormAct2d
            vars(norm)["act"] = "identity"
        vars(norm)["synchronized"] = True


class NormVectors(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def call_with_state(
    operator: Callable[..., Tensor], norm: nn.BatchNorm2d, x: Tensor, **others: Any
) -> Tensor:
    """Call `operator` on `x` with `norm`'s state, and update the norm's buffers.

    The operator's first eight arguments must be those of `ops.batch_norm_act`.
    """
    vectors = vectors_of(norm, x.dtype)
    training = norm.training or vectors.running_mean is None
    others["synchronized"] = is_synchronized(norm)
    y = operator(x, *vectors, training, momentum_of(norm), norm.eps, **others)
    if norm.training:
        record_batch(norm, vectors, values_per_channel(x.shape))
    return y


def vectors_of(norm: nn.BatchNorm2d, dtype: torch.dtype) -> NormVectors:
    """Return the norm's vectors in the dtype that the kernels need. A 16-bit norm gives copies."""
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
    """Increment `num_batches_tracked`, and write back running statistics that were copies."""
    alone = values_per_channel == 1 and not (is_synchronized(norm) and has_several_ranks())
    if used.running_mean is None or alone:
        return
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    for own, copy in ((norm.running_mean, used.running_mean), (norm.running_var, used.running_var)):
        if own is not None and copy is not None and own.dtype != copy.dtype:
            own.copy_(copy)
