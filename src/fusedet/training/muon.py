"""Muon for the convolutions that start from random weights, in one optimiser with AdamW.

torch.optim.Muon takes only matrices, and computes in bfloat16, which many CPUs can only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
# The odd polynomial that Muon's authors published. Five rounds bring singular values near 1.
_LINEAR, _CUBIC, _QUINTIC, _ROUNDS = 3.4445, -4.7750, 2.0315, 5
# The root mean square of a typical AdamW update, so that one learning rate serves both.
_UPDATE_RMS = 0.2


def orthogonalized(matrices: Tensor) -> Tensor:
    """Matrices [N, R, C] with their singular vectors, and singular values of about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class AdamWWithMuon(torch.optim.AdamW):
    """AdamW, except that groups marked `muon` move along their orthogonalised momentum."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        groups = self.param_groups
        with torch.enable_grad():
            loss = closure() if closure else None
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("muon"):
                self._step_by_muon(group)
        return loss

    @torch.no_grad()
    def _step_by_muon(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            updates = orthogonalized(torch.stack([self._direction(w).flatten(1) for w in weights]))
            rate = group["lr"] * _UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=rate)

    def _direction(self, weight: Tensor) -> Tensor:
        """Nesterov's momentum, once it has taken in the weight's gradient."""
        assert weight.grad is not None
        if not (state := self.state[weight]):
            # AdamW looks for a step in every state that it loads.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
