"""Muon for the convolutions that start from random weights, in one optimiser with AdamW.

torch.optim.Muon takes only matrices, one at a time, and computes in bfloat16 even on a CPU that can
only emulate it.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedet.training.devices import has_bfloat16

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
        if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
            return
        grads, momenta = [weight.grad for weight in weights], [*map(self._momentum, weights)]
        torch._foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        directions = torch._foreach_lerp(grads, momenta, _MOMENTUM)  # Nesterov's
        by_shape = defaultdict(list)
        for index, weight in enumerate(weights):
            by_shape[weight.shape].append(index)
        moved, steps = [], []
        for indices in by_shape.values():
            moved += [weights[index] for index in indices]
            steps += _steps([directions[index] for index in indices], group["lr"])
        torch._foreach_mul_(moved, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(moved, steps)

    def _momentum(self, weight: Tensor) -> Tensor:
        if not (state := self.state[weight]):
            # AdamW looks for a step in every state that it loads.
            state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
        momentum: Tensor = state["momentum"]
        return momentum


def _steps(directions: list[Tensor], rate: float | Tensor) -> list[Tensor]:
    """The step along each of several filters of one shape, once it is orthogonalised."""
    # The order of a matrix's columns does not matter, so channels-last filters stay as they lie.
    filters = torch.stack([direction.movedim(1, -1) for direction in directions])
    matrices = filters.flatten(2)
    if filters.dtype == torch.float32 and has_bfloat16(filters.device):
        matrices = matrices.bfloat16()
    scale = _UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))
    filters.copy_(orthogonalized(matrices).reshape(filters.shape)).mul_(rate * scale)
    return list(filters.movedim(-1, 2))
