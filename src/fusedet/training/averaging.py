"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import nn


def frozen_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).requires_grad_(False).eval()


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Moves the average's parameters and running statistics toward the model's."""
    # Early on the average is short, or a run of a few hundred steps would keep its random start.
    decay = min(decay, (1 + step) / (10 + step))
    pairs = zip(average.state_dict().values(), model.state_dict().values(), strict=True)
    averaged, current = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
    torch.optim.swa_utils.get_ema_multi_avg_fn(decay)(averaged, current, step)
