"""Batch norm with its residual and activation."""

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.nn import norm_state
from fusedet.ops.norm import check_activation, check_settings
from fusedet.ops.tensors import check_input, values_per_channel


class BatchNormAct2d(nn.BatchNorm2d):
    """`act(batch_norm(x) + residual)`, with the arguments and keys of `nn.BatchNorm2d`."""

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

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        check_input("x", x, ranks=(4,))
        vectors = norm_state.vectors_of(self, x.dtype)
        y = ops.batch_norm_act(
            x,
            *vectors,
            training=self.training or vectors.running_mean is None,
            momentum=norm_state.momentum_of(self),
            eps=self.eps,
            act=self.act,
            residual=residual,
        )
        if self.training:
            norm_state.record_batch(self, vectors, values_per_channel(x.shape))
        return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act}"
