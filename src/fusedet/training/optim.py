"""The optimiser and its learning rate."""

import math

import torch
from torch import nn

from fusedet.training.config import OptimConfig
from fusedet.training.muon import AdamWWithMuon

_SCALING_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}
# A short run should not spend itself warming up.
_MAX_WARMUP_SHARE = 0.2


def can_fuse(device: torch.device, precision: str) -> bool:
    """Whether to use a fused optimiser. Under float16 it would unscale too late for clipping."""
    return precision != "16-mixed" and device.type in ("cpu", "cuda")


def make_optimizer(model: nn.Module, config: OptimConfig, fused: bool) -> torch.optim.Optimizer:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    by_muon: list[nn.Parameter] = []
    by_factor: dict[float, list[nn.Parameter]] = {1.0: []}
    for name, parameter in trainable.items():
        if _takes_muon(config, name, parameter):
            by_muon.append(parameter)
            continue
        factor = config.backbone_lr_factor if name.startswith("backbone.") else 1.0
        by_factor.setdefault(factor, []).append(parameter)
    vector_decay = config.weight_decay if config.decay_norms_and_biases else 0.0
    groups = [
        {
            "params": [p for p in parameters if (p.dim() > 1) == matrices],
            "weight_decay": config.weight_decay if matrices else vector_decay,
            "lr": config.lr * factor,
            "lr_factor": factor,
        }
        for factor, parameters in by_factor.items()
        for matrices in (True, False)
    ]
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.lr, config.momentum, fused=fused or None)
    if by_muon:
        groups.append({"params": by_muon, "weight_decay": config.weight_decay, "muon": True})
    kind = AdamWWithMuon if by_muon else torch.optim.AdamW
    return kind(groups, config.lr, (config.momentum, 0.999), fused=fused or None)


def _takes_muon(config: OptimConfig, name: str, weight: nn.Parameter) -> bool:
    """Whether it is a dense convolution between the backbone and the predictors."""
    between = not name.startswith(("backbone.", "head.predictors."))
    dense = weight.dim() == 4 and weight.shape[1] > 1
    return config.muon and config.name == "adamw" and between and dense


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_factor", 1.0)  # Not every checkpoint has it.


def peak_rate(config: OptimConfig, images_per_step: int) -> float:
    growth = images_per_step / config.reference_batch_size
    return float(config.lr * growth ** _SCALING_POWERS[config.lr_scaling])


def rate_factor(config: OptimConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate at `step`, counted from 0. It has no state to resume."""
    warmup = max(1.0, min(config.warmup_steps, _MAX_WARMUP_SHARE * total_steps))
    progress = step / total_steps
    if config.schedule == "step":
        decay = 0.1 ** sum(progress >= milestone for milestone in config.milestones)
    else:
        decay = (1 + math.cos(math.pi * progress)) / 2
    return min(1.0, (step + 1) / warmup) * decay
