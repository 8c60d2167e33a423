"""Batch norm modules fused with a residual add, an activation or a max-pool."""

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.nn import norm_state
from fusedet.ops._norm.norm import check_activation, check_settings
from fusedet.ops._replay import replayed_when
from fusedet.ops.tensors import check_input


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
        return norm_state.call(ops.batch_norm_act, self, x, act=self.act, residual=residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act}"


class BatchNormReluPool2d(nn.BatchNorm2d):
    """Batch norm, ReLU and a 3x3 max-pool with stride 2: the end of ResNet's stem.

    The state_dict and the arguments are those of `nn.BatchNorm2d`. `eps` is at most 0.001.
    """

    @replayed_when(lambda norm: not norm.training)
    def forward(self, x: Tensor) -> Tensor:
        check_input("x", x, ranks=(4,))
        return norm_state.call(ops.batch_norm_relu_pool, self, x)
